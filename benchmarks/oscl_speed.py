"""OSCL's speed on one core: a sweep against SciPy's BFGS, and `partial_fit` against NumPy."""

import time

import jax
import numpy as np

from benchmarks.common import harness, image_streams, scipy_oscl
from jaxcl import ContinualClassifier, oscl, stats
from jaxcl.oscl._contrast import contrast

SCIPY_WEIGHTINGS = 8  # of the 256, for every pair


def sweep(folder):
    cells = stats.init(10, 10, 784)
    for number, task in enumerate(image_streams.permuted(folder, 0, stride=100)):
        cells = stats.update(cells, task.X, task.y, number)
    problem, weights = oscl.problem(cells), np.random.default_rng(0).dirichlet(np.ones(10), 256)
    call, compiling = harness.compiled(
        jax.vmap(oscl.optimize, (None, 0)), problem, weights.astype(np.float32)
    )
    first, fits = harness.seconds(call)

    times, gaps = {False: [], True: []}, {False: [], True: []}
    for index in range(45):
        pair = jax.device_get(
            jax.jit(contrast, static_argnames="choosing")(problem, index, choosing=True)
        )
        matrices = (
            pair.gram.reshape(10, 2, -1).astype(float),
            pair.variance.swapaxes(0, 1).reshape(10, 2, 20, 20).astype(float),
        )
        variants = {False: matrices, True: scipy_oscl.whitened(*matrices)}
        for labels, each in zip(
            np.asarray(fits.labels)[:SCIPY_WEIGHTINGS, index], weights, strict=False
        ):
            ours = np.exp(
                scipy_oscl.log_loss(labels * pair.shares.astype(float), *matrices, each)[0]
            )
            for whitened, variant in variants.items():
                start = time.perf_counter()
                gaps[whitened].append(ours / scipy_oscl.minimise(*variant, each) - 1)
                times[whitened].append(time.perf_counter() - start)
    ours = (first + harness.seconds(call)[0]) / 2 / fits.status.size

    row = harness.table(
        "45 pairs x 10 tasks x 256 weightings",
        "solver",
        "µs for a problem",
        "ratio",
        "ours within 0.1% or better",
    )
    row(
        f"jaxcl (compiles in {compiling:.0f} s; {np.count_nonzero(fits.status)} flagged)",
        f"{1e6 * ours:.0f}",
        "",
        "",
    )
    for whitened, name in {
        False: "SciPy's BFGS",
        True: "SciPy's BFGS, whitened as ours is",
    }.items():
        took = np.mean(times[whitened])
        row(
            name,
            f"{1e6 * took:,.0f}",
            f"{took / ours:.0f}x",
            f"{np.mean(np.array(gaps[whitened]) <= 1e-3):.1%} of {len(gaps[whitened])}",
        )


def statistics(folder):
    X, y, *_ = image_streams.images("mnist", folder)
    X = image_streams.pixels(X)

    def with_numpy():
        for label in range(10):
            rows = X[y == label]
            rows -= rows.mean(0)
            rows.T @ rows / (len(rows) - 1)

    update, _ = harness.compiled(stats.update, stats.init(1, 10, 784), jax.device_put(X), y, 0)
    times = harness.race(
        {
            "NumPy, float32": with_numpy,
            "partial_fit": lambda: ContinualClassifier().partial_fit(X, y),
            "stats.update": update,
        },
        4,
    )
    row = harness.table(
        "Means and covariances of 60,000 x 784 rows", "by", "seconds", "against NumPy"
    )
    for name, took in times.items():
        row(name, f"{took:.2f}", f"{took / times['NumPy, float32']:.2f}")


def main(arguments):
    for part in arguments.parts:
        {"sweep": sweep, "statistics": statistics}[part](arguments.data)


if __name__ == "__main__":
    harness.run(main, quick={"parts": ["statistics"]}, one_core=True, parts=["sweep", "statistics"])
