"""The commands on tables of forecasts."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import QuantileEnsemble, load
from jaxcl.tables.readers import _table
from jaxcl.tables.times import parse_times
from tests.estimators.samples import forecasts

LEVELS = np.array([0.1, 0.5, 0.9])
X, Y, SITE = (each.round(3) for each in forecasts(400, series=2))
SITE = np.array(["007", "<b>"])[SITE]
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(
    day=pd.date_range("2024-01-01", periods=len(Y)), site=SITE, price=Y
)
ROLES = "--label price --series site"
NEW = f"{ROLES} --quantiles 0.1,0.5,0.9"


def assert_is_pythons_model(jaxcl, name):
    TABLE[:9].assign(price=np.nan).to_csv("future", index=False)
    found = pd.read_csv(io.StringIO(jaxcl(f"predict {name} future --series site").out))
    assert list(found) == ["q0.1", "q0.5", "q0.9"]
    assert_allclose(found, QuantileEnsemble().fit(X, Y, SITE).predict(X[:9], SITE[:9]), atol=1e-3)


@pytest.fixture
def learned(jaxcl):
    TABLE[:250].to_csv("old", index=False)
    TABLE[250:].to_csv("new", index=False)
    return jaxcl(f"learn m old {NEW}")


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.to_csv("t", index=False),
        lambda t: t.to_csv("t", index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda t: t.to_csv("t", index=False, date_format="%m/%d/%y %I:%M %p"),
        lambda t: t.rename(columns={"day": "Date"}).to_csv("t", index=False, date_format="%Y%m%d"),
        lambda t: t.to_parquet("t", index=False, row_group_size=90),
        lambda t: (t.to_excel("t.xlsx", index=False), Path("t.xlsx").rename("t")),
    ],
)
def test_rows_out_of_order_and_rows_of_the_future_give_the_clean_model(jaxcl, write, monkeypatch):
    monkeypatch.setattr(_table, "MOST_ROWS", 150)
    future = TABLE[:5].assign(price=np.nan, day=pd.Timestamp("2030-01-01"))
    write(pd.concat([TABLE, future]).sample(frac=1, random_state=0))
    told = jaxcl(f"learn m t {NEW}").err
    assert "no outcome are passed over: 5" in told
    assert "Learned 400 rows. m has 2 series" in told
    assert_is_pythons_model(jaxcl, "m")


@pytest.mark.usefixtures("learned")
def test_a_file_that_has_grown_teaches_only_its_new_rows(jaxcl):
    assert "already learned" in jaxcl(f"learn m old {ROLES}").err
    TABLE.to_csv("old", index=False)
    assert "Learned 150 rows" in jaxcl(f"learn m old {ROLES}").err
    assert_is_pythons_model(jaxcl, "m")
    assert "Learned 400 rows" in jaxcl(f"learn m old {ROLES} --again").err


@pytest.mark.usefixtures("learned")
def test_evaluate_is_a_backtest_beside_the_plain_errors_quantiles(jaxcl):
    before, plain = Path("m").read_bytes(), []
    facts = json.loads(jaxcl(f"evaluate m new {ROLES} --json").out)
    for row in range(250, 400):
        errors = (Y - X.mean(1))[:row][SITE[:row] == SITE[row]]
        plain.append(X[row].mean() + np.quantile(errors[-100:], LEVELS))
    own = QuantileEnsemble().predict_then_learn(X, Y, SITE)[250:]
    for prefix, predicted in {"": own, "plain_": plain}.items():
        over = Y[250:, None] - predicted
        loss = np.maximum(LEVELS * over, (LEVELS - 1) * over)
        assert_allclose(facts[f"{prefix}loss"], loss.mean(), rtol=1e-4)
        assert facts[f"{prefix}coverage"] == np.mean((over[:, 0] >= 0) & (over[:, 2] <= 0))
        assert_allclose([x[f"{prefix}loss"] for x in facts["quantiles"]], loss.mean(0), rtol=1e-4)
    assert (facts["nominal_coverage"], facts["warnings"]) == (0.8, [])
    assert Path("m").read_bytes() == before

    jaxcl(f"evaluate m new {ROLES} --html page.html")
    page = Path("page.html").read_text()
    assert (page.count("<img"), "&lt;b&gt;" in page, "<b>" in page) == (2, True, False)


@pytest.mark.parametrize("flags", ["", "--ignore day"])
@pytest.mark.parametrize("first_flags", ["", "--ignore day"])
def test_a_backtest_never_starts_from_a_model_that_has_seen_its_rows(jaxcl, first_flags, flags):
    TABLE[:250].to_csv("t", index=False)
    jaxcl(f"learn m t {NEW} {first_flags}")
    TABLE.to_csv("t", index=False)  # It has grown since.
    jaxcl(f"learn whole t {NEW} {flags}")
    facts = json.loads(jaxcl(f"evaluate m t {ROLES} {flags} --json").out)
    assert "2 series began afresh" in facts["warnings"][0]
    report = json.loads(jaxcl("report whole --json").out)
    assert_allclose([facts["loss"], facts["coverage"]], [report["loss"], report["coverage"]])


def test_rows_of_one_date_need_to_be_asked_for_and_then_none_is_lost(jaxcl):
    hourly = TABLE.assign(day=TABLE["day"].to_numpy()[np.arange(400) // 48])
    hourly[:250].to_csv("t", index=False)
    assert "same date" in jaxcl(f"learn m t {NEW}", fails=True).err
    jaxcl(f"learn m t {NEW} --time day")
    hourly.to_csv("t", index=False)
    assert "Learned 150 rows" in jaxcl(f"learn m t {NEW} --time day").err
    assert_is_pythons_model(jaxcl, "m")


@pytest.mark.usefixtures("learned")
@pytest.mark.parametrize("command", ["learn", "evaluate"])
def test_a_fill_code_is_named_by_its_place_in_the_file(jaxcl, command):
    rows = TABLE[250:][::-1]
    rows.assign(b=np.r_[rows["b"][:7], -9999, rows["b"][8:]]).to_csv("t", index=False)
    assert "t, row 9, column 'b': -9999" in jaxcl(f"{command} m t {ROLES}").err


def test_models_merge_and_series_are_forgotten(jaxcl):
    for at, (_, rows) in enumerate(TABLE.groupby("site")):
        rows.to_csv("t", index=False)
        jaxcl(f"learn m{at} t {NEW}")
    jaxcl("merge m m0 m1")
    assert_is_pythons_model(jaxcl, "m")
    assert "400 rows of 2 series" in jaxcl("report m").out
    jaxcl("forget m --series-name <b>")
    assert load("m").series_ == ["007"]


@pytest.mark.usefixtures("learned")
@pytest.mark.parametrize(
    ("command", "changes", "cause"),
    [
        (f"learn n t {ROLES} --quantiles 10,90", {}, "in (0, 1), not [10.0, 90.0]"),
        (f"learn n t {ROLES} --quantiles low", {}, "takes numbers"),
        (f"learn n t {ROLES}", {}, "needs --quantiles"),
        (f"learn n t {NEW}", {"made": "2020-01-01"}, "several columns of dates"),
        (f"learn n t {NEW}", {"id": 7000}, "'id' is far too large"),
        ("learn n t --label price --quantiles .5", {"site": 1, "day": "2020-01-01"}, "--series"),
        (f"learn n t {NEW} --ignore day", {"price": [*[2] * 149, 298]}, "holds the sums"),
        (f"learn m t {ROLES} --quantiles 0.5", {}, "while learning"),
        (f"learn m t {ROLES}", {"price": np.inf}, "row 2, column 'price': inf"),
        (f"learn m t {ROLES}", {"price": -9999}, "t, row 2: the outcome -9999 is a fill code"),
        (f"evaluate m t {ROLES}", {"price": -9999}, "t, row 2: the outcome -9999 is a fill code"),
        (f"learn m t {ROLES} --time day", {"day": "31012030"}, "--time-format"),
        (f"learn m t {ROLES}", {"price": np.nan}, "no row has an outcome"),
        (f"learn m t {ROLES}", {"day": "01/02/2030"}, "--time-format"),
        (f"learn m t {ROLES} --time day", {"day": "soon"}, "row 2, column 'day': 'soon'"),
        ("evaluate m t --label price", {}, "needs --series"),
        ("predict m t", {}, "needs --series"),
        ("predict m t --series site", {"site": "7"}, "unknown series '7'"),
        # By their words, conftest.py would send these to workers that have to compile anew.
        pytest.param(f"learn n t {NEW} --online", {}, "cannot be used together", id="two kinds"),
        pytest.param(
            "predict m t --series site --probabilities", {}, "holds a QuantileEnsemble", id="shares"
        ),
        pytest.param("export m n", {}, "holds a QuantileEnsemble", id="export"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(jaxcl, command, changes, cause):
    before = Path("m").read_bytes()
    TABLE[250:].assign(**changes).to_csv("t", index=False)
    assert cause in jaxcl(command, fails=True).err
    assert (Path("m").read_bytes(), Path("n").exists()) == (before, False)


@pytest.mark.parametrize(
    ("texts", "form"),
    [
        (["2024-04", "2024-10"], None),
        (["2024Q2", "2024-Q4"], None),
        ([20240401, 20241001], None),
        (["04.2024", "10.2024"], None),
        (["Apr-24", "Oct-24"], None),
        (["01APR2024", "01OCT2024"], None),
        (["April 1, 2024", "October 1, 2024"], None),
        (["2024-04-01T02:00+02:00", "2024-10-01T00:00Z"], None),
        (["01/04/2024", "01/10/2024"], "%d/%m/%Y"),
    ],
)
def test_dates_are_read_as_people_write_them(texts, form):
    found = parse_times(np.array(texts, object), form)
    assert_array_equal(found, np.array(["2024-04-01", "2024-10-01"], "M8[D]"))
