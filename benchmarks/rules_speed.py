"""A sweep of each rule over task weights, on JAX's default device, beside scikit-learn's refits."""

import functools

import jax
import numpy as np
import optax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import RidgeClassifier

from benchmarks.common import harness
from jaxcl import rules, stats

TASKS, CLASSES, ROWS, QUERIES = 10, 10, 20_000, 1000
# These refit from the rows. The discriminants take no weights, which only makes them quicker.
PEERS = {
    "discriminant": LinearDiscriminantAnalysis("lsqr", shrinkage=0.1),
    "mixture": QuadraticDiscriminantAnalysis(),
    "ridge": RidgeClassifier(),
    "transfer": None,
}


def world(features):
    random = np.random.default_rng(0)
    shared, own = (
        random.normal(size=(CLASSES, features)),
        random.normal(size=(TASKS, CLASSES, features)),
    )
    y, task = (random.integers(0, size, ROWS) for size in (CLASSES, TASKS))
    X = (3 * shared + own)[task, y] / features**0.5 + random.normal(size=(ROWS, features))
    return X.astype(np.float32), y, task


def loss(name, weights, cells, X, y):
    logits = rules.logits(getattr(rules, name)(cells, task_weights=weights), X, task=0)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def in_float64(name, weights, X, y, task):
    """The loss and its gradient on the CPU, to check the device's float32 against."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        cells = stats.update(stats.init(TASKS, CLASSES, X.shape[1]), X, y, task)
        compute = jax.jit(jax.value_and_grad(functools.partial(loss, name)))
        return jax.device_get(compute(weights.astype(float), cells, X[:QUERIES], y[:QUERIES]))


def main(arguments):
    X, y, task = world(arguments.features)
    cells = stats.update(stats.init(TASKS, CLASSES, arguments.features), X, y, task)
    grid = np.random.default_rng(1).uniform(0.1, 2, (arguments.points, TASKS)).astype(np.float32)
    inputs = jax.device_put((grid, cells, X[:QUERIES], y[:QUERIES]))
    row = harness.table(
        f"{arguments.points:,} weightings, {arguments.features} features: µs for each",
        *("rule", "fit and score", "scikit-learn", "ratio", "with the gradient", "compile, s"),
        *("loss's error", "gradient's error"),
    )
    for name, peer in PEERS.items():
        value = functools.partial(loss, name)
        programs = {
            kind: harness.compiled(jax.vmap(function, (0, None, None, None)), *inputs)
            for kind, function in {"value": value, "gradient": jax.value_and_grad(value)}.items()
        }
        calls = {kind: call for kind, (call, _) in programs.items()}
        if peer:
            calls["peer"] = lambda peer=peer: peer.fit(X, y).decision_function(X[:QUERIES])
        times = harness.race(calls)
        ours, with_gradient = (1e6 * times[kind] / len(grid) for kind in programs)
        theirs = (
            (f"{1e6 * times['peer']:,.0f}", f"{1e6 * times['peer'] / ours:,.0f}")
            if peer
            else ("", "")
        )
        pairs = zip(calls["gradient"](), in_float64(name, grid[0], X, y, task), strict=True)
        errors = [np.linalg.norm(np.asarray(a[0]) - b) / np.linalg.norm(b) for a, b in pairs]
        compiling = " / ".join(f"{took:.1f}" for _, took in programs.values())
        row(
            name,
            f"{ours:,.1f}",
            *theirs,
            f"{with_gradient:,.1f}",
            compiling,
            *(f"{x:.0e}" for x in errors),
        )


if __name__ == "__main__":
    harness.run(main, quick={"points": 8}, points=32, features=128)
