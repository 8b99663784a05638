"""Choose task weights that lower the worst task's error.

Two large tasks are nearly alike, and a small one is unrelated to them. With equal weights the
classifier suits the large tasks, and the small one pays for it.
"""

import jax.numpy as jnp

from jaxcl import oscl
from jaxcl.evaluation import simulations

FEATURES = 30
means = 1.5 * simulations.related_means([1.0, 0.95, 0.0], FEATURES)
counts = jnp.array([[500, 500], [500, 500], [40, 40]])  # (tasks, classes)
problem = oscl.population(means, jnp.eye(FEATURES), counts)

equal = oscl.task_errors(problem, oscl.optimize(problem))
tuned = oscl.tune_weights(problem, "worst")
print("errors with equal weights:", equal.round(3))
print(f"errors with the weights {tuned.task_weights.round(2)}:", tuned.errors.round(3))
