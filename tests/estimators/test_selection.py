"""When a classifier searches for its settings, and when it must not."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import ContinualClassifier
from tests.estimators.samples import blobs

X, Y, TASK = blobs(1000, shift=1.5)


def learn(model, start, end):
    return model.partial_fit(X[start:end], Y[start:end], task=TASK[start:end])


def entered(call):
    """The (package, function) of everything of jaxcl's that a call runs."""
    seen, root = set(), Path(jaxcl.__file__).parent

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(root)):
            seen.add((Path(frame.f_code.co_filename).parent.name, frame.f_code.co_name))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


def searches_again(model, searches):
    before = len(searches)
    model.predict(X[:1])
    return len(searches) > before


def test_retune_waits_for_the_rows_to_grow_by_its_share(searches):
    model = learn(ContinualClassifier(retune=0.2), 0, 500)
    assert searches_again(model, searches)
    assert not searches_again(learn(model, 500, 550), searches)
    assert not searches_again(learn(learn(model, 550, 560), 560, 599), searches)
    assert searches_again(learn(model, 599, 600), searches)
    fresh = learn(ContinualClassifier(), 0, 600)
    assert_allclose(model.predict_proba(X), fresh.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.partial_fit(X[:1], [7], task=0),
        lambda model: model.partial_fit(X[:1], [0], task=7),
        lambda model: model.partial_fit(X[:1], [9], task=0),
        lambda model: model.partial_fit(X[:1], [0], classes=[8], task=0),
        lambda model: model.forget(1).partial_fit(X[:260], Y[:260], task=1),
        lambda model: model.set_params(shrinkage=0.5),
        lambda model: model.set_params(task_weights={0: 2}),
        lambda model: learn(model, 500, 501).set_params(retune=0),
        lambda model: learn(model.set_params(covariance="task"), 500, 501),
    ],
)
def test_anything_new_ends_the_wait(change, searches):
    model = ContinualClassifier(retune=0.2).partial_fit(X[:500], Y[:500], [9], TASK[:500])
    model.predict(X)
    assert searches_again(change(model), searches)


def test_kept_settings_are_fitted_to_all_rows():
    model = learn(ContinualClassifier("discriminant", shrinkage=1e-6, retune=9), 0, 200)
    stale = model.predict(X)
    expected = learn(ContinualClassifier("discriminant", shrinkage=1e-6), 0, 1000).predict(X)
    assert_array_equal(learn(model, 200, 1000).predict(X), expected)
    assert (stale != expected).any()


def test_by_default_predictions_along_the_way_change_nothing():
    model = ContinualClassifier()
    for start in (0, 900, 990):
        learn(model, start, {0: 900, 900: 990, 990: 1000}[start]).predict(X[:1])
    fresh = learn(ContinualClassifier(), 0, 1000)
    assert_allclose(model.predict_proba(X), fresh.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize("rule", ["auto", "ridge", "oscl"])
def test_a_saved_model_neither_searches_nor_fits_again(rule, tmp_path, searches):
    model = learn(ContinualClassifier(rule, random_features=2 * (rule != "oscl")), 0, 600)

    def everything(model):
        told = model.predict_proba(X), model.predict_proba(X, TASK)
        return told, vars(model.forecast()), vars(model.forecast(known_task=True))

    assert ("rules", "fit") in entered(lambda: model.predict(X))
    expected = everything(model)
    jaxcl.save(model, tmp_path / "model")
    searches.clear()
    loaded = jaxcl.load(tmp_path / "model")
    assert ("rules", "fit") not in entered(lambda: everything(loaded))
    np.testing.assert_equal(everything(loaded), expected)
    assert not searches


@pytest.mark.parametrize("task", [None, TASK], ids=["unknown", "known"])
def test_only_the_first_prediction_enters_the_search(task):
    model = learn(ContinualClassifier(), 0, 500)
    first, second = (dict(entered(lambda: model.predict_proba(X, task))) for _ in range(2))
    assert "selection" in first
    assert "selection" not in second
    assert "rules" in second


def test_a_wait_goes_on_through_a_file_or_a_pickle(tmp_path, searches):
    model = learn(ContinualClassifier(retune=0.2), 0, 500)
    model.predict(X)
    jaxcl.save(learn(model, 500, 560), tmp_path / "model")
    for copy in (jaxcl.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert not searches_again(copy, searches)
        assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
        assert searches_again(learn(copy, 560, 600), searches)


def test_settings_for_other_options_are_not_saved(tmp_path):
    model = learn(ContinualClassifier(), 0, 500)
    model.predict(X)
    jaxcl.save(model.set_params(rule="ridge"), tmp_path / "model")
    assert jaxcl.load(tmp_path / "model").describe_rule().startswith("ridge, penalty")


def test_the_gaussian_rules_compile_nothing(compilations):
    model = learn(ContinualClassifier(class_weight="balanced"), 0, 500)
    model.predict_proba(X, TASK)
    model.forecast()
    assert not compilations


def test_a_forecast_for_known_tasks_judges_every_one_of_many():
    random, task = np.random.default_rng(0), np.arange(4000) % 40
    y = random.integers(2, size=len(task))
    X = random.normal(size=(len(y), 2)) + 6 * (y * (task != 7))[:, None]  # Task 7 is all noise.
    errors = ContinualClassifier().fit(X, y, task).forecast(known_task=True).per_task
    assert errors.pop(7) > 0.35
    assert max(errors.values()) < 0.1
