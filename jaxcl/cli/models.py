"""Model files as the commands use them: opened for some use, and saved.

A *use* is a command or an option, such as `"merge"` or `"--task"`. Each adapter lists the uses that
its estimator has, and a model is refused for any other.
"""

import contextlib
import json
import os
import warnings
from pathlib import Path

import jax

from jaxcl import sharding
from jaxcl._host.terminal import say
from jaxcl.cli.adapters import ADAPTERS, Adapter
from jaxcl.cli.findings import counted
from jaxcl.estimators.options import checked_options
from jaxcl.files.saving import read, save
from jaxcl.files.updates import remember

CACHE_BYTES = 2**27  # Past this size, the programs that were used longest ago are deleted.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # `--set` takes either spelling.


def start_jax() -> None:
    """Use every core, and keep compiled programs for the next command.

    Only the commands do this. The library itself never changes JAX's settings.
    """
    sharding.use_all_cores()
    if jax.config.values["jax_compilation_cache_dir"]:
        return  # The user's own cache keeps the user's own settings.
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # JAX cannot add to a limited cache that holds programs of an unlimited one, as the folder
    # above this one may.
    jax.config.update("jax_compilation_cache_dir", str(home / "jaxcl" / "programs"))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A cache that cannot be used only costs time. JAX's warning of it has no class of its own.
    warnings.filterwarnings("ignore", module=r"jax\._src\.(compiler|lru_cache)$")


def open_model(
    path: Path, *uses: str, may_be_empty: bool = False, text_model: str | None = None
) -> Adapter:
    """Load a model. For `predict` and `evaluate`, it accepts gaps in any column.

    Args:
        path: The model's file.
        *uses: The command, and then those of its options that only some estimators take.
        may_be_empty: Whether to accept a model that has learned nothing.
        text_model: For `predict` and `evaluate`: a sentence model to use instead of the saved one.
    """
    start_jax()
    kind, saved, checksum = read(path)
    for use in uses:
        if kind not in (kinds := _kinds_with(use)):
            needed = " or ".join(map(_with_article, kinds))
            raise ValueError(f"{path} holds {_with_article(kind)}, but {use} needs {needed}")
    options, learned = saved
    if learned is None and not may_be_empty:
        raise ValueError(f"{path} has learned nothing")
    only_predicts = uses[0] in ("predict", "evaluate")
    if only_predicts and "missing" in options:
        options |= {"missing": "impute", "text_model": text_model or options.get("text_model")}
    try:
        adapter = ADAPTERS[kind](options, learned, only_predicts)
    except TypeError as error:  # The file names an option that the estimator does not have.
        raise ValueError(f"{path} is damaged: {error}") from None
    if not only_predicts:
        remember(adapter.model, path, checksum)
    return adapter


def open_to_learn(path: Path, settings: list[str], *uses: str) -> Adapter:
    """Load a model or, if there is no file, make the first kind that has all these uses.

    Each of the `settings` is one option to set, as `NAME=VALUE`. The value is read as JSON if it
    can be, and otherwise as text.
    """
    start_jax()
    if path.exists():
        adapter = open_model(path, *uses, may_be_empty=True)
    elif kinds := _kinds_with(*uses):
        adapter = ADAPTERS[kinds[0]]({}, None)
        remember(adapter.model, path, "no file")
    else:
        raise ValueError(f"{' and '.join(uses[1:])} cannot be used together")
    if "missing" in (names := adapter.model.get_params()):
        adapter.model.set_params(missing="impute")
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in names:
            known = ", ".join(names)
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}. The names are {known}.")
        with contextlib.suppress(ValueError):
            value = json.loads(PYTHON_WORDS.get(value, value))
        adapter.model.set_params(**{name: value})
    checked_options(adapter.model, adapter.state)  # A table that is skipped would not check them.
    return adapter


def save_model(adapter: Adapter, path: Path) -> None:
    """Save a model with all that it needs to predict, so that later commands start quickly."""
    try:
        adapter.prepare()
    except (ValueError, MemoryError) as error:  # More rows or other options may mend it.
        say(f"warning: {path} is saved, but cannot predict as it is: {error}")
    save(adapter.model, path)


def save_learned(adapter: Adapter, path: Path, rows: int, settings: list[str]) -> None:
    """Save a model if it has learned rows or was given settings, and say so."""
    if rows or settings:
        save_model(adapter, path)
        learned = f"Learned {counted(rows, 'row')}. {path} has {adapter.summary()}."
        say(learned if rows else f"Set {', '.join(settings)}.")


def _kinds_with(*uses: str) -> list[str]:
    return [kind for kind, adapter in ADAPTERS.items() if adapter.uses.issuperset(uses)]


def _with_article(kind: str) -> str:
    name = kind.rpartition(".")[2]  # A container's kind begins with its package.
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"
