"""Mix the members' scores with a small softmax regression, whose weights w may drift.

It takes online Newton steps (Hazan, Agarwal and Kale, 2007). With p the probability that it gave to
the true label, and g the gradient of log p,

    k = P g / (1 + g' P g);   w += k;   P += noise (1 - p)^2 I - k g' P.

Plain gradient steps would be slow to tell the members apart, because they all say much the same.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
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

    @staticmethod
    def equal(members: int, dtype: jnp.dtype) -> "MixtureWeights":
        """Return the first weights, by which all members count equally."""
        weights = jnp.full(members, empirical.FIRST_SUM / members, dtype)
        return MixtureWeights(weights, empirical.FIRST_VARIANCE * jnp.eye(members, dtype=dtype))

    def learn(self, opinions: Opinions, target: Array, noise: Array) -> "MixtureWeights":
        """Take one Newton step, for a row whose class has been seen before."""
        errors = target - jnp.exp(log_probabilities(self.weights, opinions)) * opinions.seen
        slope = matmul(opinions.scores, errors)
        step = matmul(self.covariance, slope)
        total = 1 + matmul(slope, step)
        identity = jnp.eye(len(slope), dtype=slope.dtype)
        room = jnp.maximum(1 - self.covariance / MOST_VARIANCE, 0) * identity
        grown = self.covariance + noise * matmul(target, errors) ** 2 * room
        return MixtureWeights(self.weights + step / total, grown - jnp.outer(step, step) / total)
