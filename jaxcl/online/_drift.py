"""Where the mixture moves, and for the worse.

On a steady stream the mixture's weights only jitter, so their recent average predicts as well as
they do. The evidence for a move is the log-likelihood ratio between the two, summed since it was
last zero: the test of Page, "Continuous Inspection Schemes", 1954. The weights also move as the
members learn, so a move is a drift only if the old weights have begun to err more than is usual.
The sums also start again whenever they err no more than that, or slow learning would keep the
evidence above zero, and all its calm rows would dilute the mistakes of a drift.
"""

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.online._mixture import log_probabilities
from jaxcl.online._settings import Settings
from jaxcl.online.columns import Opinions

MOST_EVIDENCE = 2.0  # from one row, so that a few wrong labels mark nothing
STANDARD_ERRORS = 2.0  # by which mistakes must pass the usual number
CALM_ROWS = 100.0  # After the start or a drift, it takes this many to know the usual error.


@container
class Watch:
    """Averages since the last drift, and sums since the evidence or the mistakes were last zero."""

    weights: Array  # (members,)
    error: Array
    rows: Array
    sums: Array  # the evidence, the rows, and the old weights' mistakes beyond the usual

    @staticmethod
    def start(weights: Array) -> "Watch":
        """From the mixture's first weights."""
        zero = jnp.zeros((), weights.dtype)
        return Watch(weights, zero, zero, jnp.zeros(3, weights.dtype))

    def learn(
        self, settings: Settings, weights: Array, opinions: Opinions, target: Array
    ) -> tuple["Watch", Array]:
        """One row, with the weights that predicted it. Also says whether it marks a drift."""
        now, before = (log_probabilities(each, opinions) for each in (weights, self.weights))
        wrong, was_wrong = (matmul(target, each) < each.max() for each in (now, before))
        ratio = jnp.clip(matmul(target, now - before), -MOST_EVIDENCE, MOST_EVIDENCE)
        sums = self.sums + jnp.stack([ratio, jnp.ones_like(ratio), was_wrong - self.error])
        evidence, rows, mistakes = sums

        moved = evidence > settings.threshold
        worse = mistakes > STANDARD_ERRORS * jnp.sqrt(rows * self.error * (1 - self.error))
        drift = moved & worse & (self.rows > rows + CALM_ROWS)
        rate = jnp.maximum(1 / (self.rows + 1), 1 - settings.memory)
        return Watch(
            jnp.where(moved, weights, self.weights + rate * (weights - self.weights)),
            self.error + rate * (wrong - self.error),
            jnp.where(drift, 0, self.rows + 1),
            jnp.where(moved | (evidence <= 0) | (mistakes <= 0), 0, sums),
        ), drift
