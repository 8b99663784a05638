"""The formulas against Monte Carlo, SciPy and the paper's theorems."""

import functools
import itertools
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_ndtr, ndtr

from benchmarks.common import scipy_oscl
from jaxcl import oscl
from jaxcl._core.batching import lockstep_everywhere
from jaxcl.oscl._error import log_tail
from tests.oscl.worlds import CLASSES, FEATURES, TASKS, cells_of, error, optimize, world

PAIRS = list(itertools.combinations(range(CLASSES), 2))


@pytest.mark.parametrize("gaussian", [True, False])
def test_theorem_1_against_monte_carlo(gaussian):
    truth, random, draws = world(features=40), np.random.default_rng(1), 40_000
    problem = oscl.population(*truth)
    # Labels need only the means' products and lengths, so the other tests' programs can serve.
    lengths = np.linalg.norm(problem.means, axis=1, keepdims=True)
    products = replace(problem, means=lengths * np.eye(len(lengths), FEATURES, dtype=np.float32))
    fit = optimize(products)
    labels = fit.labels
    means, variances = (np.asarray(each)[0].ravel() for each in oscl.moments(products, labels))
    centres, covariances, counts = (each[:, :2].reshape(-1, *each.shape[2:]) for each in truth)

    def sample(rows):
        """Means of this many rows of each cell: Gaussian, or skewed and heavy-tailed."""
        shape, rows = (draws, *centres.shape), np.reshape(rows, (-1, 1))
        noise = (
            random.normal(size=shape) / np.sqrt(rows)
            if gaussian
            else random.gamma(rows, size=shape) / rows - 1
        )
        return centres + np.einsum(
            "kij,nkj->nki", np.linalg.cholesky(covariances), noise, optimize=True
        )

    directions = np.einsum("k,nkd->nd", counts / counts.sum() * labels[0], sample(counts))
    scores = np.einsum("nd,nkd->nk", directions, sample(1))
    assert_allclose(scores.mean(0), means, atol=4 * np.sqrt(variances.max() / draws))
    # The theorem leaves out the part that shifts with the training set, and not between test rows.
    assert_allclose((scores - directions @ centres.T).var(0), variances, rtol=0.04)
    if gaussian:
        classifier = oscl.classifier(problem, fit)
        margins = np.array([1, -1]) * (
            scores.reshape(-1, TASKS, 2) - np.asarray(classifier.thresholds)[0, :-1, None]
        )
        assert_allclose((margins < 0).mean((0, 2)), error(products, labels)[0], atol=0.012)


@given(st.integers(0, 10**6))
def test_theorem_2_one_more_task_never_hurts(seed):
    means, covariances, counts = world(seed, equal=True)
    errors = []
    for tasks in range(1, TASKS + 1):
        problem = oscl.population(means, covariances, counts * (np.arange(TASKS) < tasks)[:, None])
        errors.append(error(problem, oscl.closed_form(problem)[0])[:, 0])
        assert_allclose(
            error(problem, optimize(problem, np.eye(TASKS)[0]).labels)[:, 0],
            errors[-1],
            rtol=1e-4,
        )
    assert (np.diff(errors, axis=0) <= 1e-6).all()


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_the_loss_is_no_worse_than_scipys_bfgs(optimizer):
    check_against_scipy(optimizer)


def test_the_lock_step_program_of_accelerators_is_no_worse_either():
    with lockstep_everywhere(True):
        check_against_scipy(None)


def check_against_scipy(optimizer):
    for seed in range(4):
        truth, weights = world(seed), np.random.default_rng(seed).dirichlet(np.ones(TASKS))
        problem = oscl.population(*truth)
        fit = optimize(problem, weights, optimizer=optimizer)
        assert not fit.status.any()
        assert_allclose(np.linalg.norm(fit.labels, axis=1), 1, rtol=1e-5)
        ours = error(problem, fit.labels) @ weights
        for index, pair in enumerate(PAIRS):
            coefficients = truth.counts[:, pair].ravel() * np.asarray(fit.labels[index], float)
            assert ours[index] == pytest.approx(
                np.exp(scipy_oscl.log_loss(coefficients, *truth.pair(*pair), weights)[0]), rel=1e-4
            )
            assert ours[index] <= scipy_oscl.minimise(*truth.pair(*pair), weights) * (1 + 1e-4)


def test_a_shared_threshold_is_chosen_with_the_labels():
    truth, weights = world(2), np.array([0.5, 0.3, 0.2])
    problem = oscl.population(*truth)
    ours = optimize(problem, weights, threshold="shared")
    gram, variance = truth.pair(0, 1)

    def loss(x):
        return weights @ ndtr(
            np.array([1, -1]) * (x[-1] - gram @ x[:-1]) / np.sqrt(variance @ x[:-1] @ x[:-1])
        ).mean(1)

    shares = truth.counts[:, :2].ravel() / truth.counts[:, :2].sum()
    found = np.append(shares * ours.labels[0], oscl.classifier(problem, ours).thresholds[0, -1])
    assert loss(found) == pytest.approx(
        scipy.optimize.minimize(loss, [1, -1] * TASKS + [0]).fun, rel=1e-4
    )


def test_the_threshold_is_the_best_one_for_unequal_variances_and_priors():
    means, covariances, counts = world(1)
    counts = counts * [8, 1, 1]
    problem = oscl.population(means, covariances, counts, priors="counts")
    labels = np.random.default_rng(0).normal(size=problem.cell_index.shape)
    centres, variances = (
        np.asarray(each, float)[..., None] for each in oscl.moments(problem, labels)
    )
    sizes = np.stack([counts[:, pair] for pair in PAIRS])
    thresholds = centres[:, :, :1] + np.sqrt(variances[:, :, :1]) * np.linspace(-12, 12, 20001)
    errors = (
        sizes[..., None] * ndtr(np.array([[1], [-1]]) * (thresholds - centres) / np.sqrt(variances))
    ).sum(2) / sizes.sum(2)[..., None]
    turned = np.where(centres[:, :, 0] > centres[:, :, 1], errors, 1 - errors)
    assert_allclose(error(problem, labels), turned.min(-1), atol=1e-5)


def test_the_tail_and_its_slope_match_scipy(x64):
    z = np.linspace(-8, 80, 200)
    assert_allclose(jax.jit(log_tail)(z), log_ndtr(-z), rtol=1e-12, atol=1e-14)
    assert_allclose(
        jax.jit(jax.vmap(jax.grad(log_tail)))(z),
        -np.exp(-(z**2) / 2 - log_ndtr(-z)) / np.sqrt(2 * np.pi),
        rtol=1e-9,
    )


@functools.cache
def small_samples():
    """A world of ten rows a cell, and the cells of 300 samples of it and of half of each."""
    truth, samples = world()._replace(counts=np.full((TASKS, CLASSES), 10)), []
    for random in map(np.random.default_rng, range(300)):
        rows = truth.draw(random)
        half = np.arange(len(rows[0])) % 2 == 0
        samples.append([cells_of(*rows, mask) for mask in (half | True, half)])
    return truth, samples


@pytest.mark.parametrize("correction", ["trace", "halves", "none"])
def test_corrections_remove_the_bias(correction):
    (truth, samples), labels, found = small_samples(), np.tile([1.0, -1.0], (3, TASKS)), []
    for cells, half in samples:
        given = half if correction == "halves" else None
        problem = oscl.problem(cells, correction=correction, half=given)
        found.append((*oscl.moments(problem, labels), np.asarray(problem.noise).diagonal()))
    exact = oscl.population(*truth)
    for estimates, true in zip(
        zip(*found, strict=True),
        (*oscl.moments(exact, labels), np.asarray(exact.noise).diagonal()),
        strict=True,
    ):
        z = np.abs(np.mean(estimates, 0) - true) / (np.std(estimates, 0) / np.sqrt(300))
        is_variance = estimates[0] is found[0][1]  # It needs no correction.
        assert (z.max() < 4.5) == (correction != "none" or is_variance)


def test_one_row_a_cell_is_not_predicted_to_make_no_mistakes():
    task, y = np.divmod(np.arange(TASKS * CLASSES), CLASSES)
    X = np.random.default_rng(0).normal(size=(len(y), FEATURES))
    problem = oscl.problem(cells_of(X, y, task))
    assert_allclose(error(problem, np.tile([1.0, -1.0], (3, TASKS))), 0.5)
