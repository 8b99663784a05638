"""The classifier's bookkeeping: inputs, ids, batches, merging, forgetting and memory."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxcl import ContinualClassifier
from tests.answers import refused
from tests.estimators.samples import FEATURES, blobs

X, Y, TASK = blobs()
FRAME = pd.DataFrame(X, columns=list("abcdef"))


def assert_same(model, other, tolerance=2e-3):
    assert model.tasks_ == other.tasks_
    assert_array_equal(model.counts_, other.counts_)
    assert_allclose(model.predict_proba(X), other.predict_proba(X), atol=tolerance)


def test_scikit_learns_checks():
    # A weight is not a number of rows: repeats would claim more evidence, and surer probabilities.
    # test_weights.py checks that the rule itself is that of repeated rows.
    unlike = {"check_sample_weight_equivalence_on_dense_data": "weights are not repeats"}
    check_estimator(ContinualClassifier(), expected_failed_checks=unlike, on_skip=None)


def test_pipelines_searches_and_pickles():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), ContinualClassifier("discriminant"))
        search = GridSearchCV(pipeline, {"continualclassifier__shrinkage": [0.1, 1.0]}, cv=2).fit(
            X, Y, task=TASK
        )
    model = search.best_estimator_[-1]
    assert search.best_score_ > 0.8
    assert model.tasks_ == [0, 1]
    assert_same(pickle.loads(pickle.dumps(model)), model, 0)


@pytest.mark.parametrize("rule", ["auto", "oscl", "spca"])
def test_very_few_rows(rule):
    model, (a, b, c) = ContinualClassifier(rule), 5 * np.eye(3, FEATURES)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert model.partial_fit([a], ["a"], classes=["_"]).predict([0 * a, b]).tolist() == ["a", "a"]
    assert model.partial_fit([b], ["b"]).predict([a, b]).tolist() == ["a", "b"]
    assert_array_equal(model.predict_proba([a, 0 * a])[:, 0], 0)
    assert "cannot tell" in str(model.forecast())
    assert (model.forecast().low, model.forecast().high) == (0, 1)
    assert model.fit([0 * a, a, a], [0, 1, 1]).predict([0 * a, a]).tolist() == [0, 1]
    assert model.fit(X[Y < 2], Y[Y < 2] + 5).partial_fit([3 * c], [8]).predict(
        [3 * c]
    ).tolist() == [8]


def test_constant_and_duplicate_columns_and_more_features_than_rows():
    wide = np.hstack([X] * 5 + [np.ones((len(X), 2))])
    model = ContinualClassifier().fit(wide[:24], Y[:24])
    assert model.score(wide, Y) > 0.7
    assert np.isfinite(model.predict_proba(wide)).all()


@pytest.mark.parametrize("spoil", [lambda X: X + 1e4, lambda X: X * np.logspace(-3, 3, FEATURES)])
def test_offsets_and_scales_do_not_matter(spoil):
    X_test, y_test, _ = blobs(4000, 1)
    clean = ContinualClassifier().fit(X, Y).score(X_test, y_test)
    assert ContinualClassifier().fit(spoil(X).astype(np.float32), Y).score(
        spoil(X_test), y_test
    ) == pytest.approx(clean, abs=0.01)


def test_the_discriminant_is_textbook_lda():
    means = np.array([X[label == Y].mean(0) for label in range(3)])
    directions = np.linalg.solve((X - means[Y]).T @ (X - means[Y]) / (len(X) - 3), means.T)
    expected = (X @ directions - np.diag(means @ directions) / 2 + np.log(np.bincount(Y))).argmax(1)
    for form in ("cell", "low_rank", "task", "shared"):
        assert_array_equal(
            ContinualClassifier("discriminant", shrinkage=1e-6, covariance=form)
            .fit(X, Y, TASK)
            .predict(X),
            expected,
        )


def test_storage_gets_cheaper_but_never_gives_up_forgetting_by_itself():
    wide, model, forms = (
        np.random.default_rng(0).normal(size=(1500, 64)),
        ContinualClassifier(memory="1MB"),
        [],
    )
    for task in range(8):
        forms.append(model.partial_fit(wide, np.arange(1500) % 3, task=task).covariance_form_)
    assert (forms[0], forms[-1]) == ("cell", "task")
    with pytest.raises(MemoryError, match=r"would need .*forgettable=False.*diagonal"):
        model.partial_fit(wide, np.arange(1500) % 3, task=8 + np.arange(1500) % 2)
    assert len(model.tasks_) == 8
    model.set_params(forgettable=False).partial_fit(
        wide, np.arange(1500) % 3, task=8 + np.arange(1500) % 2
    )
    with pytest.raises(ValueError, match="no task can be forgotten"):
        model.forget(0)


def test_batch_sizes_compile_little(compilations):
    model = ContinualClassifier("spca")
    for size in range(1, 201):
        model.partial_fit(X[:size], Y[:size])
    for size in range(1, 201):
        model.predict(X[:size])
    assert len(compilations) <= 12


def test_shared_statistics_merge_into_a_new_model_of_that_form():
    theirs = ContinualClassifier("ridge", covariance="shared").fit(X, Y, TASK)
    merged = ContinualClassifier("ridge", covariance="shared").merge(theirs)
    assert_allclose(merged.predict_proba(X), theirs.predict_proba(X))
    with pytest.raises(ValueError, match="unless forgettable=False"):
        ContinualClassifier().merge(theirs)


def test_one_row_copies_only_its_own_part():
    model = ContinualClassifier().fit(X, Y, TASK)
    before = model.state_.store
    # The new task sorts first, so that all the old tasks get new numbers.
    model.partial_fit(X[:1], Y[:1], task=0).partial_fit(X[:1], Y[:1], task=-1)
    after = model.state_.store
    for old, new in [(before.parts, after.parts), (before.scatters, after.scatters)]:
        assert len({*map(id, old.values())} - {*map(id, new.values())}) == 1


def test_groups_share_a_fold():
    model = ContinualClassifier().fit(X, Y, TASK, groups=TASK)
    assert len(model.state_.store.parts) == 2 * 3  # Each cell is in one fold.


def test_columns_are_matched_by_name():
    model, backward = ContinualClassifier().fit(FRAME, Y), FRAME.iloc[:, ::-1]
    assert_array_equal(model.predict(backward), model.predict(FRAME))
    assert (
        ContinualClassifier()
        .fit(FRAME[:9], Y[:9])
        .merge(ContinualClassifier().fit(backward[9:], Y[9:]))
        .score(FRAME, Y)
        > 0.8
    )
    with pytest.raises(ValueError, match=r"Missing: 'a'\. Unexpected: 'z'"):
        model.predict(FRAME.rename(columns={"a": "z"}))


def spoiled(value):
    frame = FRAME.astype(object if isinstance(value, str) else float)
    frame.iloc[3, 1] = value
    return frame


REFUSALS = {
    "NaN in row 3, column 'b'": lambda m: m.partial_fit(spoiled(np.nan), Y),
    "infinity in row 3, column 'b'": lambda m: m.partial_fit(spoiled(np.inf), Y),
    "1e.30 in row 3": lambda m: m.partial_fit(spoiled(1e30), Y),
    "'b': 'x' in row 3 is not a number": lambda m: m.partial_fit(spoiled("x"), Y),
    "expecting 6 features": lambda m: m.partial_fit(X[:, :2], Y),
    "Sparse": lambda m: m.partial_fit(scipy.sparse.csr_array(X), Y),
    "y is missing .* row 1": lambda m: m.partial_fit(X[:2], [0, None]),
    "one value for each": lambda m: m.partial_fit(X, Y[:5]),
    "continuous": lambda m: m.partial_fit(X, X[:, 0]),
    "y would mix": lambda m: m.partial_fit(X[:2], [1, True]),
    "task would mix": lambda m: m.partial_fit(X, Y, task="1"),
    "unknown task 9": lambda m: m.predict(X, task=9),
    "unknown task 8": lambda m: m.forget(0, 8),
    "6,003 is more than the limit": lambda m: m.partial_fit(
        np.tile(X, (10, 1)), 3 + np.arange(6000)
    ),
    "differ in folds": lambda m: m.merge(ContinualClassifier(folds=2).fit(X, Y)),
    "rule must be one of": lambda m: copy.copy(m).set_params(rule="best").predict(X),
    "shrinkage must": lambda m: copy.copy(m).set_params(shrinkage=2).partial_fit(X, Y),
    "memory must": lambda m: copy.copy(m).set_params(memory="lots").partial_fit(X, Y),
    "only fit can change": lambda m: copy.copy(m).set_params(folds=3).partial_fit(X, Y),
    r"task_weights\[0\] must be .* not -1": lambda m: (
        copy.copy(m).set_params(rule="oscl", task_weights={0: -1}).predict(X)
    ),
    "all zero": lambda m: (
        copy.copy(m).set_params(rule="oscl", task_weights={0: 0, 1: 0}).predict(X)
    ),
    "task_weights: 5": lambda m: (
        copy.copy(m).set_params(rule="oscl", task_weights={5: 1}).predict(X)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_names_its_cause_and_changes_nothing(message):
    model = ContinualClassifier("discriminant").fit(FRAME, Y, TASK)
    with refused(model, message, (ValueError, TypeError)):
        REFUSALS[message](model)
