"""Files that learn, fed their own state in onnxruntime, against the estimators."""

import copy
import functools
import json
import tempfile

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import OnlineClassifier, PersonalizedClassifier
from jaxcl._export import learning
from tests.estimators.samples import blobs
from tests.runtime import session_of

X, Y, _ = blobs(classes=4, tasks=3, shift=1.5)
X, NAMES = X.astype(np.float32), np.array(["ant", "bee", "cat", "new class 1"])
EARLY = np.flatnonzero(Y < 3)[:100]  # The last class comes only once the model has been exported.


class Device:
    """An exported file, and the state that it last gave."""

    def __init__(self, model, **options):
        with tempfile.TemporaryDirectory() as folder:
            jaxcl.export(model, path := f"{folder}/step.onnx", learn=True, **options)
            onnx.checker.check_model(path, full_check=True)
            self.session = session_of(path)
        found = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {name: json.loads(value) for name, value in found.items()}
        self.state = np.zeros(self.metadata["state_length"], np.float32)

    def step(self, y, learn=True, **row):
        given = {name: np.array([each]) for name, each in {"y": y, "learn": learn, **row}.items()}
        label, probabilities, self.state = self.session.run(None, {**given, "state": self.state})
        return label[0], probabilities[0]

    def run(self, y, **rows):
        answers = [self.step(y[at], **{k: x[at] for k, x in rows.items()}) for at in range(len(y))]
        return map(np.array, zip(*answers, strict=True))


@functools.cache
def online():
    model = OnlineClassifier().fit(X[EARLY], NAMES[Y[EARLY]])
    return model, Device(model)


def fresh(pair):
    return map(copy.copy, pair)


def test_an_online_file_follows_a_drift_and_a_new_class():
    model, device = fresh(online())
    y = np.r_[Y[:300], (Y[300:] + 1) % 4]
    _, first = device.step(0, learn=False, X=X[0])
    assert_allclose(first, np.r_[model.predict_proba(X[:1])[0], 0, 0, 0, 0], 0, 1e-4)
    labels, _ = device.run(y, X=X)
    assert (labels == model.predict_then_learn(X, NAMES[y])).mean() >= 0.99
    _, last = device.step(0, learn=False, X=X[0])
    assert_allclose(last, np.r_[model.predict_proba(X[:1])[0], 0, 0, 0], 0, 1e-3)
    assert "new class 1" in labels


@pytest.mark.parametrize("rows", [0, 2])
def test_an_online_file_may_start_with_next_to_nothing(rows):
    model = OnlineClassifier().partial_fit(X[:rows] + 9, Y[:rows], classes=range(4))
    device = Device(model)
    device.run(Y[rows:40], X=X[rows:] + 9)
    expected = model.partial_fit(X[rows:40] + 9, Y[rows:40]).predict_proba(X[-1:] + 9)
    assert_allclose(device.step(0, X=X[-1] + 9)[1][:4], expected[0], 0, 1e-3)


def test_an_online_file_learns_a_table_with_late_labels():
    frame = pd.DataFrame({"at": X[:, 0] * 30.0 + np.float64(1.7e9), "word": NAMES[Y % 2]})
    frame.loc[::7, "at"], frame.loc[3::7, "word"] = np.nan, ""
    model = OnlineClassifier(delay=2, missing="impute", settings={"features": 16, "noises": [0.01]})
    device = Device(model.fit(frame[:50], Y[:50]))
    device.run(Y[50:200], X=frame[["at"]].values[50:], categories=frame[["word"]].values[50:])
    _, found = device.step(0, X=frame[["at"]].values[1], categories=frame[["word"]].values[1])
    expected = model.partial_fit(frame[50:200], Y[50:200]).predict_proba(frame[1:2])
    assert_allclose(found[:4], expected[0], 0, 1e-3)


BAD_ROWS = [{"learn": False}, *({"y": y} for y in (-2, 7, 2**32, -(2**63)))]
BAD_ROWS += [{"X": np.r_[x, X[0, 1:]].astype("f4")} for x in (np.nan, np.inf, -1e16)]


def assert_unchanged(pair, change, **row):
    _, device = fresh(pair)
    for label in 1, 2:  # from zeros, and from a state that has learned
        before = device.state.tobytes()
        device.step(**{"y": 1, "X": X[0], **row, **change})
        assert device.state.tobytes() == before
        device.step(label, X=X[0], **row)
        assert device.state.tobytes() != before


@pytest.mark.parametrize("change", [*BAD_ROWS, {"y": -1}])
def test_an_online_state_stays_bit_for_bit(change):
    assert_unchanged(online(), change)


def test_an_online_state_outlives_a_new_file_only_if_it_means_the_same():
    model, device = fresh(online())
    device.run(Y[:20], X=X)
    later = Device(model.partial_fit(X[EARLY], NAMES[Y[EARLY]]))
    other = Device(OnlineClassifier().fit(X[EARLY] + 1, NAMES[Y[EARLY]]))
    as_exported = other.step(0, learn=False, X=X[0])[1]
    later.state = other.state = device.state
    assert device.state[:3].tolist() == later.metadata["state_stamp"]
    assert_array_equal(later.step(0, X=X[0])[1], device.step(0, X=X[0])[1])
    assert_array_equal(other.step(0, X=X[0])[1], as_exported)


SHIPPED = np.float32(np.random.default_rng(0).dirichlet(np.ones(3), len(X)))
SAID = np.where(np.arange(len(X)) % 3, Y, -1)  # Every third answer is let pass.
LABELS = np.where(SAID < 0, None, NAMES[SAID])


@functools.cache
def people(is_fitted):
    """Ann, who has not yet added a class, and Bo, who has."""
    model = PersonalizedClassifier(NAMES[:3], settings={"budget": 16})
    model = model.fit(X) if is_fitted else model
    model.partial_fit(X[:8], ["bo's own"] * 8, SHIPPED[:8], "bo")
    return model.partial_fit(X[EARLY[:8]], LABELS[EARLY[:8]], SHIPPED[:8], "ann")


@functools.cache
def person(is_fitted=True, user="ann"):
    return people(is_fitted), Device(people(is_fitted), user=user)


@pytest.mark.parametrize(("is_fitted", "user"), [(True, "ann"), (False, None)])
def test_a_personal_file_learns_as_the_estimator_does(is_fitted, user):
    (model, device), user = fresh(person(is_fitted, user)), user or "cy"
    assert device.metadata["classes"] + device.metadata["spare_classes"][:1] == NAMES.tolist()
    labels, found = device.run(SAID[:100], X=X, shipped=SHIPPED)
    for at, row in enumerate(np.arange(100)[:, None]):
        expected = pd.Series(model.predict_proba(X[row], SHIPPED[row], user)[0], model.classes_)
        assert_allclose(found[at, :4], expected.reindex(NAMES, fill_value=0), 0, 1e-3)
        assert labels[at] == expected.idxmax()
        model.partial_fit(X[row], LABELS[row], SHIPPED[row], user)
    assert "new class 1" in labels
    assert not found[:, 4:].any()


BAD_SHARES = [np.nan, 0.5, 0.5], [np.inf, 0, 0], [-0.5, 1, 0.5], [0, 0, 0], [2, 3, 1]


@pytest.mark.parametrize("change", [*BAD_ROWS, *({"shipped": np.float32(x)} for x in BAD_SHARES)])
def test_a_personal_state_stays_bit_for_bit(change):
    assert_unchanged(person(), change, shipped=SHIPPED[0])


@pytest.mark.parametrize(("user", "classes"), [("bo", [0, 1, 2, 3]), (None, [0, 1, 2])])
def test_a_personal_file_that_only_predicts(tmp_path, user, classes):
    model, gappy = copy.copy(people(True)).set_params(missing="impute"), X[:8].copy()
    gappy[::2, 0] = np.nan
    jaxcl.export(model, path := tmp_path / "model.onnx", user=user)
    session = session_of(path)
    labels, found = session.run(None, {"X": gappy, "shipped": SHIPPED[:8]})
    assert_allclose(found, model.predict_proba(gappy, SHIPPED[:8], user)[:, classes], 0, 1e-4)
    assert_array_equal(labels, model.predict(gappy, SHIPPED[:8], user))
    assert session.run(None, {"X": X[:0], "shipped": SHIPPED[:0]})[1].shape == (0, len(classes))


@pytest.mark.parametrize("learn", [False, True])
def test_a_personal_file_is_the_same_without_other_people(tmp_path, learn):
    jaxcl.export(people(True), tmp_path / "with", user="ann", learn=learn)
    jaxcl.export(copy.copy(people(True)).forget("bo"), tmp_path / "alone", user="ann", learn=learn)
    assert (tmp_path / "with").read_bytes() == (tmp_path / "alone").read_bytes()


def test_integers_are_exact_in_the_state():
    tree = {"counts": np.int32([-1, 2**24 + 1, 2**31 - 1, -(2**31)]), "seen": np.array([True])}
    vector = learning._as_vector(np.ones(3), tree)
    assert abs(vector).max() < 2**24
    np.testing.assert_equal(learning._as_tree(vector, 3, tree), tree)


@pytest.mark.parametrize(
    ("classes", "first"), [([3, 7], [8]), (["a", "new class 1"], ["new class 2"]), ([True], [])]
)
def test_spare_classes_have_unused_labels(classes, first):
    assert learning.spare_classes(classes, 1) == first
