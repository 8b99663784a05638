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

from jaxcl._host.terminal import say
from jaxcl.cli.adapters import ADAPTERS, Adapter
from jaxcl.cli.startup import start_jax
from jaxcl.estimators.options import checked_options
from jaxcl.files.saving import read, save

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


def open_model(
    path: Path, *uses: str, may_be_empty: bool = False, reading: dict[str, Any] | None = None
) -> Adapter:
    """Load a model.

    Args:
        path: The model's file.
        *uses: The command, and those of its options that only some estimators take.
        may_be_empty: Whether to accept a model that has learned nothing.
        reading: Given only if the model is just to predict: options that replace the saved ones,
            where the estimator has them.
    """
    start_jax()
    kind, saved = read(path)
    for use in uses:
        if kind not in (kinds := _kinds_with(use)):
            needed = " or ".join(map(_with_article, kinds))
            raise ValueError(f"{path} holds {_with_article(kind)}, but {use} needs {needed}")
    options, learned = saved
    if learned is None and not may_be_empty:
        raise ValueError(f"{path} has learned nothing")
    options |= {name: value for name, value in (reading or {}).items() if name in options}
    try:
        return ADAPTERS[kind](options, learned, only_predicts=reading is not None)
    except TypeError as error:  # The file names an option that the estimator does not have.
        raise ValueError(f"{path} is damaged: {error}") from None


def open_to_predict(path: Path, text_model: str | None, *uses: str) -> Adapter:
    """Load a model only to predict. It accepts gaps in any column."""
    reading = {"missing": "impute"} | ({"text_model": text_model} if text_model else {})
    return open_model(path, *uses, reading=reading)


def open_to_learn(path: Path, settings: list[str], *uses: str) -> Adapter:
    """Load a model or, if there is no file, make the first kind that has all these uses.

    Each of the `settings` is one option to set, as `NAME=VALUE`.
    """
    start_jax()
    if path.exists():
        adapter = open_model(path, *uses, may_be_empty=True)
    elif kinds := _kinds_with(*uses):
        adapter = ADAPTERS[kinds[0]]({}, None)
    else:
        raise ValueError(f"{' and '.join(uses[1:])} cannot be used together")
    if "missing" in adapter.model.get_params():
        adapter.model.set_params(missing="impute")
    for setting in settings:
        _apply(setting, adapter.model)
    checked_options(adapter.model, adapter.state)  # A table that is skipped would not check them.
    return adapter


def save_model(adapter: Adapter, path: Path) -> None:
    """Save a model with all that it needs to predict, so that later commands start quickly."""
    try:
        adapter.prepare()
    except (ValueError, MemoryError) as error:  # More rows or other options may mend it.
        say(f"warning: {path} is saved, but cannot predict as it is: {error}")
    save(adapter.model, path)


def _kinds_with(*uses: str) -> list[str]:
    return [kind for kind, adapter in ADAPTERS.items() if adapter.uses.issuperset(uses)]


def _with_article(kind: str) -> str:
    name = kind.rpartition(".")[2]  # A container's kind begins with its package.
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


def _apply(setting: str, model: Any) -> None:
    """Set one `NAME=VALUE`. The value is read as JSON if it can be, and otherwise as text."""
    name, equals, value = setting.partition("=")
    if not equals or name not in model.get_params():
        names = ", ".join(model.get_params())
        raise ValueError(f"--set takes NAME=VALUE, not {setting!r}. The names are {names}.")
    with contextlib.suppress(ValueError):
        value = json.loads(PYTHON_WORDS.get(value, value))
    model.set_params(**{name: value})
