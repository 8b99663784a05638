"""A Kalman filter for a linear model whose weights W take a random walk.

For a row with features f and one-hot target t, with the walk's noise q and the target's variance s,

    P += q I;   k = P f / (f' P f + s);   W += k (t - W' f)';   P -= k f' P.

All classes share the covariance P. With q = 0 this is ridge regression with the penalty s. A block
of rows gives the same result from one Cholesky factor. See Titsias and others, "Kalman Filter for
Online Classification of Non-Stationary Data", 2024.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul

# The walk is pulled toward zero just enough that no variance exceeds this. Otherwise a direction
# that no row explores, as with a constant column, would grow until its rounding swamped the others.
CEILING = 1000.0
HEADROOM = 32.0  # The smallest variance is kept at this many times the rounding error.


@container
class Filter:
    """The mean and covariance of the weights."""

    weights: Array  # (features, classes)
    covariance: Array  # (features, features)

    def safe_noise(self, noise: Array, variance: Array, rows: Array) -> Array:
        """Return `noise`, or more if after so many `rows` it would be lost in rounding.

        Without noise the smallest variance falls as `variance / rows`, and rounding would at last
        make it negative.
        """
        eps = jnp.finfo(noise.dtype).eps
        rounding = eps * lax.stop_gradient(jnp.diagonal(self.covariance)).max()
        return jnp.where((noise < rounding) & (rows * eps * HEADROOM > variance), rounding, noise)

    def follow(
        self, features: Array, targets: Array, asked: Array, noise: Array, variance: Array
    ) -> tuple["Filter", Array]:
        """Learn a block of rows in order. Just before row i is learned, score `asked[i]`.

        `features` and `asked` are (rows, features). `targets` and the scores are (rows, classes).
        A row whose target is all zeros is not learned.
        """
        learned = targets.sum(-1)
        ages = jnp.cumsum(learned)
        # In units that shrink as fast as the weights are pulled in, the walk has no pull.
        pull = noise / CEILING
        walked = CEILING * jnp.expm1(pull * ages)
        asked = asked * jnp.exp(-pull / 2 * (ages - learned))[:, None]
        features = features * (learned * jnp.exp(-pull / 2 * ages))[:, None]

        # A row's target has the same covariance with the weights at its own time and ever after.
        with_weights = matmul(features, self.covariance) + walked[:, None] * features
        identity = jnp.eye(len(ages), dtype=ages.dtype)
        among_rows = matmul(features, with_weights.T) + variance * identity
        errors = targets - matmul(features, self.weights)
        gains, errors = _whitened(among_rows, with_weights, errors)

        scores = matmul(asked, self.weights) + matmul(jnp.tril(matmul(asked, gains.T), -1), errors)
        grown = self.covariance + walked[-1] * jnp.eye(len(self.weights), dtype=ages.dtype)
        kept = jnp.exp(-pull / 2 * ages[-1])
        weights = self.weights + _summed_outer(gains, errors)
        return Filter(kept * weights, kept**2 * (grown - _summed_outer(gains, gains))), scores


# One row takes a way of its own through the next two functions. It needs no Cholesky factor and
# no product of two matrices, so that on a CPU all of its work can be one kernel.


def _whitened(covariance: Array, gains: Array, errors: Array) -> tuple[Array, Array]:
    """Multiply by the inverse Cholesky factor of a covariance, of which the lower half is given."""
    if len(covariance) == 1:
        return gains * lax.rsqrt(covariance), errors * lax.rsqrt(covariance)
    mirrored = jnp.tril(covariance) + jnp.tril(covariance, -1).T  # The derivative reads it all.
    factor = lax.linalg.cholesky(mirrored, symmetrize_input=False)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    inverse = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    return matmul(inverse, gains), matmul(inverse, errors)


def _summed_outer(a: Array, b: Array) -> Array:
    return a.T * b if len(a) == 1 else matmul(a.T, b)
