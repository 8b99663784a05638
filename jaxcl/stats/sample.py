"""A sample of real rows: in each cell, the rows with the smallest fingerprints.

That is a fair sample which does not depend on order, merges exactly, and goes when its cell does.
Equal rows are kept once, with their number, so that a common row cannot crowd out all others.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from jaxcl._core.checks import whole
from jaxcl._core.codes import rows_by_code
from jaxcl._core.containers import LARGEST, array, checked, container
from jaxcl.features.fill_codes import Code, with_gaps_for
from jaxcl.stats.batch import RowsByPart, odd_numbers
from jaxcl.stats.editing import NeverLearnedError
from jaxcl.stats.store import CELL, FOLD, Store, key_of, label_of, task_of


@container
class CellRows:
    """One cell's different rows, by rising fingerprint. A row's weight includes its copies'."""

    hashes: np.ndarray = array(None, kind="u", low=0)
    X: np.ndarray = array("hashes", "width", gaps=True)
    fold: np.ndarray = array("hashes", kind="i", low=0)
    copies: np.ndarray = array("hashes", kind="i", low=1)
    weights: np.ndarray = array("hashes", low=1 / LARGEST)

    def take(self, index: np.ndarray) -> "CellRows":
        """Return a copy of some of the rows."""
        return CellRows(*(each[index] for each in vars(self).values()))


@container
class Sample:
    """At most `most` different rows of each cell, by the cell's key."""

    most: int = checked(whole(0))
    cells: dict[int, CellRows]

    @property
    def rows(self) -> int:
        """The number of different rows."""
        return sum(len(each.X) for each in self.cells.values())

    @property
    def size(self) -> int:
        """The number of bytes."""
        return sum(each.nbytes for rows in self.cells.values() for each in vars(rows).values())

    def plus(self, more: Iterable[tuple[int, CellRows]]) -> "Sample":
        """Return the sample with more rows of some cells."""
        cells = dict(self.cells)
        for cell, rows in more if self.most else ():
            both = _united([cells[cell], rows]) if cell in cells else rows
            cells[cell] = both if len(both.X) <= self.most else both.take(np.arange(self.most))
        return replace(self, cells=cells)

    def learn(self, batch: RowsByPart) -> "Sample":
        """Return the sample once these rows have come."""
        return self.plus(_by_cell(batch, self.most).items())

    def unlearn(self, batch: RowsByPart, rest: Store) -> "Sample":
        """Return the sample without some rows, given the store of the `rest`.

        The rows that would have been kept in their place are gone, so the limit may fall.
        """
        if not self.most:
            return self
        cells, most = dict(self.cells), self.most
        for cell, gone in _by_cell(batch, len(batch.X)).items():
            own = cells.pop(cell)
            gone = gone.take(gone.hashes <= own.hashes[-1]) if len(own.X) == self.most else gone
            left = _united([own, replace(gone, copies=-gone.copies, weights=-gone.weights)])
            weightless = np.abs(left.weights) <= 1e-9 * gone.weights.max(initial=0)
            sound = np.where(left.copies == 0, weightless, (left.copies > 0) & (left.weights > 0))
            if not sound.all():
                raise NeverLearnedError(cell)
            parts = (rest.parts.get(cell | fold) for fold in range(rest.folds))
            if rows := sum(part.rows for part in parts if part):
                cells[cell] = left = left.take(left.copies > 0)
                most = most if left.copies.sum() == rows else min(most, len(left.X))
        return Sample(most, {}).plus(cells.items())

    def renumbered(self, tasks: np.ndarray, classes: np.ndarray) -> "Sample":
        """Give each task and class a new number, as `Store.renumbered` does."""
        old = np.fromiter(self.cells, np.int64)
        new = key_of(tasks[task_of(old)], classes[label_of(old)], 0).tolist()
        pairs = zip(new, self.cells.values(), strict=True)
        return Sample(self.most, {}).plus((cell, rows) for cell, rows in pairs if cell >= 0)

    def with_columns(self, order: np.ndarray) -> "Sample":
        """Return the rows with their columns in this order, which may run on past the last."""
        cells = {key: replace(x, X=x.X[:, order[: x.X.shape[1]]]) for key, x in self.cells.items()}
        return replace(self, cells=cells)

    def with_gaps(self, codes: Collection[Code]) -> "Sample":
        """Return the rows with gaps in place of these columns' fill codes."""
        if not (codes and self.cells):
            return self
        batch = self.as_batch()
        return Sample(self.most, {}).learn(replace(batch, X=with_gaps_for(codes, batch.X)))

    def as_batch(self) -> RowsByPart:
        """Return all rows, in an order that does not depend on how they came."""
        cells = sorted(self.cells)
        every = _stacked([self.cells[cell] for cell in cells])
        keys = np.concatenate([cell | self.cells[cell].fold for cell in cells])
        return RowsByPart(every.X, dict(rows_by_code(keys)), every.weights, every.copies)


def _stacked(pieces: list[CellRows]) -> CellRows:
    return CellRows(*map(np.concatenate, zip(*(vars(x).values() for x in pieces), strict=True)))


def _united(pieces: list[CellRows]) -> CellRows:
    """Sort rows by fingerprint, and add up the copies and the weights of equal ones."""
    every = _stacked(pieces)
    _, first, same = np.unique(every.hashes, return_index=True, return_inverse=True)
    copies, weights = np.bincount(same, every.copies), np.bincount(same, every.weights)
    return replace(every.take(first), copies=copies.astype(np.int64), weights=weights)


def _by_cell(batch: RowsByPart, most: int) -> dict[int, CellRows]:
    """Return those of a batch's rows that may be among the first `most` of their cell."""
    pieces: dict[int, list[CellRows]] = {}
    for key, rows in batch.rows_of.items():
        hashes = fingerprints(batch.X, rows, key & FOLD)
        chosen = hashes <= np.unique(hashes)[:most][-1]
        rows, ones = rows[chosen], np.ones(chosen.sum(), np.int64)
        weights = ones if batch.weights is None else batch.weights[rows]
        copies = ones if batch.copies is None else batch.copies[rows]
        own = CellRows(hashes[chosen], batch.X[rows], (key & FOLD) * ones, copies, weights)
        pieces.setdefault(key & CELL, []).append(own)
    return {cell: _united(each) for cell, each in pieces.items()}


def fingerprints(X: np.ndarray, rows: np.ndarray, fold: int) -> np.ndarray:
    """Return 64 bits for each of some rows of one fold. They are part of the file format."""
    salts = odd_numbers(X.shape[1]).astype(np.uint64) + np.uint64(fold)
    chunks = (X[rows[start : start + 256]] for start in range(0, len(rows), 256))
    # Adding zero turns -0.0 into 0.0.
    bits = ((each.astype(float, order="C") + 0.0).view(np.uint64) for each in chunks)
    return np.concatenate([_mixed(_mixed(each + salts).sum(1)) for each in bits])


def _mixed(bits: np.ndarray) -> np.ndarray:
    """Apply the last step of the generator SplitMix64."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * np.uint64(multiplier)
    return bits ^ (bits >> 31)
