"""The same filter on many small boxes, for boundaries too sharp for a few Fourier features.

A tiling cuts some columns at random thresholds, and hashes the box that a row falls in to one of
its slots. A row's features are one in its slot of each tiling, and zero elsewhere. Only the
covariance's diagonal is kept, so a row touches only its own slots. See Albus, "A New Approach to
Manipulator Control: The Cerebellar Model Articulation Controller", 1975.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.batching import by_platform
from jaxcl._core.containers import container
from jaxcl._core.loops import put, take
from jaxcl._core.operations import varying_like

TILINGS, SLOTS = 32, 256
FEWEST_CUTS, MOST_CUTS = 8, 24  # Coarse tilings learn soon, and fine ones learn more.
REACH = 3**0.5  # Thresholds cover a standardised uniform column.
VARIANCE = 0.5  # of a target, as a share of a new row's score's


@container
class Tilings:
    """Each is (tilings, cuts)."""

    columns: Array
    thresholds: Array
    keys: Array  # what a value above the threshold adds to the hash; zero for a cut not used

    @staticmethod
    def draw(columns: int, seed: int, dtype: jnp.dtype) -> "Tilings":
        """Random ones."""
        random, shape = np.random.RandomState(seed), (TILINGS, MOST_CUTS)
        used = np.arange(MOST_CUTS) < np.linspace(FEWEST_CUTS, MOST_CUTS, TILINGS)[:, None]
        return Tilings(
            jnp.asarray(random.randint(columns, size=shape), jnp.int32),
            jnp.asarray(random.uniform(-REACH, REACH, shape), dtype),
            jnp.asarray(random.randint(1, SLOTS, shape) * used, jnp.int32),
        )

    def slots(self, Z: Array) -> Array:
        """(..., tilings), for standardised rows."""
        hashes = jnp.where(Z[..., self.columns] > self.thresholds, self.keys, 0)
        return hashes.sum(-1, jnp.int32) % SLOTS + SLOTS * jnp.arange(TILINGS, dtype=jnp.int32)


@container
class Tiles:
    """What is known of each slot's weights."""

    weights: Array  # (slots, classes)
    variances: Array  # (slots,)

    @staticmethod
    def empty(classes: int, dtype: jnp.dtype) -> "Tiles":
        """Before any row."""
        return Tiles(jnp.zeros((TILINGS * SLOTS, classes), dtype), jnp.ones(TILINGS * SLOTS, dtype))

    def scores(self, slots: Array) -> Array:
        """(..., classes)."""
        return self.weights[slots].sum(-2)

    def follow(
        self, slots: Array, targets: Array, asked: Array, noise: ArrayLike
    ) -> tuple["Tiles", Array]:
        """As `Filter.follow`."""
        alone = len(slots) == 1

        def turn(tiles: Tiles, row: tuple[Array, Array, Array]) -> tuple[Tiles, Array]:
            return tiles._learn(row[0], row[1], noise, alone), tiles.scores(row[2])

        return lax.scan(turn, varying_like(self, self, slots, targets), (slots, targets, asked))

    def _learn(self, slots: Array, target: Array, noise: ArrayLike, alone: bool) -> "Tiles":
        learned, variances = target.sum(), self.variances[slots] + noise
        gains = learned * variances / (variances.sum() + VARIANCE * TILINGS)
        change = gains[:, None] * (target - self.scores(slots))
        return Tiles(
            _added(self.weights, slots, change, alone),
            _added(self.variances, slots, learned * noise - gains * variances, alone),
        )


def _added(table: Array, slots: Array, change: Array, alone: bool) -> Array:
    """Without a scatter, all of a single row's work can be one kernel on a CPU."""

    def scattered() -> Array:
        return table.at[slots].add(change, unique_indices=True)

    def one(tiling: Array, table: Array) -> Array:
        slot = take(slots, tiling)
        return put(table, slot, take(table, slot) + take(change, tiling))

    if not alone:
        return scattered()
    return by_platform(lambda: lax.fori_loop(0, TILINGS, one, table), scattered)
