"""A model's statistics: the count, weight, mean and scatter of each fold of each cell.

A store never changes. Learning returns a new one that shares all untouched arrays, so a refused
call loses nothing and a reader in another thread sees the old model or the new.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxcl._host.ids import Id
from jaxcl.stats.batch import Batch, Expansion, Key, widths
from jaxcl.stats.parts import Part, pooled
from jaxcl.stats.scatter import Scatter, picked, thin_limit, total

# What each form keeps a scatter for, in every fold.
FORMS = {"cell": "cell", "low_rank": "cell", "task": "task", "shared": "all", "diagonal": "task"}
KEY_LENGTHS = {"all": 1, "task": 2, "cell": 3}
BOOKKEEPING = 600  # bytes of Python objects for each part or scatter
TINY = 1e-12  # Squares of a narrower column's deviations come near to underflowing float32.

Group = tuple[Id, ...]  # the start of a key


def _joined(limits: np.ndarray | None, more: np.ndarray) -> np.ndarray:
    if limits is None:
        return more
    return np.stack([np.minimum(limits[0], more[0]), np.maximum(limits[1], more[1])])


@dataclass(frozen=True)
class Store:
    """All that a `ContinualClassifier` keeps of its rows."""

    features: int
    folds: int
    form: str
    rank: int  # of the low-rank form
    parts: Mapping[Key, Part] = field(default_factory=dict)
    scatters: Mapping[Group, Scatter] = field(default_factory=dict)
    limits: Mapping[Id, np.ndarray] = field(default_factory=dict)  # each task's column ranges

    def group(self, key: Group) -> Group:
        """Whose scatter a part's rows go into."""
        return key[: KEY_LENGTHS[FORMS[self.form]]]

    def extremes(self, tasks: Iterable[Id]) -> np.ndarray:
        """Each column's least and greatest value (2, features) in these tasks."""
        return functools.reduce(_joined, map(self.limits.__getitem__, tasks))

    @functools.cached_property
    def dtype(self) -> type:
        """The type that holds its scatters, and the inverse of each column's range."""
        tiny = self.limits and widths(self.extremes(self.limits)).min() < TINY
        wide = tiny or any(each.dtype == np.float64 for each in self.scatters.values())
        return np.float64 if wide else np.float32

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dtype"}

    def counts(self) -> Counter[Key]:
        """The rows in each part."""
        return Counter({key: part.rows for key, part in self.parts.items()})

    @property
    def least_part_size(self) -> int:
        """The bytes that a part takes in any form."""
        return 8 * self.features + BOOKKEEPING

    def size(self, counts: Mapping[Key, int], *, at_most: bool = False) -> int:
        """The bytes that parts with these counts take in this form; `at_most`, with any counts."""
        rows: Counter[Group] = Counter()
        for key, count in counts.items():
            rows[self.group(key)] += count
        sizes = np.full(len(rows), np.inf) if at_most else np.array(list(rows.values()))
        if self.form in ("low_rank", "diagonal"):
            vectors = np.minimum(sizes, self.rank * (self.form == "low_rank")) + 1
        else:
            vectors = np.where(sizes > thin_limit(self.features), self.features, sizes)
        shapes = len(counts) if at_most else sum(count > 1 for count in counts.values())
        numbers = 2 * (len(counts) + shapes) + 4 * len({key[1] for key in counts}) + vectors.sum()
        return int(4 * self.features * numbers) + BOOKKEEPING * (len(counts) + len(rows))

    def _compact(self, pieces: Iterable[Scatter], group: Group) -> Scatter:
        scatter = total(pieces, self.features)
        if self.form in ("low_rank", "diagonal"):
            rank = self.rank if self.form == "low_rank" else 0
            return scatter.truncated(rank, widths(self.limits[group[1]]).astype(scatter.dtype))
        return scatter.exact()

    def in_form(self, form: str) -> "Store":
        """The same statistics in a cheaper form."""
        if form == self.form:
            return self
        store, members = replace(self, form=form), defaultdict(list)
        for group, scatter in self.scatters.items():
            members[store.group(group)].append(scatter)
        return replace(store, scatters={g: store._compact(each, g) for g, each in members.items()})

    def _piece(self, factor: np.ndarray, task: Id, weight: float) -> Scatter:
        """What some of a task's rows, of about this weight, add to a scatter."""
        tiny = widths(self.limits[task]).min() * min(weight, 1) ** 0.5 < TINY
        return Scatter(factor.astype(np.float64 if tiny else np.float32, copy=False))

    def _absorb(self, parts: dict[Key, Part], key: Key, new: Part) -> Scatter:
        """Chan's update of a part, in place. Returns what it adds to the scatter."""
        old = parts.get(key)
        if old is None:
            parts[key] = new
            return Scatter.empty(self.features)
        whole = parts[key] = pooled([old, new])
        shift = np.sqrt(old.weight * new.weight / whole.weight) * (new.mean - old.mean)
        return self._piece(shift[None], key[1], whole.mean_weight)

    def learn(self, batch: Batch, expand: Expansion) -> "Store":
        """Add some rows, as `expand` makes features of them."""
        parts, scatters, limits = dict(self.parts), dict(self.scatters), dict(self.limits)
        store = replace(self, parts=parts, scatters=scatters, limits=limits)

        def pieces(group: Group, keys: list[Key]) -> Iterator[Scatter]:
            yield from [scatters[group]] if group in scatters else []
            for key in keys:
                for factor, part, extremes in batch.pieces(key, expand, self.features):
                    limits[key[1]] = _joined(limits.get(key[1]), extremes)
                    yield store._piece(factor, key[1], part.typical)
                    yield store._absorb(parts, key, part)

        members = defaultdict(list)
        for key in batch.rows_of:
            members[self.group(key)].append(key)
        for group, keys in members.items():
            scatters[group] = store._compact(pieces(group, keys), group)
        return store

    def merge(self, other: "Store") -> "Store":
        """The statistics of both stores' rows. They must be in one form."""
        limits = dict(self.limits)
        for task, more in other.limits.items():
            limits[task] = _joined(limits.get(task), more)
        return replace(self, limits=limits)._with(other.parts.items(), other.scatters.items())

    def renamed(self, names: Mapping[Id, Id]) -> "Store":
        """The statistics with other labels, of which some may be the same."""

        def new(key: Any) -> Any:
            return (*key[:2], *(names.get(label, label) for label in key[2:]))

        return replace(self, parts={}, scatters={})._with(
            ((new(key), part) for key, part in self.parts.items()),
            ((new(group), each) for group, each in self.scatters.items()),
        )

    def _with(
        self, more: Iterable[tuple[Key, Part]], their_scatters: Iterable[tuple[Group, Scatter]]
    ) -> "Store":
        parts, scatters, pieces = dict(self.parts), dict(self.scatters), defaultdict(list)
        for group, scatter in their_scatters:
            pieces[group].append(scatter)
        for key, part in more:
            if len((shift := self._absorb(parts, key, part)).factor):
                pieces[self.group(key)].append(shift)
        for group, each in pieces.items():
            each = [scatters[group], *each] if group in scatters else each
            scatters[group] = each[0] if len(each) == 1 else self._compact(each, group)
        return replace(self, parts=parts, scatters=scatters)

    def with_columns(self, order: np.ndarray) -> "Store":
        """The same statistics with the columns rearranged, as by `picked`."""
        return replace(
            self,
            features=len(order),
            parts={key: part.with_columns(order) for key, part in self.parts.items()},
            scatters={group: each.with_columns(order) for group, each in self.scatters.items()},
            limits={task: picked(each, order) for task, each in self.limits.items()},
        )

    def without(self, tasks: Collection[Id]) -> "Store":
        """The statistics of all other tasks. The form must keep tasks apart."""
        return replace(
            self,
            parts={key: part for key, part in self.parts.items() if key[1] not in tasks},
            scatters={
                group: each for group, each in self.scatters.items() if group[1] not in tasks
            },
            limits={task: each for task, each in self.limits.items() if task not in tasks},
        )
