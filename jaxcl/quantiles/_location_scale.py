"""A location-scale model of the outcome: `y = centre + width * noise`.

    centre = mean forecast + weights @ features
    width  = scale * (1 + weights @ cues) * (1 + 1 / rows)

The *scale* is the running mean size of `y - centre`. Every feature is a difference in the outcome's
unit, and every cue is a ratio, so nothing depends on a series' unit or origin. Both sets of
weights come from ridge regressions that forget. They start at zero, so with few rows the model is
the mean forecast and the size of its errors. The last factor allows for a scale that few rows gave.

All levels share these few weights, so they need far fewer rows than a regression for each level.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcl._core.arrays import add_diagonal, cholesky, divide
from jaxcl._core.containers import Number, container
from jaxcl._core.operations import matmul
from jaxcl.quantiles._settings import Settings

# A feature counts as at most this many scales, so that float32 can hold the sum of its squares
# beside ordinary ones. Otherwise the first sale after many zeros would outweigh all that follow.
LARGEST_FEATURE = 100
NARROWEST = 0.3  # The width is at least this share of the scale: a linear fit can go below zero.
# If one of the first rows errs this many times less than those before it, they were wild. Chance
# does that to about three series in a thousand, which lose only those few rows.
FIRST_ROWS, WILD_START = 5, 1000
OTHER_FEATURES, DISTANCES, CUES = 6, 3, 5  # The features also hold one for each forecast.


def mean_forecast(x: Array) -> Array:
    """Return the mean of a row of forecasts. If they are equal, it is exactly that number."""
    return x[0] + (x - x[0]).mean()


def running_mean(mean: Array, new: Array, count: Array, memory: Number) -> Array:
    """Add a value to the mean of `count` others. Past `memory` values, old ones fade."""
    return mean + (new - mean) / jnp.minimum(count + 1, memory)


def _excess(size: Array, usual: Array, most: Number) -> Array:
    """Return `size / usual - 1`, but less than `most`, and zero if both are zero."""
    return divide(size - usual, jnp.maximum(usual, size / most))


@container
class Ridge:
    """A ridge regression that is solved again after each row, and in which old rows fade."""

    weights: Array
    gram: Array  # the faded sum of the rows' outer products

    def learn(
        self, row: Array, miss: Array, weight: Number, memory: Number, penalty: Number
    ) -> "Ridge":
        """Add a row. `miss` is its `weight` times the error that the present fit makes on it."""
        gram = self.gram - self.gram / memory + weight * jnp.outer(row, row)
        # Solving for the change, and not for the weights, makes the factor's rounding harmless.
        pull = row * miss - penalty / memory * self.weights
        factor = cholesky(add_diagonal(gram, penalty))
        return Ridge(self.weights + jax.scipy.linalg.cho_solve((factor, True), pull), gram)


@container
class Estimate:
    """The centre and the width of one row, and the numbers from which they came."""

    mean: Array  # of the forecasts
    centre: Array
    width: Array
    scale: Array
    features: Array
    distances: Array  # of the centre from the latest outcomes, and among the forecasts
    cues: Array  # by how much each distance exceeds its usual size, the centre's height, and a one


@container
class LocationScale:
    """What the model has learned of one series."""

    rows: Array
    centres: Ridge  # with a first axis of two: a quick and a slow one, which are averaged
    widths: Ridge
    last: Array  # (2,) the last outcome, and the mean forecast's error for it
    lately: Array  # (2,) the running means of those
    scale: Array
    peak: Array  # the largest recent error, fading
    usual_distances: Array

    @classmethod
    def empty(cls, forecasts: int, dtype: DTypeLike) -> "LocationScale":
        """Return the model of a series that has had no rows."""
        zeros, n = partial(jnp.zeros, dtype=dtype), forecasts + OTHER_FEATURES
        ridges = Ridge(zeros((2, n)), zeros((2, n, n))), Ridge(zeros(CUES), zeros((CUES, CUES)))
        return cls(jnp.int32(0), *ridges, *map(zeros, [2, 2, (), (), DISTANCES]))

    def reach(self, settings: Settings) -> Array:
        """Return the size of the largest error that is believed in full."""
        return jnp.maximum(settings.outlier * self.scale, self.peak)

    def belief(self, settings: Settings, error: Array) -> Array:
        """Return the share of an error that is believed: all of it, if there was none before."""
        reach, size = self.reach(settings), jnp.abs(error)
        return jnp.where((size > reach) & (reach > 0), divide(reach, size), 1)

    def began_wildly(self, error: Array) -> Array:
        """Tell whether the mean forecast's error shows that the first, untrimmed ones were wild."""
        return (self.rows < FIRST_ROWS) & (error != 0) & (jnp.abs(error) < self.scale / WILD_START)

    def estimate(self, settings: Settings, x: Array) -> Estimate:
        """Find the centre and the width for one row of forecasts."""
        mean, started = mean_forecast(x), self.rows > 0
        disagreement = jnp.abs(x - mean).mean()
        scale = jnp.where(self.scale > 0, self.scale, disagreement)

        outcomes, errors = jnp.stack([self.last, self.lately], 1)
        outcomes = started * (outcomes - mean)
        # The scale serves as an intercept, and the absolute value lets the fit bend.
        others = scale[None], errors, outcomes, jnp.abs(outcomes[1:])
        features = jnp.concatenate([x - mean, *others])
        shift = matmul(self.centres.weights.mean(0), features)

        heights = started * (shift - outcomes)  # of the centre above the latest outcomes
        distances, usual = jnp.append(jnp.abs(heights), disagreement), self.usual_distances
        # The height keeps its sign, since a series errs more in its high season, and as it grows.
        height = divide(heights[1], jnp.maximum(usual[1], distances[1] / settings.outlier))
        cues = jnp.append(_excess(distances, usual, settings.outlier), jnp.stack([height, 1]))
        cues *= started
        factor = jnp.maximum(1 + matmul(self.widths.weights, cues), NARROWEST)
        width = scale * factor * (1 + 1 / jnp.maximum(self.rows, 1).astype(x.dtype))
        return Estimate(mean, mean + shift, width, scale, features, distances, cues)

    def learn(self, settings: Settings, said: Estimate, y: Array) -> "LocationScale":
        """Learn a row's outcome. With a delay, an earlier model than this one made `said`."""
        mean, error = said.mean, y - said.centre
        unit = jnp.maximum(said.scale, jnp.abs(said.features).max() / LARGEST_FEATURE)

        def learn_centre(ridge: Ridge, memory: Array) -> Ridge:
            # Huber's weights: a miss beyond the scale counts by its size, and not by its square.
            miss = y - mean - matmul(ridge.weights, said.features)
            larger = jnp.maximum(unit, jnp.abs(miss))
            row = divide(said.features, unit)
            weight = divide(unit, larger)
            return ridge.learn(row, divide(miss, larger), weight, memory, settings.centre_penalty)

        memories = jnp.stack([settings.memory, settings.long_memory])
        centres = jax.vmap(learn_centre)(self.centres, memories)
        miss = _excess(jnp.abs(error), said.scale, settings.outlier)
        miss -= matmul(self.widths.weights, said.cues)
        widths = self.widths.learn(said.cues, miss, 1, settings.long_memory, settings.width_penalty)

        # After an outlier, either the outcome or the forecasts were wild. Neither may linger.
        belief, reach = self.belief(settings, error), self.reach(settings)
        near = jnp.stack([said.centre, self.last[0]])
        trimmed = jnp.clip(y, near.min() - reach, near.max() + reach), self.lately[1]
        last = jnp.where(belief < 1, jnp.stack(trimmed), jnp.stack([y, y - mean]))
        return LocationScale(
            self.rows + 1,
            centres,
            widths,
            last,
            running_mean(self.lately, last, self.rows, settings.short_memory),
            running_mean(self.scale, belief * jnp.abs(error), self.rows, settings.memory),
            jnp.maximum(jnp.abs(error), self.peak - self.peak / settings.memory),
            running_mean(self.usual_distances, belief * said.distances, self.rows, settings.memory),
        )
