"""The members of the mixture, each of which scores every class.

They are the filters on Fourier features, the tiles, a logistic regression on the columns, and
averages of the latest labels. None depends on the mixture, so all follow a block of rows first.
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
from jaxcl.online.columns import Columns, Opinions
from jaxcl.online.tiles import Tiles


@container
class Members:
    """All that the members have learned."""

    filters: Filter  # with an axis of filters
    tiles: Tiles
    columns: Columns

    @staticmethod
    def empty(design: Design, classes: int) -> "Members":
        """Before any row."""
        filters, width = jnp.size(design.settings.noises), 2 * len(design.amplitudes)
        dtype = design.frequencies.dtype
        covariances = jnp.tile(jnp.eye(width, dtype=dtype), (filters, 1, 1))
        return Members(
            Filter(jnp.zeros((filters, width, classes), dtype), covariances),
            Tiles.empty(classes, dtype),
            Columns.empty(design.settings, len(design.frequencies), classes, dtype),
        )

    def opinions(self, design: Design, X: Array) -> Opinions:
        """Of some rows, with nothing learned."""
        Z, weighted = jax.vmap(self.columns.read, (None, 0))(design.settings, X)
        return _joined(
            matmul(design.features(weighted), self.filters.weights),
            self.tiles.scores(design.tilings.slots(Z)),
            jax.vmap(self.columns.opinions)(Z),
        )

    def follow(
        self, design: Design, X: Array, targets: Array, asked: Array | None = None
    ) -> tuple["Members", Opinions]:
        """Learn a block of rows. Just before each, give opinions of it, or of that row of `asked`.

        A row whose one-hot target is all zeros is passed over.
        """
        settings, rows = design.settings, (X,) if asked is None else (X, asked)
        longest = self.columns.regression.coefficients.size
        columns, (read, opinions) = fused(
            Columns.follow, longest, self.columns, settings, rows, targets
        )
        slots = [design.tilings.slots(Z) for Z, _ in read]
        tiles, tiled = self.tiles.follow(slots[0], targets, slots[-1], settings.tile_noise)
        features = [design.features(weighted) for _, weighted in read]
        noises = jax.vmap(Filter.resolvable, (0, 0, None, None))(
            self.filters, settings.noises, settings.variance, self.columns.rows
        )
        filters, filtered = jax.vmap(Filter.follow, (0, 0, None, 0, 0, None))(
            self.filters, features[0], targets, features[-1], noises, settings.variance
        )
        return Members(filters, tiles, columns), _joined(filtered, tiled, opinions)


def _joined(filtered: Array, tiled: Array, others: Opinions) -> Opinions:
    scores = jnp.concatenate([filtered.swapaxes(0, 1), tiled[:, None], others.scores], 1)
    return replace(others, scores=scores)
