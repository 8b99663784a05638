"""Cell statistics: a count, a weight, a mean and a covariance for each class of each task.

>>> import jax.numpy as jnp
>>> cells = init(tasks=1, classes=2, features=1)
>>> cells = update(cells, jnp.array([[1.0], [3.0], [5.0]]), jnp.array([0, 0, 1]), task=0)
>>> cells.counts.tolist(), cells.means[..., 0].tolist()
([[2, 1]], [[2.0, 5.0]])
>>> cells = update(decay(cells, 0.5), jnp.array([[8.0]]), jnp.array([0]), task=0, weights=2.0)
>>> cells.counts.tolist(), cells.weights.tolist(), cells.means[..., 0].tolist()
([[3, 1]], [[3.0, 0.5]], [[6.0, 5.0]])
"""

from jaxcl.stats._cells import Cells, covariances, decay, init, merge, update
from jaxcl.stats._cells import effective_rows as effective_rows
from jaxcl.stats._cells import freedom as freedom

__all__ = ["Cells", "covariances", "decay", "init", "merge", "update"]
