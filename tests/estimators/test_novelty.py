"""Rows unlike any that were learned; and classes with only a few examples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import skew
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from jaxcl import ContinualClassifier
from tests.estimators.samples import blobs

X, Y, TASK = blobs(3000)


@pytest.mark.parametrize(("form", "blend"), [("cell", 0.5), ("task", 0)])
def test_it_is_the_distance_by_a_covariance_half_the_classs_own(form, blend):
    model = ContinualClassifier(covariance=form).fit(X * np.logspace(-3, 3, 6), Y, TASK)
    rows = X / (X.std(0) * np.hypot(2, skew(X)))
    means, own = zip(
        *((rows[k == Y].mean(0), np.cov(rows[k == Y].T)) for k in range(3)), strict=True
    )
    pooled = np.average(own, 0, np.bincount(Y) - 1)
    # The oracle approximating shrinkage of Chen and others, to two digits.
    squares, rest = (pooled**2).sum() / pooled.trace() ** 2, 1 - 2 / 6
    shrinkage = float(f"{(rest * squares + 1) / ((len(X) - 3 + rest) * (squares - 1 / 6)):.2g}")
    pooled = (1 - shrinkage) * pooled + shrinkage * pooled.trace() / 6 * np.eye(6)
    distances = [
        cdist(
            3 * rows[:50], [mean], "mahalanobis", VI=np.linalg.inv(pooled + blend * (each - pooled))
        )
        for mean, each in zip(means, own, strict=True)
    ]
    found = model.novelty(3 * X[:50] * np.logspace(-3, 3, 6))
    assert_allclose(found, np.min(distances, 0)[:, 0] ** 2 / 6, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"covariance": "shared"}, {"keep_rows": 400}], ids=str)
@pytest.mark.parametrize("tails", [0, 0.3])
def test_false_alarms_are_near_the_rate_asked(options, tails):
    def sample(rows, seed):
        random = np.random.default_rng(seed)
        y, spread = np.arange(rows) % 8, np.exp(tails * random.normal(size=(rows, 1)))
        return 4 * np.eye(20)[y] + spread * random.normal(size=(rows, 20)), y

    models = [ContinualClassifier(**options).fit(*sample(3200, seed)) for seed in range(4)]
    rows, _ = sample(20_000, 9)
    for rate in (0.02, 0.1):
        alarms = np.mean([model.is_novel(rows, rate) for model in models])
        # Here every stray row strays outward, where the modelled threshold allows for half.
        factor = 2.2 if tails and "keep_rows" not in options else 1.5
        assert rate / 1.5 < alarms < rate * factor
    assert models[0].is_novel(np.r_[rows[:50] + 9, [[1e15] * 20]]).all()


def test_an_unseen_digit_stands_out():
    rows, y = load_digits(return_X_y=True)
    is_test = np.arange(len(y)) % 3 == 0
    model = ContinualClassifier().fit(rows[~is_test & (y != 4)], y[~is_test & (y != 4)])
    assert 0.02 < model.is_novel(rows[is_test & (y != 4)]).mean() < 0.08
    assert roc_auc_score(y[is_test] == 4, model.novelty(rows[is_test])) > 0.95


@pytest.mark.parametrize("change", [{"year": 2025}, {"rate": 0.0}])
def test_a_change_in_a_constant_column_is_novel(change):
    table = pd.DataFrame({"x": X[:, 0], "year": 2024, "rate": 0.1})
    model = ContinualClassifier().fit(table, Y)
    assert_allclose(model.novelty(table.astype({"rate": "f4"})), model.novelty(table), atol=1e-4)
    assert model.is_novel(table.assign(**change), 0.01).all()


def test_a_change_in_a_constant_column_is_usual_among_many_rare_flags():
    flags = np.random.default_rng(0).random((600, 200)) < 0.002
    rows = np.c_[X[:600], flags]
    model = ContinualClassifier().fit(rows[:300], Y[:300])
    unseen = flags[:, ~flags[:300].any(0)].any(1)
    assert unseen.sum() > 30
    assert model.is_novel(rows[unseen]).mean() < 0.2


def test_too_few_rows_give_scores_but_no_threshold():
    model = ContinualClassifier().fit([[0, 0], [4, 4]], ["a", "b"])
    assert np.diff(model.novelty([[0, 0], [1, 0], [9, -9]])).min() > 0
    with pytest.raises(ValueError, match="too few rows"):
        model.is_novel([[0, 0]])
    with pytest.raises(ValueError, match="false_alarms must be"):
        model.is_novel([[0, 0]], 5)


@pytest.mark.parametrize("rule", ["auto", "discriminant"])
def test_balanced_classes_of_five_examples_do_not_lose_for_their_noise(rule):
    random = np.random.default_rng(0)
    means, y = 0.35 * random.normal(size=(8, 100)), np.repeat(np.arange(8), [200] * 5 + [5] * 3)
    y_test = np.arange(4000) % 8
    rows, test = (means[each] + random.normal(size=(len(each), 100)) for each in (y, y_test))
    ours, theirs = (
        (model.fit(rows, y).predict(test) == y_test).reshape(-1, 8).mean(0)
        for model in (
            ContinualClassifier(rule, class_weight="balanced"),
            LogisticRegression(C=0.01, class_weight="balanced"),
        )
    )
    assert ours[5:].mean() > max(theirs[5:].mean(), ours[:5].mean() - 0.12)
    assert ours.mean() > theirs.mean()
