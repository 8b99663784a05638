"""What `QuantileEnsemble` adds to its learner: ids, times, units, delays and checks."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from jaxcl import QuantileEnsemble
from jaxcl._host.notices import FillCodeWarning
from jaxcl.estimators import lanes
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
    assert_allclose(model.summary().loc[1], [own.sum(), loss(Y[own], found), coverage, 0], 1e-6)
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
    with refused(model, "row 0: it is no later"):
        model.predict_then_learn(X, Y, SERIES, time=DAYS)
    with pytest.warns(UserWarning, match="skipped: 200"):
        model = reloaded(model).partial_fit(X, Y, SERIES, time=DAYS.strftime("%d.%m.%Y"))
    whole = QuantileEnsemble().fit(X, Y, SERIES)
    assert_allclose(model.predict(X, SERIES), whole.predict(X, SERIES), atol=1e-3)


def taught_in_pieces(pieces, time, X=X, y=Y):
    """The number of rows that one series keeps of these pieces, and its warnings."""
    model = QuantileEnsemble()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in pieces:
            model.partial_fit(X[rows], y[rows], time=time[rows])
    return model.summary()["rows"].item(), " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("rows_a_day", [24, 250])
@pytest.mark.parametrize("pieces", [np.s_[:130, :140, :], np.s_[:130, 130:140, 140:]])
def test_rows_that_share_a_time_are_all_learned_once(pieces, rows_a_day):
    assert taught_in_pieces(pieces, np.arange(300) // rows_a_day)[0] == 300


def test_equal_rows_of_one_time_are_counted():
    assert taught_in_pieces(np.s_[:30, :40], np.arange(40) // 24, 0 * X, 0 * Y)[0] == 40


def test_a_late_or_corrected_outcome_is_learned_on_arrival_and_only_once():
    rows, told = taught_in_pieces([np.r_[:220, 221:250], slice(260), slice(300)], DAYS)
    assert (rows, "on arrival: 1." in told) == (300, True)
    model, corrected = QuantileEnsemble().fit(X, Y, time=DAYS), Y + (np.arange(300) == 290)
    with pytest.warns(UserWarning, match="on arrival: 1|skipped: (299|300)"):
        model.partial_fit(X, corrected, time=DAYS).partial_fit(X, corrected, time=DAYS)
    assert model.summary()["rows"].item() == 301


def test_an_older_history_is_refused_and_not_taken_for_learned():
    model = QuantileEnsemble().fit(X[100:], Y[100:], time=DAYS[100:])
    for rows in np.s_[:100, 99:, :]:
        with refused(model, "row 0: it is older"):
            model.partial_fit(X[rows], Y[rows], time=DAYS[rows])


def test_a_fill_code_is_a_missing_forecast_only_where_it_is_far_from_its_series():
    def with_code(code):
        return np.where((np.arange(300)[:, None] % 9 == 0) & np.eye(4, dtype=bool)[0], code, X)

    model = QuantileEnsemble().fit(X + 990, Y + 990, "large")
    with pytest.warns(FillCodeWarning, match="row 0, column 0: -9999"):
        found = model.predict_then_learn(with_code(-9999), Y, "small")
    assert_array_equal(found, backtest(with_code(np.nan), series=None))
    with pytest.warns(FillCodeWarning, match="row 1, column 0: 999"):
        found = model.predict([[999, 985, 985, 985], [999, 9, 9, 9]], ["large", "small"])
    expected = model.predict([[999.001, 985, 985, 985], [np.nan, 9, 9, 9]], ["large", "small"])
    assert_allclose(found, expected, atol=0.01)
    assert model.partial_fit(X[:1], [9999], "small").summary()["rows"].sum() == 601


def test_settings_reach_the_learner_and_the_file():
    model = QuantileEnsemble(settings={"memory": 3}).fit(X[:200], Y[:200], SERIES[:200])
    assert reloaded(model).state_.stored().learners[0].settings.memory.tolist() == [3] * 3
    with refused(model.set_params(settings={"window": 9}), "outside of the settings"):
        model.fit(X, Y)


def test_any_numbers_of_rows_and_series_need_two_shapes(monkeypatch):
    programs, compiled = set(), lanes._compiled
    monkeypatch.setattr(lanes, "_compiled", lambda *key: programs.add(key) or compiled(*key))
    for rows in range(1, 300, 23):
        QuantileEnsemble().fit(X[:rows], Y[:rows], np.arange(rows) % (1 + rows % 40))
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"y": [1, np.inf]}, "y holds inf in row 1"),
        ({"y": [1, np.nan]}, "y is missing .* in row 1"),
        ({"y": [1, "high"]}, "y holds high in row 1"),
        ({"y": [1, -9999]}, "row 1: the outcome -9999 is a fill code"),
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
        lambda x: replace(x, members=x.members.without([0])),
        lambda x: replace(x, options=x.options | {"window": 9}),
        lambda x: replace(x, learners={0: replace(x.learners[0], levels=np.zeros((2, 3), "f4"))}),
    ],
)
def test_a_file_whose_parts_disagree_is_refused(spoil):
    stored = QuantileEnsemble().fit(X, Y, SERIES).state_.stored()
    stored.check()
    with pytest.raises(ValueError, match="its "):
        spoil(stored).check()
