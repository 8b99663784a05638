"""The temperature against SciPy's minimiser, and the Brier score against its definition."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from jaxcl.selection.calibration import judge

OUTCOMES = 400
RESOLUTION = 2e-3  # of the temperature's logarithm


def sample(classes, *, lead=2.0, spread=1.0, scale=1.0):
    """Noisy scores in which the true class is ahead by `lead`, each row at its own level."""
    random = np.random.default_rng(classes)
    label = random.integers(0, classes, OUTCOMES)
    scores = spread * random.normal(size=(OUTCOMES, classes)) + lead * np.eye(classes)[label]
    return (scale * (scores + random.normal(size=(OUTCOMES, 1)))).astype(np.float32), label


def best_temperature(scores, label, rows):
    """By the rule of succession, each label gives one part in `rows + 2` to its best rival."""
    outcome, scores = np.arange(len(label)), scores.astype(float)
    rival = np.where(np.eye(scores.shape[1])[label], -np.inf, scores).argmax(1)
    share = 1 / (rows + 2)

    def loss(log_temperature):
        logs = log_softmax(scores / np.exp(log_temperature), axis=1)
        return -np.mean((1 - share) * logs[outcome, label] + share * logs[outcome, rival])

    return np.exp(minimize_scalar(loss, bounds=(-6, 16), options={"xatol": 1e-8}).x)


def brier_score(scores, label, temperature):
    probabilities = softmax(scores.astype(float) / temperature, axis=1)
    return ((probabilities - np.eye(scores.shape[1])[label]) ** 2).sum(1).mean()


def check(found, scores, label, rows, *, slack=0.0):
    temperature, brier = map(float, found)
    best = best_temperature(scores, label, rows)
    assert np.log(temperature / best) == pytest.approx(0, abs=RESOLUTION + slack)
    assert brier == pytest.approx(brier_score(scores, label, temperature), rel=1e-4 + slack)


@pytest.mark.parametrize("classes", [2, 9, 100])
@pytest.mark.parametrize("scale", [0.05, 1, 3000])
@pytest.mark.parametrize("rows", [10.0, 1e6])
def test_the_temperature_minimises_the_log_loss(classes, scale, rows):
    scores, label = sample(classes, scale=scale)
    check(judge(scores, label, rows), scores, label, rows)


def test_ranking_may_heed_only_the_best_rivals():
    scores, label = sample(20)
    own = np.eye(20, dtype=bool)[label]
    last_rival = np.sort(np.where(own, -np.inf, scores))[:, [-8]]
    kept = np.where(own | (scores >= last_rival), scores, -np.inf)
    check(judge(scores, label, 400.0, rivals=8), kept, label, 400)


def test_the_other_rivals_matter_little_where_errors_are_few():
    scores, label = sample(20, lead=4)
    check(judge(scores, label, 400.0, rivals=8), scores, label, 400, slack=0.02)


def test_classes_that_are_ruled_out_get_no_probability():
    scores, label = sample(9)
    out = np.random.default_rng(0).random(scores.shape) < 0.5
    out[np.arange(OUTCOMES), label] = out[np.arange(OUTCOMES), label - 1] = False
    scores[out] = -np.inf
    check(judge(scores, label, 400.0), scores, label, 400)


def test_outcomes_that_no_temperature_could_change_are_left_out():
    scores, label = sample(9)
    own = np.eye(9, dtype=bool)[label]
    scores[:50][own[:50]] = -np.inf
    scores[50:100][~own[50:100]] = -np.inf
    check(judge(scores, label, 400.0), scores[100:], label[100:], 400)
    alone = np.where(own, 0, -np.inf).astype(np.float32)
    assert tuple(map(float, judge(alone, label, 400.0))) == (1, 0)


@pytest.mark.parametrize("rows", [3.0, 100.0])
def test_being_always_right_does_not_teach_certainty(rows):
    scores, label = sample(9, lead=8)
    assert (scores.argmax(1) == label).all()
    check(judge(scores, label, rows), scores, label, rows)

    # With equal leads, the probability is that of the rule of succession.
    scores, label = sample(2, lead=1, spread=0)
    temperature = float(judge(scores, label, rows)[0])
    assert 1 / temperature == pytest.approx(np.log(rows + 1), rel=RESOLUTION)
