"""The default committee, row by row, against its definition in float64 with HiGHS's tableaus."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq, linprog, minimize
from scipy.special import expit, softmax

from jaxcl import PersonalizedEnsemble, ensemble
from jaxcl._core.batching import lockstep_everywhere
from tests.estimators.samples import EXPERTS

WINDOW = 100
TABLEAUS = [(0.5, 0.5), (0.3, 0.0)]  # each one's margin and prior share
RATES = [0.04, 0.01]  # of the logistic members
SLOPE, SHARPNESS, TRUST, MEMORY, LEAST_AVERAGING_RATE = 4, 8, 0.3, 0.998, 0.01
EQUAL = np.full(EXPERTS, 1 / EXPERTS)


def soft_votes(random, skills, rows):
    """Probabilities of classes 0 and 1, the labels, and the agreements that they come to."""
    y = random.integers(0, 2, rows)
    agreement = np.tanh(np.array(skills) + random.normal(size=(rows, EXPERTS)))
    return (1 + agreement[..., None] * (2 * np.eye(2)[y] - 1)[:, None]) / 2, y, agreement


def nearest_weights(point):
    level = brentq(lambda level: (point - level).clip(0).sum() - 1, point.min() - 1, point.max())
    return (point - level).clip(0)


def offline_optimum(agreement):
    """The least mean logistic loss, with a pull to equal weights that fades as rows come."""
    penalty = 1 / (4 * RATES[0] * np.sqrt(len(agreement)))

    def loss(weights):
        logistic = np.logaddexp(0, -SLOPE * agreement @ weights).mean() / SLOPE
        return logistic + penalty / 2 * ((weights - EQUAL) ** 2).sum()

    total = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    return minimize(loss, EQUAL, bounds=[(0, 1)] * EXPERTS, constraints=total, tol=1e-14).x


def vertex(window, costs, prior, margin, share):
    """The weights, at least `share * prior`, with the least sum of shortfalls from the margin."""
    rows = len(window)
    solved = linprog(
        np.r_[np.zeros(EXPERTS), costs],
        A_ub=-np.c_[window, np.eye(rows)],
        b_ub=np.full(rows, -margin),
        A_eq=[np.r_[np.ones(EXPERTS), np.zeros(rows)]],
        b_eq=1,
        bounds=[(least, None) for least in np.r_[share * prior, np.zeros(rows)]],
    )
    # Soft votes make the optimum unique, unless a whole region of weights has no loss at all.
    assert solved.fun > 1e-3
    return solved.x[:EXPERTS]


def committee(agreement, prior, weights=None):
    """The mixed weights after each row, if rows have these weights."""
    weights = np.ones(len(agreement)) if weights is None else weights
    averages, smooth = np.array([prior, prior]), np.array([prior, prior])
    losses, pull, squares = np.zeros(4), np.zeros(EXPERTS), 0.0
    for seen, (row, weight) in enumerate(zip(agreement, weights, strict=True), 1):
        losses = MEMORY * losses - weight * np.log(expit(SHARPNESS * np.r_[averages, smooth] @ row))

        slope = weight * expit(-SLOPE * smooth.mean(0) @ row)
        pull, squares = MEMORY * pull + slope * row, MEMORY * squares + slope**2
        step = pull / np.sqrt(1 + squares)
        smooth = np.array([nearest_weights(prior + rate * step) for rate in RATES])

        window = agreement[:seen][-WINDOW:], weights[:seen][-WINDOW:]
        vertices = np.array([vertex(*window, prior, *each) for each in TABLEAUS])
        averages += max(2 / (seen + 2), LEAST_AVERAGING_RATE) * (vertices - averages)
        yield softmax(-TRUST * losses) @ np.r_[averages, smooth]


def stream(random, rows):
    """One user's `soft_votes`."""
    votes, y, agreement = soft_votes(random, [0.9, 0.1, 0.6, 0.3, -0.6], rows)
    # No expert reaches a margin on the first row, so even the earliest optima are unique.
    agreement[0] = [0.1, -0.3, 0.2, -0.1, 0.0]
    votes[0], y[0] = np.c_[1 + agreement[0], 1 - agreement[0]] / 2, 0
    return votes, y, agreement


@functools.cache
def case(offline_rows, rows, weighted):
    """Offline rows, a stream, its row weights, and the committee's weights from the prior on."""
    # About one window in a thousand has two vertices whose losses float32 cannot tell apart. These
    # streams have none.
    random = np.random.default_rng(1)
    offline = soft_votes(random, [0.2, 0.9, 0.4, 0.0, -0.5], offline_rows)
    prior = offline_optimum(offline[2]) if offline_rows else EQUAL
    own = stream(random, rows)
    weights = random.uniform(0.2, 3, rows) if weighted else None
    return offline[:2], own, weights, np.array([prior, *committee(own[2], prior, weights)])


# The longer stream slides the window, and reaches the least averaging rate.
@pytest.mark.parametrize(("offline_rows", "rows"), [(0, 40), (150, 260)])
def test_the_weights_after_each_row(offline_rows, rows):
    offline, (votes, y, _), _, expected = case(offline_rows, rows, False)
    model = PersonalizedEnsemble(vote_classes=[0, 1])
    if offline_rows:
        assert_allclose(model.fit(*offline).weights()[0], expected[0], atol=1e-5)
    for row in range(rows):
        model.partial_fit(votes[[row]], y[[row]], user="ann")
        assert_allclose(model.weights("ann")[0], expected[row + 1], atol=2e-5, err_msg=f"row {row}")
    assert not model.summary()["status"].any()


@pytest.mark.parametrize(("lockstep", "rows", "weighted"), [(False, 130, True), (True, 260, False)])
def test_simulate_on_a_cpu_and_as_on_an_accelerator(lockstep, rows, weighted):
    offline, (votes, y, agreement), weights, expected = case(150, rows, weighted)
    with lockstep_everywhere(lockstep):
        state = ensemble.init(EXPERTS, 2, offline=offline)
        run = ensemble.simulate(
            votes[None], y[None], 2, state=state, row_weights=weights, weights_every=1
        )
    run = jax.device_get(run)
    assert_allclose(run.snapshots[0, :, 0], expected[1:], atol=2e-5)
    chances = expit(SHARPNESS * (expected[:-1] * agreement).sum(1))
    assert_allclose(softmax(run.logits[0], 1)[np.arange(rows), y], chances, atol=1e-4)
    assert not run.status.any()
