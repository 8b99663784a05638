"""Choose task weights by gradient, so that a small task is not sacrificed to two that are alike."""

import jax.numpy as jnp

from jaxcl import oscl
from jaxcl.evaluation import simulations

means = 1.5 * simulations.related_means([1.0, 0.95, 0.0], features=30)
problem = oscl.population(means, jnp.eye(30), counts=jnp.array([[500, 500], [500, 500], [40, 40]]))

equal = oscl.task_errors(problem, oscl.optimize(problem))
tuned = oscl.tune_weights(problem, "worst")
print("errors with equal weights:", equal.round(3))
print("errors with weights", tuned.task_weights.round(2), "are", tuned.errors.round(3))
