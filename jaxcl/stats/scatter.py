"""Scatter matrices, in as few numbers as they need. This file uses only NumPy and SciPy.

A *scatter* is the sum of the outer products of centred rows: a covariance before it is divided by
the number of rows. That of a few rows is kept as a thin *factor* F, and stands for `F' F`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy

from jaxcl._core.checks import require
from jaxcl._core.containers import array, container

MOST_FACTOR_ROWS = 256  # Past this, updating a factor costs more than the full matrix would.
ROUNDING = 2e-5  # the share of a sum that many float32 updates may have got wrong
SURELY_NOT_ROUNDING = 1e-3


def thin_limit(features: int) -> int:
    """Return the most rows for which a factor is kept in place of the full matrix."""
    # With very many features the matrix is so large that slower updates are the lesser evil.
    return features // 4 if features > 2048 else min(features // 2, MOST_FACTOR_ROWS)


def picked(values: Any, order: np.ndarray) -> Any:
    """Take these positions of the last axis, with zeros for each that is -1. None stays None."""
    return None if values is None else np.where(order < 0, 0, values.take(order, -1))


def principal_rows(factor: np.ndarray, rank: int) -> np.ndarray:
    """Return the matrix that combines a factor's rows into its `rank` longest orthogonal ones."""
    return np.linalg.eigh(factor @ factor.T)[1][:, ::-1][:, :rank].T


@container
class Scatter:
    """The matrix `factor' factor + full + diag(diagonal)`, of which any term may be absent.

    A stored factor has been rotated, so it tells no more about the rows than the matrix does.
    """

    factor: np.ndarray = array(None, "features")
    full: np.ndarray | None = array("features", "features", default=None)
    diagonal: np.ndarray | None = array("features", low=0, default=None)

    def check(self) -> None:
        """Refuse a file that holds a negative variance."""
        require(self.full is None or self.full.diagonal().min() >= 0, "a variance is negative")

    @staticmethod
    def empty(features: int) -> "Scatter":
        """Return the scatter of no rows."""
        return Scatter(np.zeros((0, features), np.float32))

    @property
    def dtype(self) -> np.dtype:
        """The type of its numbers: float32, or float64 if their squares are too small for that."""
        terms = self.factor, self.full, self.diagonal
        return np.result_type(*(term for term in terms if term is not None))

    def times(self, weight: float) -> "Scatter":
        """Return the scatter with every row's weight multiplied."""
        if weight == 1:
            return self
        full, diagonal = (None if x is None else x * weight for x in (self.full, self.diagonal))
        return Scatter(self.factor * weight**0.5, full, diagonal)

    def with_columns(self, order: np.ndarray) -> "Scatter":
        """Return the scatter of these columns, with zeros where `order` is -1."""
        full = None if self.full is None else picked(picked(self.full, order).T, order)
        return Scatter(picked(self.factor, order), full, picked(self.diagonal, order))

    def standardised(self, gain: np.ndarray) -> "Scatter":
        """Return the scatter, in float32, of the columns multiplied by their gains."""
        gain = gain.astype(float)
        full = None if self.full is None else (self.full * gain[:, None] * gain).astype(np.float32)
        diagonal = None if self.diagonal is None else (self.diagonal * gain**2).astype(np.float32)
        return Scatter((self.factor * gain).astype(np.float32), full, diagonal)

    def variances(self, columns: Any = slice(None)) -> np.ndarray:
        """Return some of the matrix's diagonal, in float64."""
        result = np.square(self.factor[:, columns], dtype=float).sum(0)
        for each in (None if self.full is None else self.full.diagonal(), self.diagonal):
            result += 0 if each is None else each[columns]
        return result

    def matrix(self) -> np.ndarray:
        """Return the whole matrix, as a new array."""
        result = (self.factor.T @ self.factor).astype(self.dtype, copy=False)
        if self.full is not None:
            result += self.full
        if self.diagonal is not None:
            result[np.diag_indices_from(result)] += self.diagonal
        return result

    def projected(self, basis: np.ndarray) -> np.ndarray:
        """Return `basis' matrix basis`, without forming the matrix."""
        result = Scatter(self.factor @ basis).matrix()
        if self.full is not None:
            result += basis.T @ self.full @ basis
        if self.diagonal is not None:
            result += basis.T * self.diagonal @ basis
        return result

    def exact(self) -> "Scatter":
        """Return the same scatter as a full matrix, or as a factor if that is much smaller."""
        rows, features = self.factor.shape
        if self.full is None and rows <= thin_limit(features):
            return self._triangular()
        if rows == 0 and self.diagonal is None:
            return self
        return Scatter(Scatter.empty(features).factor, self.matrix())

    def truncated(self, rank: int, scale: np.ndarray) -> "Scatter":
        """Keep the leading directions of the columns over `scale`, and the diagonal of the rest."""
        rows, features = self.factor.shape
        if self.full is None and rows <= rank:
            return self._triangular()
        variances = np.einsum("ij,ij->j", self.factor, self.factor)
        variances = variances if self.full is None else variances + self.full.diagonal()
        if rank == 0:
            factor = Scatter.empty(features).factor
        elif self.full is None and rows <= thin_limit(features):
            factor = principal_rows(self.factor / scale, rank) @ self.factor
        else:
            factor = self._leading(rank, scale)
        rest = np.maximum(variances - (factor**2).sum(0), 0)
        return Scatter(factor, None, _add(rest, self.diagonal))

    def minus(self, other: "Scatter", rank: int, floor: np.ndarray) -> tuple["Scatter", bool]:
        """Subtract the scatter of some of the rows.

        Args:
            other: The scatter of the rows that go.
            rank: The most that the result's rank can be.
            floor: (features,) sums that were once this large may have left their rounding here.

        Returns:
            The difference, and whether any rows could have such a scatter.
        """
        had = self.variances()
        left, features, dtype = had - other.variances(), len(had), self.dtype
        possible = bool((left >= -SURELY_NOT_ROUNDING * (had + floor)).all())
        scale = np.sqrt(had + floor) * (left > ROUNDING * had)  # Some columns no longer vary.
        if self.diagonal is not None:
            return Scatter(self.factor, None, (left * (scale > 0)).astype(dtype)), possible

        gain = np.divide(1, np.sqrt(had + floor), np.zeros(features), where=had + floor > 0)
        if self.full is None and other.full is None:  # Work within the span of the two factors.
            basis, rows = np.linalg.qr((np.vstack([self.factor, other.factor]) * gain).T)
            signs = np.repeat([1, -1], [len(self.factor), len(other.factor)])
            difference = rows * signs @ rows.T
        else:
            basis, difference = None, self.matrix().astype(float)
            difference -= other.matrix()
            difference *= gain[:, None]
            difference *= gain
        tolerance = SURELY_NOT_ROUNDING + ROUNDING * features**0.5
        if basis is None and rank > thin_limit(features):
            full = (difference * scale[:, None] * scale).astype(dtype)
            difference[np.diag_indices(features)] += tolerance
            possible &= scipy.linalg.lapack.dpotrf(difference.T, overwrite_a=True)[1] == 0
            return Scatter(Scatter.empty(features).factor, full), possible
        values, vectors = np.linalg.eigh(difference)
        cut = max(len(values) - rank, 0)
        possible &= bool((values >= -tolerance).all() and (values[:cut] <= tolerance).all())
        root = (vectors[:, cut:] * np.sqrt(values[cut:].clip(0))).T
        factor = (root if basis is None else root @ basis.T) * scale
        return Scatter(factor.astype(dtype)).exact(), possible

    def _triangular(self) -> "Scatter":
        if len(self.factor) < 2:
            return self
        return Scatter(np.asarray(np.linalg.qr(self.factor, mode="r")), None, self.diagonal)

    def _leading(self, rank: int, scale: np.ndarray) -> np.ndarray:
        """Iterate on a subspace from a fixed start. Nystrom's factor then never overshoots."""

        def apply(vectors: np.ndarray) -> np.ndarray:
            vectors = vectors / scale[:, None]
            image = self.factor.T @ (self.factor @ vectors)
            return (image if self.full is None else image + self.full @ vectors) / scale[:, None]

        shape = len(scale), min(rank + 16, len(scale))
        basis = np.random.default_rng(0).standard_normal(shape, np.float32)
        for _ in range(2):
            basis = scipy.linalg.qr(apply(basis), mode="economic", check_finite=False)[0]
        image = apply(basis)
        values, vectors = np.linalg.eigh(basis.T @ image)
        real = values > 1e-6 * values[-1]
        factor = (image @ (vectors[:, real] / np.sqrt(values[real]))).T
        return principal_rows(factor, rank) @ factor * scale


def _add(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return b if a is None else a if b is None else a + b


def total(scatters: Iterable[Scatter], features: int, start: Scatter | None = None) -> Scatter:
    """Add scatters to `start`. Their factors are stacked, and multiplied out once they are long."""
    start = start or Scatter.empty(features)
    factors, rows, full, diagonal = [start.factor], len(start.factor), start.full, start.diagonal
    for scatter in scatters:
        full, diagonal = _add(full, scatter.full), _add(diagonal, scatter.diagonal)
        factors.append(scatter.factor)
        rows += len(scatter.factor)
        if rows > 4 * max(features, MOST_FACTOR_ROWS):
            full, factors, rows = Scatter(np.vstack(factors), full).matrix(), [], 0
    factors = [factor for factor in factors if len(factor)] or [Scatter.empty(features).factor]
    return Scatter(factors[0] if len(factors) == 1 else np.vstack(factors), full, diagonal)
