"""A file whose checksum holds may still be no model; and saving keeps all else about a file."""

import json
import os
import re
import stat
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxcl
from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble, ist, rules, stats
from jaxcl.files import disk_format
from tests.estimators.samples import ballots, blobs

(X, Y, TASK), (VOTES, LABELS, USER) = blobs(), ballots(classes=3)
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's files")


def classifier():
    model = ContinualClassifier().partial_fit(X, Y, task=TASK, batch_id="a")
    model.partial_fit(X[:4], Y[:4], task=2).predict(X, TASK)
    return model


MODELS = {
    "classifier": classifier,
    "low rank": lambda: ContinualClassifier(covariance="low_rank", rank=2).fit(X, Y),
    "waiting": lambda: ContinualClassifier("kernel", keep_rows=9).fit(X, Y),
    "kernel": lambda: ContinualClassifier("kernel", random_features=24).fit(*blobs(4000)),
    "ensemble": lambda: PersonalizedEnsemble().partial_fit(VOTES, LABELS, user=USER, batch_id="a"),
    "online": lambda: OnlineClassifier().partial_fit(X, Y, batch_id="a"),
    "rule": lambda: rules.discriminant(stats.update(stats.init(2, 3, 6), X, Y, TASK)),
    "state": lambda: ist.init(4, 5),
}


OLD_FILES = [
    "classifier-format-1",
    "committee-format-1",
    "weighted-format-2",
    "signed-format-2",
    "waiting-format-3",
    "kernel-format-3",
    "online-format-3",
]


@pytest.fixture(params=[*MODELS, *OLD_FILES])
def path(request, tmp_path):
    """A sound file."""
    if request.param in OLD_FILES:
        return Path(__file__).parents[1] / "data" / f"{request.param}.jaxcl"
    jaxcl.save(MODELS[request.param](), tmp_path / "model")
    return tmp_path / "model"


def spoiled(tensors):
    """Each way to spoil one tensor."""
    for name, tensor in tensors.items():
        yield name, {other: tensors[other] for other in tensors if other != name}
        if tensor.size:
            yield name, tensors | {name: tensor[None]}
        if tensor.size > 1:
            yield name, tensors | {name: tensor[1:]}
        if tensor.size and tensor.dtype.kind == "f":
            changed = tensor.copy()
            changed.flat[-1] = np.nan
            yield name, tensors | {name: changed}
        elif tensor.size and tensor.dtype == np.int64:
            yield name, tensors | {name: np.full_like(tensor, -7)}


def is_called_damage(path, contents):
    """Whether `load` refuses these contents, as if they were in a file whose checksum holds."""
    try:
        with mock.patch.object(disk_format, "read", return_value=contents):
            jaxcl.load(path)
    except ValueError as error:
        return f"{path} is damaged" in str(error)
    return False


def is_on_record(name, tensor, version):
    """A fitted rule's whole numbers have no range on record, and in format 2 nothing of it has."""
    is_fitted = "rules" in name or (version == 2 and name.startswith("selection"))
    return not (is_fitted and (version == 2 or tensor.dtype == np.int64))


def test_any_spoiled_tensor_is_called_damage(path):
    contents = disk_format.read(path)
    missed = [
        (name, tensors.get(name, X).shape)
        for name, tensors in spoiled(contents.tensors)
        if is_on_record(name, tensors.get(name, X), contents.version)
        and not is_called_damage(path, replace(contents, tensors=tensors))
    ]
    assert missed == []


@pytest.mark.parametrize("kind", ["classifier", "ensemble", "online"])
def test_any_missing_or_wrong_entry_is_called_damage(kind, tmp_path):
    path = tmp_path / "model"
    jaxcl.save(MODELS[kind](), path)
    contents = disk_format.read(path)
    description, text = contents.description, json.dumps(contents.description)
    state, fields = description["state"], description["state"]["fields"]
    wrong = [description | {name: 7} for name in description]
    for name in fields:
        others = {other: fields[other] for other in fields if other != name}
        wrong.append(description | {"state": state | {"fields": others}})
    edits = [(r"\[0, 1, 2\]", "[NaN, 1, 2]"), (r"\[0, 1, 2\]", "[1, 1, 2]")]
    if kind != "online":  # whose classes are in their order of arrival
        edits.append((r"\[0, 1, 2\]", "[2, 1, 0]"))
    if kind == "classifier":
        for name, value in [("temperature", "NaN"), ("temperature", "null"), ("gain", "null")]:
            edits.append((f'"{name}": {{.*?}}', f'"{name}": {{"values": [{value}]}}'))
    for old, new in edits:
        assert re.search(old, text)
        wrong.append(json.loads(re.sub(old, new, text)))
    for each in [*wrong, []]:
        assert is_called_damage(path, replace(contents, description=each))


def with_entry(kind, path, old, new):
    """The contents of a model's file, with the first match of `old` replaced in its JSON."""
    jaxcl.save(MODELS[kind](), path)
    contents = disk_format.read(path)
    text, count = re.subn(old, new, json.dumps(contents.description), count=1)
    assert count
    return replace(contents, description=json.loads(text))


@pytest.mark.parametrize("package", ["__main__", "cli", "plots", "_export", "os"])
def test_a_file_can_import_only_the_learners(package, tmp_path):
    contents = with_entry("rule", tmp_path / "model", "rules.Linear", f"{package}.Absent")
    with mock.patch("jaxcl.files.walker.importlib") as importlib:
        assert is_called_damage(tmp_path / "model", contents)
    importlib.import_module.assert_not_called()


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (
            "classifier",
            r'("parts": {"type": "dict", "lengths": {"values": \[)\d+',
            r"\g<1>99000000",
        ),
        ("online", r'(?s)("design".*?"features": {"values": \[)128', r"\g<1>9000000"),
    ],
)
def test_a_size_that_a_file_only_claims_is_never_allocated(kind, old, new, tmp_path):
    contents = with_entry(kind, tmp_path / "model", old, new)
    tracemalloc.start()
    is_refused = is_called_damage(tmp_path / "model", contents)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert is_refused
    assert peak < 2**24


def test_a_tensor_serves_once_and_cannot_have_endless_empty_rows(tmp_path):
    contents = with_entry("rule", tmp_path / "model", '"value.gain"', '"value.centre"')
    assert is_called_damage(tmp_path / "model", contents)
    with pytest.raises(ValueError, match="too many empty rows"):
        replace(contents, tensors={"empty": np.zeros((1, 10**9, 0))})


def test_a_file_is_never_replaced_by_one_that_would_not_load(tmp_path):
    model, path = ContinualClassifier().fit(X, Y), tmp_path / "model"
    jaxcl.save(model, path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="type object cannot be saved"):
        jaxcl.save(model.set_params(task_weights={object(): 3}), path)
    model.set_params(task_weights=None).state_.store.ordered[0].mean[0] = np.nan
    with pytest.raises(ValueError, match=r"was not written.*mean' holds NaN"):
        jaxcl.save(model, path)
    assert path.read_bytes() == before


@posix
def test_saving_syncs_as_windows_requires(tmp_path, monkeypatch):
    import fcntl

    synced = []

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.delattr(os, "chown")
    jaxcl.save(ContinualClassifier(rank=3), tmp_path / "model")
    assert (jaxcl.load(tmp_path / "model").rank, len(synced)) == (3, 1)


@posix
def test_saving_keeps_links_modes_and_owners(tmp_path):
    real, link = tmp_path / ("m" * 250), Path(tmp_path, "link")
    real.touch(0o640)
    link.symlink_to(real)
    owner = (1234, 2345) if os.geteuid() == 0 else (os.geteuid(), real.stat().st_gid)
    os.chown(real, *owner)
    jaxcl.save(ContinualClassifier(rank=3), link)
    now = real.stat()
    assert (link.is_symlink(), stat.S_IMODE(now.st_mode), now.st_uid, now.st_gid) == (
        True,
        0o640,
        *owner,
    )
    assert jaxcl.load(real).rank == 3
