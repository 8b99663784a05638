"""The default rule must not hang on a column's units, origin or type, on one row, or on a frame."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import pairwise_distances_argmin

import jaxcl
from jaxcl import ContinualClassifier, PersonalizedEnsemble
from tests.estimators.samples import ballots


def apart(rows, seed, distance=3):
    y = np.arange(rows) % 3
    return np.random.default_rng(seed).normal(size=(rows, 6)) + distance * np.eye(6)[y], y


(X, Y), (X_TEST, Y_TEST) = apart(600, 0), apart(3000, 1)
LDA = LinearDiscriminantAnalysis().fit(X, Y).score(X_TEST, Y_TEST)
NAMES = list("abcdef")
FRAMES = {
    "pandas": lambda frame: frame,
    "nullable pandas": lambda frame: frame.convert_dtypes(),
    "pandas on Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "Arrow table": pa.table,
    "Arrow batch": pa.record_batch,
}


def six(values):
    return st.lists(values, min_size=6, max_size=6).map(np.array)


@settings(max_examples=12)
@given(
    powers=six(st.integers(-30, 5)),
    shifts=six(st.sampled_from([0, -1e3, 1.7e9])),
    wild=st.lists(
        st.tuples(st.integers(0, 599), six(st.sampled_from([0, -5000, 1e6]))), max_size=3
    ),
    frames=st.tuples(*[st.sampled_from(sorted(FRAMES))] * 2),
    order=st.permutations(NAMES),
)
@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_accuracy_survives_units_origins_wild_rows_and_frames(powers, shifts, wild, frames, order):
    rows = X.copy()
    for row, offsets in wild:
        rows[row] += offsets
    train, test = (pd.DataFrame((x + shifts) * 10.0**powers, columns=NAMES) for x in (rows, X_TEST))
    model = ContinualClassifier().fit(FRAMES[frames[0]](train), Y)
    assert model.score(FRAMES[frames[1]](test[order]), Y_TEST) > LDA - 0.02
    assert model.forecast().rows > 300


@pytest.mark.parametrize("form", ["cell", "low_rank", "task", "shared", "diagonal"])
@pytest.mark.parametrize(
    "change",
    [lambda X: X + 1.7e9, lambda X: X * 1e-20, lambda X: 1 + X * 1e-9, lambda X: X * 1e-60],
)
def test_far_and_tiny_columns_give_the_clean_result(form, change, tmp_path):
    model = ContinualClassifier("discriminant", covariance=form, rank=3)
    for rows in np.split(np.arange(600), [1, 2, 300]):
        model.partial_fit(change(X[rows]), Y[rows])
    assert model.forecast().error == pytest.approx(1 - LDA, abs=0.03)
    jaxcl.save(model, tmp_path / "model")
    assert jaxcl.load(tmp_path / "model").score(change(X_TEST), Y_TEST) > LDA - 0.01


def test_a_rows_fold_hangs_on_neither_its_type_nor_its_batch():
    def parts(*batches):
        model = ContinualClassifier()
        for rows, y in batches:
            model.partial_fit(rows, y)
        return model.state_.store.counts()

    assert parts((X, Y)) == parts((X.astype(np.float32), Y)) == parts((np.nextafter(X, 9), Y))
    far = X[:90] + 1.7e9
    assert parts((far, Y[:90])) == parts(*zip(far[:, None], Y[:90, None], strict=True))
    assert len(parts((far, Y[:90]))) == 15


@pytest.mark.parametrize(
    ("exact", "rounded"),
    [(0.37, np.float32(0.37)), (0.37, np.float16(0.37)), (0.37, 0.369140625), (1 / 3, 0.333333)],
)
def test_a_constant_is_ignored_however_it_was_rounded(exact, rounded):
    model = ContinualClassifier().fit(np.c_[X, np.where(Y, exact, float(rounded))], Y)
    shares = [model.predict_proba(np.c_[X_TEST, np.full(3000, value)]) for value in (0.37, 9)]
    assert_array_equal(*shares)
    assert (shares[0].argmax(1) == Y_TEST).mean() > LDA - 0.01


@pytest.mark.parametrize(
    "values", [1.7e9 + Y // 2, 1 + 1e-9 * (Y // 2 + np.abs(X[:, 3]) / 9 * (Y > 0))]
)
def test_real_values_beside_a_round_origin_are_no_constant(values):
    assert ContinualClassifier().fit(values[:, None], Y // 2).score(values[:, None], Y // 2) == 1


@pytest.mark.parametrize("form", ["cell", "task"])
@pytest.mark.parametrize(("label", "task"), [(0, "a"), (0, "b"), (7, "b")])
def test_a_wild_row_is_named_and_does_no_harm(form, label, task):
    units, model = np.logspace(-3, 3, 6), ContinualClassifier(covariance=form).fit(X, Y, "a")
    with pytest.warns(UserWarning, match="row 0, column 0: -5000 lies far outside"):
        model.partial_fit([[-5000.0] * 6], [label], task=task)
    assert model.score(X_TEST, Y_TEST) > LDA - 0.01
    rows, y = np.r_[X, [[-2e9] * 6]] * units, [*Y, label]
    with pytest.warns(UserWarning, match="row 600"):
        model.fit(rows, y, ["a"] * 600 + [task])
    assert model.score(X_TEST * units, Y_TEST) > LDA - 0.01
    assert model.counts_.sum() == 601


def test_rare_pixels_and_a_class_unlike_the_others_are_not_wild():
    wide = np.r_[X, 5000 + 1000 * X[:30]], np.r_[Y, [3] * 30]
    for rows, y in (load_digits(return_X_y=True), wide):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            model = ContinualClassifier("discriminant").fit(rows, y)
        assert model.predictor().search.folds.rows.sum() == len(y)


@pytest.mark.parametrize("each", [1, 2, 3, 5])
@pytest.mark.parametrize("name", ["digits", "near", "far"])
def test_a_few_rows_match_the_nearest_mean_and_are_modest(name, each):
    rows, y = (
        load_digits(return_X_y=True) if name == "digits" else apart(900, 2, 3 + 9 * (name == "far"))
    )
    found = []
    for random in map(np.random.default_rng, range(6)):
        chosen = np.array(
            [random.choice(np.flatnonzero(y == x), each, False) for x in np.unique(y)]
        )
        shares = (
            ContinualClassifier().fit(rows[chosen.ravel()], y[chosen.ravel()]).predict_proba(rows)
        )
        nearest = pairwise_distances_argmin(rows, rows[chosen].mean(1))
        found.append([(shares.argmax(1) == y).mean(), (nearest == y).mean(), shares.max(1).mean()])
    accuracy, nearest, confidence = np.mean(found, 0)
    assert accuracy >= nearest - (0.015 if each > 1 else 1e-3)
    assert confidence == pytest.approx(accuracy, abs=0.15)


@pytest.mark.parametrize("factor", [1e-20, 1e10])
def test_oscl_heeds_no_common_factor_and_warns_of_a_far_origin(factor):
    model = ContinualClassifier("spca")
    assert model.fit(X * factor, Y).score(X_TEST * factor, Y_TEST) > LDA - 0.01
    with pytest.warns(UserWarning, match="Centre the columns"):
        model.fit(X + 1e5, Y).predict(X)


@pytest.mark.parametrize("kind", FRAMES)
def test_frames_of_any_library_are_matched_by_name(kind):
    frame, make = pd.DataFrame(X, columns=NAMES), FRAMES[kind]
    model = ContinualClassifier("ridge").fit(make(frame), Y)
    assert model.feature_names_in_.tolist() == NAMES
    assert_array_equal(model.predict(make(frame[NAMES[::-1]])), model.predict(X))
    with pytest.raises(ValueError, match="Missing: 'a'"):
        model.predict(make(frame.rename(columns={"a": "z"})))
    with pytest.raises(ValueError, match=r"column 'b'.*not a number.*column 'e'"):
        model.predict(make(frame.assign(b="x", e=pd.Timestamp(0))))
    with pytest.raises(ValueError, match="NaN in row 1, column 'c'"):
        model.predict(make(frame.assign(c=frame["c"].where(frame.index != 1))))

    votes, y, user = ballots()
    table = pd.DataFrame(votes, columns=NAMES[:5]).mask(np.eye(120, 5, dtype=bool))
    users = PersonalizedEnsemble().partial_fit(make(table), y, user=user)
    expected = PersonalizedEnsemble().partial_fit(table.to_numpy(), y, user=user)
    assert_array_equal(
        users.predict_proba(make(table.iloc[:, ::-1]), user),
        expected.predict_proba(table.to_numpy(), user),
    )


def test_repeated_names_and_masked_values():
    frame = pd.DataFrame(X, columns=list("aabcde"))
    assert ContinualClassifier("ridge").fit(frame, Y).score(frame, Y) > 0.9
    with pytest.raises(ValueError, match="NaN in row 0, column 0"):
        ContinualClassifier().fit(np.ma.masked_equal(X, X[0, 0]), Y)


@pytest.mark.parametrize("each", [2, 3, 4])
@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_a_wild_row_in_a_small_task_does_no_harm_to_others(each):
    for seed in range(8):
        rows, y = apart(3 * each, seed + 2)
        rows[0] = -5000
        model = ContinualClassifier("discriminant").fit(X, Y, "a").partial_fit(rows, y, task="b")
        assert model.score(X_TEST, Y_TEST, "a") > LDA - 0.01


@pytest.mark.parametrize(
    "names", [range(400, 460, 10), pd.MultiIndex.from_product([["a", "b"], range(3)])]
)
def test_names_that_are_not_text_are_heeded_if_they_are_the_same(names, tmp_path):
    frame = pd.DataFrame(X, columns=names)
    jaxcl.save(ContinualClassifier("ridge").fit(frame, Y), tmp_path / "model")
    model = jaxcl.load(tmp_path / "model")
    for same in (frame.iloc[:, ::-1], pd.DataFrame(X)):
        assert_array_equal(model.predict(same), model.predict(X))
