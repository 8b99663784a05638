"""The rules against scikit-learn and SciPy, and their smooth error against counted mistakes."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal, norm, skew
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import Ridge

from jaxcl import ContinualClassifier, rules, stats
from tests.estimators.samples import FEATURES, blobs

X, Y, TASK = blobs(300)
X = X * np.linspace(0.5, 3, FEATURES) * (1 + Y[:, None] / 2) + 10
REPEATS = np.random.default_rng(7).integers(0, 4, len(X))
REPEATED = X.repeat(REPEATS, 0), Y.repeat(REPEATS)


def cells_of(X=X, y=Y, task=TASK, weights=REPEATS, covariance="cell"):
    empty = stats.init(2, 3, FEATURES, covariance=covariance)
    return stats.update(empty, X, y, task, weights=weights)


def log_posteriors(rule, X=X, task=None):
    assert rule.status == 0
    return log_softmax(np.asarray(rules.logits(rule, X, task), float), 1)


@pytest.mark.parametrize("covariance", ["cell", "task", "shared"])
@pytest.mark.parametrize("shrinkage", [0.0, 0.3, 1.0])
def test_the_discriminant_is_lda_on_repeated_rows(covariance, shrinkage):
    oracle = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(*REPEATED)
    rule = rules.discriminant(cells_of(covariance=covariance), shrinkage=shrinkage)
    assert_allclose(log_posteriors(rule), log_softmax(oracle.decision_function(X), 1), atol=1e-3)


def test_the_mixture_runs_from_lda_to_qda():
    cells = cells_of()
    linear = log_posteriors(rules.discriminant(cells))
    assert_allclose(log_posteriors(rules.mixture(cells, blend=0)), linear, atol=1e-3)
    oracle = QuadraticDiscriminantAnalysis().fit(*REPEATED)

    expected = log_softmax(oracle.decision_function(X), 1)
    assert_allclose(log_posteriors(rules.mixture(cells, blend=1)), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("penalty", [0.0, 300.0])
def test_ridge_is_ridge_regression(penalty):
    weights = REPEATS * np.array([1.0, 0.3])[TASK]
    oracle = Ridge(penalty).fit(X, np.eye(3)[Y], weights)
    rule = rules.ridge(cells_of(), np.array([1.0, 0.3]), penalty)
    assert_allclose(rules.logits(rule, X), oracle.predict(X), atol=1e-4)


@pytest.mark.parametrize("rank", [None, FEATURES, 3])
def test_a_mixture_of_cells_sums_blended_densities_and_keeps_to_a_known_task(rank):
    blend, logs = 0.7, np.zeros((2, 3, len(X)))
    within = X - np.array([X[label == Y].mean(0) for label in range(3)])[Y]
    pooled = 0.9 * np.cov(within.T, bias=True) + 0.1 * within.var(0).mean() * np.eye(FEATURES)
    root = np.linalg.cholesky(pooled)
    for task, label in np.ndindex(2, 3):
        rows = X[(task == TASK) & (label == Y)]
        own = np.cov(rows.T, bias=True)
        if rank == 3:
            values, vectors = np.linalg.eigh(own)
            whitened = np.linalg.solve(root, vectors[:, -3:] * np.sqrt(values[-3:]))
            axes, lengths, _ = np.linalg.svd(whitened, full_matrices=False)
            own = root @ (axes * (lengths**2 - lengths[-1] ** 2)) @ axes.T @ root.T
        density = multivariate_normal(rows.mean(0), (1 - blend) * pooled + blend * own)
        logs[task, label] = np.log(len(rows)) + density.logpdf(X)
    rule = rules.mixture(cells_of(weights=None), blend=blend, components="cell", rank=rank)
    assert_allclose(log_posteriors(rule), log_softmax(logsumexp(logs, 0).T, 1), atol=1e-3)
    own = logs[TASK, :, np.arange(len(X))]
    assert_allclose(log_posteriors(rule, task=TASK), log_softmax(own, 1), atol=1e-3)


@pytest.mark.parametrize("name", ["discriminant", "transfer"])
def test_the_estimator_is_the_function_on_columns_scaled_by_their_span(name):
    X, y, task = blobs(6000, shift=1.0)
    model = ContinualClassifier(name, shrinkage=0.3, task_weights={0: 4}).fit(X, y, task)
    target = "variance" if "variance" in model.describe_rule() else "identity"
    repeated = np.repeat(X, np.where(task, 1, 4), axis=0)
    scaled = X / (repeated.std(0) * np.hypot(2, skew(repeated)))
    rule = getattr(rules, name)(
        cells_of(scaled, y, task, None), shrinkage=0.3, task_weights=np.array([4, 1]), target=target
    )
    found = (
        np.log(model.predict_proba(X[:300], task[:300])),
        log_posteriors(rule, scaled[:300], task[:300]),
    )
    ours, theirs = (each - each.mean(1, keepdims=True) for each in found)
    assert_allclose(ours * theirs.std() / ours.std(), theirs, atol=0.01)


def test_with_a_variance_target_units_and_origins_do_not_matter():
    spoiled = X * np.logspace(-4, 4, FEATURES) + np.logspace(-2, 6, FEATURES)
    clean, other = (rules.mixture(cells_of(each), target="variance") for each in (X, spoiled))
    assert_allclose(log_posteriors(other, spoiled), log_posteriors(clean), atol=5e-3)


def test_logits_keep_to_the_allowed_classes():
    allowed = np.eye(3, dtype=bool)[(Y + 1) % 3]
    found = np.asarray(rules.logits(rules.ridge(cells_of()), X, allowed=allowed))
    assert (found.argmax(1) == (Y + 1) % 3).all()


@pytest.mark.parametrize("name", ["discriminant", "mixture", "ridge", "transfer"])
def test_the_error_is_the_share_of_mistakes_on_gaussian_rows(name):
    rule, (X, y, task) = getattr(rules, name)(cells_of(*blobs(300), None)), blobs(20_000, 1)
    weights, known = 1.0 + 3 * (y == 0), name == "transfer"
    wrong = np.asarray(rules.logits(rule, X, task if known else None)).argmax(1) != y
    counted = [np.average(wrong[task == t], weights=weights[task == t]) for t in (0, 1)]
    other = cells_of(X, y, task, weights)
    smooth = rules.error(rule, other, jax.random.key(0), known_task=known, draws=8000)
    assert_allclose(smooth, counted, atol=0.008)


@pytest.mark.usefixtures("x64")
def test_the_error_has_the_normal_tail_and_a_true_gradient():
    X, y = np.array([[-2.0], [0], [0], [2]]) / 2**0.5, np.array([0, 0, 1, 1])

    def errors(point):
        gap, task_weight = point
        rows = X + gap * y[:, None]
        train = stats.update(stats.init(2, 2, 1), rows + np.eye(4, 1), y, np.array([0, 1, 1, 1]))
        rule = rules.discriminant(train, jax.numpy.array([task_weight, 1]))
        test = stats.update(stats.init(2, 2, 1), rows, y, np.zeros(4, int))
        by_task = rules.error(rule, test, jax.random.key(0), draws=20_000)
        return by_task[0], by_task

    # Both classes have unit variance. With no weight on its first row, the threshold is easy.
    means, variance = np.array([0, 2**-0.5 + 1]), 1 / 3
    threshold = means.mean() + variance * np.log(1 / 2) / (means[1] - means[0])
    expected = (norm.sf(threshold + 2**-0.5) + norm.cdf(threshold - means[1])) / 2
    slopes_and_errors, point = jax.jit(jax.grad(errors, has_aux=True)), np.array([1.0, 0.5])
    assert_allclose(slopes_and_errors(np.array([1.0, 0.0]))[1], [expected, 0], atol=0.005)
    for slope, step in zip(slopes_and_errors(point)[0], 1e-6 * np.eye(2), strict=True):
        after, before = (slopes_and_errors(point + each)[1][0] for each in (step, -step))
        assert_allclose(slope, (after - before) / 2e-6, rtol=1e-4)


def test_the_error_has_a_finite_gradient_on_awkward_cells():
    rows = X[:12].copy()
    rows[:, :2], rows[:, 2] = 0, rows[:, 3]
    y, task = np.array([0] * 6 + [1] * 5 + [2]), np.array([0] * 11 + [1])

    def error(rows):
        cells = cells_of(rows, y, task, None)
        return rules.error(rules.mixture(cells), cells, jax.random.key(0), draws=16).sum()

    assert np.isfinite(jax.jit(jax.grad(error))(rows)).all()


@jax.jit
def error_and_slopes(rule, rows, excess):
    """The error on rows whose columns 1 and 2 covary too much, and its slopes by both."""
    twins = np.zeros((FEATURES, FEATURES), np.float32)
    twins[1, 2] = twins[2, 1] = 1

    def error(rows, excess):
        cells = cells_of(rows)
        other = dataclasses.replace(cells, scatter=cells.scatter * (1 + excess * twins))
        return rules.error(rule, other, jax.random.key(0)).sum()

    return jax.value_and_grad(error, (0, 1))(rows, excess)


def test_the_error_is_true_when_rounding_leaves_a_covariance_indefinite():
    """Float32 does that to columns that are nearly always at one value, like corner pixels."""
    rows = X.copy()
    rows[:, 0], rows[:, 1] = 0, rows[:, 2]
    rule = rules.discriminant(cells_of(rows))
    (sound, _), (rounded, (_, slope)), (failed, _) = jax.device_get(
        [error_and_slopes(rule, rows, excess) for excess in (0.0, 2e-5, np.nan)]
    )
    assert sound > 0.1
    assert_allclose(rounded, sound, atol=0.005)
    assert np.isfinite(slope)
    assert np.isnan(failed)


def test_the_errors_gradient_is_steady_on_a_nearly_constant_column():
    rule = rules.discriminant(cells_of())
    faint = np.c_[10 + 1e-4 * X[:, 0], X[:, 1:]]
    steep, usual = (np.linalg.norm(error_and_slopes(rule, rows, 0.0)[1][0]) for rows in (faint, X))
    assert steep < 3 * usual


@pytest.mark.parametrize("shots", [2, 3, 5])
def test_few_shot_logits_are_moderate(shots):
    random, y = np.random.default_rng(0), np.arange(50) % 10
    means, mixing = random.normal(size=(10, 32)), random.normal(size=(32, 32)) / 4
    learned, asked = means[y] + random.normal(size=(2, 50, 32)) @ mixing
    cells = stats.update(stats.init(1, 10, 32), learned, y, 0, np.arange(50) < 10 * shots)
    found = log_posteriors(rules.discriminant(cells), asked)
    assert found.min() > -30
    assert np.exp(found.max(1)).mean() == pytest.approx((found.argmax(1) == y).mean(), abs=0.2)


def test_a_class_of_one_row_among_larger_ones_leaves_the_discriminant_lda():
    weights = np.where(Y == 2, np.arange(len(Y)) == Y.argmax(), REPEATS)
    rows = X.repeat(weights, 0), Y.repeat(weights)
    with pytest.warns(UserWarning, match="Only one sample"):
        oracle = LinearDiscriminantAnalysis("lsqr", 0.1).fit(*rows)
    found = log_posteriors(rules.discriminant(cells_of(weights=weights)))
    assert_allclose(found, log_softmax(oracle.decision_function(X), 1), atol=1e-3)


def test_task_numbers_of_a_narrow_type_do_not_overflow():
    X, y, task = blobs(3000, tasks=60, shift=1.0)
    rule = rules.transfer(stats.update(stats.init(60, 3, FEATURES), X, y, task))
    own = np.int8(task[task == 59])
    assert_allclose(
        rules.logits(rule, X[task == 59], own), rules.logits(rule, X[task == 59], 59), atol=1e-4
    )
