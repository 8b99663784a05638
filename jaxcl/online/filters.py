"""Two Kalman filters for a linear model whose weights W take a random walk.

For a row with features f and one-hot target t, with the walk's noise q and the target's variance s,

    P += q I;   k = P f / (f' P f + s);   W += k (t - W' f)';   P -= k f' P.

All classes share the covariance P. With q = 0 this is ridge regression with the penalty s. A block
of rows gives the same result from one Cholesky factor. See Titsias and others, "Kalman Filter for
Online Classification of Non-Stationary Data", 2024.

`Filter` keeps all of P, for a few Fourier features. `Tiles` keeps only its diagonal, for many small
boxes that can follow a sharper boundary. A *tiling* cuts some columns at random thresholds, and
hashes the box in which a row falls to one of its *slots*. A row's features are one for its slot in
each tiling, and zero elsewhere, so a row touches only its own slots. See Albus, "A New Approach to
Manipulator Control: The Cerebellar Model Articulation Controller", 1975.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.batching import by_platform
from jaxcl._core.containers import container
from jaxcl._core.loops import put, take
from jaxcl._core.operations import matmul, varying_like

TILINGS, SLOTS = 32, 256
FEWEST_CUTS, MOST_CUTS = 8, 24  # Coarse tilings learn sooner, and fine ones learn more.
REACH = 3**0.5  # Thresholds lie within this of zero, which covers a standardised uniform column.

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
        A target is one-hot, times its row's weight. That divides `variance`, and 0 skips the row.
        """
        learned, roots = jnp.sign(targets.sum(-1)), jnp.sqrt(targets)
        ages = jnp.cumsum(learned)
        # In units that shrink as fast as the weights are pulled in, the walk has no pull.
        pull = noise / CEILING
        walked = CEILING * jnp.expm1(pull * ages)
        asked = asked * jnp.exp(-pull / 2 * (ages - learned))[:, None]
        features = features * (roots.sum(-1) * jnp.exp(-pull / 2 * ages))[:, None]

        # A row's target has the same covariance with the weights at its own time and ever after.
        with_weights = matmul(features, self.covariance) + walked[:, None] * features
        identity = jnp.eye(len(ages), dtype=ages.dtype)
        among_rows = matmul(features, with_weights.T) + variance * identity
        errors = roots - matmul(features, self.weights)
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
    # The last column needs no solve. With it, a block's would be just large enough for OpenBLAS to
    # wake its threads, which makes a stream twenty times as slow on a busy machine.
    inverse = lax.linalg.triangular_solve(factor, identity[:, :-1], left_side=True, lower=True)
    inverse = jnp.hstack([inverse, identity[:, -1:] / factor[-1, -1]])
    return matmul(inverse, gains), matmul(inverse, errors)


def _summed_outer(a: Array, b: Array) -> Array:
    return a.T * b if len(a) == 1 else matmul(a.T, b)


@container
class Tilings:
    """The random cuts. Every field has the shape (tilings, cuts)."""

    columns: Array  # the column that is cut
    thresholds: Array
    keys: Array  # what a value above the threshold adds to the hash; zero for an unused cut

    @staticmethod
    def draw(columns: int, seed: int, dtype: jnp.dtype) -> "Tilings":
        """Draw random cuts of this many columns."""
        random, shape = np.random.RandomState(seed), (TILINGS, MOST_CUTS)
        used = np.arange(MOST_CUTS) < np.linspace(FEWEST_CUTS, MOST_CUTS, TILINGS)[:, None]
        cut = jnp.asarray(random.randint(columns, size=shape), jnp.int32)
        thresholds = jnp.asarray(random.uniform(-REACH, REACH, shape), dtype)
        return Tilings(cut, thresholds, jnp.int32(random.randint(1, SLOTS, shape) * used))

    def slots(self, Z: Array) -> Array:
        """Return the slots (rows, tilings) of standardised rows, numbered across all tilings."""
        hashes = jnp.where(Z[:, self.columns] > self.thresholds[None], self.keys[None], 0)
        return hashes.sum(-1, jnp.int32) % SLOTS + SLOTS * jnp.arange(TILINGS, dtype="i4")[None]


@container
class Tiles:
    """The mean and variance of each slot's weights."""

    weights: Array  # (slots, classes)
    variances: Array  # (slots,)

    def scores(self, slots: Array) -> Array:
        """Return the scores (..., classes) of rows that have these slots (..., tilings)."""
        return self.weights[slots].sum(-2)

    def follow(self, slots: Array, targets: Array, asked: Array, noise: Array) -> tuple:
        """Learn a block of rows in order. Just before row i is learned, score `asked[i]`.

        Returns the new tiles, and the scores (rows, classes).
        """
        add = _add_for_one_row if len(slots) == 1 else _scatter_add

        def step(tiles: Tiles, row: tuple[Array, Array, Array]) -> tuple[Tiles, Array]:
            own, target, other = row
            weight, variances = target.sum(), tiles.variances[own] + noise
            total = weight * variances.sum() + empirical.TILE_VARIANCE * TILINGS
            gains, errors = weight * variances / total, jnp.sign(target) - tiles.scores(own)
            weights = add(tiles.weights, own, jnp.outer(gains, errors))
            variances = add(tiles.variances, own, jnp.sign(weight) * noise - gains * variances)
            return Tiles(weights, variances), tiles.scores(other)

        return lax.scan(step, varying_like(self, self, slots, targets), (slots, targets, asked))


def _scatter_add(table: Array, slots: Array, change: Array) -> Array:
    return table.at[slots].add(change, unique_indices=True, mode="promise_in_bounds")


def _add_for_one_row(table: Array, slots: Array, change: Array) -> Array:
    """Use a loop on a CPU, where a scatter would stop a row's work from being one kernel."""

    def add_one(tiling: Array, table: Array) -> Array:
        slot = take(slots, tiling)
        return put(table, slot, take(table, slot) + take(change, tiling))

    def looped(table: Array, *_: Array) -> Array:
        return lax.fori_loop(0, TILINGS, add_one, table)

    return by_platform(looped, _scatter_add, table, slots, change)
