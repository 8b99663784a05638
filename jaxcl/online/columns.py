"""What is learned straight from a row's columns, one row at a time.

Two things prepare a row for the other members: the columns' `Scales` and their `Relevance`. Two
more are members themselves: a logistic regression on the standardised columns, and running
averages of the labels.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl._core.loops import put, take
from jaxcl._core.operations import matmul, select
from jaxcl.ensemble import Regression, Row
from jaxcl.features import softened
from jaxcl.online._design import Settings

MOST_ROWS = 2**30  # The count of rows stops here, short of overflow. Nothing depends on it by then.
CONSTANT_SHARE = 1e-6  # The relevance of a column that has never changed is multiplied by this.
SIZE_MEAN, SIZE_DEVIATION = 0.8, 0.6  # the mean and deviation of |z|, for a standard Gaussian z

MEMORY = 10_000  # The scales span this many rows. More would need steps too small for float32.
FARTHEST = 32  # No value is taken to lie more standard deviations from the mean than this.
MOST_PULL = 8
HELD_BACK = 2  # This many first rows count as lying on the median of themselves and the next one.
# The range starts afresh whenever the number of rows has doubled, but no sooner than the shortest
# window and no later than the longest.
SHORTEST_WINDOW, LONGEST_WINDOW = 8, 2048
TOO_WIDE = 2  # A deviation that is this many times the whole recent range is out of date.


@container
class Opinions:
    """What the members say of one row or, with a first axis, of several."""

    scores: Array  # (members, classes), each roughly a probability
    seen: Array  # (classes,) whether any row has had that class
    rows: Array  # how many rows have been learned


@container
class Scales:
    """Each column's mean and standard deviation, and the range of its recent values.

    The update is Welford's, with three guards against wild values. A value is first clipped to the
    recent range, so that a single wild one hardly counts. No value pulls the mean from further away
    than `MOST_PULL` deviations. And if the recent range is far narrower than the deviation, as
    after a wild start or a change of units, the scales start again from that range.
    """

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
        doubled = (rows >= SHORTEST_WINDOW) & (LONGEST_WINDOW % jnp.maximum(rows, 1) == 0)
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
        low, high = select(rows == HELD_BACK, (inside, inside), (low, high))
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


@container
class Relevance:
    """How much each column has lately said about the class.

    Columns that say nothing would blur the Fourier features, so they get less weight in them. The
    evidence for a column is a sum over rows: the value's offset from the column's mean, times the
    offset of the earlier rows of its class. For noise that is zero on average. Otherwise it grows
    with the variance between the classes.

    It is summed both for the value and for its absolute size (the axis of length 2), so that a
    class in the middle of a column's range counts too.
    """

    counts: Array  # (classes,) each class's rows, of which old ones count less
    class_means: Array  # (classes, 2, columns)
    mean: Array  # (2, columns)
    evidence: Array  # (columns,)

    def shares(self) -> Array:
        """Return a positive weight for each column. Only their ratios matter."""
        noise = jnp.sqrt(self.counts.sum() + 1)
        return jnp.maximum(self.evidence, 0) + 1 + empirical.LEAST_RELEVANCE * noise

    def learn(self, z: Array, target: Array, memory: Array) -> "Relevance":
        """Learn one standardised row, whose class is the one-hot `target`."""
        values = jnp.stack([z, (jnp.abs(z) - SIZE_MEAN) / SIZE_DEVIATION])
        label = target.argmax()
        count, own = take(self.counts, label), take(self.class_means, label)
        products = (values - self.mean) * (own - self.mean) * count / (count + 1)
        class_means = put(self.class_means, label, own + (values - own) / (memory * count + 1))
        mean = self.mean + (values - self.mean) / (memory * self.counts.sum() + 1)
        evidence = memory * self.evidence + products[0] + products[1]
        return Relevance(memory * self.counts + target, class_means, mean, evidence)


@container
class ColumnModels:
    """The columns' scales and relevance, the regression on them, and the averages of the labels."""

    rows: Array  # how many have been learned
    seen: Array  # (classes,)
    scales: Scales
    relevance: Relevance
    regression: Any  # the state of an `ensemble.Regression` for each class against the rest
    labels: Array  # (label memories, classes)

    def prepare(self, settings: Settings, x: Array) -> tuple[Array, Array]:
        """Return one row twice: standardised, and then also weighted by its columns' relevance."""
        x = jnp.where(jnp.isnan(x), self.scales.mean, x)
        if settings.fixed_scales:
            return x, x * len(x) ** -0.5
        z = self.scales.standardise(x, self.rows)
        varies = (self.scales.deviation > 0) | (x != self.scales.mean)
        shares = self.relevance.shares() * jnp.where(varies, 1, x.dtype.type(CONSTANT_SHARE))
        return z, z * jnp.sqrt(shares / shares.sum())

    def opinions(self, z: Array) -> Opinions:
        """Return the scores of the regression and of the averages, for one standardised row."""
        odds = matmul(self.regression.coefficients, jnp.append(1, z))  # 1 is for the intercept.
        return Opinions(jnp.vstack([jax.nn.sigmoid(odds), self.labels]), self.seen, self.rows)

    def follow(self, settings: Settings, blocks: tuple[Array, ...], targets: Array) -> Any:
        """Learn the rows of the first of `blocks` in order, and score those of the last.

        Returns the new models and, from just before each row was learned, that row of every block
        as `prepare` gives it, and the opinions.
        """

        def step(models: ColumnModels, row: Any) -> tuple[ColumnModels, Any]:
            xs, target = row
            prepared = [models.prepare(settings, x) for x in xs]
            learned = models._learn(settings, xs[0], prepared[0][0], target)
            opinions = models.opinions(prepared[-1][0])
            return select(target.sum() > 0, learned, models), (prepared, opinions)

        return lax.scan(step, self, (blocks, targets))

    def _learn(self, settings: Settings, x: Array, z: Array, target: Array) -> "ColumnModels":
        weight, target = target.sum(), jnp.sign(target)  # Only the regression heeds the weight.
        # A class's regression starts with its first row, so that spare classes change nothing.
        seen, regression = self.seen | (target > 0), Regression(settings.rate, sharpness=1.0)
        rows = Row(jnp.outer(2 * target - 1, jnp.append(1, z)), weight * seen)
        memories = settings.label_memories[:, None]
        return ColumnModels(
            jnp.minimum(self.rows + 1, MOST_ROWS),
            seen,
            self.scales.learn(x, self.rows),
            self.relevance.learn(z, target, settings.memory),
            jax.vmap(regression.step)(self.regression, rows)[0],
            memories * self.labels + (1 - memories) * target[None],
        )
