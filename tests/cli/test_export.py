"""`jaxcl export`, against `jaxcl predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import PersonalizedClassifier, save
from tests.estimators.samples import ballots, blobs

pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def assert_same(predicted, inputs):
    expected = pd.read_csv(io.StringIO(predicted.out), dtype={"prediction": str})
    label, probabilities = onnxruntime.InferenceSession("m.onnx").run(None, inputs)
    assert_allclose(probabilities, expected.iloc[:, 1:], 0, 1e-4)
    assert_array_equal(label, expected["prediction"])


def test_a_classifier_for_one_task(jaxcl):
    X, y, day = blobs()
    rows = pd.DataFrame(
        {"shop": np.where(X[:, 2] > 0, "north".ljust(40), "south".rjust(10)), "a": X[:, 0]}
    )
    rows.assign(kind=y, day=day).to_csv("rows.csv", index=False)
    rows.to_csv("new.csv", index=False)
    jaxcl("learn m rows.csv --label kind --task day")
    said = jaxcl("export m m.onnx --task-name 1").err
    assert "Input X, float32 (rows, 1): 'a'.\nInput categories, strings (rows, 1): 'shop'." in said
    inputs = {"X": rows[["a"]].to_numpy(np.float32), "categories": rows[["shop"]].to_numpy(object)}
    assert_same(jaxcl("predict m new.csv --task-name 1 --probabilities"), inputs)

    for command, message in [
        ("m m", "is a jaxcl model"),
        ("m m.onnx --task-name 5", "unknown task '5'"),
        ("m m.onnx --user-name 1", "but --user-name needs a Personalized"),
        ("m m.onnx --learn", "but --learn needs an OnlineClassifier or a PersonalizedClassifier"),
        ("m m.onnx --user-name 1 --task-name 1", "cannot be used together"),
        ("m absent/m.onnx", "absent/m.onnx was not written"),
    ]:
        assert message in jaxcl(f"export {command}", fails=True).err


def test_an_ensemble_for_one_user(jaxcl):
    votes, y, user = ballots()
    rows = pd.DataFrame(votes, columns=list("abcde"))
    rows.assign(truth=y, who=user).to_csv("votes.csv", index=False)
    rows.assign(who=1).to_csv("new.csv", index=False)
    jaxcl("adapt m votes.csv --label truth --user who")
    assert "has no user '9'" in jaxcl("export m m.onnx --user-name 9").err
    assert "warning" not in jaxcl("export m m.onnx --user-name 1").err
    assert_same(jaxcl("predict m new.csv --user who --probabilities"), {"X": np.float32(votes)})


def test_a_personal_file_that_learns(jaxcl):
    model = PersonalizedClassifier(["run", "walk"], settings={"budget": 4})
    save(model.partial_fit([[7.0]], ["walk"], [[0.8, 0.2]], "ann"), "m")
    said = jaxcl("export m m.onnx --learn --user-name ann").err
    assert "Input shipped, float32 (1, 2): the shipped model's probabilities of 'run'" in said
    assert "After those come 'new class 1'" in said
    session = onnxruntime.InferenceSession("m.onnx")
    inputs = {"X": [[7.0]], "shipped": [[0.8, 0.2]], "y": [-1], "learn": np.array([False])}
    state = np.zeros(session.get_inputs()[-1].shape, np.float32)
    assert session.run(["label"], {**inputs, "state": state})[0].tolist() == ["walk"]
