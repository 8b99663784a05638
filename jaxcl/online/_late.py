"""Labels that come some rows late.

The last label says much about the next row, and little about the fiftieth. So the mixture must
learn from what the members said while they were that far behind. A second copy of them stays behind
for the purpose.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl.online._design import Design
from jaxcl.online._members import Members
from jaxcl.online.columns import Opinions


@container
class Late:
    """The members as they were, and what has come since, oldest first."""

    members: Members
    X: Array  # (delay, columns)
    targets: Array  # (delay, classes), zero where there is nothing to learn
    weights: Array  # (delay, members) the mixture's, before each of those rows

    @staticmethod
    def start(members: Members, weights: Array, delay: int) -> "Late":
        """With no label on its way."""
        sizes = len(members.columns.scales.mean), len(members.columns.seen)
        X, targets = (jnp.zeros((delay, size), weights.dtype) for size in sizes)
        return Late(members, X, targets, jnp.tile(weights, (delay, 1)))

    def follow(
        self, design: Design, X: Array, targets: Array, valid: Array
    ) -> tuple["Late", Opinions]:
        """Give opinions of each row, and then learn the one whose label arrives."""
        rows, arrived = shift(self.X, X, valid)
        labels, told = shift(self.targets, targets, valid)
        members, opinions = self.members.follow(design, arrived, told * valid[:, None], asked=X)
        return Late(members, rows, labels, self.weights), opinions


def shift(queue: Array, new: Array, valid: Array) -> tuple[Array, Array]:
    """Push each valid row of `new` on a queue. Returns the queue, and what each row pushed out."""
    joined = jnp.concatenate([queue, new[jnp.argsort(~valid, stable=True)]])
    left = jax.lax.dynamic_slice_in_dim(joined, valid.sum(), len(queue))
    return left, joined[jnp.cumsum(valid) - valid]
