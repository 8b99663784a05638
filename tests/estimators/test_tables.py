"""Categories and gaps: the model is that of a table encoded by hand, whatever the order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxcl
from jaxcl import ContinualClassifier, OnlineClassifier
from tests.answers import refused
from tests.estimators.samples import uneven_table

X, Y, TASK = uneven_table()
NEW = uneven_table(60, seed=1)[0].assign(shop="main")
FORMS = [
    {},
    {"covariance": "task"},
    {"covariance": "diagonal"},
    {"keep_rows": 200},
    {"rule": "kernel", "random_features": 120},
]


def model(**options):
    return ContinualClassifier(missing="impute", **options)


def taught(rows, **options):
    return model(**options).fit(X[rows], Y[rows], TASK[rows])


def assert_same(ours, theirs):
    assert ours.state_.encoding.indicators == theirs.state_.encoding.indicators
    assert_allclose(ours.predict_proba(NEW), theirs.predict_proba(NEW), atol=2e-3)


def by_hand(frame):
    gaps = frame[["size", "weight"]].isna().add_suffix("?")
    filled = frame.fillna(X[["size", "weight"]].mean()).fillna({"colour": "gap"})
    return pd.get_dummies(filled).join(gaps).astype(float)


def test_the_statistics_are_those_of_a_table_encoded_by_hand():
    ours = model(rule="discriminant", shrinkage=1e-4, folds=1)
    for rows in np.split(np.arange(len(Y)), 12):
        ours.partial_fit(X.iloc[rows], Y[rows])
    peer = LinearDiscriminantAnalysis().fit(by_hand(X), Y)
    assert (ours.predict(X) == peer.predict(by_hand(X))).mean() > 0.99
    for label in range(3):
        part, own = ours.state_.resolved.store.ordered[label], by_hand(X)[label == Y]
        assert_allclose(part.mean[2], own["weight"].mean(), rtol=1e-12)
        assert_allclose(part.spread[0, 2], own["weight"].std(ddof=0), rtol=1e-5)
        centred = own["weight"] - own["weight"].mean()
        assert_allclose(part.spread[1, 2], (centred**3).sum() / (centred**2).sum(), atol=1e-4)


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("task", [1, 2])
def test_a_forgotten_tasks_categories_leave_the_file(options, task, tmp_path):
    rest = taught(TASK >= 0, **options).forget(task)
    assert_same(rest, taught(task != TASK, **options))
    jaxcl.save(rest, tmp_path / "m")
    saved = (tmp_path / "m").read_bytes()
    assert (f"secret{task}".encode() in saved, b"secret0" in saved) == (False, True)


def test_rows_and_classes_can_be_taken_back():
    gone = (X["shop"] == "secret1").to_numpy() | (np.arange(len(Y)) % 7 == 0)
    assert_same(taught(TASK >= 0).unlearn(X[gone], Y[gone], TASK[gone]), taught(~gone))
    assert_same(taught(TASK >= 0).forget_classes(1), taught(Y != 1))
    with pytest.raises(ValueError, match="none had 'pink' in column 'colour'"):
        taught(TASK >= 0).unlearn(X[:2].assign(colour="pink"), Y[:2], 0)


def test_a_shared_feature_map_takes_new_categories_and_gaps():
    first = taught(TASK == 1, rule="kernel", random_features=120)
    options = {"rule": "kernel", "random_features": 120, "feature_map": first.feature_map_}
    merged = taught(TASK == 2, **options).merge(taught(TASK < 2, **options))
    assert_same(merged, taught(TASK >= 0, **options))
    assert_same(merged.forget(2), taught(TASK < 2, **options))


def test_the_kernel_rule_learns_what_two_categories_say_together():
    cells = np.random.default_rng(0).integers(4, size=(400, 2))
    words, y = np.array(list("abcd"))[cells], cells.sum(1) % 2
    assert model(rule="kernel").fit(words[:300], y[:300]).score(words[300:], y[300:]) > 0.95


def test_weights_count_in_the_mean_and_a_weightless_row_brings_no_category():
    weights = np.where(X["shop"] == "secret1", 0, 1 + Y)
    encoding = model().fit(X, Y, sample_weight=weights).state_.encoding
    given = X["weight"].notna()
    assert_allclose(encoding.fill[2], np.average(X["weight"][given], weights=weights[given]), 1e-12)
    assert list(encoding.categories[3]) == ["main", "secret0", "secret2"]


def test_any_frame_and_any_spelling_gives_one_model():
    expected = taught(TASK >= 0).predict_proba(X)
    typed = X.assign(member=X["member"].str.upper(), colour=" " + X["colour"].fillna(""))
    typed["weight"] = ["NA" if pd.isna(x) else repr(x) for x in X["weight"]]
    for frame in [pl.from_pandas(X), typed, X.astype({"shop": "category"}), X.to_numpy()]:
        assert_allclose(model().fit(frame, Y, TASK).predict_proba(frame), expected, atol=1e-6)
    flags = X.assign(member=X["member"] == "Yes").iloc[:, ::-1]
    assert_array_equal(taught(TASK >= 0).predict_proba(flags), expected)


def test_other_models_may_have_their_columns_in_another_order_or_other_categories():
    other = model().fit(X[TASK == 2].iloc[:, ::-1], Y[TASK == 2], 2)
    merged, whole = taught(TASK < 2).merge(other), taught(TASK >= 0)
    assert merged.state_.encoding.indicators == whole.state_.encoding.indicators
    assert_allclose(merged.state_.usual, whole.state_.usual, atol=1e-9)
    tuned = taught(TASK < 2, rule="discriminant")
    error = tuned.tune_task_weights("mean", held_out=other)[2]
    assert abs(error - (1 - tuned.score(X[TASK == 2].assign(shop="main"), Y[TASK == 2]))) < 0.1


def test_what_was_never_learned_is_a_gap():
    clean = X.dropna()
    strict = ContinualClassifier().fit(clean, Y[clean.index])
    with pytest.warns(UserWarning, match="'pink' in column 'colour'"):
        strange = strict.predict_proba(clean.assign(colour="pink"))
    with pytest.raises(ValueError, match=r"row 0, column 'colour'.*missing='impute'"):
        strict.predict(clean.assign(colour=None))
    strict.set_params(missing="impute")
    assert_array_equal(strange, strict.predict_proba(clean.assign(colour=None)))
    at_mean = strict.predict_proba(clean.assign(size=clean["size"].mean()))
    assert_allclose(strict.predict_proba(clean.assign(size=np.nan)), at_mean, atol=1e-5)


def test_a_column_of_gaps_may_turn_out_to_hold_anything_and_a_constant_stays_one():
    for late in ["a", 0.1]:
        frame = X.assign(late=pd.Series([late] * len(X)).where(TASK > 0))
        pieces, whole = model(), model().fit(frame, Y, TASK)
        for task in range(3):
            pieces.partial_fit(frame[task == TASK], Y[task == TASK], task=task)
        assert_allclose(pieces.predict_proba(frame), whole.predict_proba(frame), atol=2e-3)
        assert pieces.predictor().search.view.gain[5] == 0


ROWS = range(len(X))


@pytest.mark.parametrize("kind", [ContinualClassifier, OnlineClassifier])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": ["12x" if row == 7 else "1.5" for row in ROWS]}, "'size': '12x' in row 7"),
        ({"a": [f"id{row}" for row in ROWS], "b": "2024-01-31"}, "'a'.*every row.*'b'.*dates"),
        ({"a": pd.Timestamp("2024-01-31")}, "'a'.*dates"),
        ({"a": [f"${row % 50}.50" for row in ROWS]}, "units"),
        ({"a": [f"it is row number {row}" for row in ROWS]}, "free text.*option text"),
        ({"a": [[1, 2]] * len(X)}, "'a'.*lists"),
        ({"size": np.inf}, "infinity in row 0, column 'size'"),
    ],
)
def test_what_cannot_be_learned_is_named(kind, change, cause):
    with pytest.raises(ValueError, match=cause):
        kind(missing="impute").fit(X.assign(**change), Y)


def test_refusals_change_nothing():
    learned = taught(TASK >= 0)
    many = pd.concat([X] * 3).assign(colour=[f"c{row}" for row in range(3 * len(X))])
    for call, cause in [
        (lambda: learned.partial_fit(many, np.tile(Y, 3)), "limit of 1,000.*'colour'"),
        (lambda: learned.partial_fit(X.assign(size="big"), Y), "'big' in row 0"),
        (lambda: learned.merge(model().fit(X.assign(colour=Y), Y)), "both numbers and categories"),
        (lambda: model(random_features=4).fit(X, Y), "random_features"),
        (lambda: model(categorical="color").fit(X, Y), "unknown column in categorical: 'color'"),
        (lambda: ContinualClassifier(missing="mean").fit(X, Y), "missing"),
    ]:
        with refused(learned, cause):
            call()


def test_numbers_can_be_named_as_categories():
    codes = np.random.default_rng(0).integers(6, size=(200, 1))
    named = ContinualClassifier("discriminant", categorical=0).fit(codes, codes[:, 0] % 2)
    assert named.score(codes * 1.0, codes[:, 0] % 2) == 1


def test_a_stream_takes_categories_and_gaps_as_they_come(tmp_path):
    whole, single = OnlineClassifier(missing="impute"), OnlineClassifier(missing="impute")
    right = (whole.predict_then_learn(X, Y) == Y)[120:].mean()
    found = []
    for at, (x, y) in enumerate(zip(X.to_dict("records"), Y.tolist(), strict=True)):
        found.append(single.predict_one(x) == y)
        single.learn_one(x, y)
        if at in (0, 130):
            jaxcl.save(single, tmp_path / "m")
            single = jaxcl.load(tmp_path / "m")
    assert min(right, np.mean(found[120:])) > 0.72  # The colour alone gives 0.8, and the size 0.55.
    with pytest.warns(UserWarning, match="'pink'"):
        strange = whole.predict_proba(X.assign(colour="pink"))
    assert_array_equal(strange, whole.predict_proba(X.assign(colour=None)))


def test_categories_keep_the_default_linear_but_one_gap_does_not():
    assert taught(TASK >= 0).describe_rule().startswith("discriminant")
    rings = np.random.default_rng(0).normal(size=(len(Y), 4)) * 3.0 ** Y[:, None]
    rings[0, 0] = np.nan
    assert model().fit(rings, Y).describe_rule().startswith("mixture")


@pytest.mark.parametrize("kind", [ContinualClassifier, OnlineClassifier])
def test_numbers_never_become_categories_unasked(kind):
    sizes = X[["size"]].fillna(0)
    with pytest.raises(ValueError, match="'-' in row 0 is not a number"):
        kind().fit(sizes.astype(str).where(TASK[:, None] == 2, "-"), Y)
    begun = kind().fit(pd.DataFrame({"size": ["12x", "12x"]}), [0, 1])
    with pytest.raises(ValueError, match=r"'size' holds numbers.*'12x'"):
        begun.partial_fit(sizes, Y)


def test_named_categories_keep_long_ids_masks_and_numeric_names():
    ids = pd.DataFrame({1: [2**62, 2**62 + 1] * 3, 0: 0.5})
    assert (
        ContinualClassifier(categorical=np.int64(1)).fit(ids, [0, 1] * 3).score(ids, [0, 1] * 3)
        == 1
    )
    masked = np.ma.masked_equal([[1.0, 1], [-999, 2], [3, 1]], -999)
    assert model(categorical=1).fit(masked, [0, 1, 0]).state_.encoding.fill == {0: 2}


def test_a_column_of_gaps_takes_anything_at_prediction():
    blank = model().fit(X.assign(late=np.nan), Y)
    with pytest.warns(UserWarning, match="'a' in column 'late'"):
        assert_array_equal(
            blank.predict_proba(X.assign(late="a")), blank.predict_proba(X.assign(late=3))
        )


@pytest.mark.parametrize("spell", [int, str])
def test_a_categorical_type_holds_categories_even_if_they_are_numbers(spell):
    codes = np.random.default_rng(0).integers(6, size=200)
    frame = pd.DataFrame({"code": pd.Categorical([*map(spell, codes)])})
    assert ContinualClassifier("discriminant").fit(frame, codes % 2).score(frame, codes % 2) == 1


DATES = (
    "05JAN2024|5Jan24|05JAN2024:10:00:00|2024-01|2024/01|01/2024|2024M01|2024-W05|Q1 2024|2024-Q1|"
    "Jan-24|January 2024|Jan 5 2024|Fri, 05 Jan 2024|5. März 2024|20240105T1010|2024年1月5日"
)


@pytest.mark.parametrize("date", [*DATES.split("|"), pd.Period("2024Q1")], ids=str)
def test_months_and_periods_are_dates(date):
    with pytest.raises(ValueError, match=r"'when'.*dates"):
        model().fit(X.assign(when=date), Y)


def test_a_frame_has_the_numbers_that_a_file_would():
    commas = X.assign(size=[str(each).replace(".", ",") for each in X["size"]])
    assert_allclose(model().fit(commas, Y).predict_proba(X), model().fit(X, Y).predict_proba(X))
    with pytest.raises(ValueError, match="decimal mark of '1,250' in row 0 is in doubt"):
        model().fit(X.assign(size="1,250"), Y)


@pytest.mark.parametrize("word", ["NA", "null", "?"])
def test_the_words_for_a_gap_are_categories_among_text(word):
    frame = pd.DataFrame({"land": [word, "ZA", "BW", None] * 5, "size": ["1", "1", word, "1"] * 5})
    y = [word, "b", "c", "d"] * 5
    learned = model(rule="ridge").fit(frame, y, task=word)
    assert learned.predict(frame, word).tolist() == y
    assert learned.state_.encoding.categories[0].keys() == {word, "ZA", "BW"}
    assert learned.state_.encoding.fill == {1: 1}
    strict = ContinualClassifier("ridge").fit(frame[["land"]][:3], y[:3])
    assert strict.predict(frame[["land"]][:1]).tolist() == [word]


@pytest.mark.filterwarnings("error")
def test_a_number_is_one_category_in_any_type():
    texts, y = ["1.8", "0.1", "1e-05", "1234567.125", "2.5", "7"], list(range(6))
    forms = [np.array(texts, kind)[:, None] for kind in (np.float32, float, object)]
    forms += [pd.DataFrame(forms[0]), pd.DataFrame(forms[0], dtype="category"), forms[0].tolist()]
    for first in forms[:3]:
        learned = ContinualClassifier("ridge", categorical=0).fit(first, y)
        assert all(learned.predict(each).tolist() == y for each in forms)
    versions = [["1.1"], ["1.10"]]
    assert learned.fit(versions, [0, 1]).predict(versions).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [ContinualClassifier, OnlineClassifier])
@pytest.mark.parametrize(("rows", "label"), [(3, "Grand total:"), (50, "Total"), (50, "Razem")])
def test_a_last_row_of_sums_is_refused(kind, rows, label):
    numbers = np.random.default_rng(0).uniform(size=(rows, 3))
    with pytest.raises(ValueError, match=f"row {rows}: it holds the sums.*{label}"):
        kind().fit(np.vstack([numbers, numbers.sum(0)]).round(2), [*Y[:rows].astype(str), label])


def test_a_row_of_totals_may_come_first():
    numbers = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(ValueError, match="row 0: it holds the sums"):
        ContinualClassifier().fit(np.vstack([numbers.sum(0), numbers]), ["Total", *"ab" * 25])


def test_where_gaps_are_refused_na_is_a_category_in_any_batch():
    rows, y = [["NA"], ["NA"], ["ZA"], ["BW"]], list("aabc")
    whole, by_row = ContinualClassifier("ridge").fit(rows, y), ContinualClassifier("ridge")
    for row, label in zip(rows, y, strict=True):
        by_row.partial_fit([row], [label])
    assert_allclose(by_row.predict_proba(rows), whole.predict_proba(rows), atol=1e-9)
    with pytest.raises(ValueError, match="holds numbers, but was taken for categories, for 'NA'"):
        whole.fit(rows[:2], y[:2]).partial_fit([[1.5]], ["a"])


def test_a_categorical_type_may_hold_many_numbers_and_later_tables_may_lack_the_type():
    frame = pd.DataFrame({"shop": range(40)})
    learned = ContinualClassifier("ridge").fit(frame[:30].astype("category"), np.arange(30) % 2)
    assert len(learned.partial_fit(frame, np.arange(40) % 2).state_.encoding.categories[0]) == 40


def test_a_class_may_be_called_total_and_a_row_may_happen_to_be_a_sum():
    flags = np.random.default_rng(0).integers(2, size=(6, 50))
    assert "Total loss" in ContinualClassifier().fit(flags, [*"aabbb", "Total loss"]).classes_
    assert "total" in ContinualClassifier().fit([[1, 5], [1, 9]], ["part", "total"]).classes_
    for rows, y in [([[1], [2], [9]], ["none", "part", "total"]), ([[1], [2], [3]], list("aab"))]:
        assert y[-1] in ContinualClassifier().fit(rows, y).classes_
