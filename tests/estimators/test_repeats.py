"""Tables in which many rows are equal: by chance, since few are possible, or as duplicates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcl import ContinualClassifier
from tests.answers import answers, assert_same_answers

POINTS = np.random.default_rng(1).normal(size=(6, 8))
# For each table, its different rows and its number of classes.
TABLES = {
    "three categories": (pd.DataFrame({"colour": ["red", "green", "blue"]}), 3),
    "two categories in one fold": (pd.DataFrame({"grade": ["a", "b"]}), 2),
    "a number with gaps": (pd.DataFrame({"rating": [1.0, 5.0, np.nan]}), 3),
    "binary columns": (pd.DataFrame([[0, 0], [1, 0], [0, 1], [1, 1]]), 2),
    "whole numbers": (pd.DataFrame(np.c_[[0, 9, 1, 8, 2, 7], [1, 2, 3, 1, 2, 3]]), 2),
    "points": (pd.DataFrame(POINTS), 2),
}
every_table = pytest.mark.parametrize("name", TABLES)


def drawn(name, rows, seed=0):
    """Each different row has its own class four times in five, so the least error is 20%."""
    (different, classes), random = TABLES[name], np.random.default_rng(seed)
    which = random.integers(len(different), size=rows)
    slip = (random.random(rows) < 0.2) * random.integers(1, classes, rows)
    return different.iloc[which], (which + slip) % classes


def new_model(**options):
    return ContinualClassifier(missing="impute", **options)


@every_table
@pytest.mark.parametrize("rows", [300, 2000])
def test_the_forecast_and_the_probabilities_are_those_of_the_rows(name, rows):
    X, y = drawn(name, rows)
    model = new_model().fit(X, y)
    forecast, error = model.forecast(), 1 - model.score(X, y)
    assert error == pytest.approx(0.2, abs=0.04)
    assert forecast.low < error < forecast.high < forecast.low + 0.15
    assert model.predict_proba(X).max(1).mean() == pytest.approx(1 - error, abs=0.02)
    assert not model.is_novel(X, false_alarms=0.01).any()


@pytest.mark.parametrize("rule", ["auto", "ridge", "kernel"])
def test_sets_hold_about_one_class(rule):
    model = new_model(rule=rule, keep_rows=100).fit(*drawn("three categories", 300))
    X, y = drawn("three categories", 2000, seed=1)
    sets = model.predict_set(X, 0.7)
    assert sets.sum(1).mean() == pytest.approx(1, abs=0.1)
    assert sets[np.arange(len(y)), y].mean() > 0.7


@pytest.mark.parametrize("name", ["a number with gaps", "whole numbers", "points"])
def test_order_merging_and_unlearning_change_nothing(name):
    (X, y), extra = drawn(name, 300), drawn(name, 40, seed=1)
    ours, theirs = (new_model().fit(X.iloc[x], y[x]) for x in (np.s_[:99:-1], np.s_[:100]))
    ours.partial_fit(*extra).merge(theirs).unlearn(*extra)
    assert_same_answers(answers(ours, X), answers(new_model().fit(X, y), X))


@pytest.mark.parametrize("name", ["three categories", "points"])
def test_counts_as_weights_are_the_same_as_repeats(name):
    X, y = drawn(name, 300)
    _, first, counts = np.unique(np.c_[X.index, y], axis=0, return_index=True, return_counts=True)
    counted = new_model().fit(X.iloc[first], y[first], sample_weight=counts)
    repeated = new_model().fit(X, y)
    assert_allclose(counted.predict_proba(X), repeated.predict_proba(X), atol=1e-3)
    assert str(counted.forecast()) == str(repeated.forecast())


def test_weights_of_rows_that_repeat_are_not_counts():
    X, y = drawn("three categories", 300)
    weights = np.random.default_rng(0).integers(1000, 9000, len(y))
    assert new_model().fit(X, y, sample_weight=weights).forecast().rows <= 300


def test_a_few_rows_that_always_have_their_own_labels_are_forecast_to_be_right():
    X, _ = drawn("points", 300)
    model = new_model().fit(X, X.index % 2)
    assert model.score(X, X.index % 2) == 1
    assert model.forecast().high < 0.02


def noise(rows):
    """Labels that have nothing to do with the rows, so any rule errs on half of the new ones."""
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 12)), random.integers(2, size=rows)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("rows", "rule"), [(40, "auto"), (100, "auto"), (300, "kernel")])
def test_duplicates_tell_nothing_new(rows, rule, binary):
    X, y = noise(rows)
    model = ContinualClassifier(rule, random_features=128 * (rule == "kernel"))
    forecast = model.fit((X > 0 if binary else X).repeat(15, 0), y.repeat(15)).forecast()
    assert forecast.high > 0.5
    assert forecast.rows <= rows


def test_a_table_copied_many_times_gives_the_model_of_one_copy():
    X, y = noise(14)
    once, often = (ContinualClassifier().fit(X.repeat(n, 0), y.repeat(n)) for n in (1, 100))
    assert_same_answers(answers(often, X) | {"counts_": once.counts_}, answers(once, X))


def test_kept_rows_that_lack_a_very_common_row_do_not_mislead():
    X, y = noise(1000)
    X += 3 * y[:, None]
    X[:600] = 0  # These rows say nothing, so the least error is 30%.
    model = ContinualClassifier(keep_rows=10).fit(X, y)
    assert model.forecast().low < 0.3 < model.forecast().high


@pytest.mark.parametrize("name", ["three categories", "a number with gaps", "binary columns"])
def test_rows_recur_with_more_weights_than_fingerprints_are_kept(name):
    X, y = drawn(name, 12_000)
    model = new_model().fit(X, y, sample_weight=np.random.default_rng(0).random(len(y)) + 0.5)
    assert not all(part.knows_its_rows for part in model.state_.store.ordered)
    assert model.forecast().low < 0.2 < model.forecast().high < 0.23
    assert model.predict_proba(X[:100]).max(1).mean() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("name", ["two categories in one fold", "whole numbers"])
def test_a_model_from_before_fingerprints_gives_the_same_answers(name):
    X, y = drawn(name, 300)
    new, old = new_model().fit(X, y), new_model().fit(X, y)
    for part in old.state_.store.ordered:
        object.__setattr__(part, "prints", None)
    assert_same_answers(answers(old, X), answers(new, X))


@pytest.mark.parametrize("form", ["low_rank", "task"])
def test_points_recur_in_coarser_forms(form):
    X, y = drawn("points", 2000)
    model = new_model(covariance=form).fit(X, y)
    assert model.forecast().low < 1 - model.score(X, y) < model.forecast().high < 0.25
