"""Model files as the commands use them: opened for some use, locked, and saved.

A *use* is a command or an option, such as `"merge"` or `"--task"`. Each adapter lists the uses that
its estimator has, and a model is refused for any other.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import jaxcl
from jaxcl._host.terminal import say
from jaxcl.cli.adapters import ADAPTERS, Adapter
from jaxcl.cli.startup import start_jax
from jaxcl.estimators import continual_state  # noqa: F401 (`read` must find its container.)
from jaxcl.estimators.continual_options import ContinualOptions
from jaxcl.estimators.options import checked_options
from jaxcl.estimators.predictor import Predictor
from jaxcl.files.disk_format import as_damage
from jaxcl.files.saving import load, read, save

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # `--set` takes either spelling.


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make other commands wait before they update this model. Readers need no lock."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    # Whoever may replace the model must be able to open its lock, which holds nothing.
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), mode=0o666)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting for another command to finish with {path.name}.")
        held = lock.acquire()
    except PermissionError:
        if not os.path.exists(lock.lock_file):
            raise ValueError(f"the folder {path.parent} may not be written to") from None
        advice = "If no command is using the model, delete it"
        raise ValueError(f"{lock.lock_file} belongs to another user. {advice}.") from None
    with held:
        yield


def open_model(path: Path, *uses: str, may_be_empty: bool = False) -> Adapter:
    """Load a model that has all these uses. Unless it `may_be_empty`, it must have learned."""
    start_jax()
    adapter = _adapter(load(path), path, uses)
    return adapter if may_be_empty else _require_learned(adapter, path)


def open_to_predict(path: Path, text_model: str | None, *uses: str) -> Adapter:
    """Load a model as `open_model` does, but only to predict. It accepts gaps in any column."""
    start_jax()
    options = {"missing": "impute"} | ({"text_model": text_model} if text_model else {})
    kind, saved = read(path)
    if kind == "ContinualClassifier" and (learned := saved[1]):  # It then needs no scikit-learn.
        with as_damage(path):
            given = ContinualOptions(**saved[0] | options)
        model = Predictor.of(learned, checked_options(given, learned.state))
    elif kind in ADAPTERS:
        with as_damage(path):
            model = getattr(jaxcl, kind).from_snapshot(*saved)
        model = model.set_params(**options) if hasattr(model, "missing") else model
    else:
        model = saved
    return _require_learned(_adapter(model, path, uses), path)


def open_to_learn(path: Path, settings: list[str], *uses: str) -> Adapter:
    """Load a model or, if there is no file, make the first kind that has all these uses.

    Args:
        path: The model's file.
        settings: Options to set, each as `NAME=VALUE`.
        *uses: The command, and then those of its options that only some estimators take.
    """
    start_jax()
    if path.exists():
        model = load(path)
    elif kinds := [kind for kind, each in ADAPTERS.items() if each.uses.issuperset(uses)]:
        model = getattr(jaxcl, kinds[0])()
    else:
        raise ValueError(f"{' and '.join(uses[1:])} cannot be used together")
    adapter = _adapter(model, path, uses)
    if "missing" in model.get_params():
        model.set_params(missing="impute")
    for setting in settings:
        _apply(setting, model)
    # Otherwise a table that is skipped would not show a wrong option.
    checked_options(model, getattr(model, "state_", None))
    return adapter


def save_model(adapter: Adapter, path: Path) -> None:
    """Save a model with all that it needs to predict, so that later commands start quickly."""
    try:
        adapter.prepare()
    except (ValueError, MemoryError) as error:  # More rows or other options may mend it.
        say(f"warning: {path} is saved, but cannot predict as it is: {error}")
    save(adapter.model, path)


def _adapter(model: Any, path: Path, uses: tuple[str, ...]) -> Adapter:
    kind = "ContinualClassifier" if isinstance(model, Predictor) else type(model).__name__
    for use in uses:
        if kind not in (kinds := [kind for kind, each in ADAPTERS.items() if use in each.uses]):
            needed = " or ".join(map(_with_article, kinds))
            raise ValueError(f"{path} holds {_with_article(kind)}, but {use} needs {needed}")
    return ADAPTERS[kind](model)


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'AEIOU' else 'a'} {noun}"


def _require_learned(adapter: Adapter, path: Path) -> Adapter:
    if not adapter.has_learned:
        raise ValueError(f"{path} has learned nothing")
    return adapter


def _apply(setting: str, model: Any) -> None:
    """Set one `NAME=VALUE`. The value is read as JSON if it can be, and otherwise as text."""
    name, equals, value = setting.partition("=")
    if not equals or name not in model.get_params():
        names = ", ".join(model.get_params())
        raise ValueError(f"--set takes NAME=VALUE, not {setting!r}. The names are {names}.")
    with contextlib.suppress(ValueError):
        value = json.loads(PYTHON_WORDS.get(value, value))
    model.set_params(**{name: value})
