"""Model files as the commands use them: locked while updated, and with ids typed as text."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.cli._terminal import say
from jaxcl.estimators.predictor import Predictor
from jaxcl.files.saving import load, load_to_predict, save

CLASSIFIER, ENSEMBLE = ["ContinualClassifier"], ["PersonalizedEnsemble"]
ONLINE = ["OnlineClassifier"]
BOOLEANS = {"true": True, "false": False}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands from updating a model meanwhile. Readers need no lock."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    # Whoever may replace the model must be able to open its lock, which holds nothing.
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), mode=0o666)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting for another command to finish with {path.name}.")
        lock.acquire()
    except PermissionError:
        if not os.path.exists(lock.lock_file):
            raise ValueError(f"the folder {path.parent} may not be written to") from None
        advice = "If no command is using the model, delete it"
        raise ValueError(f"{lock.lock_file} belongs to another user. {advice}.") from None
    try:
        yield
    finally:
        lock.release()


def kind_of(model: Any) -> str:
    """The name of a loaded model's class."""
    return "ContinualClassifier" if isinstance(model, Predictor) else type(model).__name__


def load_as(
    path: Path,
    kinds: Collection[str],
    use: str,
    *,
    read_only: bool = False,
    text_model: str | None = None,
) -> Any:
    """A model that must be of one of these kinds for this use. One only read takes gaps."""
    reading = {"missing": "impute"} | ({"text_model": text_model} if text_model else {})
    model = load_to_predict(path, **reading) if read_only else load(path)
    if kind_of(model) not in kinds:
        needed = " or ".join(map(_with_article, kinds))
        raise ValueError(f"{path} holds {_with_article(kind_of(model))}, but {use} needs {needed}")
    return model


def _with_article(kind: str) -> str:
    return f"{'an' if kind in ONLINE else 'a'} {kind}"


def save_ready(model: Any, path: Path) -> None:
    """Save a model. A classifier chooses and fits its rules first, so that no reader has to."""
    if kind_of(model) in CLASSIFIER and model.__sklearn_is_fitted__():
        try:
            model._predictor().prepare()
        except (ValueError, MemoryError) as error:  # More rows or other options may mend it.
            say(f"warning: {path} is saved, but cannot predict as it is: {error}")
    save(model, path)


def configure(model: Any, settings: Iterable[str]) -> None:
    """Apply `NAME=VALUE` settings. A value is JSON if it can be, and otherwise text."""
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name not in model.get_params():
            raise ValueError(
                f"--set takes NAME=VALUE, not {setting!r}. "
                f"The names are {', '.join(model.get_params())}."
            )
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            value = text
        model.set_params(**{name: value})


def like(value: Id, known: Iterable[Id]) -> Id:
    """An id in the kind that a model already uses, if it is spelled just as that kind would be."""
    example = next((each for each in known if each is not None), None)
    if value is None or example is None:
        return value
    if isinstance(example, bool):
        return BOOLEANS.get(value.casefold(), value) if isinstance(value, str) else value
    if isinstance(example, str):
        if isinstance(value, bool) and example.casefold() in BOOLEANS:
            spelling = next(x for x in (str.lower, str.upper, str) if x(example) == example)
            return spelling(str(value))
        return str(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = json.loads(value)
            if isinstance(parsed, int | float) and str(parsed) == value:
                return parsed
    return value


def forget(path: Path, tasks: list[str], classes: list[str], users: list[str]) -> None:
    """`jaxcl forget`."""
    with locked(path):
        if users:
            model = load_as(path, ENSEMBLE, "--user-name")
        else:
            model = load_as(path, CLASSIFIER, "--task-name" if tasks else "--class-name")
        owners = [like(name, model.users_ if users else model.tasks_) for name in tasks or users]
        labels = [like(name, model.classes_.tolist()) for name in classes]
        if labels:
            ids.check_known("class", labels, model.classes_.tolist())
        model.forget(*owners)
        if labels and model.__sklearn_is_fitted__():  # Some may have gone with their tasks.
            model.forget_classes(*set(labels).intersection(model.classes_.tolist()))
        save_ready(model, path)
    say(f"Forgot {ids.listing(owners + labels)}.")


def merge(out: Path, paths: list[Path]) -> None:
    """`jaxcl merge`."""
    distinct = {path.resolve() for path in paths}
    if len(distinct) < max(len(paths), 2):
        raise ValueError("merge needs two or more different models after the output's name")
    with locked(out):
        if out.exists() and out.resolve() not in distinct:
            raise ValueError(
                f"{out} exists, and would be lost. Remove it, or list it among the models."
            )
        merged = load_as(paths[0], CLASSIFIER + ENSEMBLE, "merge")
        for path in paths[1:]:
            other = load_as(path, [kind_of(merged)], "merge")
            try:
                merged.merge(other)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
        save_ready(merged, out)
    say(f"Merged {len(paths)} models into {out}.")
