"""A classifier's whole state, as one value."""

import functools
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxcl import features
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators._batches import Batches, batches_without
from jaxcl.estimators._columns import Columns
from jaxcl.estimators.continual._selection import Selection
from jaxcl.estimators.continual.storage.budget import Budget, check_counts
from jaxcl.estimators.continual.storage.hashing import assign_folds
from jaxcl.estimators.continual.storage.store import Store
from jaxcl.rules.fitted import expanded

Encoded = tuple[list[Id], np.ndarray]  # distinct ids, and each row's position among them


@dataclass(frozen=True)
class Learned:
    """A model's whole state. Only the cache of what is derived from it ever changes."""

    columns: Columns
    store: Store
    projection: tuple[int, int]  # the number of random features, and their seed
    declared: frozenset[Id] = frozenset()  # classes named before any of their rows
    batches: Batches = field(default_factory=dict)
    kept: Selection | None = None  # chosen for fewer rows, and kept by `retune`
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
        number, parts = ids.positions(self.classes), defaultdict(list)
        for (_, task, label), part in self.store.parts.items():
            parts[task].append((number[label], part.rows))
        return [np.transpose(parts[task]) for task in self.tasks]

    @property
    def selection(self) -> Selection | None:
        """The latest settings that were chosen, for these rows or for some of them."""
        predictor = self.cache.get("predictor")
        return (predictor and predictor.selection) or self.kept

    @property
    def relu_weights(self) -> np.ndarray | None:
        """The projection behind the random features, if there are any."""
        return _relu_weights(self.columns.count, *self.projection) if self.projection[0] else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Without `retune` the selection follows from the rest, so predicting changes no pickle.
        selection = self.selection
        kept = selection if selection and selection.options.retune else None
        fields = self.columns, self.store, self.projection, self.declared, self.batches
        return Learned, (*fields, kept)

    def with_rows(
        self,
        X: np.ndarray,
        y: Encoded,
        task: Encoded,
        groups: Encoded | None,
        weights: np.ndarray | None,
        declared: frozenset[Id],
        budget: Budget,
    ) -> "Learned":
        """The state once these rows are learned. Those with no weight are passed over."""
        (labels, label), (tasks, task_code), store = y, task, self.store
        cell = task_code * len(labels) + label
        used = np.arange(len(X)) if weights is None else np.flatnonzero(weights)
        # Going through very many cells would take a while, so first they are only counted.
        cells, taught = len(np.unique(cell[used])), np.unique(label[used]).tolist()
        classes = declared.union(self.classes, map(labels.__getitem__, taught))
        check_counts(len(classes), cells, max(len(classes), cells) * store.least_part_size)
        fold = assign_folds(X, groups, store.folds)
        part = cell * store.folds + fold
        by_part = (used[rows] for _, rows in ids.rows_by_code(part[used]))
        rows_of = {
            (int(fold[rows[0]]), tasks[task_code[rows[0]]], labels[label[rows[0]]]): rows
            for rows in by_part
        }
        counts = store.counts() + Counter({key: len(rows) for key, rows in rows_of.items()})
        store = store.in_form(budget.form(store, counts))
        store = store.learn(X, weights, rows_of, lambda X: expanded(X, self.relu_weights))
        return replace(self, store=store, declared=self.declared | declared, kept=self.selection)

    def without(self, tasks: Set[Id]) -> "Learned":
        """The state that never saw these tasks. Others must remain."""
        if self.store.form == "shared":
            raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
        store, batches = self.store.without(tasks), batches_without(self.batches, tasks)
        return replace(self, store=store, batches=batches, kept=None)

    def merged(self, other: "Learned", budget: Budget) -> "Learned":
        """The state of both models' rows."""
        theirs = self.aligned(other)
        if repeated := self.batches.keys() & other.batches.keys():
            raise ValueError(
                f"both models have learned batch {ids.listing(repeated)}, which would count twice"
            )
        ids.check_kinds("the classes", other.classes, self.classes)
        ids.check_kinds("the tasks", theirs.limits, self.store.limits)
        classes = len({*self.classes, *other.classes})
        check_counts(classes, 0, classes * theirs.least_part_size)
        form = budget.merged_form(self.store, theirs)
        return replace(
            self,
            store=self.store.in_form(form).merge(theirs.in_form(form)),
            declared=self.declared | other.declared,
            batches={**self.batches, **other.batches},
            kept=self.selection,
        )

    def aligned(self, other: "Learned", *, same_folds: bool = True) -> Store:
        """Another model's store, with its columns in our order."""
        differences = {
            "columns": (self.columns.count, other.columns.count),
            "random_features and seed": (self.projection, other.projection),
            "folds": (self.store.folds, other.store.folds if same_folds else self.store.folds),
        }
        for name, (ours, theirs) in differences.items():
            if ours != theirs:
                raise ValueError(f"the models differ in {name}: {ours} and {theirs}")
        order = self.columns.order_in(other.columns.names) if other.columns.names else []
        if order == sorted(order):
            return other.store
        if self.projection[0]:
            raise ValueError(
                "the models' columns are in different orders, so their random features differ"
            )
        return other.store.with_columns(np.array(order))


_relu_weights = functools.lru_cache(1)(features.relu_weights)
