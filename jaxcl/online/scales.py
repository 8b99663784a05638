"""Each column's running mean and standard deviation, protected from a few wild values.

The update is Welford's, with three guards. A value is first clipped to the range of the recent
values, so that a single wild one hardly counts. No value pulls the mean from further away than
`MOST_PULL` deviations. And if the recent range is far narrower than the deviation, as after a wild
start or a change of units, the scales start again from that range.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import select
from jaxcl.features import softened

MEMORY = 10_000  # The averages span this many rows. More would need steps too small for float32.
FARTHEST = 32  # No value is taken to lie more standard deviations from the mean than this.
MOST_PULL = 8
HELD_BACK = 2  # This many first rows only set the range.
# The range starts afresh whenever the number of rows has doubled, but no sooner than the shortest
# window and no later than the longest.
SHORTEST_WINDOW, LONGEST_WINDOW = 8, 2048
TOO_WIDE = 2  # A deviation that is this many times the whole recent range is out of date.


@container
class Scales:
    """Each column's mean and standard deviation, and the range of its recent values."""

    mean: Array
    deviation: Array
    low: Array
    high: Array

    def standardise(self, x: Array, rows: Array) -> Array:
        """Standardise a row by the scales of so many earlier `rows`.

        The row counts in its own deviation, which keeps the result bounded when there have been
        few rows, or when a column has been constant.
        """
        offset = x - self.mean
        share = lax.rsqrt(jnp.clip(rows, 1, FARTHEST**2).astype(x.dtype))
        scale = _hypot(self.deviation, share * offset)
        return softened(jnp.where(rows > HELD_BACK, offset / jnp.where(scale > 0, scale, 1), 0))

    def learn(self, x: Array, rows: Array) -> "Scales":
        """Learn one row after so many earlier `rows`. A NaN leaves its column as it was."""
        given = ~jnp.isnan(x)
        learned = select(given, self._updated(jnp.where(given, x, self.mean), rows), self)
        doubled = (rows >= SHORTEST_WINDOW) & (rows & (rows - 1) == 0)
        window_ends = doubled | ((rows > 0) & (rows % LONGEST_WINDOW == 0))
        return select(window_ends, learned._with_new_range(x), learned)

    def _updated(self, x: Array, rows: Array) -> "Scales":
        rate = 1 / jnp.clip(rows - HELD_BACK + 1, 1, MEMORY).astype(x.dtype)
        inside = jnp.clip(x, self.low, self.high)
        reach = jnp.where(self.deviation > 0, MOST_PULL * self.deviation, jnp.inf)
        offset = jnp.clip(inside - self.mean, -reach, reach)
        deviation = jnp.sqrt(1 - rate) * _hypot(self.deviation, jnp.sqrt(rate) * offset)
        mean = jnp.where(rows > HELD_BACK, self.mean + rate * offset, inside)
        low, high = select(rows > 0, (self.low, self.high), (x, x))
        return Scales(mean, deviation, jnp.minimum(low, x), jnp.maximum(high, x))

    def _with_new_range(self, x: Array) -> "Scales":
        width = self.high - self.low
        stale = (width > 0) & (TOO_WIDE * width < self.deviation)
        mean = jnp.where(stale, self.low + width / 2, self.mean)
        last = jnp.where(jnp.isnan(x), self.low, x)
        return Scales(mean, jnp.where(stale, width / 4, self.deviation), last, last)


def _hypot(a: Array, b: Array) -> Array:
    """Return `sqrt(a^2 + b^2)` without overflow, and with a finite gradient at zero."""
    unit = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    safe = jnp.where(unit > 0, unit, 1)
    return unit * jnp.sqrt(jnp.where(unit > 0, (a / safe) ** 2 + (b / safe) ** 2, 1))
