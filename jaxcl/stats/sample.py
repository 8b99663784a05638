"""Rows that are kept: in each cell, those with the smallest hashes.

That is a fair sample which does not depend on order, merges exactly, and goes with its cell. Equal
rows are kept once, with their number, so that a common row cannot crowd out all others.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxcl._core.codes import positions, rows_by_code
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.stats.batch import Batch
from jaxcl.stats.hashing import fingerprints

Cell = tuple[Id, Id]  # task, class


class Rows(NamedTuple):
    """One cell's different rows, by rising hash."""

    hashes: np.ndarray
    X: np.ndarray
    fold: np.ndarray
    copies: np.ndarray
    weights: np.ndarray  # of all copies together

    def take(self, index: np.ndarray | slice) -> "Rows":
        """Some of them."""
        return Rows(*(each[index] for each in self))


def _joined(pieces: Iterable[Rows]) -> Rows:
    every = Rows(*map(np.concatenate, zip(*pieces, strict=True)))
    _, first, same = np.unique(every.hashes, return_index=True, return_inverse=True)
    copies, weights = (np.bincount(same, each) for each in (every.copies, every.weights))
    return every.take(first)._replace(copies=copies.astype(np.int64), weights=weights)


def _by_cell(batch: Batch, most: int) -> dict[Cell, Rows]:
    pieces = defaultdict(list)
    for (fold, *cell), rows in batch.rows_of.items():
        hashes = fingerprints(batch.X, rows, fold)
        lucky = hashes <= np.unique(hashes)[:most][-1]
        rows, ones = rows[lucky], np.ones(lucky.sum(), np.int64)
        weights = ones if batch.weights is None else batch.weights[rows]
        pieces[tuple(cell)].append(Rows(hashes[lucky], batch.X[rows], fold * ones, ones, weights))
    return {cell: _joined(each) for cell, each in pieces.items()}


@dataclass(frozen=True)
class Sample:
    """At most `most` different rows of each cell. It never changes."""

    most: int = 0
    cells: Mapping[Cell, Rows] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """How many different rows there are."""
        return sum(len(each.X) for each in self.cells.values())

    @property
    def size(self) -> int:
        """Its bytes."""
        return sum(array.nbytes for each in self.cells.values() for array in each)

    def at_most(self, most: int) -> "Sample":
        """The sample that this smaller limit would have given."""
        if most >= self.most:
            return self
        cells = {cell: own.take(np.arange(len(own.X))[:most]) for cell, own in self.cells.items()}
        return Sample(most, cells if most else {})

    def learn(self, batch: Batch) -> "Sample":
        """The sample once these rows have come."""
        return self._with(_by_cell(batch, self.most).items()) if self.most else self

    def merge(self, other: "Sample") -> "Sample":
        """The sample of both's rows. The other's limit must be no smaller."""
        return self._with(other.cells.items()) if self.most else self

    def only(self, stays: Callable[[Cell], bool]) -> "Sample":
        """That of some cells."""
        return replace(self, cells={cell: own for cell, own in self.cells.items() if stays(cell)})

    def renamed(self, names: Mapping[Id, Id]) -> "Sample":
        """The sample with other labels, of which some may be the same."""
        return Sample(self.most)._with(
            ((task, names.get(label, label)), own) for (task, label), own in self.cells.items()
        )

    def with_columns(self, order: np.ndarray) -> "Sample":
        """The same rows with the columns rearranged."""
        cells = {cell: own._replace(X=own.X[:, order]) for cell, own in self.cells.items()}
        return replace(self, cells=cells)

    def unlearn(self, batch: Batch, left: Mapping[Cell, int]) -> "Sample":
        """The sample without some rows, given how many that leaves in each of their cells.

        No row can take a kept one's place, so its limit falls to what it can still vouch for.
        """
        cells, most = dict(self.cells), self.most
        for cell, gone in _by_cell(batch, len(batch.X)).items() if most else ():
            own = cells.pop(cell)
            gone = gone.take(gone.hashes <= own.hashes[-1]) if len(own.X) == self.most else gone
            rest = _joined([own, gone._replace(copies=-gone.copies, weights=-gone.weights)])
            weightless = np.abs(rest.weights) <= 1e-9 * gone.weights.max(initial=0)
            wrong = np.where(rest.copies == 0, ~weightless, (rest.copies < 0) | (rest.weights <= 0))
            if wrong.any():
                raise NeverLearnedError(cell)
            if left[cell]:
                cells[cell] = rest = rest.take(rest.copies > 0)
                most = most if rest.copies.sum() == left[cell] else min(most, len(rest.X))
        return Sample(self.most, cells).at_most(most)

    def as_batch(self) -> Batch:
        """All rows, in an order that depends on nothing else."""
        tasks = positions(ids.ordered({task for task, _ in self.cells}))
        cells = sorted(self.cells, key=lambda cell: (tasks[cell[0]], cell[1]))
        rows_of, start = {}, 0
        for cell in cells:
            for fold, rows in rows_by_code(self.cells[cell].fold):
                rows_of[fold, *cell] = start + rows
            start += len(self.cells[cell].X)
        every = Rows(*map(np.concatenate, zip(*map(self.cells.get, cells), strict=True)))
        return Batch(every.X, rows_of, every.weights, every.copies)

    def _with(self, more: Iterable[tuple[Cell, Rows]]) -> "Sample":
        cells = dict(self.cells)
        for cell, rows in more:
            every = _joined([cells[cell], rows]) if cell in cells else rows
            cells[cell] = every.take(np.arange(len(every.X))[: self.most])
        return replace(self, cells=cells)


class NeverLearnedError(ValueError):
    """Some rows that are to be unlearned cannot be among those of their cell."""

    def __init__(self, cell: Cell) -> None:
        task = "" if cell[0] is None else f" in task {cell[0]!r}"
        super().__init__(
            f"some rows of class {cell[1]!r}{task} were never learned, or have been unlearned. "
            "Give them with the task, groups and sample_weight that they were learned with."
        )
