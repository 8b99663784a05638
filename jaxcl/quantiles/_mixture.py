"""The default forecaster, which mixes a location-scale model with a rolling quantile regression.

    quantile = model + share * (regression - model) + width * correction

The model's noise is logistic. The regression needs more rows, but assumes no shape, so it takes
over for outcomes such as counts with many zeros. At each level, its share follows the two members'
pinball losses. The correction rises at each outcome above the quantile and falls at each one below,
as in adaptive conformal inference, and so settles where the level has its promised coverage.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcl._core.arrays import divide
from jaxcl._core.containers import container
from jaxcl._core.operations import select
from jaxcl.quantiles._location_scale import Estimate, LocationScale, running_mean
from jaxcl.quantiles._settings import Settings
from jaxcl.quantiles.scores import pinball

AUTO_WINDOW = 56  # The default's regression has eight weeks of days, as is usual for prices.
MOST_FORECASTS = 8  # That window cannot fit more, so the regression then has only their mean.
ROWS_TO_FIT = 3  # With fewer rows for each variable, the regression has no share in the mixture.
LOGISTIC_SIZE = math.log(4)  # the mean absolute value of the standard logistic distribution
# At equal losses the odds are two to one on the model, which estimates fewer numbers.
FIRST_LOG_ODDS = -math.log(2)


def noise_quantiles(levels: Array) -> Array:
    """Return the quantiles of logistic noise whose mean absolute value is one."""
    return jax.scipy.special.logit(levels) / LOGISTIC_SIZE


@container
class Opinions:
    """What the mixture said of one row, and what its members said."""

    quantiles: Array
    members: Array  # (2, levels) the quantiles of the model and of the regression
    readiness: Array  # from zero to one, as the regression's window fills
    estimate: Estimate


@container
class Mixture:
    """All that the default has learned of one series, besides the regression."""

    model: LocationScale
    losses: Array  # (2, levels) the faded pinball losses of the model and of the regression
    corrections: Array  # (levels,) in widths
    usual_width: Array

    @classmethod
    def empty(cls, forecasts: int, levels: int, dtype: DTypeLike) -> "Mixture":
        """Return the mixture of a series that has had no rows."""
        arrays = (jnp.zeros(shape, dtype) for shape in [(2, levels), (levels,), ()])
        return cls(LocationScale.empty(forecasts, dtype), *arrays)

    def opinions(self, settings: Settings, levels: Array, x: Array, regression: Array) -> Opinions:
        """Mix the regression's quantiles for a row of forecasts with the model's."""
        estimate, reach = self.model.estimate(settings, x), self.model.reach(settings)
        model = estimate.centre + estimate.width * noise_quantiles(levels)
        # Forecasts that were nearly equal, and then part, can send the regression anywhere.
        difference = jnp.clip(regression - model, -reach, reach)
        least = ROWS_TO_FIT * (1 + min(len(x), MOST_FORECASTS))
        rows = jnp.clip(self.model.rows, least, AUTO_WINDOW).astype(x.dtype)
        readiness = (rows - least) / (AUTO_WINDOW - least)
        lead = divide(self.losses[0] - self.losses[1], self.losses.sum(0))
        share = readiness * jax.nn.sigmoid(FIRST_LOG_ODDS + settings.sharpness * lead)
        mixed = model + share * difference + estimate.width * self.corrections
        return Opinions(mixed, jnp.stack([model, model + difference]), readiness, estimate)

    def learn(self, settings: Settings, levels: Array, said: Opinions, y: Array) -> "Mixture":
        """Learn a row's outcome. With a delay, an earlier mixture than this one made `said`."""
        losses = self.losses - self.losses / settings.long_memory
        weight = said.readiness * self.model.belief(settings, y - said.estimate.centre)
        losses += weight * pinball(said.members, jnp.full(2, y), levels)

        width = said.estimate.width
        usual = running_mean(self.usual_width, width, self.model.rows, settings.long_memory)
        # In a run of zeros the width fades away. Such rows must not narrow those that follow.
        rate = settings.calibration * divide(width, jnp.maximum(width, usual))
        pull = levels * (y > said.quantiles) - (1 - levels) * (y < said.quantiles)
        density = LOGISTIC_SIZE * levels * (1 - levels)  # It turns coverage into widths.
        model = self.model.learn(settings, said.estimate, y)
        taught = Mixture(model, losses, self.corrections + rate * pull / density, usual)
        start_again = self.model.began_wildly(y - said.estimate.mean)
        return select(start_again, jax.tree.map(jnp.zeros_like, self), taught)
