"""`jaxcl export`, against `jaxcl predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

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
        ("m m.onnx --user-name 1", "needs a PersonalizedEnsemble"),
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
