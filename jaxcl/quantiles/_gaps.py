"""Fill missing forecasts from the others in their row."""

import jax.numpy as jnp
from jax import Array

from jaxcl._core.arrays import divide
from jaxcl._core.containers import container
from jaxcl.quantiles._location_scale import mean_forecast, running_mean
from jaxcl.quantiles._settings import Settings

LARGEST = 1e30  # A larger number counts as infinite, since sums of rows could overflow float32.


@container
class Offsets:
    """Where each forecast has lately stood among the others."""

    rows: Array
    means: Array  # (forecasts,) how far it is above the mean forecast
    spreads: Array  # (forecasts,) how far it strays from there

    def filled(self, x: Array) -> tuple[Array, Array]:
        """Return a row with each missing forecast at its usual offset, and which were present."""
        present = jnp.abs(x) <= LARGEST
        mean = divide(jnp.where(present, x - self.means, 0).sum(), present.sum().astype(x.dtype))
        return jnp.where(present, x, mean + self.means), present

    def wobble(self) -> Array:
        """Return what to add to a filled forecast before a regression learns it.

        A filled forecast is a linear function of the others. A regression would fit its rounding
        errors with huge coefficients, and be wild when the forecast came back. With a wobble of
        the usual size, the regression instead learns to do without it.
        """
        frequencies = jnp.arange(1, len(self.means) + 1, dtype=self.means.dtype)
        return self.spreads.max() * jnp.sin(frequencies * self.rows)

    def learn(self, settings: Settings, x: Array, present: Array) -> "Offsets":
        """Learn from a filled row. A wild forecast is trimmed, or it would spoil later gaps."""
        change, reach = x - mean_forecast(x) - self.means, settings.outlier * self.spreads.max()
        change = jnp.where(reach > 0, jnp.clip(change, -reach, reach), change)
        means = running_mean(self.means, self.means + change, self.rows, settings.memory)
        spreads = running_mean(self.spreads, jnp.abs(change), self.rows, settings.memory)
        return Offsets(self.rows + 1, means, jnp.where(present, spreads, self.spreads))
