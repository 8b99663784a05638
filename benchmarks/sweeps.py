"""`runners.sweep` beside nested `vmap`, on bootstraps, weightings and shrinkages, on one core."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import harness
from benchmarks.rules_speed import CLASSES, TASKS, world
from jaxcl import rules, runners, stats

ROWS, QUERIES = 2000, 200


def error(X, y, task, seed, weights, shrinkage):
    drawn = jax.random.randint(jax.random.key(seed), [ROWS], 0, ROWS)
    cells = stats.update(stats.init(TASKS, CLASSES, X.shape[1]), X[drawn], y[drawn], task[drawn])
    logits = rules.logits(rules.discriminant(cells, weights, shrinkage), X[ROWS:])
    return (logits.argmax(1) != y[ROWS:]).mean()


def nested(names):
    """The function under a `vmap` for each axis, with the first outermost."""

    def function(rows, *values):
        return error(*rows, **dict(zip(names, values, strict=True)))

    for name in reversed(names):
        function = jax.vmap(function, [None, *(0 if each == name else None for each in names)])
    return jax.jit(function)


def main(arguments):
    rows = [jnp.asarray(each[: ROWS + QUERIES]) for each in world(arguments.features)]
    values = {
        "seed": jnp.arange(20),
        "weights": jnp.asarray(np.random.default_rng(1).uniform(0.1, 2, (20, TASKS))),
        "shrinkage": jnp.linspace(0.01, 0.9, 10),
    }
    orders = list(itertools.permutations(values))[: arguments.orders]
    row = harness.table(
        f"20 bootstraps, 20 weightings and 10 shrinkages, {arguments.features} features",
        *("axes", "memory", "sweep, ms", "nested vmap, ms", "ratio", "first calls, s"),
    )
    for names, memory in [*((each, "1GiB") for each in orders), (orders[-1], "8MiB")]:
        axes = {name: values[name] for name in names}
        calls = {
            "sweep": functools.partial(runners.sweep, error, axes, *rows, memory=memory),
            "vmap": functools.partial(nested(names), rows, *axes.values()),
        }
        firsts, results = zip(*map(harness.seconds, calls.values()), strict=True)
        np.testing.assert_allclose(*results, atol=1.5 / QUERIES)  # Rounding may decide a near tie.
        ours, theirs = harness.race(calls, 5).values()
        times = f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}"
        row(", ".join(names), memory, *times, " / ".join(f"{each:.1f}" for each in firsts))


if __name__ == "__main__":
    harness.run(main, quick={"orders": 1}, one_core=True, orders=6, features=20)
