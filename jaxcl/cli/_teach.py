"""`jaxcl learn` and `jaxcl adapt`. The model is saved once the whole table has been learned."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxcl
from jaxcl._host.ids import listing
from jaxcl.cli import _features, _inputs, _models
from jaxcl.cli._inputs import Inputs, blaming, known, known_classes
from jaxcl.cli._terminal import counted, say
from jaxcl.estimators._batches import RepeatedBatchWarning
from jaxcl.estimators._continual_slips import WildRowWarning
from jaxcl.files.saving import save
from jaxcl.tables import readers as tables
from jaxcl.tables.readers import Chunk, Source, Table
from jaxcl.tables.reading import listed

MOST_OFFLINE_ROWS = 100_000  # They are held in memory, and more would not change the weights.


def _open(path: Path, kinds: list[str], use: str, settings: list[str]) -> Any:
    """A new model is of the first kind."""
    model = _models.load_as(path, kinds, use) if path.exists() else getattr(jaxcl, kinds[0])()
    if kinds != _models.ENSEMBLE:
        model.set_params(missing="impute")
    _models.configure(model, settings)
    model._check()  # A table that was learned before would not show a wrong option.
    return model


def _feed(
    model: Any,
    table: Table,
    inputs: Inputs,
    arguments: Callable[[Chunk], dict[str, Any]],
    role: object,
    again: bool,
) -> int:
    """Learn each chunk, unless these bytes were learned in this `role`. Returns the rows."""
    digest = table.digest
    learned = repeated = offered = 0
    before = _names(model)
    told: dict[object, str] = {}  # one warning of each kind, however many chunks there are
    for number, chunk in enumerate(table.chunks()):
        given = arguments(chunk)
        with blaming(table), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.partial_fit(
                **given, batch_id=None if again else _inputs.batch_id(digest, role, number)
            )
        notices = [each.message for each in caught]
        if any(isinstance(each, RepeatedBatchWarning) for each in notices):
            repeated += len(chunk)
            continue
        weights = given.get("sample_weight")
        learned += len(chunk) if weights is None else int(np.count_nonzero(weights))
        offered += len(chunk)
        for notice in notices:
            if isinstance(notice, WildRowWarning):
                where = chunk.where(notice.row, inputs.columns[notice.column])
                told.setdefault(WildRowWarning, f"{table.name}, {where}: {notice.what}.")
            else:
                told[str(notice)[:20]] = str(notice)
    for notice in told.values():
        say(f"warning: {notice}")
    if repeated:
        say(
            f"Skipped {counted(repeated, 'row')} of {table.name}: they were already learned. "
            "--again learns them again."
        )
    elif not learned:
        raise ValueError(f"{table.name} has no rows" + " with a weight above zero" * bool(offered))
    for kind, names in _names(model).items():
        _inputs.warn_of_lookalikes(kind, before.get(kind, ()), names)
    return learned


def _names(model: Any) -> dict[str, list[Any]]:
    return {
        "classes": known_classes(model),
        "tasks": known(model, "tasks_"),
        "users": known(model, "users_"),
        **_features.known_categories(model),
    }


class Roles(NamedTuple):
    """What `learn`'s options say of a table's columns."""

    label: str
    task: str | None
    task_name: str | None
    groups: str | None
    weight: str | None
    text: list[str]
    categorical: list[str]


def _classifier(
    path: Path, roles: Roles, settings: list[str], map_of: Path | None, online: bool
) -> Any:
    """A new model, or the file's. That stays an online one without being told again."""
    if online:
        model = _open(path, _models.ONLINE, "--online", settings)
    else:
        model = _open(path, _models.CLASSIFIER + _models.ONLINE, "learn", settings)
    if _models.kind_of(model) in _models.ONLINE:
        for name, value in (roles._asdict() | {"map_of": map_of}).items():
            if value is not None and name not in ("label", "text", "categorical"):
                raise ValueError(f"an online model takes no --{name.replace('_', '-')}")
    elif map_of is not None:
        other = _models.load_as(map_of, _models.CLASSIFIER, "--map-of")
        if not hasattr(other, "feature_map_"):
            raise ValueError(f"{map_of} has not learned with --set rule=kernel")
        model.set_params(rule="kernel", feature_map=other.feature_map_)
    return model


def learn(
    path: Path,
    source: Source,
    roles: Roles,
    again: bool,
    settings: list[str],
    map_of: Path | None,
    online: bool,
) -> None:
    """`jaxcl learn`."""
    with _models.locked(path), tables.read(source, [roles.label]) as table:
        _inputs.check_label_is_a_name(table, roles.label)
        model = _classifier(path, roles, settings, map_of, online)
        online, label_at = _models.kind_of(model) in _models.ONLINE, table.find(roles.label)
        task_at, groups_at, weight_at = (
            None if name is None else table.find(name)
            for name in (roles.task, roles.groups, roles.weight)
        )
        if weight_at is not None and weight_at in (label_at, task_at, groups_at):
            raise ValueError(
                f"{table.name}: column {roles.weight!r} cannot be --weight and have another role"
            )
        for role in ("text", "categorical"):
            given = [table.columns[table.find(name)] for name in getattr(roles, role)]
            if names := [*dict.fromkeys([*listed(getattr(model, role)), *given])]:
                model.set_params(**{role: names})
        inputs = _features.Features(table, model, (label_at, task_at, groups_at, weight_at))
        kinds = _features.kinds(model)

        def arguments(chunk: Chunk) -> dict[str, Any]:
            X, y = inputs.read(chunk), _inputs.ids(chunk, label_at, known_classes(model))
            if online:
                return {"X": X, "y": y}
            return {
                "X": X,
                "y": y,
                "task": _inputs.owners(chunk, task_at, roles.task_name, known(model, "tasks_")),
                "groups": _inputs.owners(chunk, groups_at, None, ()),
                "sample_weight": None if weight_at is None else _inputs.weights(chunk, weight_at),
            }

        rows = _feed(model, table, inputs, arguments, (label_at, task_at, roles.task_name), again)
        if rows or settings:
            _models.save_ready(model, path)
    if settings and not rows:
        say(f"Set {', '.join(settings)}.")
    if rows and _features.kinds(model) != kinds:
        _features.tell_kinds(model)
    if rows:
        tasks = counted(len(known(model, "tasks_")), "task")
        rest = f", and made {model.running_error()}" if online else f" in {tasks}"
        classes = counted(len(model.classes_), "class")
        say(f"Learned {counted(rows, 'row')}. {path} has {classes}{rest}.")


def adapt(
    path: Path,
    source: Source,
    label: str,
    user: str,
    offline: str | None,
    again: bool,
    settings: list[str],
) -> None:
    """`jaxcl adapt`."""
    with _models.locked(path), tables.read(source, [label]) as table:
        model = _open(path, _models.ENSEMBLE, "adapt", settings)
        if offline is not None and known_classes(model):
            say(f"{path} exists, so --offline is not used: it starts a new model.")
        elif offline is not None:
            _fit_offline(model, replace(source, name=offline), label, user)
        label_at, user_at = table.find(label), table.find(user)
        inputs = Inputs(table, model, (label_at, user_at))
        labels, users = set(known_classes(model)), known(model, "users_")[:2]

        def arguments(chunk: Chunk) -> dict[str, Any]:
            given = _labelled_votes(model, inputs, chunk, label_at)
            given["user"] = _inputs.ids(chunk, user_at, users)
            labels.update(given["y"])
            users.extend(given["user"][:1])  # Later chunks must read ids as the same kind.
            return given

        rows = _feed(model, table, inputs, arguments, (label_at, user_at), again)
        if strays := [each for each in known_classes(model) if each not in labels]:
            say(
                f"warning: votes named new classes that no label did: {listing(strays)}. "
                "If a column holds no votes, it needs --ignore."
            )
        if rows or settings:
            save(model, path)
        if rows:
            say(f"Learned {counted(rows, 'row')}. {path} has {counted(len(model.users_), 'user')}.")


def _labelled_votes(model: Any, inputs: Inputs, chunk: Chunk, label_at: int) -> dict[str, Any]:
    y = _inputs.ids(chunk, label_at, known_classes(model))
    return {"votes": inputs.votes(chunk, [*known_classes(model), *pd.unique(y)]), "y": y}


def _fit_offline(model: Any, source: Source, label: str, user: str) -> None:
    with tables.read(replace(source, ignore=()), [label]) as table:
        label_at, parts = table.find(label), []
        others = [table.position(name) for name in (user, *source.ignore)]
        inputs = Inputs(table, model, [label_at, *others])
        for chunk in table.chunks():
            parts.append(_labelled_votes(model, inputs, chunk, label_at))
            if sum(len(part["y"]) for part in parts) > MOST_OFFLINE_ROWS:
                raise ValueError(
                    f"{table.name} has more than {MOST_OFFLINE_ROWS:,} rows. "
                    "Give --offline a sample."
                )
        if not parts:
            raise ValueError(f"{table.name} has no rows")
        with blaming(table):
            votes, y = ([part[name] for part in parts] for name in ("votes", "y"))
            model.fit(pd.concat(votes), np.concatenate(y))
