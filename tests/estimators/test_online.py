"""The online classifier, as its users meet it."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from river import base, compose, evaluate, metrics, preprocessing
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from jaxcl import OnlineClassifier
from tests.answers import refused, reloaded


def drifting(rows, turn=np.inf, seed=0):
    """A tenth of the labels are wrong, and from the row `turn` the rule is the opposite."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 2))
    up = (X[:, 0] > 0) ^ (random.random(rows) < 0.1) ^ (np.arange(rows) >= turn)
    return pd.DataFrame(X, columns=["a", "b"]), np.where(up, "up", "down")


X, Y = drifting(400, 250)
DICTS = X.to_dict("records")


def assert_same(model, other):
    assert_allclose(model.predict_proba(X), other.predict_proba(X), atol=5e-3)
    assert model.history().equals(other.history())
    assert (model.drifts_, model.running_error()) == (other.drifts_, other.running_error())


@pytest.mark.filterwarnings("ignore:The rows are sorted")
def test_scikit_learns_checks():
    check_estimator(OnlineClassifier(), on_skip=None)


def test_a_drift_is_marked_and_followed():
    rows, y = drifting(6000, 4000)
    model = OnlineClassifier()
    wrong = (model.predict_then_learn(rows, y) != y).filled(True)
    (mark,), error = model.drifts_, model.running_error()
    assert 4000 <= mark < 4050
    assert max(wrong[3000:4000].mean(), wrong[4200:].mean()) < 0.15
    assert (error.error, error.rows) == (wrong[-1000:].mean(), 1000)
    assert error.error - 0.03 < error.low < error.error < error.high < error.error + 0.03
    for start, length, share in model.history().itertuples(index=False):
        assert share == wrong[start : start + length].mean()


def test_a_steady_stream_has_few_marks_modest_probabilities_and_a_model_that_does_not_grow():
    (rows, y), (new, truth) = drifting(60_000, seed=1), drifting(2000, seed=2)
    model = OnlineClassifier().fit(rows[:6000], y[:6000])
    size = len(pickle.dumps(model))
    assert len(model.partial_fit(rows[6000:], y[6000:]).drifts_) < 6
    assert len(pickle.dumps(model)) < size + 1000
    assert log_loss(truth, model.predict_proba(new)) < 0.39  # The true rule's is 0.325.


def test_rows_batches_and_one_call_agree():
    whole, batches, single = OnlineClassifier(), OnlineClassifier(), OnlineClassifier()
    expected = whole.predict_then_learn(X, Y).tolist()
    cuts = [slice(0, 1), slice(1, 2), slice(2, 2), slice(2, 77), slice(77, None)]
    parts = [batches.predict_then_learn(X[cut], Y[cut]).tolist() for cut in cuts]
    assert [label for part in parts for label in part] == expected
    assert (single.predict_one(DICTS[0]), single.predict_proba_one(DICTS[0])) == (None, {})
    for x, y, label in zip(DICTS, Y, expected, strict=True):
        assert single.predict_one(x) == label
        single.learn_one(dict(reversed(x.items())) if y == "up" and label else x, y)
    assert_same(batches, whole)
    assert_same(single, whole)
    chances = single.predict_proba_one(DICTS[0])
    assert_allclose([chances["down"], chances["up"]], single.predict_proba(X[:1])[0], atol=1e-5)


def test_new_classes_come_at_any_time():
    y = np.arange(600) % np.repeat([1, 2, 6], 200)
    rows = np.random.default_rng(0).normal(size=(600, 2)) + 9 * np.c_[y % 3, y // 3]
    model, ready = OnlineClassifier(), OnlineClassifier().partial_fit(rows[:0], [], range(6))
    for own in np.arange(600).reshape(3, -1):
        predicted = model.predict_then_learn(rows[own], y[own])
    assert (predicted == y[400:])[100:].mean() > 0.95
    assert_allclose(
        model.predict_proba(rows), ready.partial_fit(rows, y).predict_proba(rows), atol=1e-3
    )


def test_late_labels_are_trusted_as_far_as_is_right():
    random = np.random.default_rng(0)
    y = np.cumsum(random.random(3000) < 0.05) % 2  # The last label says much, and the 50th nothing.
    rows = random.normal(size=(3000, 2)) + 2 * y[:, None] * [1, 0]
    assert (OnlineClassifier().predict_then_learn(rows, y) == y).mean() > 0.93
    late, resumed = OnlineClassifier().predict_then_learn(rows, y, 50), OnlineClassifier()
    assert np.flatnonzero(late.mask).tolist() == list(range(51))
    assert 0.8 < (late == y)[1000:].mean() < 0.86  # The columns alone allow 0.84.
    resumed.predict_then_learn(rows[:1000], y[:1000], 50)
    rest = pickle.loads(pickle.dumps(resumed)).predict_then_learn(rows[1000:], y[1000:], 50)
    assert (rest != late[1000:]).sum() <= 1  # Blocks end elsewhere, so rounding differs.


def test_units_origins_and_a_wild_row_do_not_matter():
    expected = OnlineClassifier().predict_then_learn(X, Y)
    moved = X * [1e-9, 1e6] + [1, 1e12]
    assert (OnlineClassifier().predict_then_learn(moved, Y) == expected).mean() > 0.99
    for at in (0, 1, 2, 3, 100):
        wild = X.copy()
        wild.iloc[at] = -2e9
        found = OnlineClassifier().predict_then_learn(wild, Y)
        assert (found == Y).mean() > (expected == Y).mean() - 0.04


@pytest.mark.parametrize("stop", [1, 300])
def test_a_row_from_learn_one_is_saved(stop):
    model = OnlineClassifier(settings={"memory": 0.99}).partial_fit(X[:stop], Y[:stop])
    model.learn_one(DICTS[stop], Y[stop])
    loaded = reloaded(model)
    assert_array_equal(*(each.partial_fit(X, Y).predict_proba(X) for each in (model, loaded)))
    assert_same(loaded, model)


def test_rivers_own_evaluation_and_pipelines():
    def score(model, rows, metric=metrics.Accuracy, **options):
        pairs = zip(rows, Y.tolist(), strict=True)
        return evaluate.progressive_val_score(pairs, model, metric(), **options).get()

    alone = score(OnlineClassifier(), DICTS)
    assert alone == pytest.approx((OnlineClassifier().predict_then_learn(X, Y) == Y).mean())
    assert score(OnlineClassifier(), DICTS, delay=10, measure_memory=True) > alone - 0.1
    assert score(OnlineClassifier(), DICTS, metrics.CrossEntropy) < np.log(2)
    scaled = preprocessing.StandardScaler() | OnlineClassifier()
    assert isinstance(scaled, base.Classifier)
    assert score(scaled.clone(), DICTS) > alone - 0.05
    words = [{"side": f"{x['a'] > 0}", "b": x["b"]} for x in DICTS]
    encoder = compose.Select("b") + (compose.Select("side") | preprocessing.OneHotEncoder())
    assert score(encoder | OnlineClassifier(sparse=True), words) > alone - 0.05


def test_river_is_not_needed_and_may_be_imported_later():
    program = """
import jaxcl, sys
repr(model := jaxcl.OnlineClassifier())
assert "river" not in sys.modules
from river import base
assert isinstance(model, base.Classifier) and not isinstance(model, base.Regressor)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.learn_one({"a": 1.0}, "up"), "lacks 'b'.*sparse=True"),
        (lambda m: m.learn_one({"a": 1.0, "b": np.nan}, "up"), "NaN in row 0, column 'b'"),
        (lambda m: m.learn_one({"a": 1.0, "b": "x", "c": 1.0}, "new"), "column 'b': 'x'"),
        (lambda m: m.learn_one({"a": "1", "b": "PK"}, "up"), "categorical="),
        (lambda m: m.learn_one(DICTS[0], "up", w=-1), "w must"),
        (lambda m: m.learn_many(X[:2], Y[:2], w=[1, 1e6]), "w must"),
        (lambda m: m.learn_one(DICTS[0], None), "y"),
        (lambda m: m.learn_one(DICTS[0], 1), "y"),
        (lambda m: m.predict_one([1.0, 2.0]), "must be a dict"),
        (lambda m: m.partial_fit(X.assign(b=np.inf), Y), "'b'"),
        (lambda m: m.partial_fit(X, Y, [str(x) for x in range(1023)]), "1,024"),
        (lambda m: m.predict_then_learn(X, Y, 10_001), "10,000"),
        (lambda m: m.predict_then_learn(X, Y, -1), "delay"),
        (lambda m: copy.copy(m).set_params(settings={"rate": 1}).partial_fit(X, Y), "only fit"),
        (lambda m: copy.copy(m).set_params(settings={"noise": 1}).fit(X, Y), "noises"),
        (
            lambda m: copy.copy(m).set_params(settings={"noises": -1}).fit(X, Y),
            "noises must be .*100",
        ),
        (lambda m: copy.copy(m).set_params(settings={"features": 2000}).fit(X, Y), "4,096"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, cause):
    model = OnlineClassifier().fit(X, Y)
    with refused(model, cause):
        call(model)


def test_fit_shuffles_rows_that_are_sorted_by_class():
    order = np.argsort(Y[:250], kind="stable")
    order[[30, 200]] = order[[200, 30]]  # Two strays do not make it a stream.
    rows, y = X.iloc[order], Y[order]
    with pytest.warns(UserWarning, match="sorted by class.*shuffled"):
        assert OnlineClassifier().fit(rows, y).score(rows, y) > 0.8
    with pytest.warns(UserWarning, match="sorted by class.*shuffle them"):
        stream = OnlineClassifier().partial_fit(rows, y)
    assert stream.running_error().last_label_error == 6 / 250


def test_a_fill_code_is_a_gap_a_row_at_a_time_and_a_price_is_a_price():
    model = OnlineClassifier().fit(X, Y)
    gappy = model.clone({"missing": "impute"}, include_attributes=True)
    with pytest.warns(UserWarning, match="fill code"):
        found = model.predict_proba_one({"a": 9999, "b": 1.0})
    assert found == gappy.predict_proba_one({"a": None, "b": 1.0})
    prices = np.exp(6 + X).round()
    prices.iloc[::7, 0] = 9999
    assert OnlineClassifier().fit(prices, Y).state_.encoding.indicators == ()


@pytest.mark.parametrize("code", [-9999, 999])
def test_a_few_wild_values_do_not_hide_a_fill_code(code):
    model = OnlineClassifier().fit(X.assign(a=np.r_[1e10, -3e6, X["a"][2:]]), Y)
    for a in (5e7, 0.3):
        model.learn_one({"a": a, "b": 0.0}, "up")
    with pytest.warns(UserWarning, match="fill code"):
        reloaded(model).predict_one({"a": code, "b": 1.0})


@pytest.mark.parametrize(("rows", "value"), [(2, -1e6), (2, 1e14), (100, -1e6)])
def test_a_narrow_column_gets_its_digits_back_after_a_wild_start(rows, value):
    frame, y = drifting(1500)
    frame = frame / 100
    frame.iloc[:rows] = value
    found = OnlineClassifier().predict_then_learn(frame, y)
    assert (found == y)[1000:].mean() > 0.86  # The wrong labels leave 0.9.


def test_a_rows_weight_is_how_much_it_counts():
    model, x = OnlineClassifier().fit(X[:200], Y[:200]), {"a": 1.0, "b": 0.0}
    chances = [model.predict_proba_one(x)["down"]]
    for w in (0, 0.1, 1, 10):
        taught = model.clone(include_attributes=True)
        taught.learn_one(x, "down", w=w)
        chances.append(taught.predict_proba_one(x)["down"])
    assert chances[0] == chances[1] < chances[4]
    assert chances[2] < chances[3] < chances[4]


def test_rivers_functions_mutation_and_frames():
    pipeline = (lambda x: x) | OnlineClassifier()
    pipeline.mutate({"OnlineClassifier": {"sparse": True}})
    with pytest.raises(ValueError, match="delay"):
        pipeline.mutate({"OnlineClassifier": {"delay": -1}})
    pipeline.learn_one({}, "up")
    assert reloaded(pipeline[-1]).predict_one(DICTS[0]) == "up"
    pipeline[-1].learn_many(X[["a"]][:60], Y[:60])
    assert pipeline[-1].predict_many(X[:2].assign(a=[-1, 1])).tolist() == ["down", "up"]

    frames = compose.Select("a", "b") | OnlineClassifier()
    assert frames.predict_many(X[:1]).tolist() == [None]
    frames.learn_many(X, pd.Series(Y))
    assert frames.predict_many(X).tolist() == frames[-1].predict(X).tolist()


@pytest.mark.usefixtures("no_rank_promotion")
def test_a_wide_table_a_row_at_a_time():
    """Its sums are too long for one kernel, which only XLA's default flags show."""
    y = np.arange(80) % 6
    rows, model = np.random.default_rng(0).normal(size=(80, 300)) + y[:, None], OnlineClassifier()
    model.partial_fit(rows[:0], [], range(6))
    for row, label in zip(rows, y, strict=True):
        model.learn_one(dict(enumerate(row)), label)
    assert np.mean([model.predict_one(dict(enumerate(row))) for row in rows] == y) > 0.9


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        (slice(0, 2), -9000),
        (slice(3, 5), -9000),
        (slice(0, 100), -1e4),
        (slice(0, 6), [np.nan] * 5 + [1e4]),
    ],
)
def test_a_column_recovers_from_a_bad_start(rows, values):
    frame, y = drifting(2000)
    frame.iloc[rows, 0] = values
    frame.iloc[200::10, 0] = np.nan
    found = OnlineClassifier(missing="impute").predict_then_learn(frame, y)
    assert (found == y)[1000:].mean() > 0.81  # The gaps and the wrong labels leave 0.86.


@pytest.mark.parametrize("first", [{}, {"a": None}, {"a": pd.NA}])
def test_a_name_may_come_late_and_far_from_zero(first):
    (frame, y), model = drifting(1500), OnlineClassifier(missing="impute")
    for at, x in enumerate(frame[:102].to_dict("records")):
        model.learn_one(
            {"b": x["b"]} | ({"a": 1.7e9 + x["a"]} if at > 100 else first if at > 50 else {}), y[at]
        )
    found = model.predict_then_learn(frame + np.array([1.7e9, 0]), y)
    assert (found == y)[500:].mean() > 0.85


def test_sharp_boundaries_in_columns_that_came_late():
    rows, model = np.random.default_rng(0).uniform(0, 4, (6000, 3)), OnlineClassifier()
    model.learn_one({0: 0.0}, 0)
    model.learn_one({0: 0.1, 1: 0.1, 2: 0.1}, 0)
    y = rows[:, 1:].astype(int).sum(1) % 2
    assert (model.predict_then_learn(rows, y) == y)[3000:].mean() > 0.75


def test_a_sparse_row_may_leave_out_a_category():
    model = OnlineClassifier(sparse=True, missing="impute", categorical=7)
    for x in [{5: 1.0, "c": None}, {5: 2.0}, {5: 2.0, "c": "y", 7: 3}, {5: 1.0}]:
        model.learn_one(x, 0)
    assert model.state_.encoding.indicators == ((1, None), (1, "y"), (2, None), (2, "3"))


def test_a_constant_column_is_one_in_float32_too():
    model = OnlineClassifier().fit(X.assign(b=0.1), Y)
    found = model.predict_proba(X.assign(b=0.1).astype("f4"))
    assert_allclose(found, model.predict_proba(X.assign(b=0.1)), atol=1e-4)
