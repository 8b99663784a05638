"""Mark a drift when the mixture's weights move, and their old values begin to make mistakes.

On a steady stream the weights only jitter, so their recent average predicts as well as they do.
The evidence that they have moved is the log-likelihood ratio between the present weights and that
average, summed since the sum was last zero. This is the test of Page, "Continuous Inspection
Schemes", 1954.

The weights also move while the members are still learning. So a move is a drift only if the
averaged weights have made more mistakes than usual over the same rows. The sums start again
whenever they have not: otherwise slow learning would keep the evidence above zero, and its many
calm rows would hide the mistakes of a drift.
"""

import jax.numpy as jnp
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.online._mixture import log_probabilities
from jaxcl.online._settings import Settings
from jaxcl.online.columns import Opinions


@container
class DriftWatch:
    """What the test for a drift remembers."""

    weights: Array  # (members,) the recent average of the mixture's weights
    error: Array  # the usual error
    rows: Array  # the number of rows since the last drift
    sums: Array  # (3,) the evidence, the rows behind it, and their mistakes beyond the usual

    def learn(
        self, settings: Settings, weights: Array, opinions: Opinions, target: Array
    ) -> tuple["DriftWatch", Array]:
        """Take in one row and the weights that predicted it. Also return whether it is a drift."""
        now, before = (log_probabilities(each, opinions) for each in (weights, self.weights))
        wrong, was_wrong = (matmul(target, each) < each.max() for each in (now, before))
        most = empirical.MOST_EVIDENCE
        ratio = jnp.clip(matmul(target, now - before), -most, most)
        sums = self.sums + jnp.stack([ratio, jnp.ones_like(ratio), was_wrong - self.error])
        evidence, rows, mistakes = sums

        moved = evidence > settings.threshold
        standard_error = jnp.sqrt(rows * self.error * (1 - self.error))
        worse = mistakes > empirical.DRIFT_STANDARD_ERRORS * standard_error
        drift = moved & worse & (self.rows > rows + empirical.CALM_ROWS)
        rate = jnp.maximum(1 / (self.rows + 1), 1 - settings.memory)
        average = jnp.where(moved, weights, self.weights + rate * (weights - self.weights))
        error = self.error + rate * (wrong - self.error)
        sums = jnp.where(moved | (evidence <= 0) | (mistakes <= 0), 0, sums)
        return DriftWatch(average, error, jnp.where(drift, 0, self.rows + 1), sums), drift
