"""A fill code far outside its column is a gap, and one among like values is a number."""

import copy
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcl import ContinualClassifier
from jaxcl._host.notices import FillCodeWarning, WildRowWarning
from jaxcl.stats import kernel
from tests.answers import assert_same_answers, reloaded
from tests.estimators.samples import blobs

pytestmark = pytest.mark.filterwarnings("ignore:.*is a fill code")

X, Y, TASK = blobs()
CODED = (np.random.default_rng(0).random(X.shape) < 0.15) & (np.arange(6) % 3 == 0)
GAPPY, FIRST = np.where(CODED, np.nan, X), np.arange(600) < 400
PRICES = np.c_[np.exp(6.5 + 0.6 * X[:, 0]), X[:, 1:]]
PRICES[::10, 0], PRICES[5::25, 0] = 999, 9999
KERNEL = {"rule": "kernel", "random_features": 96}
OPTIONS = {
    "default": {},
    "mixture": {"rule": "mixture"},
    "ridge": {"rule": "ridge"},
    "kept rows": {"keep_rows": 1000},
    "task": {"covariance": "task"},
    "diagonal": {"covariance": "diagonal"},
    "kernel, waiting": KERNEL,
    "kernel, shared": KERNEL
    | {"feature_map": ContinualClassifier(**KERNEL).fit(X, Y).feature_map_},
}


def fitted(rows, some=slice(None), **options):
    return ContinualClassifier(**options).fit(rows[some], Y[some], TASK[some])


def assert_same(model, rows, expected, its_rows):
    def ask(model, rows):
        return {"shares": model.predict_proba(rows, TASK), "novelty": model.novelty(rows)}

    assert_same_answers(ask(model, rows), ask(expected, its_rows))


@pytest.mark.parametrize("name", OPTIONS)
def test_codes_give_the_model_of_gaps_however_they_came_and_went(name):
    rows = np.where(CODED, [-9999, 0, 0, 65535, 0, 0], X)
    model = fitted(rows, slice(1), **OPTIONS[name])
    model.partial_fit(rows[1:500], Y[1:500], task=TASK[1:500])
    model = reloaded(model).merge(fitted(rows, slice(500, None), **OPTIONS[name]))
    model.unlearn(rows[~FIRST], Y[~FIRST], TASK[~FIRST])
    assert_same(model, rows, fitted(GAPPY, FIRST, missing="impute", **OPTIONS[name]), GAPPY)


def test_the_batch_that_fixes_the_kernels_map_may_hold_codes(monkeypatch):
    monkeypatch.setattr(kernel, "FIRST_ROWS", 500)
    rows = np.where(CODED, -999, X)
    assert_same(fitted(rows, **KERNEL), rows, fitted(GAPPY, missing="impute", **KERNEL), GAPPY)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", [999, -99999.9, -(2**31), 99999999, -32768, 32767, 9.96921e36])
def test_each_code_is_a_gap_and_gets_one_notice(code, dtype):
    rows = np.where(CODED, code, X).astype(dtype)
    with pytest.warns(FillCodeWarning, match=f"{CODED.sum()} cells") as caught:
        model = fitted(rows, rule="discriminant")
    assert len(caught) == 1
    assert_same(model, rows, fitted(GAPPY, rule="discriminant", missing="impute"), GAPPY)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_price_stays_a_price(name):
    options = OPTIONS[name]
    if "feature_map" in options:
        options = KERNEL | {"feature_map": fitted(PRICES, **KERNEL).feature_map_}
    # Groups give both models the same folds.
    nudged, groups = PRICES * (1 + 1e-12), np.arange(600)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, plain = (
            ContinualClassifier(**options).fit(rows, Y, TASK, groups=groups)
            for rows in (PRICES, nudged)
        )
        assert_same(model, PRICES, plain, nudged)
    assert model.predictor().state.encoding.indicators == ()


def test_what_a_code_is_follows_the_rows_that_are_known():
    cheap = np.c_[np.where(CODED[:, 0], 9999, X[:, 0]), X[:, 1:]]
    model = fitted(cheap)
    before = copy.copy(model)
    model.partial_fit(PRICES, Y, task=2)
    assert model.predictor().state.encoding.indicators == ()
    assert_same(model.forget(2), cheap, before, cheap)
    assert model.predictor().state.encoding.indicators == ((0, None),)


@pytest.mark.filterwarnings("ignore:.*lies far outside")
@pytest.mark.parametrize("gap", [np.nan, -9999])
def test_one_wild_value_neither_hides_codes_nor_fills_gaps(gap):
    rows, y = np.where(CODED, gap, X), X[:, 0] > 0
    rows[np.argmin(CODED[:, 0]), 0] = 1e5
    clean, model = (ContinualClassifier(missing="impute").fit(x, y) for x in (GAPPY, rows))
    assert model.score(X, y) > clean.score(X, y) - 0.02 > 0.9
    assert abs(model.predictor().state.encoding.fill[0] - np.nanmean(GAPPY[:, 0])) < 0.1


@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_one_wild_value_does_not_fill_gaps_at_prediction():
    rows, y = np.where(np.arange(600)[:, None] == 0, 1e5, X), X[:, 0] + X[:, 1] > 0
    clean, model = (ContinualClassifier().fit(x, y) for x in (X, rows))
    asked = np.where(CODED, -9999, X)
    assert (model.predict(asked) == clean.predict(asked)).mean() > 0.97


def test_a_model_from_before_fingerprints_unlearns_its_prices():
    model = fitted(PRICES * (1 + 1e-12), FIRST)  # An earlier release learned codes as numbers.
    for part in model.state_.store.parts.values():
        vars(part)["prints"] = None
    model.partial_fit(PRICES[~FIRST], Y[~FIRST], task=TASK[~FIRST])
    model.unlearn(PRICES[300:500], Y[300:500], TASK[300:500])
    nudged = PRICES * (1 + 1e-12)
    assert_same(model, PRICES, fitted(nudged, np.r_[:300, 500:600]), nudged)


def test_a_few_rows_show_only_a_negative_code_to_be_a_gap():
    assert ContinualClassifier().fit([[10], [12], [999]], [0, 0, 1]).predict([[900]]) == 1
    with pytest.warns(FillCodeWarning):
        ContinualClassifier().fit([[10], [12], [-999]], [0, 1, 1])


def test_random_features_take_prices_and_refuse_codes_as_they_do_gaps():
    model = fitted(PRICES, random_features=8).unlearn(PRICES[:50], Y[:50], TASK[:50])
    expected = fitted(PRICES, slice(50, None), random_features=8).predict_proba(PRICES)
    assert_allclose(model.predict_proba(PRICES), expected, atol=3e-3)
    with pytest.raises(ValueError, match="column 3: the fill code -9999 stands for a gap"):
        model.partial_fit([[500, 0, 0, -9999, 0, 0]], [0], task=0)


def test_an_unlearned_code_leaves_no_trace():
    row = [[0, 0, 0, -9999, 0, 0]]
    model = fitted(X).partial_fit(row, [0], task=0).unlearn(row, [0], 0)
    assert model.state_.encoding.indicators == ()
    assert_same(model, X, fitted(X), X)


@pytest.mark.parametrize(
    "tiers", [[9.99, 99, 999], [9.99, 49, 99, 999, 9999], [99.99, 199, 499, 999.99, 9999.99]]
)
@pytest.mark.filterwarnings("error:.*is a fill code", "ignore:.*outside the column's usual")
def test_tiers_of_prices_stay_prices(tiers):
    price = np.resize(tiers, 600)
    rows, is_dearest = np.c_[price, X[:, 1:]], price == max(tiers)
    assert ContinualClassifier("discriminant").fit(rows, is_dearest).score(rows, is_dearest) == 1


def test_two_far_codes_of_one_column_are_both_gaps():
    rows = np.where(CODED, np.resize([999, 9999], (600, 1)), X)
    assert_same(fitted(rows), rows, fitted(GAPPY, missing="impute"), GAPPY)


def test_a_code_with_decimals_is_unlearned_in_either_precision():
    rows = np.where(CODED, -999.9, X)
    model = fitted(rows).unlearn(rows[~FIRST].astype(np.float32), Y[~FIRST], TASK[~FIRST])
    assert_same(model, np.asfortranarray(rows), fitted(GAPPY, FIRST, missing="impute"), GAPPY)


def test_a_far_value_in_many_rows_is_named_though_it_is_no_code():
    with pytest.warns(WildRowWarning, match="-5000 lies far outside"):
        fitted(np.where(CODED, -5000, X))
