"""A Kalman filter on many small boxes, for boundaries too sharp for a few Fourier features.

A *tiling* cuts some columns at random thresholds, and hashes the box in which a row falls to one of
its *slots*. A row's features are one for its slot in each tiling, and zero elsewhere. Only the
diagonal of the covariance is kept, so a row touches only its own slots. See Albus, "A New Approach
to Manipulator Control: The Cerebellar Model Articulation Controller", 1975.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.batching import by_platform
from jaxcl._core.containers import container
from jaxcl._core.loops import put, take
from jaxcl._core.operations import varying_like

TILINGS, SLOTS = 32, 256
FEWEST_CUTS, MOST_CUTS = 8, 24  # Coarse tilings learn sooner, and fine ones learn more.
REACH = 3**0.5  # Thresholds lie within this of zero, which covers a standardised uniform column.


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
            learned, variances = target.sum(), tiles.variances[own] + noise
            gains = learned * variances / (variances.sum() + empirical.TILE_VARIANCE * TILINGS)
            weights = add(tiles.weights, own, jnp.outer(gains, target - tiles.scores(own)))
            variances = add(tiles.variances, own, learned * noise - gains * variances)
            return Tiles(weights, variances), tiles.scores(other)

        return lax.scan(step, varying_like(self, self, slots, targets), (slots, targets, asked))


def _scatter_add(table: Array, slots: Array, change: Array) -> Array:
    return table.at[slots].add(change, unique_indices=True)


def _add_for_one_row(table: Array, slots: Array, change: Array) -> Array:
    """Use a loop on a CPU, where a scatter would stop a row's work from being one kernel."""

    def add_one(tiling: Array, table: Array) -> Array:
        slot = take(slots, tiling)
        return put(table, slot, take(table, slot) + take(change, tiling))

    def looped(table: Array, *_: Array) -> Array:
        return lax.fori_loop(0, TILINGS, add_one, table)

    return by_platform(looped, _scatter_add, table, slots, change)
