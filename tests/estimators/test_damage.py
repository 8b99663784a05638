"""A file whose checksum holds may still be no model; and saving keeps all else about a file."""

import json
import os
import re
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble, ist, rules, stats
from jaxcl.files import disk_format as _disk_format
from jaxcl.files.saving import read
from tests.estimators.samples import ballots, blobs

(X, Y, TASK), (VOTES, LABELS, USER) = blobs(), ballots()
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


def spoiled(tensors):
    """Each way to spoil one tensor."""
    for name, tensor in tensors.items():
        yield name, {other: tensors[other] for other in tensors if other != name}
        yield name, tensors | {name: tensor[None]}
        if tensor.size > 1:
            yield name, tensors | {name: tensor[1:]}
        if tensor.size and tensor.dtype.kind == "f":
            changed = tensor.copy()
            changed.flat[-1] = np.nan
            yield name, tensors | {name: changed}
        elif tensor.size and tensor.dtype == np.int64:
            yield name, tensors | {name: np.full_like(tensor, -7)}


@pytest.mark.parametrize("kind", MODELS)
def test_any_spoiled_tensor_is_called_damage(kind, tmp_path):
    path = tmp_path / "model"
    jaxcl.save(MODELS[kind](), path)
    contents = _disk_format.read(path)
    for name, tensors in spoiled(contents.tensors):
        if name.startswith("rules.") and tensors.get(name, X).dtype == np.int64:
            continue  # A fitted rule's whole numbers have no range on record.
        _disk_format.write(path, contents._replace(tensors=tensors))
        for load in (jaxcl.load, read):
            with pytest.raises(ValueError, match=f"{re.escape(str(path))} is damaged"):
                load(path)


@pytest.mark.parametrize("kind", ["classifier", "ensemble", "online"])
def test_any_missing_or_wrong_entry_is_called_damage(kind, tmp_path):
    path = tmp_path / "model"
    jaxcl.save(MODELS[kind](), path)
    description, tensors, _ = _disk_format.read(path)
    state = description["state"]
    wrong = [description | {name: 7} for name in description]
    if kind != "online":  # whose classes are in their order of arrival
        wrong += [description | {"state": state | {"classes": state["classes"][::-1]}}]
    wrong += [description | {"state": {x: state[x] for x in state if x != name}} for name in state]
    wrong += [description | {"state": state | {"classes": [np.nan, *state["classes"][1:]]}}]
    if kind == "classifier":
        wrong += [
            json.loads(re.sub(f'"{name}": ([\\d.]+|{{.*?}})', f'"{name}": {value}', text))
            for text in [json.dumps(description)]
            for name, value in [("temperature", "NaN"), ("temperature", "null"), ("gain", "null")]
        ]
    for each in [*wrong, []]:
        _disk_format.write(path, _disk_format.Contents(each, tensors))
        with pytest.raises(ValueError, match="is damaged"):
            jaxcl.load(path)


def test_a_file_is_never_replaced_by_one_that_would_not_load(tmp_path):
    model, path = ContinualClassifier().fit(X, Y), tmp_path / "model"
    jaxcl.save(model, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="was not written"):
        jaxcl.save(model.set_params(task_weights={(1, 2): 3}), path)
    next(iter(model.set_params(task_weights=None).state_.summary.store.parts.values())).mean[0] = np.nan
    with pytest.raises(ValueError, match=r"was not written.*'means'"):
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
