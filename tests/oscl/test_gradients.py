"""Implicit gradients, and task weights chosen with them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxcl import oscl
from jaxcl._core.descent import descend
from tests.oscl.worlds import FEATURES, TASKS, cells_of, error, optimize, world

TRUTH = world()


def test_gradients_from_rows_and_weights_match_finite_differences(x64):
    X, y, task = TRUTH.draw(np.random.default_rng(0))
    other, weights = cells_of(*TRUTH.draw(np.random.default_rng(1))), np.array([0.5, 0.2, 0.3])

    def outputs(X, weights):
        problem = oscl.problem(cells_of(X, y, task))
        fit = oscl.optimize(problem, weights)
        classifier = oscl.classifier(problem, fit)
        errors = (
            oscl.error(problem, fit.labels),
            oscl.evaluate(classifier, other),
            oscl.evaluate(classifier, other, known_task=False),
        )
        return jnp.sum(jnp.array(errors)[..., 0]) + oscl.scores(classifier, X[:1]).sum()

    evaluate = jax.jit(jax.value_and_grad(outputs, (0, 1)))
    by_rows, by_weights = evaluate(X, weights)[1]
    for dX, dw in [
        (np.random.default_rng(2).normal(size=X.shape), 0 * weights),
        (0 * X, np.array([1.0, -2, 0.5])),
    ]:
        up, down = (evaluate(X + step * dX, weights + step * dw)[0] for step in (1e-4, -1e-4))
        assert (by_rows * dX).sum() + by_weights @ dw == pytest.approx(
            float(up - down) / 2e-4, rel=1e-4
        )


@jax.jit
def error_and_gradients(*arguments):
    def total(means, covariances, counts, weights):
        problem = oscl.population(means, covariances, counts, priors="counts")
        errors = oscl.error(problem, oscl.optimize(problem, weights).labels)
        return errors.sum(), errors

    return jax.grad(total, (0, 1, 3), has_aux=True)(*arguments)


IDENTITY = np.broadcast_to(np.eye(FEATURES), TRUTH.covariances.shape)
EDGES = {
    "equal variances": {"covariances": IDENTITY, "counts": np.full((3, 3), 50)},
    "equal means": {
        "means": np.ones_like(TRUTH.means),
        "covariances": IDENTITY,
        "counts": np.full((3, 3), 50),
    },
    "zero means": {"means": np.zeros_like(TRUTH.means)},
    "no crossing": {
        "means": TRUTH.means / 100,
        "covariances": IDENTITY * [[[9]], [[1]], [[1]]],
        "counts": TRUTH.counts * [100, 1, 1],
    },
    "tiny errors": {"means": 14 * TRUTH.means},
    "errors that underflow": {"means": 1000 * TRUTH.means},
    "no variance": {"covariances": 0 * IDENTITY},
    "empty cells": {"counts": TRUTH.counts * np.array([[1, 1, 0], [1, 0, 0], [0, 0, 0]])},
    "large units": {"means": 1e6 * TRUTH.means, "covariances": 1e12 * TRUTH.covariances},
}


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("weights", [[1.0, 1, 1], [1.0, 0, 0]])
def test_gradients_are_finite_in_float32(edge, weights):
    truth = TRUTH._replace(**EDGES[edge])
    gradients, errors = jax.device_get(error_and_gradients(*truth, np.array(weights)))
    assert all(np.isfinite(each).all() for each in gradients)
    assert ((errors >= 0) & (errors <= 0.5 + 1e-6)).all()
    assert not gradients[0][truth.counts == 0].any()
    if edge == "tiny errors":
        assert 0 < errors[errors > 0].min() < 1e-20


def test_tuned_weights_beat_a_grid_and_respect_caps():
    problem, free = oscl.population(*TRUTH), np.full(TASKS, np.inf)
    grid = [
        np.array(each) / 12
        for each in itertools.product(range(13), repeat=TASKS)
        if sum(each) == 12
    ]
    errors = np.array([error(problem, optimize(problem, each).labels).mean(0) for each in grid])

    worst = oscl.tune_weights(problem, "worst")
    assert worst.status == 0
    assert_allclose(
        worst.errors,
        error(problem, optimize(problem, worst.task_weights).labels).mean(0),
        rtol=1e-3,
    )
    assert worst.errors.max() <= errors.max(1).min() * 1.002

    cap = (errors[errors.mean(1).argmin(), 0] + errors[:, 0].min()) / 2
    capped = oscl.tune_weights(problem, "mean", caps=np.r_[cap, free[1:]])
    assert capped.status == 0
    assert capped.errors[0] <= cap
    assert capped.errors.mean() <= errors[errors[:, 0] <= cap].mean(1).min() * 1.002
    assert (
        oscl.tune_weights(problem, "mean", caps=np.r_[1e-4, free[1:]]).status
        == oscl.Status.CAPS_UNMET
    )


def test_errors_that_are_not_finite_meet_no_caps():
    result = oscl.tune_weights(oscl.population(TRUTH.means * np.nan, *TRUTH[1:]))
    assert result.status == oscl.Status.NOT_FINITE | oscl.Status.CAPS_UNMET
    assert np.isnan(result.errors).all()


def test_a_line_search_is_given_the_bounded_gradient():
    def step_by_grad(_updates, state, _point, *, grad, **_):
        return -grad, state

    search = optax.GradientTransformationExtraArgs(lambda _: (), step_by_grad)
    slopes = np.array([4.0, -2.0], "f4")
    points, _, _ = descend(lambda x, _: (x @ slopes, None), jnp.zeros(2), search, 2, steepest=0.5)
    assert_allclose(points[1], [-0.5, 0.25])


def test_the_trade_off_is_monotone():
    errors = oscl.trade_off(oscl.population(*TRUTH), np.linspace(0.1, 0.9, 5)).errors
    assert (np.diff(errors[:, 0]) < 0).all()
    assert (np.diff(errors[:, 1]) > 0).all()
