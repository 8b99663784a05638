"""`PersonalizedClassifier`: added classes, bad input, `fit`, files and commands."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import PersonalizedClassifier
from tests.answers import answers, assert_same_answers, refused
from tests.releases.programs import blobs

CLASSES = ["walk", "run"]  # They are not sorted.
X = blobs(240, 0)[0][:4]  # The conformance tests compile these shapes too.
SHIPPED = np.array([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8], [0.6, 0.4]])


def new_model():
    return PersonalizedClassifier(CLASSES, settings={"budget": 16})


def with_ann():
    return new_model().partial_fit(X, ["run", None, "run", np.nan], shipped=SHIPPED, user="ann")


def test_someone_who_has_taught_nothing_gets_the_shipped_model():
    for model in new_model(), with_ann():
        assert_allclose(model.predict_proba(X, shipped=SHIPPED, user="bo"), SHIPPED, rtol=1e-15)
        assert model.score(X, ["walk"] * 4, shipped=SHIPPED, user="bo") == 0.75
        assert model.classes_.tolist() == CLASSES
    assert model.predict(X[:1], shipped=SHIPPED[:1], user="ann").tolist() == ["run"]
    assert model.summary().loc["ann"].tolist()[:4:3] == [4, 1]


def test_an_added_class_is_one_persons_alone():
    model = with_ann()
    before = model.predict_proba(X, SHIPPED, "ann")
    added, people = ["swim", "cycle", "dive"], ["bo", "bo", "cy"]
    model.partial_fit(X[:3], added, SHIPPED[:3], people)
    assert model.classes_.tolist() == [*CLASSES, "cycle", "dive", "swim"]
    assert_array_equal(model.predict(X[:3], SHIPPED[:3], people), added)
    assert_array_equal(model.predict_proba(X, SHIPPED, "ann"), np.pad(before, [(0, 0), (0, 3)]))
    with refused(model, "row 2: there is no room for the class 'c'.*new_classes"):
        model.partial_fit(X, list("abcd"), SHIPPED, "bo")
    assert b"swim" not in pickle.dumps(model.forget("bo"))
    assert model.predict(X[2:3], SHIPPED[2:3], "cy").tolist() == ["dive"]


def test_with_no_fit_a_correction_of_a_row_of_zeros_stays_local():
    model = new_model().partial_fit(0 * X[:1], ["run"], SHIPPED[:1])
    assert model.predict([0 * X[0], 0 * X[0] + 9], SHIPPED[[0, 0]]).tolist() == ["run", "walk"]


def test_a_gap_is_its_columns_mean_in_fit():
    rows, model = blobs(240, 0)[0], new_model().set_params(missing="impute")
    rows[0, 0] = np.nan
    with refused(model, "NaN in row 0.*and fit"):
        model.partial_fit(rows[:4], None, SHIPPED)
    model.fit(rows).partial_fit(rows[:4], ["run"] * 4, SHIPPED)
    whole = np.nan_to_num(rows[:4], nan=rows[1:, 0].mean())
    assert_allclose(*(model.predict_proba(x, SHIPPED) for x in (rows[:4], whole)), atol=1e-4)


def test_a_frame_of_probabilities_is_matched_by_name():
    model, frame = with_ann(), pd.DataFrame(SHIPPED, columns=CLASSES)
    for given in frame.iloc[:, ::-1], pd.DataFrame(SHIPPED), SHIPPED.tolist():
        assert_array_equal(*(model.predict_proba(X, P, "ann") for P in (given, SHIPPED)))


def test_whole_numbers_with_gaps_stay_whole_numbers():
    model = PersonalizedClassifier([0, 1], settings={"budget": 16})
    model.partial_fit(X, pd.Series([7, None, 1, 0]), SHIPPED)
    assert repr(model.classes_.tolist()) == "[0, 1, 7]"
    with refused(model, "row 1: y is -1.*give None"):
        model.partial_fit(X, [0, -1, 0, 0], SHIPPED)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("NaN.* in row 2", {"shipped": [*SHIPPED[:2], [np.nan, 1], SHIPPED[3]]}),
        ("not a number, in row 3", {"shipped": [*SHIPPED[:3], [None, "x"]]}),
        ("holds -1 in row 1.*softmax", {"shipped": [SHIPPED[0], [-1, 2], *SHIPPED[2:]]}),
        ("sums to 100 in row 0", {"shipped": 100 * SHIPPED}),
        ("3 columns in row 0", {"shipped": np.ones((4, 3)) / 3}),
        ("1 columns in row 3", {"shipped": [*SHIPPED[:3], [1]]}),
        ("one row for each of 4", {"shipped": SHIPPED[:, 0]}),
        ("must be 'walk', 'run'", {"shipped": pd.DataFrame(SHIPPED, columns=["walk", "jog"])}),
        ("NaN in row 1, column 0", {"X": np.where(X[1, 0] == X, np.nan, X)}),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_learned(cause, changes):
    model, rows = with_ann(), {"X": X, "shipped": SHIPPED, "user": "ann"} | changes
    with refused(model, cause):
        model.partial_fit(y=["walk"] * 4, **rows)
    with refused(model, cause):
        model.predict(**rows)


def test_fit_finds_the_column_that_matters_whatever_the_scales():
    """Each person has their own side of column 0, and the shipped model knows nothing."""
    random, person = np.random.default_rng(0), np.arange(512) % 8
    rows, shipped = random.normal(size=(512, X.shape[1])), np.full((512, 2), 0.5)
    y = np.array(CLASSES)[(rows[:, 0] > 0) ^ person % 2]
    rows[:, 0], rows[:, 1], rows[:, 2], rows[3, 0] = 1e-6 * rows[:, 0], 1e9 * rows[:, 1], 7, -9999
    model = new_model().fit(rows[:384], y[:384], shipped=shipped[:384], user=person[:384])
    assert model.users_ == []
    assert model.settings_.relevance[0] > 5 * model.settings_.relevance[1]
    assert_allclose(model.settings_.scales[:3], [1e-6, 1e9, 0], rtol=0.15)
    early, late = slice(384, None, 8), slice(8, 384, 8)
    model.partial_fit(rows[early], y[early], shipped[early], "new")
    assert model.score(rows[late], y[late], shipped[late], "new") > 0.9
    with refused(model, "not fitted to the same rows"):
        model.merge(with_ann())


def test_fit_notices_a_model_that_was_trained_on_its_people():
    rows, y, person = blobs(240, 0)
    with pytest.warns(UserWarning, match="cross_val_predict"):
        model = new_model().fit(rows, np.array(CLASSES)[y % 2], np.eye(2)[y % 2], person)
    assert model.settings_ == new_model().fit(rows).settings_


@pytest.mark.parametrize("name", ["personalized", "personalized-unfitted"])
def test_a_saved_model_is_whole_and_goes_on_learning(name):
    path = Path(__file__).parents[1] / "data" / "personalized" / f"{name}-format-4.jaxcl"
    model, record = jaxcl.load(path), json.loads(path.with_suffix(".json").read_text())
    assert_same_answers(answers(model, **record["arguments"]), record["answers"])
    model.partial_fit(**record["further_rows"])
    assert_same_answers(answers(model, **record["arguments"]), record["after_learning"])
