"""The kernel rule: against scikit-learn's ridge, and on boundaries that no Gaussian has."""

import pickle
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import jaxcl
from jaxcl import ContinualClassifier, features
from jaxcl.features._fourier import BANDS
from jaxcl.stats import kernel as _lifted


def squares(rows, seed):
    """Three classes on a chessboard, in columns of unlike units, beside two of noise."""
    X = np.random.default_rng(seed).uniform(0, 3, (rows, 4))
    return X * [1, 1e3, 1e-3, 1] + [0, 0, 0, 1.7e9], X[:, :2].astype(int).sum(1) % 3


(X, Y), (X_TEST, Y_TEST), TASK = squares(1800, 0), squares(2000, 1), np.arange(1800) % 2


@pytest.fixture(autouse=True)
def few_first_rows(monkeypatch):
    monkeypatch.setattr(_lifted, "FIRST_ROWS", 500)


def kernel(**options):
    return ContinualClassifier("kernel", random_features=480, **options)


def assert_same(model, other):
    assert_allclose(model.predict_proba(X_TEST), other.predict_proba(X_TEST), atol=5e-3)


def test_one_class_at_a_time_it_is_near_an_svm_on_all_rows():
    model, mean, scale = ContinualClassifier("kernel"), X.mean(0), X.std(0)
    for label in range(3):
        model.partial_fit(X[label == Y], Y[label == Y], task=label)
    svm = SVC(C=30, gamma=0.5).fit((X - mean) / scale, Y).score((X_TEST - mean) / scale, Y_TEST)
    accuracy, forecast = model.score(X_TEST, Y_TEST), model.forecast()
    assert accuracy > svm - 0.015
    assert forecast.low <= 1 - accuracy <= forecast.high
    assert model.predict_proba(X_TEST).max(1).mean() == pytest.approx(accuracy, abs=0.06)
    assert_array_equal(model.predict(X_TEST, task=2), 2)
    assert_same(model.set_params(rule="auto"), ContinualClassifier().fit(X, Y, Y))


def test_scores_are_scikit_learns_ridge_with_the_penalties_described():
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    model = kernel(task_weights={1: 0.25}).fit(X, Y, TASK, sample_weight=weights)
    weights, feature_map = weights * np.where(TASK, 0.25, 1), model.feature_map_
    by_block = np.array(re.findall(r"\d[\d.e+-]*", model.describe_rule()), float)
    roots = np.sqrt(weights.sum() * by_block[feature_map.blocks])
    ridge = Ridge(1.0).fit(feature_map(X) / roots, np.eye(3)[Y], weights)
    expected, logs = ridge.predict(feature_map(X_TEST) / roots), np.log(model.predict_proba(X_TEST))
    expected, logs = (x - x.mean(1, keepdims=True) for x in (expected, logs))
    assert_allclose(logs * expected.std() / logs.std(), expected, atol=0.01)


def test_each_block_of_features_approximates_its_gaussian_kernel():
    rows = np.random.default_rng(0).normal(size=(30, 5)) / 8
    feature_map = features.fourier_map(np.zeros(5), np.ones(5), np.full(5, 1 / 64), 24_000, 0)
    found, squared = feature_map(rows), ((rows[:, None] - rows) ** 2).sum(2) * 64 / 5
    assert_allclose(jax.jit(lambda own, rows: own(rows))(feature_map, rows), found, atol=1e-4)
    for block, (size, _, _) in enumerate(BANDS[:4], 1):
        own = found[:, feature_map.blocks == block]
        assert_allclose(2 * own @ own.T / own.shape[1], np.exp(-(size**2) * squared / 2), atol=0.09)


def test_where_a_gaussian_is_right_the_default_rule_is_kept():
    random, y = np.random.default_rng(0), np.arange(2400) % 2
    rows = random.normal(size=(2400, 12))
    rows[y == 1] = rows[y == 1] @ (np.eye(12) + 0.3 * random.normal(size=(12, 12)))
    model = kernel().fit(rows[:400], y[:400])
    assert model.describe_rule().startswith("mixture")
    assert model.score(rows[400:], y[400:]) > 0.9


def test_first_rows_wait_and_then_leave_only_their_scales(tmp_path):
    model, path = kernel().fit(X[:400], Y[:400]), tmp_path / "model"
    for rows, is_kept in [(slice(400, 450), True), (slice(450, None), False)]:
        jaxcl.save(model.partial_fit(X[rows], Y[rows]), path)
        assert (X[0].tobytes() in path.read_bytes()) == is_kept == model.forecast().measured
        jaxcl.save(model, path)
        for copy in (jaxcl.load(path), pickle.loads(pickle.dumps(model))):
            assert_array_equal(copy.predict_proba(X_TEST), model.predict_proba(X_TEST))
    assert_same(model, kernel().fit(X, Y))


def test_a_fixed_map_keeps_nothing_of_a_forgotten_row():
    rows, task = np.c_[X, np.zeros(len(X))], np.arange(len(X)) == 0
    rows[0, 4], other = 5.3, rows.copy()  # Only this row has anything in the last column.
    other[0] = *X[1], 71.0
    ours, theirs = (kernel().fit(each, Y, task).forget(True) for each in (rows, other))
    assert ours.feature_map_.equals(theirs.feature_map_)


def test_with_a_shared_map_merging_forgetting_and_order_are_exact(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    jaxcl.save(kernel().fit(frame[:50], Y[:50]).feature_map_, tmp_path / "map")
    blank = kernel(feature_map=jaxcl.load(tmp_path / "map"))
    first = clone(blank).fit(frame[TASK == 0], Y[TASK == 0], 0)
    second = clone(blank).fit(frame[TASK == 1].iloc[::-1, ::-1], Y[TASK == 1][::-1], 1)
    jaxcl.save(second, tmp_path / "model")
    both = jaxcl.load(tmp_path / "model").merge(first)
    assert_same(both, clone(blank).fit(frame, Y, TASK))
    assert_same(both.set_params(task_weights={1: 0}), first)
    assert_same(both.forget(1), first)
    for other in (kernel(), ContinualClassifier()):
        with pytest.raises(ValueError, match=r"feature_map=|not made with rule='kernel'"):
            first.merge(other.fit(frame, Y))


def test_rows_that_still_wait_merge_with_any_map():
    small, large = kernel().fit(X[:200], Y[:200]), kernel().fit(X[400:], Y[400:])
    small.merge(kernel().fit(X[200:400], Y[200:400]))
    assert_same(small, kernel().fit(X[:400], Y[:400]))
    assert_same(small.merge(large), kernel(feature_map=large.feature_map_).fit(X, Y))


def test_tuning_reports_the_kernel_rules_own_errors():
    y = np.where(TASK, (Y + 1) % 3, Y)
    model = kernel().fit(X, y, TASK).set_params(task_weights={1: 0})
    trusted = ContinualClassifier(keep_rows=200).fit(X_TEST[:500], Y_TEST[:500], 0)
    trusted.partial_fit(X_TEST[500:1000], (Y_TEST[500:1000] + 1) % 3, task=1)
    errors = model.trade_off(0, 1, [1.0, 0.0], held_out=trusted)
    assert errors[0, 0] == pytest.approx(1 - model.score(X_TEST[:500], Y_TEST[:500]), abs=1e-6)
    assert errors[1, 1] < 0.3 < 0.8 < errors[0, 1]


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="before the first rows"):
        ContinualClassifier().fit(X, Y).set_params(rule="kernel").predict(X)
    with pytest.raises(ValueError, match="needs rule='kernel'"):
        ContinualClassifier(feature_map=kernel().fit(X[:9], Y[:9]).feature_map_).fit(X, Y)
    model = kernel(memory="1MiB").fit(X[:400], Y[:400], TASK[:400])
    with pytest.raises(MemoryError, match="fewer random_features"):
        model.partial_fit(X, Y, task=TASK)
    assert model.counts_.sum() == 400


@pytest.mark.parametrize("rows", [450, 1800])
def test_it_needs_no_folds(rows):
    given, expected = (X[:rows], Y[:rows]), kernel().fit(X[:rows], Y[:rows]).predict(X_TEST)
    grouped = kernel().fit(*given, groups=0)
    for model in (kernel(folds=1).fit(*given), grouped):
        assert (model.predict(X_TEST) == expected).mean() > 0.99
    assert grouped.forecast().high == 1


def test_a_map_without_names_leaves_a_frame_its_own():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = kernel(feature_map=kernel().fit(X, Y).feature_map_).fit(frame, Y)
    assert_array_equal(model.predict(frame.iloc[:, ::-1]), model.predict(X))
    with pytest.raises(ValueError, match="for other columns"):
        model.fit(X[:, :3], Y)
