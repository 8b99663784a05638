"""What accelerators and clusters need, checked without them."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcl import corrections, ensemble, features, ist, lp, online, oscl, quantiles, rules, stats
from jaxcl._core.batching import fused
from jaxcl.rules.registry import FAMILIES

ROOT = Path(__file__).parents[1]
ROWS, NUMBERS, STREAMS = (
    np.ones((9, 4), np.float32),
    np.zeros(9, np.int32),
    np.ones((3, 5, 4), np.float32),
)


def continual(X, weights):
    cells = stats.update(stats.init(2, 3, 4), X, NUMBERS, NUMBERS)
    problem = oscl.problem(cells)
    fit = oscl.optimize(problem, weights)
    classifier = oscl.classifier(problem, fit)
    return (
        oscl.error(problem, fit.labels).sum()
        + oscl.evaluate(classifier, cells).sum()
        + oscl.scores(classifier, X).sum()
    )


def gaussian(X, weights):
    cells = stats.update(stats.init(2, 3, 4), X, NUMBERS, NUMBERS, weights=X[:, 0])
    fitted = [
        getattr(rules, name)(cells, task_weights=weights)
        for name in rules.__all__
        if name in FAMILIES
    ]
    fitted.append(rules.mixture(cells, weights, components="cell", rank=2))
    logits = sum(rules.logits(rule, X, NUMBERS).sum() for rule in fitted)
    return logits + rules.error(fitted[0], cells, jax.random.key(0)).sum()


HOT_PATHS = {
    "oscl and its gradient": (jax.value_and_grad(continual, (0, 1)), ROWS, np.ones(2, np.float32)),
    "ist and its gradient": (
        jax.value_and_grad(lambda rows: ist.simulate(rows, 3, history=False).objective.sum()),
        STREAMS,
    ),
    "lp and its gradient": (
        jax.value_and_grad(
            lambda a: lp.simulate(lp.Program(ROWS[0], upper=2), lp.Rows(a, 1, 1, 2), 3).scores.sum()
        ),
        STREAMS,
    ),
    "fast-ist": (
        lambda rows: (
            ist.simulate(rows, 3, max_pivots=4, method="published", gate=ist.Gate(2)).scores
        ),
        STREAMS,
    ),
    "the ensemble and its gradient": (
        jax.value_and_grad(
            lambda shares: ensemble.simulate(
                shares, np.zeros((3, 5), int), 3, True, window=3
            ).logits.sum()
        ),
        np.ones((3, 5, 4, 3), np.float32) / 3,
    ),
    "online and its gradient": (
        jax.value_and_grad(
            lambda X: online.simulate(X, np.zeros((3, 5), int), 2, delay=2).logits.sum()
        ),
        STREAMS,
    ),
    "quantiles": (
        lambda X: quantiles.simulate(X, X[..., 0], [0.1, 0.9], delay=1).quantiles,
        STREAMS,
    ),
    "corrections and learning their settings": (
        lambda X, y=NUMBERS[:3, None] * NUMBERS[:5]: (
            corrections.simulate(X, X, y, corrections.learn_settings(X, X, y)).probabilities,
            corrections.simulate(X, X, y).probabilities,
        ),
        STREAMS,
    ),
    "rules and their gradients": (
        jax.value_and_grad(gaussian, (0, 1)),
        ROWS,
        np.ones(2, np.float32),
    ),
    "features": (
        lambda images: (features.hog(images), features.random_convolutions(images, 2)),
        np.ones((2, 9, 9), np.float32),
    ),
}


@pytest.mark.parametrize("name", HOT_PATHS)
def test_hot_paths_lower_in_full_precision(name):
    function, *arguments = HOT_PATHS[name]
    # The learners must also work for people who have forbidden implicit broadcasting.
    is_learner = re.search("lp|ist|ensemble|online|quantiles|corrections", name)
    with jax.numpy_rank_promotion("raise" if is_learner else "allow"):
        exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    text = exported.mlir_module()
    assert not re.search(r"f64>|custom_call @\w*callback|xla_cpu_small_call", text)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


def test_jaxcl_fuse_0_needs_nothing_experimental(monkeypatch):
    def lowered():
        return jax.jit(lambda x: fused(jax.numpy.sin, 4, x)).lower(ROWS[0]).as_text()

    monkeypatch.setenv("JAXCL_FUSE", "1")
    assert "xla_cpu_small_call" in lowered() or jax.default_backend() != "cpu"
    monkeypatch.setenv("JAXCL_FUSE", "0")
    monkeypatch.setitem(sys.modules, "jax.experimental.xla_metadata", None)
    assert "xla_cpu_small_call" not in lowered()


@pytest.mark.parametrize("rows", [63, 64])
def test_a_sum_that_is_too_large_for_a_kernel_runs_outside_one(rows):
    def sums(x):
        return jax.lax.map(lambda matrix: (matrix * matrix).sum(1), x)

    x = np.arange(2 * rows * 64, dtype=np.float32).reshape(2, rows, 64) % 5
    program = jax.jit(lambda x: fused(sums, 64, x))
    assert program(x).tolist() == (x * x).sum(2).tolist()
    if jax.default_backend() == "cpu":
        assert ("xla_cpu_small_call" in program.lower(x).as_text()) == (rows == 63)


def test_the_lower_half_loads_nothing_of_the_upper_and_help_loads_no_jax():
    program = """
import sys, jaxcl.cli
assert not {"jax", "numpy"} & set(sys.modules)
import jax
settings = dict(jax.config.values)
import jaxcl.corrections, jaxcl.ensemble, jaxcl.ist, jaxcl.online, jaxcl.oscl
import jaxcl.features, jaxcl.rules
upper = {"sklearn", "pandas", "matplotlib", "jaxcl.estimators", "jaxcl.runners"}
assert not upper & set(sys.modules)
import jaxcl.plots
jaxcl.save
assert all(jax.config.values[name] == value for name, value in settings.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_two_processes_agree_with_one(tmp_path):
    """Five users do not divide among the devices. `ist/test_streams.py` compiles this shape too."""
    streams = np.sign(np.random.default_rng(0).normal(0.3, 1, (5, 60, 8)), dtype=np.float32)
    file, run = tmp_path / "one.npz", ist.simulate(streams, 12)
    np.savez(file, streams=streams, window=12, weights=run.weights, scores=run.scores)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, ROOT / "tests" / "cluster_worker.py", address, file]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
