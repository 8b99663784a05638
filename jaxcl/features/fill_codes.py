"""Fill codes: numbers such as -9999, which instruments and old programs write in place of a gap.

The same numbers can be real, as a price of 9999 is. So a value is a gap only if it `is_code` and
also `is_far` from its column's other values. Both tests work on NumPy's and JAX's arrays.

>>> values = np.array([-9999.0, 9999.0, 5000.0])
>>> (is_code(values) & is_far(values, mean=3000.0, span=2000.0)).tolist()
[True, False, False]
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from jaxcl._core.arrays import Tensor, namespace
from jaxcl._core.containers import LARGEST, array, container, quick_replace
from jaxcl._core.padding import padded

Code = tuple[int, float]  # a column, and a fill code that it holds

# Each size is a code with either sign: runs of nines, and the ends of 16-bit and 32-bit integers.
_SIZES = [10**digits - 1 for digits in range(3, 10)] + [32767, 32768, 65535, 2**31 - 1, 2**31]
_SIZES += [999.9, 999.99, 9999.9, 9999.99, 99999.9, 99999.99, 999999.9]
SIZES = np.union1d(_SIZES, np.array(_SIZES, np.float32))  # They may have come as float32.
SMALLEST, CODES = float(SIZES[0]), frozenset(np.r_[SIZES, -SIZES].tolist())
NETCDF = (9.9e36, 1e37)  # netCDF's code, 9.96921e36, lies between these however it was printed.

# How many spans from the mean a code must lie. For a Gaussian column these are 24 and 5 standard
# deviations. A positive code needs more, since a price may be ten times the next lower one.
SPANS_IF_POSITIVE, SPANS_IF_NEGATIVE = 12, 2.5
LEAST_SPAN = 1 / 16  # as a share of the mean: 999 is not far from 1013, however steady that is
FEWEST_VALUES = 10  # to judge a positive code by
LARGEST_SUM, EXTREMES = 1e100, 4

NUMBERS_AT_ONCE, ROWS_AT_ONCE = 2**16, 2**10  # They fit the processor's cache.
FEW_NUMBERS = 64  # Python searches so few more quickly than NumPy does.
NO_CELLS = np.zeros((2, 0), int)
# For each pattern of a float32's first 16 bits, whether a size begins with it.
_BEGINS_A_SIZE = np.isin(np.arange(2**16), SIZES.astype(np.float32).view(np.uint32) >> 16)


def is_netcdf(values: Tensor) -> Tensor:
    """Mark netCDF's code. It is too large to be learned as a number, so it is always a gap."""
    return (values > NETCDF[0]) & (values < NETCDF[1])


def is_code(values: Tensor) -> Tensor:
    """Mark the values that are fill codes, whether or not they stand for gaps."""
    sizes = SIZES.reshape(-1, *[1] * values.ndim)  # With `isin`, an exported file is slower.
    return (abs(values)[None] == sizes).any(0) | is_netcdf(values)


def is_far(values: Tensor, mean: Tensor, span: Tensor) -> Tensor:
    """Mark the values that lie far outside their column's other values.

    Args:
        values: The values to judge. The other arguments are broadcast against them.
        mean: The mean of the column's values that are neither codes nor gaps.
        span: Their span, `sqrt(4 + skew^2)` standard deviations.
    """
    xp = namespace(values, mean, span)
    spans = xp.where(values > 0, SPANS_IF_POSITIVE, SPANS_IF_NEGATIVE)
    return abs(values - mean) > spans * xp.maximum(span, LEAST_SPAN * abs(mean))


def are_gaps(codes: Tensor, mean: np.ndarray, span: np.ndarray, count: np.ndarray) -> Tensor:
    """Mark the codes that stand for gaps: do as `is_far`, given the `count` of other values."""
    # A few values cannot show that a positive code is no price.
    xp = namespace(codes)
    if_positive = xp.where(count > FEWEST_VALUES - 0.5, span, LARGEST**0.5)
    return is_far(codes, mean, xp.where(codes > 0, if_positive, span))


def find_fill_codes(X: np.ndarray) -> np.ndarray:
    """Return the rows and columns (2, cells) of the fill codes, whatever those stand for."""
    flat, found = X.ravel("A"), []
    if len(flat) <= FEW_NUMBERS and CODES.isdisjoint(flat.tolist()):
        return NO_CELLS
    for start in range(0, len(flat), NUMBERS_AT_ONCE):
        some = flat[start : start + NUMBERS_AT_ONCE]
        if not np.einsum("i,i", some, some) < SMALLEST**2:  # This one pass clears small values.
            sizes = np.abs(some, dtype=np.float32)
            large = (sizes >= SMALLEST).nonzero()[0]
            first_bits = sizes.take(large).view(np.uint32) >> 16
            found.append(start + large[_BEGINS_A_SIZE.take(first_bits)])
    if not any(map(len, found)):
        return NO_CELLS
    cells = np.concatenate(found)
    cells = cells[is_code(flat[cells])]
    return np.array(np.unravel_index(cells, X.shape, "F" if X.flags.f_contiguous else "C"))


def codes_in(X: np.ndarray, cells: np.ndarray) -> set[Code]:
    """Return the different codes in some cells (2, cells). Decimals are rounded to float32."""
    pairs = set(zip(cells[1].tolist(), X[*cells].tolist(), strict=True))
    return {(column, float(np.float32(code)) if code % 1 else code) for column, code in pairs}


def holds(values: np.ndarray, code: float) -> np.ndarray:
    """Mark the values that are this code, as `codes_in` gave it."""
    return (values.astype(np.float32) if code % 1 else values) == np.float64(code)


def with_gaps_for(codes: Iterable[Code], X: np.ndarray) -> np.ndarray:
    """Return a copy of some rows, with NaN wherever one of these columns holds its code."""
    X = X.copy()
    for column, code in codes:
        X[holds(X[:, column], code), column] = np.nan
    return X


@container
class ColumnSums:
    """What a stream judges its codes by: each column's values that are neither gaps nor codes.

    The stream's scales cannot serve: once they had learned a code, it would no longer seem far.

    Attributes:
        sums: (columns, 4) the count of the values, and the sums of their powers 1 to 3.
        extremes: The few largest values of each column, or zeros. They are counted but not summed,
            since one wild value in the sums would make every code seem near.
    """

    sums: np.ndarray = array(None, 4, low=-LARGEST_SUM, high=LARGEST_SUM)
    extremes: np.ndarray = array("sums", EXTREMES)

    def extended(self, X: np.ndarray) -> Self:
        """Return the sums with more rows, which may have more columns. NaN is left out."""
        # For a single row, each call of NumPy costs more than Python's arithmetic does.
        row = X.tolist()[0] if X.shape == (1, len(self.sums)) else None
        if row and all(map(operator.le, map(abs, row), self._usual_sizes)):
            return quick_replace(self, sums=self.sums + [(1, x, x * x, x * x * x) for x in row])
        sums, extremes = (padded(each, X.shape[1]).copy() for each in (self.sums, self.extremes))
        for start in range(0, len(X), ROWS_AT_ONCE):
            values = np.hstack([extremes, np.ascontiguousarray(X[start:][:ROWS_AT_ONCE].T)])
            values[gaps := np.isnan(values)] = 0
            sizes = abs(values)
            for rank in range(EXTREMES):
                cells = np.arange(len(values)), sizes.argmax(1)
                extremes[:, rank], values[cells], sizes[cells] = values[cells], 0, 0
            sums += _power_sums(values, (~gaps).sum(1) - EXTREMES)
        return type(self)(sums, extremes)

    def are_gaps(self, codes: Tensor, columns: Any) -> Tensor:
        """Tell whether fill codes stand for gaps, if they are in these columns."""
        sums, extremes = self.sums[columns], self.extremes[columns]
        mean, span, count = _spread(sums[:, None] - [EXTREMES, 0, 0, 0])
        # An extreme is wild if it lies as far from the other values as a positive code must.
        wild = are_gaps(abs(extremes), np.sign(extremes) * mean, span, count) & (span > 0)
        return are_gaps(codes, *_spread(sums + _power_sums(extremes * ~wild, -wild.sum(1))))

    @functools.cached_property
    def _usual_sizes(self) -> list[float]:
        """For each column, a size up to which a value is too near the extremes to be wild."""
        return (2 * abs(self.extremes).min(1)).tolist()


NO_SUMS = ColumnSums(np.zeros((0, 4)), np.zeros((0, EXTREMES)))


def find_gaps(
    X: np.ndarray, sums: list[ColumnSums], streams: Any = 0, learned: Sequence[Any] = ()
) -> tuple[np.ndarray, list[ColumnSums]]:
    """Find the fill codes that stand for gaps, judging each row by its own stream's sums.

    Args:
        X: Some rows of one or more streams.
        sums: Each stream's sums.
        streams: Each row's position in `sums`, or one position for all.
        learned: In learning, the positions of each stream's rows. They first join its sums.

    Returns:
        The rows and columns (2, cells) of those codes, and the sums.
    """
    cells = find_fill_codes(X)
    if learned:
        others = with_gaps_for(codes_in(X, cells), X) if cells.size else X
        sums = [own.extended(others[rows]) for own, rows in zip(sums, learned, strict=True)]
    if cells.size:
        joined = ColumnSums(*map(np.vstack, ([x.sums for x in sums], [x.extremes for x in sums])))
        firsts = np.broadcast_to(streams, len(X))[cells[0]] * X.shape[1]
        cells = cells[:, joined.are_gaps(X[*cells], firsts + cells[1])]
    return cells, sums


def _power_sums(values: np.ndarray, count: np.ndarray) -> np.ndarray:
    cubes = np.einsum("cr,cr->c", squares := values * values, values)
    return np.stack([count, values.sum(1), squares.sum(1), cubes], 1)


def _spread(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the span and the count of the values that have these sums (..., 4)."""
    _, mean, square, cube = np.moveaxis(sums / np.maximum(sums[..., :1], 1), -1, 0)
    # A smaller variance would be mostly rounding, and `is_far` heeds none that small.
    variance = np.maximum(square - mean**2, (LEAST_SPAN / 2 * mean) ** 2)
    lean = (cube - 3 * mean * square + 2 * mean**3) / np.where(variance > 0, variance, 1)
    return mean, np.hypot(2 * variance**0.5, lean), sums[..., 0]
