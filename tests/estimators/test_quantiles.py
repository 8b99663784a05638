"""What `QuantileEnsemble` adds to its learner: ids, times, units, delays and checks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from jaxcl import QuantileEnsemble
from tests.answers import refused, reloaded
from tests.estimators.samples import forecasts

LEVELS = [0.1, 0.5, 0.9]
X, Y, SERIES = forecasts(300)
DAYS = pd.date_range("2024-01-01", periods=len(Y))


def backtest(X=X, y=Y, series=SERIES, **arguments):
    return QuantileEnsemble().predict_then_learn(X, y, series, **arguments)


def test_series_of_any_length_are_each_as_if_alone():
    series = np.random.default_rng(0).permutation(np.r_[[0] * 200, np.arange(100) ** 2 // 250 + 1])
    together = backtest(series=series)
    assert (np.diff(together) >= 0).all()
    for name in (0, 1, 7, 40):
        own = series == name
        assert_allclose(together[own], backtest(X[own], Y[own], None), atol=1e-3)


def test_a_backtest_gives_what_predict_would_have():
    model = QuantileEnsemble().fit(X[:-1], Y[:-1], SERIES[:-1])
    assert_allclose(model.predict(X[-1:], SERIES[-1:]), backtest()[-1:], atol=1e-4)


def test_a_window_is_exact_quantile_regression_and_a_delay_holds_outcomes_back():
    model, x = QuantileEnsemble(window=21), X[:, 0]  # One forecast needs no second axis.
    found = model.predict_then_learn(x[:50], Y[:50], "late", delay=2)
    found = np.r_[found, reloaded(model).predict_then_learn(x[50:60], Y[50:60], "late", delay=2)]
    for row in (30, 50, 51, 59):
        known = X[row - 23 : row - 2, :1], Y[row - 23 : row - 2]
        fits = (QuantileRegressor(quantile=level, alpha=0).fit(*known) for level in LEVELS)
        assert_allclose(found[row], sorted(fit.predict(X[[row], :1])[0] for fit in fits), atol=1e-3)

    # Each series has a delay of its own, and `predict` uses every outcome that has come.
    model.partial_fit(x[:48], Y[:48], "prompt").partial_fit(x[:40], Y[:40], "changed")
    model.predict_then_learn(x[40:48], Y[40:48], "changed", delay=2)
    answers = reloaded(model).predict(x[[50, 50, 52]], ["prompt", "changed", "late"])
    assert_allclose(answers, found[[50, 50, 52]], atol=1e-3)


def test_the_summary_and_the_score_are_pinball_loss_and_coverage():
    def loss(y, predicted):
        return np.mean(
            [mean_pinball_loss(y, x, alpha=at) for x, at in zip(predicted.T, LEVELS, strict=True)]
        )

    model, own = QuantileEnsemble(), SERIES == 1
    found = model.predict_then_learn(X, Y, SERIES)[own]
    coverage = np.mean((found[:, 0] <= Y[own]) & (Y[own] <= found[:, 2]))
    assert_allclose(model.summary().loc[1], [own.sum(), loss(Y[own], found), coverage, 0])
    assert_allclose(model.score(X, Y, SERIES), -loss(Y, model.predict(X, SERIES)))


def test_a_far_origin_costs_no_digits():
    assert_allclose(backtest(X + 1e9, Y + 1e9) - 1e9, backtest(), atol=1e-3)


def test_the_first_row_neither_spoils_the_origin_nor_gives_its_outcome_away():
    def with_first(forecast):
        x = np.r_[forecast, X[1:60, 0]] + 1e9
        return QuantileEnsemble(window=21).predict_then_learn(x, Y[:60] + 1e9) - 1e9

    for forecast in (1e14, np.nan):
        assert_allclose(with_first(forecast)[30:], with_first(X[0, 0])[30:], atol=1e-3)
    assert_array_equal(with_first(np.nan)[0], -1e9)


def test_frames_are_matched_by_name_and_a_forecast_may_be_missing_for_a_while():
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.loc[:5, "a"] = frame.loc[100:160, "b"] = frame.loc[200] = np.nan
    model = QuantileEnsemble()
    found = model.predict_then_learn(frame, pd.Series(Y), pd.Series(SERIES))
    assert np.isfinite(found).all()
    assert np.abs(found - backtest())[100:160].mean() < 1
    assert_array_equal(model.predict(frame[list("dcba")], 0), model.predict(frame.to_numpy(), 0))


def test_rows_are_learned_in_the_order_of_their_times_and_only_once():
    order, model = np.random.default_rng(0).permutation(200), QuantileEnsemble()
    found = model.predict_then_learn(X[order], Y[order], SERIES[order], time=DAYS[order])
    assert_allclose(found, backtest()[order], atol=1e-3)
    with refused(model, "row 0 is no later"):
        model.predict_then_learn(X, Y, SERIES, time=DAYS)
    with pytest.warns(UserWarning, match="skipped: 200"):
        model = reloaded(model).partial_fit(X, Y, SERIES, time=DAYS.strftime("%d.%m.%Y"))
    whole = QuantileEnsemble().fit(X, Y, SERIES)
    assert_allclose(model.predict(X, SERIES), whole.predict(X, SERIES), atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"y": [1, np.inf]}, "y holds inf in row 1"),
        ({"y": [1, np.nan]}, "y is missing .* in row 1"),
        ({"y": [1, "high"]}, "y holds high in row 1"),
        ({"y": [1e30, 1]}, r"y holds 1e\+30 in row 0"),
        ({"X": [[1, 2, 3, 4], [1, 2, "x", 4]]}, "'x' in row 1 is not a number"),
        ({"X": [1, 2]}, "1 features"),
        ({"time": ["2024-01-01", None]}, "in row 1 is missing"),
        ({"time": ["01/02/2024", "01/03/2024"]}, "day and month in doubt"),
    ],
)
def test_bad_rows_are_named_and_nothing_is_learned(arguments, cause):
    model = QuantileEnsemble().fit(X, Y, SERIES)
    with refused(model, cause):
        model.partial_fit(**{"X": X[:2], "y": Y[:2], "series": 0} | arguments)


@pytest.mark.parametrize("levels", [[0.5, 1], [0, 0.5], [10, 90], [np.nan], [], [0.5, 0.5]])
def test_a_bad_level_is_named(levels):
    model = QuantileEnsemble(levels)
    with refused(model, f"quantiles .*{levels[-1] if levels else ''}"):
        model.partial_fit(X, Y)


def test_an_unknown_series_is_an_error_at_prediction():
    model = QuantileEnsemble().fit(X, Y, SERIES)
    with refused(model, "unknown series 7"):
        model.predict(X[:2], [0, 7])
    assert model.predict(X[:0], SERIES[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: replace(x, series=x.series[1:]),
        lambda x: replace(x, options=x.options | {"window": 9}),
        lambda x: replace(x, tallies=x.tallies | {"rows": -x.tallies["rows"]}),
        lambda x: replace(x, learners={0: replace(x.learners[0], levels=np.zeros((2, 3), "f4"))}),
    ],
)
def test_a_file_whose_parts_disagree_is_refused(spoil):
    stored = QuantileEnsemble().fit(X, Y, SERIES).state_.stored()
    stored.check()
    with pytest.raises(ValueError, match="its "):
        spoil(stored).check()
