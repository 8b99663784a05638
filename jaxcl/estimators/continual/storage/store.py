"""A model's statistics: the count, weight, mean and scatter of each fold of each cell.

A store never changes. Learning returns a new one that shares all untouched arrays, so a refused
call loses nothing and a reader in another thread sees the old model or the new.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxcl._host.ids import Id
from jaxcl.stats.scatter import Scatter, thin_limit, total

# What each form keeps a scatter for, in every fold.
FORMS = {"cell": "cell", "low_rank": "cell", "task": "task", "shared": "all", "diagonal": "task"}
KEY_LENGTHS = {"all": 1, "task": 2, "cell": 3}
BOOKKEEPING = 600  # bytes of Python objects for each part or scatter
TINY = 1e-12  # Squares of a narrower column's deviations come near to underflowing float32.

Key = tuple[int, Id, Id]  # a *part*: fold, task, class
Group = tuple[Id, ...]  # the start of a key


class Part(NamedTuple):
    """The rows of one cell that fell in one fold."""

    rows: int
    mean: np.ndarray  # float64, so that a large offset costs no precision
    mean_weight: float = 1.0  # of its rows
    typical: float = 1.0  # the weighted mean of its rows' weights

    @property
    def weight(self) -> float:
        """The sum of its rows' weights."""
        return self.rows * self.mean_weight

    def times(self, factor: float) -> "Part":
        """The part with every row's weight multiplied."""
        return self._replace(mean_weight=self.mean_weight * factor, typical=self.typical * factor)


def widths(limits: np.ndarray) -> np.ndarray:
    """Each column's range, from its (2, features) least and greatest values; 1 if constant."""
    width = limits[1] - limits[0]
    return np.where(width > 0, width, 1)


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
        numbers = 2 * len(counts) + 4 * len({key[1] for key in counts}) + vectors.sum()
        return int(4 * self.features * numbers) + BOOKKEEPING * (len(counts) + len(rows))

    def _compact(self, pieces: list[Scatter], group: Group) -> Scatter:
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
        rows, weight, shift = old.rows + new.rows, old.weight + new.weight, new.mean - old.mean
        share = new.weight / weight
        typical = old.typical + share * (new.typical - old.typical)
        parts[key] = Part(rows, old.mean + share * shift, weight / rows, typical)
        return self._piece(np.sqrt(old.weight * share) * shift[None], key[1], weight / rows)

    def learn(
        self,
        X: np.ndarray,
        weights: np.ndarray | None,
        rows_of: Mapping[Key, np.ndarray],
        expand: Callable[[np.ndarray], np.ndarray],
    ) -> "Store":
        """Add the rows of `X` that are listed for each part, as `expand` makes features of them."""
        parts, scatters, limits = dict(self.parts), dict(self.scatters), dict(self.limits)
        store = replace(self, parts=parts, scatters=scatters, limits=limits)
        members = defaultdict(list)
        for key in rows_of:
            members[self.group(key)].append(key)
        for group, keys in members.items():
            pieces = [scatters[group]] if group in scatters else []
            for key in keys:
                rows = expand(X[rows_of[key]])
                extremes = np.array([rows.min(0), rows.max(0)], float)
                limits[key[1]] = _joined(limits.get(key[1]), extremes)
                centred, part = _centre(rows, None if weights is None else weights[rows_of[key]])
                pieces += [store._piece(centred, key[1], part.typical)] * (part.rows > 1)
                pieces += [store._absorb(parts, key, part)]
            scatters[group] = store._compact(pieces, group)
        return store

    def merge(self, other: "Store") -> "Store":
        """The statistics of both stores' rows. They must be in one form."""
        parts, scatters, limits = dict(self.parts), dict(self.scatters), dict(self.limits)
        store = replace(self, parts=parts, scatters=scatters, limits=limits)
        for task, more in other.limits.items():
            limits[task] = _joined(limits.get(task), more)
        pieces = {group: [scatter] for group, scatter in other.scatters.items()}
        for key, part in other.parts.items():
            pieces[self.group(key)].append(store._absorb(parts, key, part))
        for group, each in pieces.items():
            known = [scatters[group]] if group in scatters else []
            scatters[group] = store._compact(known + each, group)
        return store

    def with_columns(self, order: np.ndarray) -> "Store":
        """The same statistics with the columns rearranged."""
        return replace(
            self,
            parts={key: part._replace(mean=part.mean[order]) for key, part in self.parts.items()},
            scatters={group: each.with_columns(order) for group, each in self.scatters.items()},
            limits={task: each[:, order] for task, each in self.limits.items()},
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


def _centre(rows: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, Part]:
    """A factor of some rows' scatter, made in place, and their part.

    The mean is taken off in two passes, so that an offset costs no precision.
    """
    shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
    rough = rows[shares.argmax()].copy()
    rows -= rough
    rest = shares.astype(rows.dtype) @ rows
    rows -= rest
    part = Part(len(rows), rough + rest.astype(float))
    if weights is not None:
        rows *= np.sqrt(weights)[:, None]
        part = part._replace(mean_weight=float(weights.mean()), typical=float(shares @ weights))
    return rows, part
