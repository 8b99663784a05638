"""Sums of centred rows' outer products, in as few numbers as their form allows. NumPy only."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

MOST_FACTOR_ROWS = 256  # Past this, updating a factor costs more than the full matrix would.
ROUNDING = 2e-5  # the share of a sum that many float32 updates may have got wrong
SURELY_NOT_ROUNDING = 1e-3


def thin_limit(features: int) -> int:
    """The most rows for which a factor is kept in place of the full matrix."""
    # With very many features the matrix is so large that slower updates are the lesser evil.
    return features // 4 if features > 2048 else min(features // 2, MOST_FACTOR_ROWS)


def picked(array: np.ndarray, order: np.ndarray) -> np.ndarray:
    """These positions of the last axis, with zeros for each that is -1."""
    result = array.take(order, -1)
    result[..., order < 0] = 0
    return result


def principal_rows(factor: np.ndarray, rank: int) -> np.ndarray:
    """The matrix that combines a factor's rows into its `rank` longest orthogonal ones."""
    return np.linalg.eigh(factor @ factor.T)[1][:, ::-1][:, :rank].T


@dataclass(frozen=True)
class Scatter:
    """The sum of `factor' factor`, `full` and `diag(diagonal)`, of which any may be absent.

    A factor is always rotated, so it says no more about the rows than the matrix itself does.
    """

    factor: np.ndarray  # (rank, features)
    full: np.ndarray | None = None
    diagonal: np.ndarray | None = None

    @staticmethod
    def empty(features: int) -> "Scatter":
        """The sum of no rows."""
        return Scatter(np.zeros((0, features), np.float32))

    @property
    def dtype(self) -> np.dtype:
        """float32, or float64 for columns whose squares are too small for that."""
        return np.result_type(
            *(x for x in (self.factor, self.full, self.diagonal) if x is not None)
        )

    def __add__(self, other: "Scatter") -> "Scatter":
        def add(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
            return b if a is None else a if b is None else a + b

        factors = self.factor, other.factor
        factor = np.vstack(factors) if all(map(len, factors)) else max(factors, key=len)
        return Scatter(factor, add(self.full, other.full), add(self.diagonal, other.diagonal))

    def minus(
        self, other: "Scatter", rank: int, floor: np.ndarray, *, checked: bool
    ) -> "Scatter | None":
        """The sum of the other rows, which has at most this rank.

        If it is `checked`, it is None when no rows could give it. Earlier rounding may have come
        from sums as large as `floor` (features,), though this one has since shrunk.
        """
        had = self.variances()
        left, features, dtype = had - other.variances(), len(had), self.dtype
        if checked and (left < -SURELY_NOT_ROUNDING * (had + floor)).any():
            return None
        scale = np.sqrt(had + floor) * (left > ROUNDING * had)  # Some columns no longer vary.
        if self.diagonal is not None:
            return Scatter(self.factor, None, (left * (scale > 0)).astype(dtype))
        gain = np.divide(1, np.sqrt(had + floor), np.zeros(features), where=had + floor > 0)
        if self.full is None and other.full is None:
            both = np.vstack([self.factor, other.factor]) * gain
            basis, rows = np.linalg.qr(both.T)
            signs = np.where(np.arange(len(both)) < len(self.factor), 1, -1)
            difference = rows * signs @ rows.T
        else:
            basis, difference = None, self.matrix().astype(float)
            difference -= other.matrix()
            difference *= gain[:, None]
            difference *= gain
        tolerance = SURELY_NOT_ROUNDING + ROUNDING * features**0.5
        if basis is None and rank > thin_limit(features):
            whole = (difference * scale[:, None] * scale).astype(dtype)
            difference[np.diag_indices(features)] += tolerance
            is_sum = (
                not checked or scipy.linalg.lapack.dpotrf(difference.T, overwrite_a=True)[1] == 0
            )
            return Scatter(Scatter.empty(features).factor, whole) if is_sum else None
        values, vectors = np.linalg.eigh(difference)
        cut = max(len(values) - rank, 0)
        if checked and ((values < -tolerance).any() or (values[:cut] > tolerance).any()):
            return None
        root = (vectors[:, cut:] * np.sqrt(values[cut:].clip(0))).T
        return Scatter(((root if basis is None else root @ basis.T) * scale).astype(dtype)).exact()

    def times(self, weight: float) -> "Scatter":
        """The sum with every row's weight multiplied."""
        if weight == 1:
            return self
        full, diagonal = (None if x is None else x * weight for x in (self.full, self.diagonal))
        return Scatter(self.factor * weight**0.5, full, diagonal)

    def with_columns(self, order: np.ndarray) -> "Scatter":
        """The same sum with the columns rearranged, as by `picked`."""
        full = None if self.full is None else picked(picked(self.full, order).T, order)
        diagonal = None if self.diagonal is None else picked(self.diagonal, order)
        return Scatter(picked(self.factor, order), full, diagonal)

    def standardised(self, gain: np.ndarray) -> "Scatter":
        """The sum, in float32, with each column multiplied by its gain."""
        gain = gain.astype(float)
        full = None if self.full is None else (self.full * gain[:, None] * gain).astype(np.float32)
        diagonal = None if self.diagonal is None else (self.diagonal * gain**2).astype(np.float32)
        return Scatter((self.factor * gain).astype(np.float32), full, diagonal)

    def variances(self, columns: np.ndarray | None = None) -> np.ndarray:
        """The diagonal of the sum, or these columns of it, in float64."""
        some = slice(None) if columns is None else columns
        total = np.square(self.factor[:, some], dtype=float).sum(0)
        for each in (None if self.full is None else self.full.diagonal(), self.diagonal):
            total += 0 if each is None else each[some]
        return total

    def matrix(self) -> np.ndarray:
        """The whole sum, as a new array."""
        total = (self.factor.T @ self.factor).astype(self.dtype, copy=False)
        if self.full is not None:
            total += self.full
        if self.diagonal is not None:
            total[np.diag_indices_from(total)] += self.diagonal
        return total

    def projected(self, basis: np.ndarray) -> np.ndarray:
        """`basis' sum basis`, without forming the sum."""
        result = Scatter(self.factor @ basis).matrix()
        if self.full is not None:
            result += basis.T @ self.full @ basis
        if self.diagonal is not None:
            result += basis.T * self.diagonal @ basis
        return result

    def _triangular(self) -> "Scatter":
        return Scatter(np.asarray(np.linalg.qr(self.factor, mode="r")), None, self.diagonal)

    def exact(self) -> "Scatter":
        """The same sum, as a triangular factor if that is much smaller than the matrix."""
        rows, features = self.factor.shape
        if self.full is not None or rows > thin_limit(features):
            return Scatter(np.zeros((0, features), np.float32), self.matrix())
        return self._triangular()

    def truncated(self, rank: int, scale: np.ndarray) -> "Scatter":
        """The leading directions of the columns divided by `scale`; the rest go on the diagonal."""
        rows, features = self.factor.shape
        if self.full is None and rows <= rank:
            return self._triangular()
        variances = np.einsum("ij,ij->j", self.factor, self.factor)
        variances = variances if self.full is None else variances + self.full.diagonal()
        if rank == 0:
            factor = np.zeros((0, features), np.float32)
        elif self.full is None and rows <= thin_limit(features):
            factor = principal_rows(self.factor / scale, rank) @ self.factor
        else:
            factor = self._leading(rank, scale)
        rest = np.maximum(variances - (factor**2).sum(0), 0)
        return Scatter(factor, None, rest if self.diagonal is None else rest + self.diagonal)

    def _leading(self, rank: int, scale: np.ndarray) -> np.ndarray:
        """Subspace iteration from a fixed start, then Nystrom's factor, which never overshoots."""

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


def total(scatters: Iterable[Scatter], features: int) -> Scatter:
    """The sum of any number, whose factors are stacked once, or folded in if they are many."""
    result, waiting, rows = Scatter.empty(features), [], 0
    for scatter in scatters:
        result += Scatter(result.factor, scatter.full, scatter.diagonal)
        waiting.append(scatter.factor)
        rows += len(scatter.factor)
        if rows > 4 * max(features, MOST_FACTOR_ROWS):
            result += Scatter(result.factor, Scatter(np.vstack(waiting)).matrix())
            waiting, rows = [], 0
    waiting = [factor for factor in waiting if len(factor)] or [result.factor]
    return Scatter(
        waiting[0] if len(waiting) == 1 else np.vstack(waiting), result.full, result.diagonal
    )
