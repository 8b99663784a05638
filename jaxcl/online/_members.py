"""The members of the mixture, each of which gives a score to every class.

In order, they are the Kalman filters, the tiles, the logistic regression, and the averages of the
latest labels. None depends on the mixture, so all of them learn a block of rows before it is mixed.

Labels may arrive some rows late. The last label says much about the next row and little about the
fiftieth, so the mixture must then learn from members that are as far behind as they will be in
use. `LateLabels` keeps a second copy of the members for that.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.batching import fused
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.online._design import Design
from jaxcl.online._filter import Filter
from jaxcl.online.columns import ColumnModels, Opinions
from jaxcl.online.tiles import SLOTS, TILINGS, Tiles


@container
class StreamMembers:
    """All that the members have learned."""

    filters: Filter  # with a first axis of filters
    tiles: Tiles
    columns: ColumnModels

    @staticmethod
    def empty(design: Design, classes: int) -> "StreamMembers":
        """Return members that have seen no row."""
        noises, width = design.settings.noises, 2 * len(design.amplitudes)
        dtype, slots = noises.dtype, TILINGS * SLOTS
        covariances = jnp.tile(jnp.eye(width, dtype=dtype), (len(noises), 1, 1))
        filters = Filter(jnp.zeros((len(noises), width, classes), dtype), covariances)
        tiles = Tiles(jnp.zeros((slots, classes), dtype), jnp.ones(slots, dtype))
        columns = ColumnModels.empty(design.settings, len(design.frequencies), classes)
        return StreamMembers(filters, tiles, columns)

    def opinions(self, design: Design, X: Array) -> Opinions:
        """Score the rows X (rows, columns) without learning them."""
        Z, weighted = jax.vmap(self.columns.prepare, (None, 0))(design.settings, X)
        filtered = matmul(design.features(weighted), self.filters.weights)
        tiled = self.tiles.scores(design.tilings.slots(Z))
        return _joined(filtered, tiled, jax.vmap(self.columns.opinions)(Z))

    def follow(
        self, design: Design, X: Array, targets: Array, asked: Array | None = None
    ) -> tuple["StreamMembers", Opinions]:
        """Learn a block of rows in order. Just before row i is learned, score it, or `asked[i]`.

        `targets` (rows, classes) are one-hot. A row whose target is all zeros is not learned.
        """
        settings, blocks = design.settings, (X,) if asked is None else (X, asked)
        size = self.columns.regression.coefficients.size
        columns, (prepared, opinions) = fused(
            ColumnModels.follow, size, self.columns, settings, blocks, targets
        )
        slots = [design.tilings.slots(Z) for Z, _ in prepared]
        tiles, tiled = self.tiles.follow(slots[0], targets, slots[-1], settings.tile_noise)
        features = [design.features(weighted) for _, weighted in prepared]

        def follow_one(own: Filter, learned: Array, asked: Array, noise: Array) -> tuple:
            noise = own.safe_noise(noise, settings.variance, self.columns.rows)
            return own.follow(learned, targets, asked, noise, settings.variance)

        each_filter = self.filters, features[0], features[-1], settings.noises
        filters, filtered = jax.vmap(follow_one)(*each_filter)
        return StreamMembers(filters, tiles, columns), _joined(filtered, tiled, opinions)


def _joined(filtered: Array, tiled: Array, others: Opinions) -> Opinions:
    scores = jnp.concatenate([filtered.swapaxes(0, 1), tiled[:, None], others.scores], 1)
    return replace(others, scores=scores)


@container
class LateLabels:
    """The members as they were `delay` rows ago, and the rows since then, oldest first."""

    members: StreamMembers
    X: Array  # (delay, columns)
    targets: Array  # (delay, classes), all zeros where there is nothing to learn
    weights: Array  # (delay, members) the mixture's weights before each of those rows

    def follow(
        self, design: Design, X: Array, targets: Array, valid: Array
    ) -> tuple["LateLabels", Opinions]:
        """Score each new row, and then learn the old row whose label arrives with it."""
        waiting_rows, due_rows = shift(self.X, X, valid)
        waiting, due = shift(self.targets, targets, valid)
        members, opinions = self.members.follow(design, due_rows, due * valid[:, None], asked=X)
        return LateLabels(members, waiting_rows, waiting, self.weights), opinions


def shift(queue: Array, new: Array, valid: Array) -> tuple[Array, Array]:
    """Push each valid row of `new` on a queue. Return the queue, and what each row pushed out."""
    joined = jnp.concatenate([queue, new[jnp.argsort(~valid, stable=True)]])
    waiting = jax.lax.dynamic_slice_in_dim(joined, valid.sum(), len(queue))
    return waiting, joined[jnp.cumsum(valid) - valid]
