"""Turn one row of forecasts into quantiles, and say which regressions that needs."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select
from jaxcl.quantiles._location_scale import mean_forecast, running_mean
from jaxcl.quantiles._mixture import Mixture, Opinions, noise_quantiles
from jaxcl.quantiles._settings import Settings

AUTO_WINDOW = 56  # The default's regression has eight weeks of days, as is usual for prices.
MOST_FORECASTS = 8  # That window cannot fit more, so the regression then has only their mean.
ROWS_TO_FIT = 3  # With fewer rows for each variable, the regression has no share in the mixture.


def regressors(settings: Settings, x: Array) -> Array:
    """Return the row on which the mean forecast's error is regressed.

    The fit is that of the outcome on an intercept and the forecasts. But forecasts are nearly
    parallel, so their mean and their differences give a more accurate one in float32.
    """
    differences = x[1:] - x[0]
    if settings.window == "auto" and len(x) > MOST_FORECASTS:
        differences = differences[:0]
    return jnp.append(jnp.stack([1, mean_forecast(x)]), differences)


def fitted_levels(settings: Settings, levels: Array, variables: int) -> Array:
    """Return the levels at which to regress.

    On new rows, a regression's coverage falls short by about `(level - 1/2) * variables / window`.
    The default aims that much further out, but at most half way to zero or one.
    """
    if settings.window != "auto":
        return levels
    further = levels + (levels - 0.5) * variables / AUTO_WINDOW
    return jnp.clip(further, levels / 2, (1 + levels) / 2)


@container
class Forecaster:
    """All that is needed to predict a row. It is small, since the regression's rows are not in it.

    Its methods take a row `x` whose gaps are filled, and the mask of forecasts that were `present`.
    """

    coefficients: Array  # (levels, variables) of the regression
    rows: Array
    # For rows with no forecast: the outcomes' running mean, and their mean distance from it.
    outcome_mean: Array
    outcome_spread: Array
    mixture: Mixture | None  # None with an integer window

    def predict(
        self, settings: Settings, levels: Array, x: Array, present: Array
    ) -> tuple[Array, Opinions | None]:
        """Return a row's quantiles, which may still cross, and the mixture's opinions."""
        quantiles = mean_forecast(x) + matmul(self.coefficients, regressors(settings, x))
        said = None
        if self.mixture is not None:
            least, rows = ROWS_TO_FIT * self.coefficients.shape[1], self.mixture.model.rows
            readiness = jnp.clip((rows.astype(x.dtype) - least) / (AUTO_WINDOW - least), 0, 1)
            said = self.mixture.opinions(settings, levels, x, quantiles, readiness)
            quantiles = said.quantiles
        guess = self.outcome_mean + self.outcome_spread * noise_quantiles(levels)
        return jnp.where(present.any(), quantiles, guess), said

    def learn(
        self,
        settings: Settings,
        levels: Array,
        said: Opinions | None,
        x: Array,
        present: Array,
        y: Array,
    ) -> "Forecaster":
        """Learn a row's outcome. The coefficients are left to the simplex."""
        mixture, memory = self.mixture, settings.short_memory
        if mixture is not None and said is not None:
            mixture = select(present.any(), mixture.learn(settings, levels, said, x, y), mixture)
        distance = (self.rows > 0) * jnp.abs(y - self.outcome_mean)
        return replace(
            self,
            rows=self.rows + 1,
            outcome_mean=running_mean(self.outcome_mean, y, self.rows, memory),
            outcome_spread=running_mean(self.outcome_spread, distance, self.rows, memory),
            mixture=mixture,
        )
