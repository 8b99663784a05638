"""A classifier's whole state, as one value."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcl import features
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators import _continual_recoding as _recoding
from jaxcl.estimators._batches import Batches
from jaxcl.estimators._statistics import StoreStatistics
from jaxcl.estimators.learned import BatchLog
from jaxcl.estimators.learned import Learned as Slot
from jaxcl.estimators.predictor import Fitted, Predictor
from jaxcl.features.encoding import Encoding
from jaxcl.rules.fitted import expanded
from jaxcl.stats import gaps
from jaxcl.stats.batch import Batch
from jaxcl.stats.budget import Budget
from jaxcl.stats.kernel import Lifted
from jaxcl.stats.parts import pooled
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import Store
from jaxcl.tables.rows import check_encodings
from jaxcl.tables.schema import Schema

if TYPE_CHECKING:
    from jaxcl.estimators.continual_options import Options


@dataclass(frozen=True)
class Learned:
    """A model's whole state. Only the cache of what is derived from it ever changes."""

    columns: Schema
    store: Store
    projection: tuple[int, int]  # the number of random ReLU features, and their seed
    declared: frozenset[Id] = frozenset()  # classes named before any of their rows
    batches: Batches = field(default_factory=dict)
    kept: Fitted | None = None  # chosen for fewer rows, and kept by `retune`
    sample: Sample = field(default_factory=Sample)  # the rows of `keep_rows`
    lifted: Lifted | None = None  # if it was begun with the kernel rule
    grouped: frozenset[Id] = frozenset()  # the tasks that were given `groups`
    rearranged: frozenset[Id] = frozenset()  # those whose rows were hashed in another column order
    encoding: Encoding = Encoding()  # noqa: RUF009
    cache: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    @functools.cached_property
    def classes(self) -> list[Id]:
        """All labels, sorted."""
        return ids.ordered(self.declared | {key[2] for key in self.store.parts})

    @functools.cached_property
    def tasks(self) -> list[Id]:
        """All task ids, sorted."""
        return ids.ordered(self.store.limits)

    def task_rows(self, task: int) -> np.ndarray:
        """The rows of each class in the task with this number."""
        labels, rows = self._rows_by_task[task]
        return np.bincount(labels, rows, len(self.classes)).astype(int)

    @functools.cached_property
    def class_rows(self) -> np.ndarray:
        """The rows of each class, over all tasks."""
        labels, rows = np.concatenate(self._rows_by_task, axis=1)
        return np.bincount(labels, rows, len(self.classes)).astype(int)

    @functools.cached_property
    def _rows_by_task(self) -> list[np.ndarray]:
        """Each task's parts' classes and rows. A table of all tasks and classes could be huge."""
        number, parts = positions(self.classes), defaultdict(list)
        for (_, task, label), part in self.store.parts.items():
            parts[task].append((number[label], part.rows))
        return [np.transpose(parts[task]) for task in self.tasks]

    @property
    def selection(self) -> Fitted | None:
        """The latest settings that were chosen, for these rows or for some of them."""
        found = self.cache["slot"].fitted if "slot" in self.cache else self.kept
        return found and found.lasting()

    @property
    def relu_weights(self) -> np.ndarray | None:
        """The projection behind the random features, if there are any."""
        return _relu_weights(self.columns.width, *self.projection) if self.projection[0] else None

    @property
    def stores(self) -> list[Store]:
        """That of the columns, and the kernel rule's if it has one."""
        return [self.store, *([self.lifted.store] if self.lifted and self.lifted.store else [])]

    def __reduce__(self) -> tuple[Any, ...]:
        # Without `retune` the selection follows from the rest, so predicting changes no pickle.
        kept = self.selection
        fields = self.columns, self.store, self.projection, self.declared, self.batches
        rest = self.sample, self.lifted, self.grouped, self.rearranged, self.encoding
        return Learned, (*fields, kept, *rest)

    @functools.cached_property
    def usual(self) -> np.ndarray:
        """Each encoded feature's mean. It stands in for a gap of a kind that was never learned."""
        count = self.columns.width + len(self.encoding.indicators)
        return pooled(list(self.store.parts.values())).mean[:count]

    def expand(self, X: np.ndarray) -> np.ndarray:
        """Rows as the features that `store` holds."""
        return expanded(self.encoding.features(X), self.relu_weights)

    def describe_feature(self, index: int) -> str:
        """How a message names one."""
        return self.encoding.describe(index, self.columns)

    def statistics(self, options: "Options") -> StoreStatistics:
        """The store as the search sees it."""
        return StoreStatistics(self, options)

    def predictor(self, options: "Options") -> Predictor:
        """The predictor that is kept until the options change."""
        slot = self.cache.setdefault("slot", Slot(self, BatchLog(), self.kept))
        if getattr(slot.fitted, "options", None) != options:
            options.checked(self).noting_unused()
        return Predictor.of(slot, options)

    def with_rows(self, batch: Batch, needs: Encoding, budget: Budget, keep_rows: int) -> "Learned":
        """The state once these rows, which have these needs, are learned."""
        sample, store = self.sample.at_most(keep_rows).learn(batch), self.store
        budget, counts = budget.less(sample.size), store.counts() + batch.counts()
        if store.parts:
            check_encodings(self.columns, self.encoding, needs)
        encoding = self.encoding.joined(needs) if store.parts else needs
        features = store.features + len(encoding.indicators) - len(self.encoding.indicators)
        form = budget.form(replace(store, features=features), counts)
        ready = _recoding.recoded(replace(self, store=store.in_form(form)), encoding)
        if encoding.filled:
            ready = _recoding.settled(ready, gaps.Values.in_batch(batch, np.array(encoding.filled)))
        store = ready.store.learn(batch, ready.expand)
        if encoding.filled:
            store = gaps.after_learning(ready.store, store, batch, _recoding.gaps_of(ready))
        lifted = ready.lifted and ready.lifted.learn(
            batch, store, self.columns, ready.encoding, budget.less(store.size(counts))
        )
        return replace(ready, store=store, kept=self.selection, sample=sample, lifted=lifted)

    def edited(
        self, of_store: Callable[[Store], Store], of_sample: Callable[[Sample], Sample]
    ) -> "Learned":
        """With the same change made to all its statistics, and to all its rows."""
        store, sample = of_store(self.store), of_sample(self.sample)
        lifted = self.lifted and self.lifted.edited(of_store, of_sample)
        return replace(self, store=store, sample=sample, lifted=lifted)

    def aligned(self, other: "Learned", *, same_folds: bool = True) -> "Learned":
        """Another model's state, with its columns in our order."""
        differences = {
            "columns": (self.columns.count, other.columns.count),
            "random_features and seed": (self.projection, other.projection),
            "folds": (self.store.folds, other.store.folds if same_folds else self.store.folds),
        }
        for name, (ours, theirs) in differences.items():
            if ours != theirs:
                raise ValueError(f"the models differ in {name}: {ours} and {theirs}")
        order = self.columns.order_in(other.columns.names) if other.columns.names else []
        order = order or list(range(self.columns.count))
        self.columns.check_same_text(other.columns, order)
        if order == sorted(order):
            return other
        if self.projection[0]:
            raise ValueError(
                "the models' columns are in different orders, so their random features differ"
            )
        if other.lifted and other.lifted.map:
            other = replace(other, lifted=None)  # Its features cannot be rearranged.
        encoding, index = other.encoding.renumbered(order), np.arange(other.store.features)
        index[: len(order)] = order
        other = replace(
            other, columns=self.columns, encoding=encoding, rearranged=frozenset(other.tasks)
        )
        return other.edited(
            lambda x: x.with_columns(index), lambda x: x.with_columns(index[: self.columns.width])
        )

    def beside(self, other: "Learned") -> "Learned":
        """Another model's state with just our features, so that our rules can be judged on it."""
        other = self.aligned(other, same_folds=False)
        check_encodings(self.columns, self.encoding, other.encoding)
        wider = _recoding.recoded(other, self.encoding)
        return _recoding.with_fill(wider, _recoding.gaps_of(self).fill)


_relu_weights = functools.lru_cache(1)(features.relu_weights)
