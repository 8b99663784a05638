"""Forgetting classes, renaming them and unlearning rows each equal learning from scratch."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError

import jaxcl
from jaxcl import ContinualClassifier
from tests.answers import refused, reloaded
from tests.estimators.samples import blobs

X, Y, TASK = blobs(900, classes=4)
QUERIES, FIRST = blobs(200, 1, classes=4)[0], np.arange(900) < 700
MAP = ContinualClassifier("kernel", random_features=96).fit(X, Y).feature_map_
OPTIONS = {
    "default": {},
    "kept rows": {"keep_rows": 1000},
    "task": {"covariance": "task"},
    "shared": {"covariance": "shared"},
    "diagonal": {"covariance": "diagonal"},
    "random features": {"rule": "ridge", "random_features": 8},
    "kernel, waiting": {"rule": "kernel", "random_features": 96},
    "kernel, fixed": {"rule": "kernel", "feature_map": MAP},
}
BY_CELL = [name for name in OPTIONS if "covariance" not in OPTIONS[name]]


def assert_same(model, scratch, queries=QUERIES):
    assert (model.classes_.tolist(), model.tasks_) == (scratch.classes_.tolist(), scratch.tasks_)
    assert_array_equal(model.counts_, scratch.counts_)
    assert_allclose(model.predict_proba(queries), scratch.predict_proba(queries), atol=3e-3)
    assert_allclose(model.novelty(queries), scratch.novelty(queries), rtol=2e-3)


def fitted(name, rows=slice(None), X=X, y=Y, **arguments):
    arguments = {key: value[rows] for key, value in arguments.items()}
    return ContinualClassifier(**OPTIONS[name]).fit(X[rows], y[rows], TASK[rows], **arguments)


@pytest.mark.parametrize("name", BY_CELL)
def test_forgetting_a_class_that_held_the_extremes(name):
    far = X + 6 * (Y == 3)[:, None]
    assert_same(fitted(name, X=far).forget_classes(3), fitted(name, Y != 3))


def test_a_class_that_shares_a_covariance_can_go_only_if_it_added_nothing_to_it():
    model = fitted("task").partial_fit(X[:1], [9], task=0).partial_fit(X[:50], [8] * 50, task=5)
    with pytest.raises(ValueError, match=r"class 3 shares a covariance.*unlearn"):
        model.forget_classes(3, 9)
    assert_same(model.forget_classes(9, 8), fitted("task"))


@pytest.mark.parametrize("name", OPTIONS)
def test_renaming_swaps_and_merges_at_once(name):
    names = {0: 1, 1: 0, 3: 0}
    assert_same(fitted(name).rename_classes(names), fitted(name, y=np.array([1, 0, 2, 0])[Y]))


def test_names_may_change_kind_together_and_weights_follow_them():
    model = ContinualClassifier(class_weight={0: 2.0, 1: 3.0}).partial_fit(X, Y, classes=[7])
    for names, message in [({0: "a"}, "mix"), ({5: 1}, "unknown class 5"), ({0: None}, "missing")]:
        with pytest.raises(ValueError, match=message):
            model.rename_classes(names)
    model.rename_classes(dict(zip([0, 1, 2, 3, 7], "dcbaz", strict=True))).forget_classes("c", "z")
    assert (model.classes_.tolist(), model.class_weight) == (["a", "b", "d"], {"d": 2.0})
    with pytest.raises(NotFittedError):
        model.forget_classes("a", "b", "d").predict(X)


@pytest.mark.parametrize("name", OPTIONS)
def test_unlearning_rows_that_held_the_extremes(name, tmp_path):
    wide, weights = np.where(FIRST[:, None], X, 2 * X), np.random.default_rng(0).uniform(1, 3, 900)
    model, rest = fitted(name, X=wide, sample_weight=weights), ~FIRST
    model.unlearn(wide[rest], Y[rest], TASK[rest], sample_weight=weights[rest])
    assert_same(model, fitted(name, FIRST, sample_weight=weights))
    jaxcl.save(model, tmp_path / "model")
    assert wide.max().tobytes() not in (tmp_path / "model").read_bytes()
    assert_same(jaxcl.load(tmp_path / "model"), model)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kept", [40, 300, 1500])
def test_unlearning_pixels_leaves_those_that_are_now_dark_ignored(kept, dtype):
    rows, y = load_digits(return_X_y=True)
    rows = rows.astype(dtype)
    model = ContinualClassifier("discriminant").fit(rows, y).unlearn(rows[kept:], y[kept:])
    assert_same(model, ContinualClassifier("discriminant").fit(rows[:kept], y[:kept]), rows)


def test_a_task_and_its_batch_go_with_their_last_rows():
    model, groups = fitted("default"), np.arange(60) // 6
    model.set_params(task_weights={7: 2.0}).partial_fit(X[:60], Y[:60], task=7, groups=groups)
    model.partial_fit(QUERIES[:5], Y[:5], task=0, batch_id="late")
    model.unlearn(X[:60], Y[:60], 7, groups=groups).unlearn(QUERIES[:5], Y[:5], 0, batch_id="late")
    assert (model.task_weights, dict(model.batches_), model.state_.grouped) == ({}, {}, set())
    assert_same(model, fitted("default"))
    assert not model.unlearn(X, Y, TASK).__sklearn_is_fitted__()


WIDE = np.random.default_rng(0).normal(size=(201, 100))
NEVER_LEARNED = {
    "another class": ({}, X, (X[:1], [9])),
    "another task": ({}, X, (X[:1], Y[:1], 3)),
    "more than there are": ({}, X, (np.r_[X, X], np.r_[Y, Y])),
    "too far out": ({}, X, (X[:1] + 30, Y[:1])),
    "outside a small cell's span": ({}, WIDE[:200], (WIDE[200:], Y[:1])),
    "not among all that are kept": ({"keep_rows": 1000}, X, (QUERIES[:1], Y[:1])),
    "not among those that wait": (OPTIONS["kernel, waiting"], X, (QUERIES[:1], Y[:1])),
}


@pytest.mark.parametrize("name", NEVER_LEARNED)
def test_rows_that_cannot_have_been_learned_are_refused(name):
    options, rows, given = NEVER_LEARNED[name]
    model = ContinualClassifier(**options).fit(rows, Y[: len(rows)])
    before = model.state_
    with pytest.raises(ValueError, match="never learned"):
        model.unlearn(*given)
    assert model.state_ is before


@pytest.mark.parametrize("name", OPTIONS)
def test_a_row_goes_only_once_and_only_as_it_came(name):
    model = reloaded(fitted(name, FIRST)).merge(fitted(name, ~FIRST))
    for row in range(690, 710, 2):
        x, y, task = X[[row]], Y[[row]], TASK[[row]]
        for stray in [(x, (y + 1) % 4, task), (x, y, 1 - task), (x + 1e-3, y, task)]:
            with refused(model, "never learned"):
                model.unlearn(*stray)
        with refused(model, "never learned"):
            model.unlearn(x, y, task, sample_weight=[0.9])
        model.unlearn(x, y, task)
        with refused(model, "never learned"):
            model.unlearn(x, y, task)


def test_equal_rows_go_as_often_as_they_came():
    model = fitted("default").partial_fit(X[[0, 0]], Y[[0, 0]], task=TASK[0])
    model.unlearn(X[[0, 0]], Y[[0, 0]], TASK[0]).unlearn(X[:1], Y[:1], TASK[0])
    with refused(model, "never learned"):
        model.unlearn(X[:1], Y[:1], TASK[0])


def test_a_large_cell_has_bounded_fingerprints_that_catch_a_repeated_batch():
    rows, y, _ = blobs(30_000, classes=2)
    model, backwards = ContinualClassifier().fit(rows, y), ContinualClassifier()
    for some in np.split(np.arange(30_000)[::-1], [1, 50, 20_000]):
        backwards.partial_fit(rows[some], y[some])
    for ours, theirs in zip(*(x.state_.store.ordered for x in (model, backwards)), strict=True):
        assert ours.prints.shape == (2, 128)
        assert_array_equal(ours.prints, theirs.prints)
    model.unlearn(rows[:20_000], y[:20_000]).partial_fit(rows[:9000], y[:9000])
    model.unlearn(rows[8000:9000], y[8000:9000]).unlearn(rows[-300:], y[-300:])
    with refused(model, "never learned"):
        model.unlearn(rows[-300:], y[-300:])


@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_rows_that_were_learned_are_never_said_not_to_be():
    rows = np.exp(2.5 * np.random.default_rng(0).normal(size=(2000, 4)))
    y = rows[:, 0] * rows[:, 1] > 1
    model = ContinualClassifier().fit(rows, y)
    with pytest.raises(ValueError, match="so much has been unlearned that rounding"):
        [model.unlearn(rows[some], y[some]) for some in np.split(np.arange(1990), 199)]


@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_what_the_storage_cannot_do_is_refused():
    with pytest.raises(ValueError, match="'low_rank' form has not kept enough"):
        ContinualClassifier(covariance="low_rank", rank=2).fit(X, Y).unlearn(X[:1], Y[:1])
    for wild in ([[-5000.0] * 6], [[2e9, 0, 0, 0, 0, 0]]):
        with pytest.raises(ValueError, match=r"column 0 .* rounding"):
            ContinualClassifier().fit(X, Y).partial_fit(wild, [0]).unlearn(wild, [0])


def test_unlearning_kept_rows_needs_a_limit_that_can_still_be_met():
    model = ContinualClassifier(keep_rows=60).fit(X, Y)
    with pytest.raises(ValueError, match="Set keep_rows to at most") as refusal:
        model.unlearn(X[700:], Y[700:])
    most = int(str(refusal.value).split("most ")[1].split(",")[0])
    model.set_params(keep_rows=most).unlearn(X[700:], Y[700:])
    assert_same(model, ContinualClassifier(keep_rows=most).fit(X[:700], Y[:700]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_rows_of_flags_and_heavy_tails_can_go_one_at_a_time(seed):
    random, y = np.random.default_rng(seed), np.arange(150) % 3
    rows = np.c_[np.exp(2 * random.normal(size=(150, 2))), random.random((150, 4)) < 0.04]
    rows[2:, 5], rows[:2, 5] = 0, 1
    model = ContinualClassifier("discriminant").fit(rows, y)
    for row in range(100):
        model.unlearn(rows[[row]], y[[row]])
    assert_same(model, ContinualClassifier("discriminant").fit(rows[100:], y[100:]), rows[100:])


def test_another_weight_or_order_of_columns_is_no_way_to_unlearn():
    model = ContinualClassifier(keep_rows=1000).fit(X, Y, sample_weight=np.r_[500, np.ones(899)])
    with pytest.raises(ValueError, match="never learned"):
        model.unlearn(X[:1], Y[:1])
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = ContinualClassifier().fit(frame, Y, 0)
    model.merge(ContinualClassifier().fit(frame.iloc[:, ::-1], Y, 1)).unlearn(frame[:1], Y[:1], 0)
    with pytest.raises(ValueError, match="task 1 was merged in"):
        model.unlearn(frame[:1], Y[:1], 1)


def test_a_tasks_last_given_values_leave_no_trace(tmp_path):
    rows = np.where((TASK == 1)[:, None] & (np.arange(6) == 0), np.nan, X)
    late = np.c_[[4.123456, 4.654321], X[:2, 1:]]
    model = ContinualClassifier(missing="impute").fit(rows, Y, TASK)
    jaxcl.save(model.partial_fit(late, [8, 9], task=1).forget_classes(8, 9), tmp_path / "model")
    assert not any(x.tobytes() in (tmp_path / "model").read_bytes() for x in late[:, 0])
    assert_same(model, ContinualClassifier(missing="impute").fit(rows, Y, TASK))
