"""Running scales, which a column's units, its origin and a few wild values do not upset."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import select
from jaxcl.features import softened

MEMORY = 10_000  # rows. A longer one would take steps too small for float32.
FARTHEST = 32  # standard deviations: no value seems further off than this
MOST_PULL = 8  # standard deviations: no value moves the scales more than one this far off
HELD_BACK = 2  # The first rows only set the range, so that one wild value never counts.
# The range starts afresh as the rows double, from the first of these on, and then at the second's
# multiples. If all of it was this much narrower than the deviation, the scales start from it.
SHORTEST_WINDOW, LONGEST_WINDOW, TOO_WIDE = 8, 2048, 2


@container
class Scales:
    """Each column's mean, standard deviation, and the range of its latest values."""

    mean: Array
    deviation: Array
    low: Array
    high: Array

    @staticmethod
    def empty(columns: int, dtype: jnp.dtype) -> "Scales":
        """Before any row."""
        return Scales(*(jnp.zeros(columns, dtype) for _ in range(4)))

    def standardise(self, X: Array, rows: Array) -> Array:
        """A value counts in its own scale, so that few rows or a constant column bound it."""
        offset = X - self.mean
        share = lax.rsqrt(jnp.clip(rows, 1, FARTHEST**2).astype(X.dtype))
        scale = _hypot(self.deviation, share * offset)
        return softened(jnp.where(rows > HELD_BACK, offset / jnp.where(scale > 0, scale, 1), 0))

    def learn(self, x: Array, rows: Array) -> "Scales":
        """Welford's update after `rows` rows, with x pulled into the range. NaN is passed over."""
        given = ~jnp.isnan(x)
        learned = self._with(jnp.where(given, x, self.mean), rows)
        learned = jax.tree.map(lambda new, old: jnp.where(given, new, old), learned, self)
        doubled = (rows >= SHORTEST_WINDOW) & (rows & (rows - 1) == 0)
        ends = doubled | ((rows > 0) & (rows % LONGEST_WINDOW == 0))
        return select(ends, learned._renewed(x), learned)

    def _renewed(self, x: Array) -> "Scales":
        """What wild first rows, or old units, added would otherwise take very long to fade."""
        width = self.high - self.low
        stale = (width > 0) & (TOO_WIDE * width < self.deviation)
        mean = jnp.where(stale, self.low + width / 2, self.mean)
        last = jnp.where(jnp.isnan(x), self.low, x)
        return Scales(mean, jnp.where(stale, width / 4, self.deviation), last, last)

    def _with(self, x: Array, rows: Array) -> "Scales":
        rate = 1 / jnp.clip(rows - HELD_BACK + 1, 1, MEMORY).astype(x.dtype)
        inside = jnp.clip(x, self.low, self.high)
        reach = jnp.where(self.deviation > 0, MOST_PULL * self.deviation, jnp.inf)
        offset = jnp.clip(inside - self.mean, -reach, reach)
        deviation = jnp.sqrt(1 - rate) * _hypot(self.deviation, jnp.sqrt(rate) * offset)
        mean = jnp.where(rows > HELD_BACK, self.mean + rate * offset, inside)
        low, high = select(rows > 0, (self.low, self.high), (x, x))
        return Scales(mean, deviation, jnp.minimum(low, x), jnp.maximum(high, x))


def _hypot(a: Array, b: Array) -> Array:
    """Without overflow, and with a finite gradient at zero."""
    unit = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    safe = jnp.where(unit > 0, unit, 1)
    return unit * jnp.sqrt(jnp.where(unit > 0, (a / safe) ** 2 + (b / safe) ** 2, 1))
