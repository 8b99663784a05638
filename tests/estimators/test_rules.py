"""What the classifier's rules achieve, against rules that know the truth or counted errors."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import ContinualClassifier, oscl
from tests.estimators.samples import FEATURES, blobs
from tests.oscl import worlds


@pytest.mark.parametrize(
    "rule", ["auto", "discriminant", "mixture", "transfer", "ridge", "oscl", "spca"]
)
def test_forecasts_and_probabilities_match_the_test_rows(rule):
    model, (X, y, task) = ContinualClassifier(rule).fit(*blobs(3000)), blobs(10_000, 1)
    forecast = model.forecast()
    assert forecast.low <= 1 - model.score(X, y) <= forecast.high < forecast.low + 0.1

    # A task's or a class's share of 3,000 rows has a standard error of about 0.01.
    for known in (None, task):
        forecast, shares = (
            model.forecast(known_task=known is not None),
            model.predict_proba(X, known),
        )
        assert_array_equal(shares.argmax(1), model.predict(X, known))
        wrong = shares.argmax(1) != y
        assert shares.max(1).mean() == pytest.approx(1 - wrong.mean(), abs=0.035)
        assert_allclose(
            list(forecast.per_task.values()), [wrong[task == t].mean() for t in (0, 1)], atol=0.04
        )
        assert_allclose(
            1 - forecast.confusion.diagonal(), [wrong[y == k].mean() for k in range(3)], atol=0.04
        )


def unlike_gaussians(rows, seed, features, classes, unlike):
    """Gaussian classes whose covariances differ by `unlike`; with the truth's predictions."""
    fixed, random = np.random.default_rng(1), np.random.default_rng(seed)
    means = 0.8 * fixed.normal(size=(classes, features))
    roots = np.eye(features) + unlike * fixed.normal(size=(classes, features, features))
    y = random.integers(0, classes, rows)
    X = means[y] + np.einsum("nd,nde->ne", random.normal(size=(rows, features)), roots[y])
    densities = [
        scipy.stats.multivariate_normal(mean, root.T @ root, allow_singular=True).logpdf(X)
        for mean, root in zip(means, roots, strict=True)
    ]
    return X, y, np.argmax(densities, 0)


def test_classes_with_their_own_covariances_get_nearly_the_best_rule_and_a_true_forecast():
    X, y, _ = unlike_gaussians(6000, 0, FEATURES, 12, 0.3)
    model = ContinualClassifier().fit(X, y)
    X, y, best = unlike_gaussians(9000, 1, FEATURES, 12, 0.3)
    error = 1 - model.score(X, y)
    assert error < (best != y).mean() + 0.025
    assert model.forecast().error == pytest.approx(error, abs=0.04)


def test_a_shared_covariance_does_not_hide_two_wide_classes():
    random = np.random.default_rng(0)
    y = np.arange(24_000) % 12
    X = random.normal(size=(len(y), FEATURES)) * np.where(y < 2, 1, 0.05)[:, None]
    X[:, 0] += np.where(y < 2, y, 20 * y)
    model = ContinualClassifier(covariance="shared").fit(X[:12_000], y[:12_000])
    error = 1 - model.score(X[12_000:], y[12_000:])
    assert error == pytest.approx(scipy.stats.norm.sf(0.5) / 6, abs=0.005)
    # One covariance for all would put it at 2.2%.
    assert 0.035 < model.forecast().error < 0.065


def test_a_rule_for_strangers_has_no_gaussian_for_each_cell():
    model = ContinualClassifier().fit(*blobs(3000, shift=3))
    assert "each cell" in model.describe_rule()
    assert "each cell" not in model.set_params(unknown_task="shared").describe_rule()


def test_few_rows_give_a_wide_interval():
    X, y, _ = blobs(20)
    assert ContinualClassifier().fit(X + 30 * y[:, None], y).forecast().high > 0.1


def test_a_class_that_is_never_held_out_is_not_taken_to_be_wrong():
    X, y, _ = blobs(120)
    X += 30 * np.eye(3, FEATURES)[y]
    assert "cannot tell" in str(ContinualClassifier().fit(X, y, groups=y).forecast())
    groups = np.where(y == 0, -1, np.arange(len(y)))
    forecast = ContinualClassifier().fit(X, y, groups=groups).forecast()
    assert forecast.low == 0
    assert forecast.high > (y == 0).mean()


def test_auto_sees_classes_that_differ_only_in_spread_or_by_task():
    random = np.random.default_rng(0)
    y, task, noise = (
        random.integers(0, 2, 4000),
        random.integers(0, 2, 4000),
        random.normal(size=(4000, FEATURES)),
    )
    crossed = noise + 6 * np.column_stack([task, task ^ y] * 3)
    for X in (noise * (1 + 3 * y[:, None]), crossed):
        model = ContinualClassifier().fit(X[:2000], y[:2000], task[:2000])
        assert model.score(X[2000:], y[2000:]) > 0.95
        assert (
            model.set_params(rule="discriminant").score(X[2000:], y[2000:]) < 0.77
        )  # A line gets three corners of four.


def test_random_features_make_the_discriminant_non_linear():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    y = X[:, 0] * X[:, 1] > 0
    assert (
        ContinualClassifier("discriminant", random_features=30)
        .fit(X[:1000], y[:1000])
        .score(X[1000:], y[1000:])
        > 0.9
    )


def test_a_new_person_gains_from_a_few_rows():
    X, y, person = blobs(20_000, tasks=30, shift=1.0)
    model = ContinualClassifier(task_classes="all", unknown_task="shared").fit(
        X[person < 20], y[person < 20], person[person < 20]
    )
    new, before = person >= 20, model.score(X[person >= 20], y[person >= 20], task=25)
    few = np.concatenate(
        [
            np.flatnonzero((person == p) & (y == k))[:2]
            for p in range(20, 30)
            for k in range(2 + (p > 20))
        ]
    )
    model.partial_fit(X[few], y[few], task=person[few])
    assert model.score(X[new], y[new], task=person[new]) > before + 0.08
    assert 2 in model.predict(X, task=20)
    with pytest.warns(UserWarning, match="task 20 has rows only of 0, 1"):
        assert 2 not in model.set_params(task_classes="own").predict(X, task=20)


@pytest.mark.parametrize("rule", ["oscl", "spca"])
def test_the_estimator_equals_the_functions(rule):
    X, y, task = blobs()
    # With empty columns and an empty third task, the functions share the programs of tests/oscl.
    wide = np.pad(X, ((0, 0), (0, worlds.FEATURES - FEATURES)))
    problem = oscl.problem(worlds.cells_of(wide, y, task))
    model = ContinualClassifier(rule).fit(X, y, task)
    for known, options in [
        (None, {"threshold": "shared"}),
        (1, {"weights": [0, 1, 0], "diagnose": True}),
    ]:
        fit = worlds.optimize(problem, **options) if rule == "oscl" else oscl.plain(problem)
        classifier = oscl.classifier(
            problem, fit, placement="optimal" if rule == "oscl" else "midpoint"
        )
        assert (model.predict(X, known) == oscl.predict(classifier, wide, known)).mean() > 0.995


@pytest.mark.parametrize(
    "options", [{"correction": "halves", "covariance": "shared"}, {"contrasts": "one-vs-all"}]
)
def test_oscl_in_a_mixture_of_scenarios(options):
    X, y, _ = blobs(2000, classes=5, shift=0)
    X, task = (
        X + 6 * np.eye(5, FEATURES)[y],
        np.where(X[:, 5] > 0, y // 2, np.where(np.isin(y, [1, 2]), 3, y // 2)),
    )
    model = ContinualClassifier("oscl", **options).fit(X, y, task)
    assert model.score(X, y) > 0.9
    assert model.score(X, y, task) > 0.97
    assert set(model.predict(X, task=3)) == {1, 2}
    assert set(model.predict(X, task=2)) == {4}


def test_task_weights_trade_tasks_off_without_the_data():
    model, test = (
        ContinualClassifier("oscl").fit(*blobs(4000, shift=1.5)),
        blobs(10_000, 1, shift=1.5),
    )

    def errors():
        return np.array(
            [1 - model.score(test[0][test[2] == t], test[1][test[2] == t]) for t in (0, 1)]
        )

    equal = errors()
    model.task_weights = {0: 100}
    assert (np.sign(errors() - equal) == [-1, 1]).all()
    model.tune_task_weights("worst")
    assert errors().max() < equal.max()
    weights = model.task_weights
    with pytest.raises(ValueError, match="caps cannot be met"):
        model.tune_task_weights("worst", caps={0: 1e-9}, held_out=ContinualClassifier().fit(*test))
    assert model.task_weights == weights
