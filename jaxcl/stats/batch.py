"""Rows on their way into a store: each is given a fold, and each part's rows are summarised.

A row's fold comes from a hash of the row, or of its group, so order and batching do not matter.
Its *fingerprint* is 24 bits of that hash of the row, followed by the 32 bits of its weight.
The hash is part of the file format: `unlearn` must find an old model's rows in their folds.

`wild_values` points out odd values while their rows are still at hand.
"""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import CELL, Part, Piece, Store, key_of, keys_by, spread_of, tallied, widths

NUMBERS_AT_ONCE = 2**23  # Bounds the memory of the features that are made from rows.
NUMBERS_IN_CACHE = 2**15
SAFE_TO_CUBE = (1e-9, 1e9)  # the ranges of columns whose cubes fit float32
# A value is hashed to float32's precision, so that its type and its last digits do not move a row.
# Far from the origin that is too coarse, and the value is hashed to this step.
COARSEST_STEP = 1 / 16
GAP = 12345.678  # A gap is hashed as this number.
CROWDED = 4  # With this many different rows for each hash, rows are hashed by all their bits.
SAMPLED_ROWS = 256  # enough to show what is usual
FEW_FEATURES = 32  # NumPy works on so few several times as fast if it goes column by column.
FEWEST_ROWS = 10  # Fewer rows cannot show what is usual.

Expansion = Callable[[np.ndarray], np.ndarray]  # from rows to their features


@container
class RowsByPart:
    """Rows, listed by the part that they belong to. A row that is not listed is passed over.

    Attributes:
        X: (rows, columns), with NaN for a gap.
        rows_of: For each part's key, the positions of its rows.
        weights: Each row's weight, or None if all are 1.
        copies: How many equal rows each one stands for, or None. Copies share the row's weight.
        prints: Each row's fingerprint, or None if none are wanted.
    """

    X: np.ndarray
    rows_of: dict[int, np.ndarray]
    weights: np.ndarray | None = None
    copies: np.ndarray | None = None
    prints: np.ndarray | None = None

    def counts(self) -> Counter[int]:
        """Count the rows of each part, by key."""
        return Counter({key: self._count(rows) for key, rows in self.rows_of.items()})

    def in_one_fold(self) -> "RowsByPart":
        """Return the same rows, listed for a store that has one fold."""
        cells = keys_by(lambda key: key & CELL, self.rows_of).items()
        rows_of = {cell: np.concatenate([self.rows_of[x] for x in keys]) for cell, keys in cells}
        return replace(self, rows_of=rows_of, prints=None)

    def pieces(
        self, expand: Expansion, features: int, flags: Mapping[int, int] | None = None
    ) -> dict[int, Iterator[Piece]]:
        """Summarise each part's rows, some at a time, and only when they are asked for.

        `flags` gives the feature that marks the gaps of each column of numbers. The value that
        `expand` puts into a gap sets no limit.
        """
        length = max(NUMBERS_AT_ONCE // features, 1)

        def pieces_of(every: np.ndarray) -> Iterator[Piece]:
            for start in range(0, len(every), length):
                some = every[start : start + length]
                # `take` is quicker, but in any other layout it would first copy all of X.
                rows = expand(self.X.take(some, 0) if self.X.flags.c_contiguous else self.X[some])
                if features <= FEW_FEATURES:
                    rows = np.asfortranarray(rows)
                extremes = np.array([rows.min(0), rows.max(0)], float)
                width = widths(extremes)
                if flags:
                    given = np.where(rows[:, [*flags.values()]], np.nan, rows[:, [*flags]])
                    extremes[:, [*flags]] = np.fmin.reduce(given), np.fmax.reduce(given)
                yield *self._summarise(rows, some, width), extremes

        return {key: pieces_of(rows) for key, rows in self.rows_of.items()}

    def _count(self, some: np.ndarray) -> int:
        return len(some) if self.copies is None else int(self.copies[some].sum())

    def _summarise(
        self, rows: np.ndarray, some: np.ndarray, width: np.ndarray
    ) -> tuple[Part, Scatter]:
        """Turn the features of `some` rows, in place, into a factor of their scatter."""
        weights = np.ones(len(some)) if self.weights is None else self.weights[some]
        count, weight, spread = self._count(some), float(weights.sum()), None
        shares = (weights / weight).astype(rows.dtype)
        # The mean is taken off in two passes, so that a large offset costs no precision.
        rough = rows[weights.argmax()].astype(float)
        rows -= rough.astype(rows.dtype)
        rest = shares @ rows
        rows -= rest
        if count > 1:
            is_safe = SAFE_TO_CUBE[0] < width.min() and width.max() < SAFE_TO_CUBE[1]
            unit, scaled = (1.0, rows) if is_safe else (width, rows / width)
            powers = scaled * scaled
            second = shares @ powers
            powers *= scaled
            spread = spread_of(second, shares @ powers, unit)
        if self.weights is not None:
            rows *= np.sqrt(weights)[:, None]
        typical = weights @ (weights if self.copies is None else weights / self.copies[some])
        prints = None if self.prints is None else tallied(self.prints[some])
        part = Part(count, weight, float(typical) / weight, rough + rest, spread, prints)
        return part, Scatter(rows) if len(rows) > 1 else Scatter.empty(len(width))


def prints_of(hashes: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the fingerprints of the rows that have these hashes and weights."""
    bits = np.asarray(1 if weights is None else weights, np.float32).view(np.uint32)
    return hashes.astype(np.int64) << 32 | bits


def list_by_part(
    used: np.ndarray, task: np.ndarray, label: np.ndarray, fold: np.ndarray, rank: np.ndarray
) -> dict[int, np.ndarray]:
    """List the `used` rows by the key of their part, with the cells in the order of their `rank`.

    The other arguments have an entry for every row. The order matters only to the low-rank form,
    which scales each column by the range that it has had so far.
    """
    codes = (rank * (fold.max() + 1) + fold)[used]
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    rows, first = used[order], used[order[starts]]
    keys = key_of(task[first], label[first], fold[first])
    return dict(zip(keys.tolist(), np.split(rows, starts[1:]), strict=True))


def hash_rows(X: np.ndarray, has_gaps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return two hashes of each row's values: one for its fingerprint, and one for its fold.

    They differ only if the batch shows that its rows differ in digits that the first leaves out.
    """
    X = np.where(np.isnan(X), GAP, X) if has_gaps else X
    rounded = X.astype(np.float32, copy=False)
    hashes = _hash_bits(rounded)
    if X is not rounded:
        if max(rounded.max(), -rounded.min()) > COARSEST_STEP * 2**23:
            hashes += 3 * _hash_bits(((X - rounded) / COARSEST_STEP).astype(np.int32))
        # Columns such as 1 + 1e-9 * x are finer still, which only a batch of rows can show.
        crowd = CROWDED * _distinct(hashes) if len(X) >= CROWDED else np.inf
        if crowd <= len(X) and crowd <= _distinct(_hash_bits(X)):
            return _shortened(hashes), _shortened(_hash_bits(X))
    hashes = _shortened(hashes)
    return hashes, hashes


def hash_groups(names: Sequence[str]) -> np.ndarray:
    """Return a hash of each group's name, for its fold."""
    return _shortened(np.array([zlib.crc32(name.encode()) for name in names], np.uint32))


def _shortened(hashes: np.ndarray) -> np.ndarray:
    """Stir 32 bits, and keep 24 of them."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        hashes = (hashes ^ (hashes >> 16)) * np.uint32(multiplier)
    return hashes >> 8


def _distinct(hashes: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))  # `np.unique` is far slower.


def _hash_bits(X: np.ndarray) -> np.ndarray:
    bits = np.ascontiguousarray(X).view(np.uint32)
    odd, length = odd_numbers(bits.shape[1]), max(NUMBERS_IN_CACHE // bits.shape[1], 1)
    chunks = (bits[start : start + length] for start in range(0, len(X), length))
    # Whole numbers have only high bits, and a product moves no bit down. So they are shifted too.
    return np.concatenate([np.einsum("ij,j->i", each ^ (each >> 16), odd) for each in chunks])


@functools.lru_cache(4)
def odd_numbers(count: int) -> np.ndarray:
    """Return fixed random odd numbers to hash with, one for each column."""
    return np.random.RandomState(0).randint(2**31, size=count).astype(np.uint32) * 2 + 1


def wild_values(
    X: np.ndarray, label: np.ndarray, store: Store
) -> tuple[dict[int, int], np.ndarray]:
    """Find the rows of a batch that hold a value far beyond all others of its column.

    Args:
        X: (rows, columns), with NaN for a gap.
        label: A number for each row's class.
        store: What was learned before. It shows what is usual if the rows are few.

    Returns:
        The first such column of each such row, and each column's usual limits (2, columns).
    """
    columns = np.asfortranarray(X) if X.shape[1] <= FEW_FEATURES else X
    extremes = np.array([np.fmin.reduce(columns), np.fmax.reduce(columns)])
    low, high = usual = _usual_limits(X, extremes, store)
    middle, width, step = (low + high) / 2, high - low, empirical.WILD_STEP
    found: dict[int, int] = {}
    for column in np.flatnonzero((width > 0) & (np.abs(extremes - middle).max(0) > step * width)):
        # A heavy tail thins out gradually. Wild values lie beyond a wide step with nothing in it.
        distances = np.abs(X[:, column] - middle[column]) / width[column]
        ladder = np.r_[1, np.sort(distances[distances > 1])]
        wild = distances > ladder[:-1][ladder[1:] > step * ladder[:-1]].min(initial=np.inf)
        # A pixel that is seldom bright is not wild for being as bright as many other pixels.
        values = X[wild, column, None]
        is_like = (values >= low - width) & (values <= high + width)
        wild[wild] = is_like[:, width > 0].mean(1) <= 0.25
        # A class of several rows that all lie far out is just unlike the others.
        rows = np.bincount(label)
        wild &= ((rows == 1) | (np.bincount(label, wild) < rows))[label]
        found = dict.fromkeys(np.flatnonzero(wild).tolist(), int(column)) | found
    return found, usual


def _usual_limits(X: np.ndarray, extremes: np.ndarray, store: Store) -> np.ndarray:
    """Return where most values lie (2, columns), or zeros if there is nothing to look for."""
    if len(X) >= FEWEST_ROWS:
        ranked = np.sort(X[:: -(-len(X) // SAMPLED_ROWS)], axis=0)  # Gaps come last.
        given = np.count_nonzero(~np.isnan(ranked), axis=0)
        # The least and the greatest value count once, unless their copies are most of the rows.
        copies = np.maximum((ranked == extremes[:, None]).sum(1) - 1, 0)
        below, above = copies * (2 * copies.sum(0) < given)
        tenth = (given - below - above) // 10
        deciles = np.array([below + tenth, given - 1 - above - tenth])
        return np.take_along_axis(ranked, deciles, 0).astype(float)
    limits = store.extremes()[:, : X.shape[1]]
    is_outside = (extremes[0] < limits[0]).any() or (extremes[1] > limits[1]).any()
    parts = list(store.parts.values())[:SAMPLED_ROWS]
    if not is_outside or sum(part.rows for part in parts) < FEWEST_ROWS:
        return np.zeros_like(limits)
    # A column that is nearly always at a limit, as a rare flag is, has shown no usual spread.
    means = np.array([part.mean[: X.shape[1]] for part in parts])
    return np.where(((means > limits[0]) & (means < limits[1])).mean(0) > 0.5, limits, 0)
