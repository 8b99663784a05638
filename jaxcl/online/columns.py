"""The members that are small enough to step row by row, and what prepares a row for the rest."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select
from jaxcl.ensemble import Regression, Row
from jaxcl.online._relevance import Relevance
from jaxcl.online._settings import Settings
from jaxcl.online.scales import Scales

MOST_ROWS = 2**30  # The count stops here, short of overflow. Nothing depends on it by then.
CONSTANT_SHARE = 1e-6  # of the kernel, for a column that has never changed


@container
class Opinions:
    """What the members say of a row or, with a leading axis, of several."""

    scores: Array  # (members, classes), each near a probability
    seen: Array  # (classes,) whether any row has had that class
    rows: Array  # how many have been learned


@container
class Columns:
    """The columns' scales and relevance, a regression on them, and the latest labels."""

    rows: Array
    seen: Array
    scales: Scales
    relevance: Relevance
    regression: Any  # with an axis of classes, each against the rest
    labels: Array  # (memories, classes)

    @staticmethod
    def empty(settings: Settings, columns: int, classes: int, dtype: jnp.dtype) -> "Columns":
        """Before any row."""
        return Columns(
            jnp.zeros((), jnp.int32),
            jnp.zeros(classes, bool),
            Scales.empty(columns, dtype),
            Relevance.empty(columns, classes, dtype),
            jax.vmap(Regression().init)(jnp.zeros((classes, 1 + columns), dtype)),
            jnp.zeros((jnp.size(settings.label_memories), classes), dtype),
        )

    def read(self, settings: Settings, x: Array) -> tuple[Array, Array]:
        """A row standardised; and that, weighted by its columns' shares of the kernel."""
        x = jnp.where(jnp.isnan(x), self.scales.mean, x)
        if settings.fixed_scales:
            return x, x * len(x) ** -0.5
        z = self.scales.standardise(x, self.rows)
        live = (self.scales.deviation > 0) | (x != self.scales.mean)
        shares = self.relevance.shares() * jnp.where(live, 1, x.dtype.type(CONSTANT_SHARE))
        return z, z * jnp.sqrt(shares / shares.sum())

    def opinions(self, z: Array) -> Opinions:
        """Of a standardised row."""
        odds = matmul(Regression().weights(self.regression), _with_one(z))
        return Opinions(jnp.vstack([jax.nn.sigmoid(odds), self.labels]), self.seen, self.rows)

    def follow(self, settings: Settings, rows: tuple[Array, ...], targets: Array) -> Any:
        """Learn the first block of `rows`. Before each row, read all, and score the last."""

        def turn(columns: Columns, row: tuple[tuple[Array, ...], Array]) -> tuple[Columns, Any]:
            xs, target = row
            read = [columns.read(settings, x) for x in xs]
            learned = columns._learn(settings, xs[0], read[0][0], target)
            return select(target.sum() > 0, learned, columns), (read, columns.opinions(read[-1][0]))

        return lax.scan(turn, self, (rows, targets))

    def _learn(self, settings: Settings, x: Array, z: Array, target: Array) -> "Columns":
        # A class's regression starts with its first row, so that spare classes change nothing.
        seen, regression = self.seen | (target > 0), Regression(settings.rate, sharpness=1.0)
        rows = Row((2 * target - 1)[:, None] * _with_one(z), seen.astype(z.dtype))
        memories = jnp.reshape(settings.label_memories, (-1, 1))
        return Columns(
            jnp.minimum(self.rows + 1, MOST_ROWS),
            seen,
            self.scales.learn(x, self.rows),
            self.relevance.learn(z, target, jnp.asarray(settings.memory)),
            jax.vmap(regression.step)(self.regression, rows)[0],
            memories * self.labels + (1 - memories) * target,
        )


def _with_one(z: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, z.dtype), z])
