"""Run a whole grid of experiments in one call.

Each experiment trains OSCL on two simulated tasks. The grid varies the first task's share of the
weight, the seed, how related the tasks are, and the number of training rows.
"""

import jax
import jax.numpy as jnp

from jaxcl import oscl, runners
from jaxcl.evaluation import simulations

FEATURES, MOST_ROWS = 20, 200


def held_out_errors(share, seed, relatedness, rows):
    """Run one experiment, and return each task's error on new rows."""
    means = simulations.related_means(jnp.array([1.0, relatedness]), FEATURES)
    train_key, test_key = jax.random.split(jax.random.key(seed))
    problem = oscl.problem(simulations.gaussian_cells(train_key, means, rows, MOST_ROWS))
    fit = oscl.optimize(problem, jnp.array([share, 1 - share]))
    test = simulations.gaussian_cells(test_key, means, MOST_ROWS, MOST_ROWS)
    return oscl.evaluate(oscl.classifier(problem, fit), test)[0]


axes = {"share": [0.1, 0.5, 0.9], "seed": range(4), "relatedness": [0.0, 0.5], "rows": [50, 200]}
errors = runners.sweep(held_out_errors, axes, memory="256MiB")
mean = errors.mean(1)  # Over the seeds.
for share, (first, second) in zip(axes["share"], mean[:, 0, -1], strict=True):
    print(f"unrelated tasks, weight {share} on the first: errors {first:.1%} and {second:.1%}")
