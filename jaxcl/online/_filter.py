"""A Kalman filter for a linear model whose weights W take a random walk.

For a row with features f and one-hot target t, noise q and variance s,

    P += q I;   k = P f / (f' P f + s);   W += k (t - W' f)';   P -= k f' P.

All classes share the covariance P, and q = 0 is ridge regression with the penalty s. A block of
rows gives the same from one Cholesky factor. See Titsias and others, "Kalman Filter for Online
Classification of Non-Stationary Data", 2024.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul

# The walk is drawn toward zero just enough that no variance passes this. Otherwise directions that
# no row explores, as with constant columns, would grow until their rounding swamped the others.
CEILING = 1000.0
HEADROOM = 32.0  # times the rounding error: the least variance that is left to itself


@container
class Filter:
    """What is known of the weights."""

    weights: Array  # (features, classes)
    covariance: Array  # (features, features)

    def resolvable(self, noise: Array, variance: Array, rows: Array) -> Array:
        """The noise to use after so many rows: as asked, unless rounding would swamp it.

        With none, the least variance falls as `variance / rows`, and would at last turn negative.
        """
        eps = jnp.finfo(noise.dtype).eps
        rounding = eps * lax.stop_gradient(jnp.diagonal(self.covariance)).max()
        return jnp.where((noise < rounding) & (rows * eps * HEADROOM > variance), rounding, noise)

    def follow(
        self, features: Array, targets: Array, asked: Array, noise: Array, variance: Array
    ) -> tuple["Filter", Array]:
        """Learn a block of rows. Just before each, score the same row of `asked`.

        A row whose target is all zeros is passed over.
        """
        learned = targets.sum(-1)
        ages = jnp.cumsum(learned)
        # In units that grow as fast as the walk is drawn in, it is a plain random walk.
        pull = noise / CEILING
        walked = CEILING * jnp.expm1(pull * ages)
        asked = asked * jnp.exp(-pull / 2 * (ages - learned))[:, None]
        features = features * (learned * jnp.exp(-pull / 2 * ages))[:, None]

        # Each row's covariance with the weights, at its own time and ever after.
        shared = matmul(features, self.covariance) + walked[:, None] * features
        among = matmul(features, shared.T) + variance * jnp.eye(len(ages), dtype=ages.dtype)
        errors = targets - matmul(features, self.weights)
        gains, errors = _whitened(among, shared, errors)

        scores = matmul(asked, self.weights) + matmul(jnp.tril(matmul(asked, gains.T), -1), errors)
        grown = self.covariance + walked[-1] * jnp.eye(len(self.weights), dtype=ages.dtype)
        left = jnp.exp(-pull / 2 * ages[-1])
        weights = self.weights + _summed_outer(gains, errors)
        return Filter(left * weights, left**2 * (grown - _summed_outer(gains, gains))), scores


def _whitened(covariance: Array, gains: Array, errors: Array) -> tuple[Array, Array]:
    """Apply the inverse Cholesky factor of a covariance, of which the lower half is read."""
    if len(covariance) == 1:
        return gains * lax.rsqrt(covariance), errors * lax.rsqrt(covariance)
    mirrored = jnp.tril(covariance) + jnp.tril(covariance, -1).T  # The derivative reads it all.
    factor = lax.linalg.cholesky(mirrored, symmetrize_input=False)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    inverse = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    return matmul(inverse, gains), matmul(inverse, errors)


def _summed_outer(a: Array, b: Array) -> Array:
    return a.T * b if len(a) == 1 else matmul(a.T, b)
