"""Mix the members' scores with a small softmax regression, and watch its weights w for a drift.

The regression takes online Newton steps (Hazan, Agarwal and Kale, 2007). With p the probability
that it gave to the true label, and g the gradient of log p,

    k = P g / (1 + g' P g);   w += k;   P += noise (1 - p)^2 I - k g' P.

Plain gradient steps would be slow to tell the members apart, because they all say much the same.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select
from jaxcl.online._design import Settings
from jaxcl.online.columns import Opinions

MOST_VARIANCE = 100.0  # Without a limit, two members that never differ would raise it for ever.


def log_probabilities(weights: Array, opinions: Opinions) -> Array:
    """Return each class's log-probability for one row.

    A class that has not been seen gets the probability 1 / (rows + 1), so it is never predicted.
    """
    logits = matmul(weights, opinions.scores)
    logits = jax.nn.log_softmax(jnp.where(opinions.seen, logits, jnp.finfo(logits.dtype).min / 4))
    return jnp.where(opinions.seen, logits, -jnp.log1p(opinions.rows.astype(logits.dtype)))


@container
class MixtureWeights:
    """The mean and covariance of the members' weights."""

    weights: Array  # (members,)
    covariance: Array  # (members, members)

    def learn(self, opinions: Opinions, target: Array, noise: Array) -> "MixtureWeights":
        """Take one Newton step, for a row whose class has been seen before."""
        weight, target = target.sum(), jnp.sign(target)
        errors = target - jnp.exp(log_probabilities(self.weights, opinions)) * opinions.seen
        slope = matmul(opinions.scores, errors)
        step = matmul(self.covariance, slope)
        gain = weight / (1 + weight * matmul(slope, step))
        identity = jnp.eye(len(slope), dtype=slope.dtype)
        room = jnp.maximum(1 - self.covariance / MOST_VARIANCE, 0) * identity
        grown = self.covariance + noise * matmul(target, errors) ** 2 * room
        return MixtureWeights(self.weights + gain * step, grown - gain * jnp.outer(step, step))


@container
class DriftWatch:
    """Marks a drift when the mixture's weights move, and their old values begin to make mistakes.

    On a steady stream the weights only jitter, so their recent average predicts as well as they do.
    The evidence that they have moved is the log-likelihood ratio between the present weights and
    that average, summed since the sum was last zero. This is the test of Page, "Continuous
    Inspection Schemes", 1954.

    The weights also move while the members are still learning. So a move is a drift only if the
    averaged weights have made more mistakes than usual over the same rows. The sums start again
    whenever they have not: otherwise slow learning would keep the evidence above zero, and its many
    calm rows would hide the mistakes of a drift.
    """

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


def learn_mixture(start: Any, settings: Settings, opinions: Opinions, targets: Array) -> Any:
    """Take the mixture and the drift watch, the pair `start`, through some rows.

    Returns the new pair and, for each row, the weights before it and whether it marks a drift.
    """

    def step(before: tuple[MixtureWeights, DriftWatch], row: tuple[Opinions, Array]) -> Any:
        (mixture, watch), (opinions, target) = before, row
        # No weights could have foreseen a new class, so its first row teaches them nothing.
        teaches = ((target > 0) & opinions.seen).any()
        given = lax.stop_gradient((settings, mixture.weights, opinions))
        watch, drift = watch.learn(*given, jnp.sign(target))
        after = mixture.learn(opinions, target, settings.mixing_noise), watch
        return select(teaches, after, before), (mixture.weights, drift & teaches)

    return lax.scan(step, start, (opinions, targets))
