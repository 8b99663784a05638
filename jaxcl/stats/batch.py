"""Rows on their way into a store, or out of one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxcl._host.ids import Id
from jaxcl.stats import parts

NUMBERS_AT_ONCE = 2**23

Key = tuple[int, Id, Id]  # of a part: fold, task, class
Expansion = Callable[[np.ndarray], np.ndarray]  # from rows to features


@dataclass(frozen=True)
class Batch:
    """Rows, listed by the part that they belong to."""

    X: np.ndarray
    rows_of: Mapping[Key, np.ndarray]
    weights: np.ndarray | None = None
    copies: np.ndarray | None = None  # how many equal rows each stands for; they share its weight

    def counts(self) -> Counter[Key]:
        """The rows in each part."""
        size = len if self.copies is None else lambda rows: int(np.take(self.copies, rows).sum())
        return Counter({key: size(rows) for key, rows in self.rows_of.items()})

    def in_one_fold(self) -> "Batch":
        """The same rows, for a store that has no folds."""
        members = defaultdict(list)
        for (_, task, label), rows in self.rows_of.items():
            members[0, task, label].append(rows)
        return replace(self, rows_of={key: np.concatenate(each) for key, each in members.items()})

    def pieces(
        self, key: Key, expand: Expansion, features: int
    ) -> Iterator[tuple[np.ndarray, parts.Part, np.ndarray]]:
        """A part's rows, some at a time: a factor of their scatter, their part, their extremes."""
        every, length = self.rows_of[key], max(NUMBERS_AT_ONCE // features, 1)
        for start in range(0, len(every), length):
            some = every[start : start + length]
            rows = expand(self.X[some])
            extremes = np.array([rows.min(0), rows.max(0)], float)
            weights, copies = (None if x is None else x[some] for x in (self.weights, self.copies))
            factor, part = parts.centred(rows, weights, copies, widths(extremes))
            yield factor[: len(some) * (len(some) > 1)], part, extremes


def widths(limits: np.ndarray) -> np.ndarray:
    """Each column's range, from its (2, features) least and greatest values; 1 if constant."""
    width = limits[1] - limits[0]
    return np.where(width > 0, width, 1)
