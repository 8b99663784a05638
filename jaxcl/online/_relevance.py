"""How much each column has lately said about the class.

A kernel on all columns alike is blurred by those that say nothing. The evidence for a column is the
sum, over rows, of a value's offset from the mean times its class's earlier offset. That is zero on
average for noise, and otherwise grows as the variance between classes does. It is taken for the
value and for its size, so that a class in the middle of a column counts too.
"""

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import put, take

SIZE_MEAN, SIZE_DEVIATION = 0.8, 0.6  # of |z| for a standard Gaussian z
LEAST_SHARE = 0.1  # of the evidence's own noise, which every column is granted


@container
class Relevance:
    """Means of each column, and of its size."""

    counts: Array  # (classes,) faded
    class_means: Array  # (classes, 2, columns)
    mean: Array  # (2, columns)
    evidence: Array  # (columns,)

    @staticmethod
    def empty(columns: int, classes: int, dtype: jnp.dtype) -> "Relevance":
        """Before any row."""
        shapes = classes, (classes, 2, columns), (2, columns), columns
        return Relevance(*(jnp.zeros(shape, dtype) for shape in shapes))

    def shares(self) -> Array:
        """(columns,), positive, in any unit."""
        return jnp.maximum(self.evidence, 0) + 1 + LEAST_SHARE * jnp.sqrt(self.counts.sum() + 1)

    def learn(self, z: Array, target: Array, memory: Array) -> "Relevance":
        """One standardised row, with its one-hot class."""
        values = jnp.stack([z, (jnp.abs(z) - SIZE_MEAN) / SIZE_DEVIATION])
        label = target.argmax()
        count, own = take(self.counts, label), take(self.class_means, label)
        products = (values - self.mean) * (own - self.mean) * count / (count + 1)
        counts = memory * self.counts + target
        return Relevance(
            counts,
            put(self.class_means, label, own + (values - own) / (memory * count + 1)),
            self.mean + (values - self.mean) / (memory * self.counts.sum() + 1),
            memory * self.evidence + products[0] + products[1],
        )
