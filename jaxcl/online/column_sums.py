"""Sums of a stream's columns, by which its fill codes are told from real numbers. It is NumPy."""

from typing import Any, Self

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._core.containers import array, container
from jaxcl._core.padding import padded
from jaxcl.features import fill_codes

POWERS, LARGEST_SUM = np.arange(4.0), 1e100


@container
class ColumnSums:
    """For each column, the sums of the powers 0 to 3 of the values that are neither gaps nor codes.

    The stream's own scales cannot serve: a code that they had learned would no longer seem far.
    """

    sums: np.ndarray = array(None, 4, low=-LARGEST_SUM, high=LARGEST_SUM)  # (columns, powers)

    def extended(self, X: np.ndarray, has_gaps: bool) -> Self:
        """Return the sums with more rows, which may have more columns. NaN is left out."""
        if X.shape == (1, len(self.sums)) and not has_gaps:  # One row cannot afford many calls.
            return type(self)(self.sums + X.T**POWERS)
        X, count = X.astype(float, copy=False), np.full(X.shape[1], len(X))
        if has_gaps:
            X, count = np.nan_to_num(X), count - np.isnan(X).sum(0)
        squares = X * X
        new = np.array([count, X.sum(0), squares.sum(0), np.einsum("rc,rc->c", squares, X)]).T
        new[: len(self.sums)] += self.sums
        return type(self)(new)

    def are_gaps(self, codes: Tensor, columns: Any) -> Tensor:
        """Tell whether fill codes stand for gaps, if they are in these columns."""
        count, *sums = padded(self.sums, max(len(self.sums), np.max(columns) + 1))[columns].T
        mean, square, cube = sums / np.maximum(count, 1)
        # A smaller variance would be mostly rounding, and `is_far` heeds none that small.
        variance = np.maximum(square - mean**2, (fill_codes.LEAST_SPAN / 2 * mean) ** 2)
        lean = (cube - 3 * mean * square + 2 * mean**3) / np.where(variance > 0, variance, 1)
        return fill_codes.are_gaps(codes, mean, np.hypot(2 * variance**0.5, lean), count)
