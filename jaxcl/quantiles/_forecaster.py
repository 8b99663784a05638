"""Turn one row of forecasts into quantiles, and say which regressions that needs."""

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select
from jaxcl.quantiles._location_scale import mean_forecast, running_mean
from jaxcl.quantiles._mixture import AUTO_WINDOW, MOST_FORECASTS, Mixture, Opinions, noise_quantiles
from jaxcl.quantiles._settings import Settings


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

    A row is `blank` if it has no forecast at all.
    """

    coefficients: Array  # (levels, variables) of the regression
    rows: Array
    # For blank rows: the outcomes' running mean, and their mean distance from it.
    outcome_mean: Array
    outcome_spread: Array
    mixture: Mixture | None  # None with an integer window

    def predict(
        self, settings: Settings, levels: Array, x: Array, blank: Array
    ) -> tuple[Array, Opinions | None]:
        """Return the quantiles of a filled row, which may cross, and the mixture's opinions."""
        regression = mean_forecast(x) + matmul(self.coefficients, regressors(settings, x))
        said = self.mixture.opinions(settings, levels, x, regression) if self.mixture else None
        guess = self.outcome_mean + self.outcome_spread * noise_quantiles(levels)
        return jnp.where(blank, guess, said.quantiles if said else regression), said

    def learn(
        self, settings: Settings, levels: Array, said: Opinions | None, blank: Array, y: Array
    ) -> "Forecaster":
        """Learn a row's outcome. The coefficients are left to the simplex."""
        mixture, rows, memory = self.mixture, self.rows, settings.short_memory
        if mixture and said:
            mixture = select(blank, mixture, mixture.learn(settings, levels, said, y))
        mean = running_mean(self.outcome_mean, y, rows, memory)
        distance = (rows > 0) * jnp.abs(y - self.outcome_mean)
        spread = running_mean(self.outcome_spread, distance, rows, memory)
        return Forecaster(self.coefficients, rows + 1, mean, spread, mixture)
