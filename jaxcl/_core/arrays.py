"""Operations that work on both NumPy and JAX arrays, so that a formula is written only once.

Compiling takes seconds, where a small model's arithmetic takes milliseconds. So the estimators run
the rules on NumPy arrays, and the public functions trace the same code with JAX. Write such code
with `xp = namespace(...)`, and use the functions here for what the two libraries spell differently.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use, so a saved model answers without them.

from jaxcl._core import codes, operations
from jaxcl._core.hosting import in_parallel, one_blas_thread

Tensor = Any  # a NumPy or a JAX array

JITTER_TRIES = 6  # A Cholesky factor that fails is tried again with ten times the jitter.
# SciPy's factors and solves keep other threads waiting for Python's lock, and `@` does not. So
# SciPy gets only blocks of this size on the diagonal, and the rest is done by products.
BLOCK = 128
LARGE_PRODUCT = 2**27  # multiplications. Fewer would not repay starting threads.


def namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of these is a JAX array, and otherwise `numpy`."""
    for array in arrays:
        # `isinstance` is slow for JAX's class, so the usual case is ruled out first.
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the matrix product, in full precision on every device."""
    return a @ b if namespace(a, b) is np else operations.matmul(a, b)


def large_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiply two NumPy matrices. If they are large, threads share the rows of `a`."""
    if a.size * b.shape[1] < LARGE_PRODUCT:
        return a @ b
    pieces = np.array_split(a, -(-len(a) // (2 * BLOCK)))
    return np.vstack(in_parallel(lambda rows: rows @ b, pieces, alone=0))


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Return `a / b` where b is positive, and zero elsewhere. Its gradient is finite."""
    if namespace(a, b) is np:
        return np.where(b > 0, a / np.where(b > 0, b, 1), 0)
    dtype = jnp.result_type(a, b, 0.0)
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    return jnp.where(b > 0, _quotient(a, jnp.where(b > 0, b, 1)), 0)


_quotient = jax.custom_jvp(jnp.true_divide)


@_quotient.defjvp
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Avoid JAX's own rule, whose `1 / b^2` overflows for weights that have long decayed."""
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def rounded(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Round each value to the power of two that is nearest to its step. Zero rounds nothing."""
    powers = 2 ** np.log2(np.where(steps > 0, steps, 1)).round()
    return np.where(steps > 0, (values / powers).round() * powers, values)


def segment_sum(values: Tensor, segment: Tensor, segments: int) -> Tensor:
    """Sum the rows of `values` by their `segment` numbers, which are below `segments`."""
    if namespace(values, segment) is jnp:
        return jax.ops.segment_sum(values, segment, segments)
    if values.ndim == 1:
        return np.bincount(segment, values, segments).astype(values.dtype)
    return _reduce_segments(np.add, values, segment, segments, 0)


def segment_logsumexp(values: Tensor, segment: Tensor, segments: int) -> Tensor:
    """Return `logsumexp` of the rows in each segment. Every segment must have a row."""
    xp = namespace(values, segment)
    peaks: Tensor
    if xp is jnp:
        peaks = jax.lax.stop_gradient(jax.ops.segment_max(values, segment, segments))
    else:
        peaks = _reduce_segments(np.maximum, values, segment, segments, -np.inf)
    # Terms this small add nothing, and would be slow subnormal numbers.
    terms = xp.exp(xp.maximum(values - peaks[segment], -60))
    return peaks + xp.log(xp.maximum(segment_sum(terms, segment, segments), 0.5))


def _reduce_segments(
    operation: np.ufunc, values: np.ndarray, segment: np.ndarray, segments: int, empty: float
) -> np.ndarray:
    """Loop over the segments, since NumPy's `at` and `reduceat` are slow along a first axis."""
    result = np.full((segments, *values.shape[1:]), empty, values.dtype)
    for number, rows in codes.rows_by_code(segment):
        result[number] = operation.reduce(values[rows])
    return result


def diagonal(matrices: Tensor) -> Tensor:
    """Return the diagonals of matrices (..., n, n)."""
    return matrices.diagonal(0, -2, -1)


def add_diagonal(matrices: Tensor, values: Tensor) -> Tensor:
    """Return matrices (..., n, n) with `values` (..., n) added to their diagonals."""
    index = np.arange(matrices.shape[-1])
    if namespace(matrices, values) is jnp:
        return jnp.asarray(matrices).at[..., index, index].add(values)
    result = matrices.copy()
    result[..., index, index] += values
    return result


def cholesky(covariances: Tensor) -> Tensor:
    """Return the lower Cholesky factors of covariances (..., n, n), which may be singular.

    Rounding leaves a singular covariance slightly indefinite, by about `eps * sqrt(n)` of its
    diagonal, so a little more than that is added. Columns that are nearly always at one value round
    alike and need more, so a factor that fails is tried again. A variance of zero is taken as one.
    """
    xp, variances = namespace(covariances), diagonal(covariances)
    share = 4 * float(np.finfo(covariances.dtype).eps) * covariances.shape[-1] ** 0.5
    jitter = xp.where(variances > 0, share * variances, 1)
    if xp is jnp:
        return _retried_cholesky(add_diagonal(covariances, jitter), jitter)
    if covariances.ndim > 2:
        return np.stack([cholesky(each) for each in covariances])
    for power in range(JITTER_TRIES):
        factor = add_diagonal(covariances, jitter * 10**power)
        if _factorise_in_place(factor):
            return factor
    return factor * np.nan


@one_blas_thread  # This may be what loads SciPy's BLAS, after an outer call set the limit.
def _factorise_in_place(matrix: np.ndarray) -> bool:
    """Turn a symmetric matrix into its lower Cholesky factor. Return whether it has one."""
    factorise = scipy.linalg.get_lapack_funcs("potrf", [matrix])
    solve = scipy.linalg.get_blas_funcs("trsm", [matrix])
    for start in range(0, len(matrix), BLOCK):
        block, below = slice(start, start + BLOCK), slice(start + BLOCK, None)
        left = matrix[start:, block] - large_matmul(matrix[start:, :start], matrix[block, :start].T)
        corner, failed = factorise(left[:BLOCK].T, lower=True)
        if failed:
            return False
        matrix[block, block], matrix[block, below] = corner, 0
        matrix[below, block] = solve(1, corner, left[BLOCK:].T, lower=True, overwrite_b=True).T
    return True


@jax.custom_jvp
def _retried_cholesky(matrices: jax.Array, jitter: jax.Array) -> jax.Array:
    """Factorise matrices that hold the `jitter` once. Give those that fail ten times as much."""

    def attempt(state: tuple) -> tuple:
        power, factors = state
        again = jnp.linalg.cholesky(add_diagonal(matrices, jitter * (10**power - 1)))
        return power + 1, jnp.where(jnp.isnan(factors[..., -1:, -1:]), again, factors)

    def any_failed(state: tuple) -> jax.Array:
        return (state[0] < JITTER_TRIES) & jnp.isnan(state[1][..., -1, -1]).any()

    return jax.lax.while_loop(any_failed, attempt, (0, matrices * jnp.nan))[1]


@_retried_cholesky.defjvp
def _retried_cholesky_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Apply the usual derivative to the factors that were found, since a loop has no gradient."""
    factors, change = _retried_cholesky(*primals), (tangents[0] + tangents[0].mT) / 2
    solve = functools.partial(jax.lax.linalg.triangular_solve, factors, lower=True)
    whitened = solve(solve(change, transpose_a=True), left_side=True)
    return factors, operations.matmul(factors, (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2)


def solve_lower(factor: Tensor, rows: Tensor, *, transposed: bool = False) -> Tensor:
    """Multiply each row (..., n) by the inverse of a lower factor (n, n), or of its transpose."""
    flat = rows.reshape(-1, rows.shape[-1])
    if namespace(factor, rows) is jnp:
        columns = jax.scipy.linalg.solve_triangular(factor, flat.T, int(transposed), lower=True)
        return columns.T.reshape(rows.shape)
    solved = flat.astype(np.result_type(factor, rows))
    solve, starts = scipy.linalg.get_blas_funcs("trsm", [solved]), range(0, len(factor), BLOCK)
    for start in reversed(starts) if transposed else starts:
        block = slice(start, start + BLOCK)
        done, left = slice(start + BLOCK, None) if transposed else slice(start), solved[:, block]
        if solved[:, done].size:
            left = left - solved[:, done] @ (factor if transposed else factor.T)[done, block]
        corner = factor[block, block]
        solved[:, block] = solve(1, corner, left.T, lower=1, trans_a=transposed, overwrite_b=1).T
    return solved.reshape(rows.shape)


def invert_lower(factors: Tensor) -> Tensor:
    """Return the inverses of lower triangular factors (count, n, n)."""
    size, dtype = factors.shape[-1], factors.dtype
    if namespace(factors) is jnp:
        return jax.vmap(lambda factor: solve_lower(factor, jnp.eye(size, dtype=dtype)).T)(factors)
    inverses = np.zeros(factors.shape, dtype)

    def fill(start: int) -> None:
        identity = np.eye(min(BLOCK, size - start), size - start, dtype=dtype)
        for inverse, factor in zip(inverses, factors[:, start:, start:], strict=True):
            inverse[start:, start : start + BLOCK] = solve_lower(factor, identity).T

    in_parallel(fill, range(0, size, BLOCK), size, alone=0)
    return inverses


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return rising eigenvalues and their vectors. The gradient is finite even if values repeat."""
    return _eigh(matrices) if namespace(matrices) is jnp else np.linalg.eigh(matrices)


@jax.custom_jvp
def _eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrices)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Leave out rotations within the space of a repeated eigenvalue, on which no rule depends.

    The usual derivative divides by the gaps between eigenvalues, and constant columns, repeated
    columns and cells of few rows all give gaps of zero. A gap counts as zero when it is so small
    that dividing by it would mostly magnify rounding.
    """
    values, vectors = _eigh(*primals)
    symmetric = (tangents[0] + tangents[0].mT) / 2
    change = operations.matmul(vectors.mT, operations.matmul(symmetric, vectors))
    gaps = values[..., None, :] - values[..., None]
    least = jnp.finfo(values.dtype).eps ** (2 / 3) * jnp.abs(values).max(-1)[..., None, None]
    apart = jnp.abs(gaps) > least
    turn = jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0) * change
    return (values, vectors), (diagonal(change), operations.matmul(vectors, turn))
