"""Files that a release saved stay whole, and go on learning as they did there.

The JSON beside each file holds what that release gave. Neither may ever be rewritten.
`tests/releases/record.py` makes them.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcl
from jaxcl.files import disk_format
from tests.answers import answers, assert_same_answers
from tests.releases.programs import grow_up, use_container

pytestmark = pytest.mark.filterwarnings("ignore:Categories that were never learned")
KEPT = Path(__file__).parents[1] / "data"
every_model = pytest.mark.parametrize(
    "name",
    [
        "mixture-format-1.jaxcl",
        "random-features-format-1.jaxcl",
        "low-rank-format-1.jaxcl",
        "committee-format-1.jaxcl",
        *sorted(path.relative_to(KEPT).as_posix() for path in KEPT.glob("estimators-*/*.jaxcl")),
    ],
)


def every_file_in(folder):
    """Run a test on the `path` of each file in a folder, and on what is `expected` of it."""
    records = json.loads((KEPT / folder / "expected.json").read_text())
    cases = [(KEPT / folder / f"{name}.jaxcl", expected) for name, expected in records.items()]
    return pytest.mark.parametrize(("path", "expected"), cases, ids=list(records))


def released(name):
    """What a file holds, and what the release recorded about it."""
    path = KEPT / name
    return jaxcl.load(path), json.loads(path.with_suffix(".json").read_text())


def check_attributes(model, expected):
    for name, value in expected["attributes"].items():
        assert np.asarray(getattr(model, name)).tolist() == value, name


def check(model, arguments, expected):
    if "answers" in expected:
        assert_same_answers(answers(model, *arguments), expected["answers"])
    else:
        check_the_fewer_answers_of_format_1(model, arguments, expected)


def check_the_fewer_answers_of_format_1(model, arguments, expected):
    check_attributes(model, expected)
    assert model.predict(*arguments).tolist() == expected["labels"]

    # Up to a temperature, and without classes that are declared but have no rows.
    probabilities = model.predict_proba(*arguments)
    logs = np.log(probabilities[:, probabilities.any(0)])
    logs -= logs.mean(1, keepdims=True)
    assert_allclose(logs / np.linalg.norm(logs), expected["scores"], atol=2e-3)

    if isinstance(model, jaxcl.PersonalizedEnsemble):
        for user, weights in expected["weights"].items():
            assert_allclose(model.weights(user), weights, atol=2e-4, err_msg=user)
        for column, values in expected["summary"].items():
            assert_allclose(model.summary()[column], values, atol=1e-5, err_msg=column)


@every_model
def test_a_released_model_is_whole(name):
    model, record = released(name)
    assert {option: model.get_params()[option] for option in record["options"]} == record["options"]
    for batch_id in record["batch_ids"]:
        with pytest.warns(UserWarning, match="learned before"):
            model.partial_fit(**record["further_rows"], batch_id=batch_id)
    arguments = record["arguments"]
    if names := (record.get("answers") or record["attributes"]).get("feature_names_in_"):
        arguments = [pd.DataFrame(arguments[0], columns=names).iloc[:, ::-1], *arguments[1:]]
    check(model, arguments, record)


@every_model
def test_a_released_model_goes_on_learning_and_forgetting(name, tmp_path):
    model, record = released(name)
    model.partial_fit(**record["further_rows"])
    if getattr(model, "signed", False):  # It now rehearses, which the release did not.
        record = {**record, "after_learning": {"answers": answers(model, *record["arguments"])}}
        record.pop("forgotten", None)
    check(model, record["arguments"], record["after_learning"])
    jaxcl.save(model, tmp_path / "model.jaxcl")
    model = jaxcl.load(tmp_path / "model.jaxcl")
    check(model, record["arguments"], record["after_learning"])
    if "forgotten" in record:
        check(model.forget(record["forgotten"]), record["arguments"], record["after_forgetting"])


def test_a_released_signed_model_keeps_a_correction_local():
    model = released("estimators-973cd4c/signed-tree.jaxcl")[0]
    classes = model.classes_.tolist()
    sure = np.repeat((0.1 + 0.7 * np.eye(3))[:, None], model.n_features_in_, 1)
    stranger = 99 if isinstance(model.users_[0], int) else "stranger"
    model.partial_fit(sure[[1]], classes[:1], user=stranger, vote_classes=classes)
    assert model.predict(sure[::2], stranger, vote_classes=classes).tolist() == classes[::2]


@every_file_in("young-estimators-973cd4c")
def test_a_released_model_with_no_rows_or_few_goes_on_to_learn(path, expected):
    assert_same_answers(grow_up(jaxcl.load(path)), expected)


@every_file_in("containers-973cd4c")
def test_a_released_container_is_whole_and_can_be_saved_again(path, expected, tmp_path):
    def load(name):
        return jaxcl.load(path.with_stem(name))

    def load_after_saving_again(name):
        jaxcl.save(load(name), tmp_path / name)
        return jaxcl.load(tmp_path / name)

    assert_same_answers(use_container(path.stem, load), expected)
    assert_same_answers(use_container(path.stem, load_after_saving_again), expected)


@pytest.mark.parametrize(
    ("name", "odd"),
    [
        ("estimators-973cd4c/fitted-rules", {"forgettable": 1}),
        ("estimators-973cd4c/fitted-rules", {"shrinkage": True}),
        ("estimators-973cd4c/fitted-rules", {"feature_map": 3}),
        ("estimators-973cd4c/committee", {"gate_batch": "x"}),
        ("estimators-973cd4c/committee", {"margin": np.nan}),
        ("online-format-3", {"settings": "x"}),
    ],
)
def test_a_released_model_loads_whatever_its_options_were(name, odd, tmp_path):
    """The release saved any options, and took some that are now refused."""
    contents, usual = disk_format.read(KEPT / f"{name}.jaxcl"), jaxcl.load(KEPT / f"{name}.jaxcl")
    contents.description["options"] |= odd
    disk_format.write(tmp_path / "model.jaxcl", contents)
    model = jaxcl.load(tmp_path / "model.jaxcl")
    assert repr(model.get_params()) == repr(usual.get_params() | odd)
    model.set_params(**usual.get_params() | ({"settings": None} if "settings" in odd else {}))
    rows = np.tile(usual.classes_[0] if "committee" in name else 1.0, (1, usual.n_features_in_))
    assert_allclose(model.predict_proba(rows), usual.predict_proba(rows), atol=0.02)


def test_a_declared_class_outlasts_its_rows():
    model = released("mixture-format-1.jaxcl")[0].forget("wednesday")
    assert model.classes_[-1] == "elm"
    assert not model.counts_[:, -1].any()


def test_a_released_model_can_be_edited():
    model, record = released("mixture-format-1.jaxcl")
    with pytest.warns(UserWarning, match="ranges still include"):
        model.partial_fit(**record["further_rows"]).unlearn(**record["further_rows"])
    check(model, record["arguments"], record)
