"""No writer of a model's file undoes another's update in silence."""

import copy
import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble, load, online, save
from jaxcl.cli import feeding
from jaxcl.files.updates import locked

TABLE = b"a,kind\n0,x\n9,y\n"
LEARN = "learn model - --label kind --set rule=ridge --task-name"


def test_a_stale_model_loses_no_task_and_brings_none_back(jaxcl):
    jaxcl(f"{LEARN} ann", TABLE)
    stale = load("model")
    jaxcl(f"{LEARN} bob", TABLE)
    jaxcl("forget model --task-name ann")
    Path("link").symlink_to("model")
    stale.partial_fit([[1]], ["x"], task="cy")
    merged = ContinualClassifier("ridge").merge(stale)
    for each in (stale, merged, copy.deepcopy(stale), pickle.loads(pickle.dumps(stale))):
        for name in ("model", "link"):
            with pytest.raises(ValueError, match=r"has changed since.*overwrite=True"):
                save(each, name)
    assert load("model").tasks_ == ["bob"]
    save(stale, "model", overwrite=True)
    save(stale.forget("ann"), "model")
    assert load("model").tasks_ == ["cy"]
    assert sorted(os.listdir()) == ["link", "model"]


@pytest.mark.parametrize("kind", [ContinualClassifier, OnlineClassifier, PersonalizedEnsemble])
def test_a_model_remembers_its_own_last_save(kind, tmp_path):
    save(first := kind(), path := tmp_path / "model")
    save(load(path), path)  # The same contents are no change.
    save(first, path)
    save(rival := ContinualClassifier("ridge"), path)  # A new model cannot be stale.
    for best in (first, rival, first, rival):  # One program's models may take turns.
        save(best, path)
    save(load(path).set_params(rule="kernel"), path)
    for each in (first, rival):
        with pytest.raises(ValueError, match="has changed since"):
            save(each, path)
    save(kind(), path)


def test_a_container_does_not_replace_anothers_update_nor_anything_a_table(tmp_path):
    save(online.Settings(), path := tmp_path / "model")
    save(ContinualClassifier(), other := tmp_path / "other")
    other.replace(path)
    with pytest.raises(ValueError, match="has changed since"):
        save(online.Settings(features=16), path)
    path.write_bytes(TABLE)
    with pytest.raises(ValueError, match="is not a jaxcl model, and would be lost"):
        save(ContinualClassifier(), path)
    assert path.read_bytes() == TABLE


def test_saving_waits_for_the_lock_and_then_sees_the_change(tmp_path):
    save(model := ContinualClassifier(), path := tmp_path / "model")
    with ThreadPoolExecutor() as pool, locked(path):
        waiting = pool.submit(save, model, path)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        save(load(path).set_params(rule="ridge"), path)
    assert "has changed since" in str(waiting.exception())


def test_a_command_does_not_replace_what_was_saved_meanwhile(jaxcl, monkeypatch):
    monkeypatch.setattr(feeding, "learn_table", lambda *_: save(OnlineClassifier(), "model"))
    assert "has changed since" in jaxcl(f"{LEARN} ann", TABLE, fails=True).err


def test_a_disk_without_locks_leaves_none_held_and_broken_locks_are_named(jaxcl, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    number = errno.ENOSYS
    Path(".model.lock").touch()  # as a killed command leaves it
    jaxcl(f"{LEARN} ann", TABLE)
    number = errno.ENOLCK
    assert "model cannot be locked (No locks" in jaxcl(f"{LEARN} bob", TABLE, fails=True).err
    assert load("model").tasks_ == ["ann"]
    save(load("model"), "model")  # Its lock would be held only for a moment.
