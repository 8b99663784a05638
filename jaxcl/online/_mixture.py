"""The members' scores, mixed by a small softmax regression whose weights w may drift.

It takes online Newton steps (Hazan, Agarwal and Kale, 2007). With g the slope of the label's
log-probability, and p that probability,

    k = P g / (1 + g' P g);   w += k;   P += noise (1 - p)^2 I - k g' P.

The members say much the same, and plain gradient steps are slow to tell such members apart.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.online.columns import Opinions

FIRST_SUM, FIRST_VARIANCE = 4.0, 4.0  # At first, members that all agree give odds of e^4.
MOST_VARIANCE = 100.0  # Two members that never differ would leave a variance to grow for ever.


def log_probabilities(weights: Array, opinions: Opinions) -> Array:
    """(classes,). A class not yet seen has the chance 1 / (rows + 1), so it is never the best."""
    logits = matmul(weights, opinions.scores)
    logits = jax.nn.log_softmax(jnp.where(opinions.seen, logits, jnp.finfo(logits.dtype).min / 4))
    return jnp.where(opinions.seen, logits, -jnp.log1p(opinions.rows.astype(logits.dtype)))


@container
class Mixture:
    """What is known of the members' weights."""

    weights: Array  # (members,)
    covariance: Array

    @staticmethod
    def empty(members: int, dtype: jnp.dtype) -> "Mixture":
        """All members count alike."""
        weights = jnp.full(members, FIRST_SUM / members, dtype)
        return Mixture(weights, FIRST_VARIANCE * jnp.eye(members, dtype=dtype))

    def learn(self, opinions: Opinions, target: Array, noise: Array) -> "Mixture":
        """One row, of a class that has been seen."""
        probabilities = jnp.exp(log_probabilities(self.weights, opinions)) * opinions.seen
        errors = target - probabilities
        slope = matmul(opinions.scores, errors)
        shared = matmul(self.covariance, slope)
        total = 1 + matmul(slope, shared)
        room = jnp.maximum(1 - self.covariance / MOST_VARIANCE, 0) * jnp.eye(
            len(slope), dtype=slope.dtype
        )
        grown = self.covariance + noise * matmul(target, errors) ** 2 * room
        return Mixture(self.weights + shared / total, grown - jnp.outer(shared, shared) / total)
