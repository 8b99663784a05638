"""Statistics of rows: a count, a weight, a mean and a covariance for each class of each task.

>>> import jax.numpy as jnp
>>> cells = init(tasks=1, classes=2, features=1)
>>> cells = update(cells, jnp.array([[1.0], [3.0], [5.0]]), jnp.array([0, 0, 1]), task=0)
>>> cells.counts.tolist(), cells.means[..., 0].tolist()
([[2, 1]], [[2.0, 5.0]])
>>> cells = update(decay(cells, 0.5), jnp.array([[8.0]]), jnp.array([0]), task=0, weights=2.0)
>>> cells.counts.tolist(), cells.weights.tolist(), cells.means[..., 0].tolist()
([[3, 1]], [[3.0, 0.5]], [[6.0, 5.0]])

The public `Cells` are a fixed grid in JAX. The other modules hold the statistics of
`ContinualClassifier`, whose cells come and go, in NumPy. Read them in this order:

- `store` keeps each fold of each cell, with a `scatter` for each. `batch` brings rows to it, and
  `editing` takes them out.
- `summary` keeps a store in step with its `gaps`, a `sample` of rows and the `kernel` rule's store.
- `repeats` makes folds fair if many rows are equal.
- `view` sets `wild` folds aside, and centres and scales the columns.

Both kinds become `moments`, from which every rule is fitted.
"""

from jaxcl.stats._cells import Cells, covariances, decay, init, merge, update
from jaxcl.stats._cells import effective_rows as effective_rows
from jaxcl.stats._cells import freedom as freedom

__all__ = ["Cells", "covariances", "decay", "init", "merge", "update"]
