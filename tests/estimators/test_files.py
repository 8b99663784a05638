import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import ContinualClassifier, PersonalizedEnsemble, ist, oscl, rules, stats
from jaxcl.rules.registry import FAMILIES
from tests.estimators.samples import ballots, blobs

X, Y, TASK = blobs()
KEPT = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    jaxcl.save(ContinualClassifier().fit(X, Y), tmp_path / "model.jaxcl")
    return tmp_path / "model.jaxcl"


def reloaded(model, path):
    jaxcl.save(model, path)
    return jaxcl.load(path)


@pytest.mark.parametrize("saved", sorted(KEPT.glob("*.jaxcl")), ids=lambda path: path.stem)
def test_files_of_every_format_version_still_predict_the_same(saved):
    """These files and their expectations must never be rewritten."""
    expected, model = json.loads(saved.with_suffix(".json").read_text()), jaxcl.load(saved)
    assert model.predict(*expected["arguments"]).tolist() == expected["labels"]
    # Up to a temperature, since a later release may calibrate better.
    logs = np.log(model.predict_proba(*expected["arguments"]))
    logs -= logs.mean(1, keepdims=True)
    assert_allclose(logs / np.linalg.norm(logs), expected["scores"], atol=2e-3)


@pytest.mark.parametrize(
    "names",
    [
        ["007", "NA", "é\0"],
        [True, False, True],
        [-1, 2**63 - 1, 2**63 - 2],
        [1.0, 2.0, 3.0],
        pd.Categorical(["z", "a", "m"]),
    ],
)
@pytest.mark.filterwarnings("ignore:task holds floats")
def test_labels_and_ids_come_back_as_given(path, names):
    given = pd.Series(names).take(Y)
    model = reloaded(
        ContinualClassifier("discriminant").fit(X + 20 * np.eye(3, 6)[Y], given, given), path
    )
    predicted = model.predict(20 * np.eye(3, 6)).tolist()
    assert [(type(each), each) for each in predicted] == [
        (type(each), each) for each in pd.Series(names).tolist()
    ]
    assert model.tasks_ == sorted(set(given.tolist()))


def test_a_model_gives_one_file_and_its_header_may_be_in_any_order(path):
    model, saved = jaxcl.load(path), set()
    for _ in range(20):
        jaxcl.save(model, path)
        saved.add(path.read_bytes())
    [data] = saved
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(dict(reversed(json.loads(data[8:end]).items()))).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    jaxcl.save(jaxcl.load(path), path)
    assert path.read_bytes() == data


def test_task_weights_keep_their_ids(path):
    assert reloaded(ContinualClassifier("oscl", task_weights={7: 2.0}), path).task_weights == {
        7: 2.0
    }


@pytest.mark.parametrize(
    "wrong", [{"shrinkage": np.nan}, {"class_weight": {0: np.nan}}, {"task_weights": {(1, 2): 3}}]
)
def test_a_wrong_option_can_be_saved_and_mended_later(path, wrong):
    model = ContinualClassifier("discriminant").fit(X, Y)
    expected = model.predict_proba(X)
    copy = reloaded(model.set_params(**wrong), path)
    assert repr(copy) == repr(model)
    assert_allclose(copy.set_params(**dict.fromkeys(wrong)).predict_proba(X), expected)


def test_a_feature_map_may_have_leading_axes(path):
    single = ContinualClassifier("kernel", random_features=24).fit(X, Y).feature_map_
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 2), single)
    chex.assert_trees_all_equal(reloaded(stacked, path), stacked, strict=True)


def test_an_ensemble_goes_on_in_a_new_process_as_if_never_stopped(path):
    votes, y, user = ballots(classes=3)
    model = (
        PersonalizedEnsemble()
        .fit(votes[:20], y[:20])
        .partial_fit(votes[:57], y[:57], user=user[:57], batch_id="a")
    )
    jaxcl.save(
        model.partial_fit(0.5 * np.eye(3)[votes[:2]], y[:2], user=1, vote_classes=range(3)), path
    )
    program = (
        f"import jaxcl; p = {str(path)!r}; "
        f"jaxcl.save(jaxcl.load(p).partial_fit({votes.tolist()}, {y.tolist()}, "
        f"user={user.tolist()}), p)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    model, copy = model.partial_fit(votes, y, user=user), jaxcl.load(path)
    assert_array_equal(copy.predict_proba(votes, user), model.predict_proba(votes, user))
    assert copy.summary().equals(model.summary())


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("cut short", lambda data: data[:-1]),
        ("cut short", lambda data: data[:100]),
        ("cut short", lambda data: b""),
        ("altered", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("altered", lambda data: data.replace(b"2GiB", b"3GiB")),
        ("altered", lambda data: data + b"more"),
        ("newer", lambda data: re.sub(rb'"version":"\d"', b'"version":"9"', data)),
        ("not a jaxcl model", lambda data: b"a,b,c\n1,2,3\n" * 9),
        ("not a jaxcl model", lambda data: safetensors.numpy.save({"w": np.ones(3)})),
    ],
)
def test_a_bad_file_is_told_apart(path, message, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jaxcl.load(path)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's limit on a file's size")
def test_a_full_disk_or_a_kill_while_saving_leaves_the_old_model(path):
    """Past its size limit a write fails as on a full disk or, with the signal on, kills."""
    before = path.read_bytes()
    program = f"""
import jaxcl, pathlib, pytest, resource, signal
path = pathlib.Path({str(path)!r})
before, model = path.read_bytes(), jaxcl.load(path).set_params(rule="oscl")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
with pytest.raises(OSError, match="was not written"):
    jaxcl.save(model, path)
assert path.read_bytes() == before
assert list(path.parent.iterdir()) == [path]
print("the disk was full", flush=True)

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
jaxcl.save(model, path)"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "the disk was full\n", result.stderr
    assert result.returncode == -signal.SIGXFSZ, result.stderr
    assert path.read_bytes() == before
    assert all(each == path or each.match(".model.jaxcl.*") for each in path.parent.iterdir())
    jaxcl.save(jaxcl.load(path), path)  # The lock died with its holder.


def test_ids_and_batches_stay_out_of_the_header(path):
    votes, y, user = ballots()
    classifier = ContinualClassifier(task_weights={"secret": 2}, class_weight={"secret0": 2})
    labels = np.char.add("secret", Y.astype(str))
    classifier.partial_fit(X, labels, task="secret", batch_id="secret").predict(X, "secret")
    ensemble = PersonalizedEnsemble().partial_fit(
        votes, y, user=np.char.add("secret", user.astype(str)), batch_id="secret"
    )
    for model in (classifier, ensemble):
        assert reloaded(model, path).get_params() == model.get_params()
        data = path.read_bytes()
        assert b"secret" not in data[: 8 + int.from_bytes(data[:8], "little")]
        assert b"secret" in data


def test_containers_come_back_with_their_types_and_every_bit(path):
    cells = stats.update(stats.init(2, 3, 6), X, Y, TASK, weights=0.5)
    problem = oscl.problem(cells)
    fit = oscl.optimize(problem)
    values = [cells, problem, fit, oscl.classifier(problem, fit)]
    values += [getattr(rules, name)(cells) for name in rules.__all__ if name in FAMILIES]
    values += [ist.init(4, 5), ist.init(4, 5, method="dual", gate=ist.Gate(3))]
    values += [jax.tree.map(lambda leaf: np.stack([leaf] * 2), values[-1])]
    for value in values:
        copy = reloaded(value, path)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(copy))
        chex.assert_trees_all_equal_structs(copy, value)
        chex.assert_trees_all_equal(copy, value, strict=True)
    with pytest.raises(TypeError, match=r"stats\.Cells.* not dict"):
        jaxcl.save({"cells": cells}, path)


def test_float64_is_never_rounded_by_loading(path):
    with jax.enable_x64():
        cells = stats.update(stats.init(2, 3, 6), X, Y, TASK)
        jaxcl.save(cells, path)
    assert_array_equal(jaxcl.load(path).means, np.asarray(cells.means), strict=True)


def test_saved_containers_of_format_2_still_give_what_they_gave():
    """These files and their expectations must never be rewritten."""
    folder = KEPT / "containers-format-2"
    saved = {path.stem: jaxcl.load(path) for path in folder.glob("*.jaxcl")}
    expected = json.loads((folder / "expected.json").read_text())
    rows = np.array(expected["rows"])
    fitted = {name: saved[name] for name in ("discriminant", "mixture", "transfer")}
    for name, rule in [*fitted.items(), ("discriminant", rules.discriminant(saved["cells"]))]:
        assert_allclose(rules.logits(rule, rows, 1), expected[name], atol=1e-3)
    errors = oscl.error(saved["problem"], saved["fit"].labels)
    assert_allclose(errors, expected["oscl errors"], atol=1e-4)
    assert_allclose(oscl.scores(saved["classifier"], rows), expected["oscl scores"], atol=1e-3)
    run = ist.simulate(np.array(expected["later agreements"]), state=saved["state"])
    assert_allclose(run.objective, expected["objective"], atol=1e-4)
