"""Saving and loading estimators, cells, fitted rules and solver states.

Each estimator is imported only when a file needs it, so that `jaxcl predict` starts quickly.
"""

import dataclasses
import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from jaxcl._core.checks import check_choice
from jaxcl._core.containers import container_name
from jaxcl.estimators.continual_options import Options
from jaxcl.files import _continual_codec as continual_codec
from jaxcl.files import _soundness, _trees
from jaxcl.files import disk_format as _disk_format
from jaxcl.files.disk_format import Contents, as_damage
from jaxcl.tables.schema import Schema, TextColumns, listed

ESTIMATORS = {
    "ContinualClassifier": _soundness.check_classifier,
}
PACKAGES = {"ContinualClassifier": "continual"}
CONTAINERS = (
    "stats.Cells",
    "features.FourierMap",
    "rules.Rule",
    "oscl.Problem",
    "oscl.Fit",
    "oscl.Classifier",
    "ist.State",
    "ensemble.State",
    "ensemble.Settings",
    "online.State",
    "online.Settings",
)
# These options are saved as pairs, since JSON's keys are only text.
MAPPINGS = ("task_weights", "class_weight", "settings")


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model. Whatever happens, the path then holds the old file or the new one, whole.

    A classifier's chosen settings and fitted rules are saved if a prediction has made them.

    Args:
        model: An estimator, a `stats.Cells`, a `rules.Rule`, a `feature_map_`, an `ist.State`, the
            `State` or `Settings` of `ensemble` or `online`, or an `oscl.Problem`, `Fit` or
            `Classifier`. Those may have leading axes, as from `vmap`.
        path: Where to write.
    """
    kind = container_name(type(model))
    if kind in CONTAINERS:
        tensors: dict[str, Any] = {}
        contents = Contents(
            {"kind": kind, "value": _trees.encode(model, "value", tensors)}, tensors
        )
    else:
        contents = _encode_estimator(model)
    text = json.dumps(contents.description, default=lambda value: value.tolist())
    path, contents = Path(path), dataclasses.replace(contents, description=json.loads(text))
    with as_damage(path, "was not written, as it could not be read again ({})."):
        _checked(contents)
    _disk_format.write(path, contents)


def load(path: str | os.PathLike[str]) -> Any:
    """Read whatever `save` wrote, with any release. Nothing in the file is executed."""
    contents = _disk_format.read(Path(path))
    with as_damage(Path(path)):
        return _decode(_checked(contents))


def load_to_predict(path: Path, **reading: Any) -> Any:
    """As `load`, but a classifier has these options, and if it can comes as its `Predictor`."""
    contents = _disk_format.read(path)
    with as_damage(path):
        contents = _checked(contents)
        description = contents.description
        if description["kind"] in ("ContinualClassifier", "OnlineClassifier"):
            description["options"] |= reading
        if description["kind"] != "ContinualClassifier" or not description["state"]:
            return _decode(contents)
        options = _options(contents)
        state = _learned(contents, options), Options.saved(options)
    return state[0].predictor(state[1])


def _checked(contents: Contents) -> Contents:
    """Sound contents, in the latest format."""
    description, tensors, version = contents.description, contents.tensors, contents.version
    kind = description["kind"]
    check_choice("its kind", kind, (*ESTIMATORS, *CONTAINERS))
    _soundness.check_tree(description["value" if kind in CONTAINERS else "options"], tensors)
    if kind in CONTAINERS:
        return contents
    _options(contents)
    if (state := description["state"]) is not None:
        if version == 1:
            state, tensors = _codec(kind).from_version_1(state, tensors)
        if version < 3 and kind == "ContinualClassifier":
            state, tensors = continual_codec.from_version_2(state, tensors)
        _soundness.check_columns(*description["columns"])
        ESTIMATORS[kind](state, tensors, _columns(description))
    return Contents(description | {"state": state}, tensors)


def _codec(kind: str) -> Any:
    return importlib.import_module(f"jaxcl.files._{PACKAGES[kind]}_codec")


def _encode_estimator(model: Any) -> Contents:
    kind = next((name for name in ESTIMATORS if isinstance(model, getattr(jaxcl, name))), None)
    if kind is None:
        raise TypeError(
            f"only jaxcl's estimators and {', '.join(CONTAINERS)} can be saved, "
            f"not {type(model).__name__}"
        )
    model = model._snapshot()
    options, learned = model.get_params(), model._learned
    state, tensors = _codec(kind).encode(learned, model) if learned else (None, {})
    for name, value in options.items():
        if isinstance(value, Mapping):
            options[name] = list(value.items())
        elif isinstance(value, os.PathLike):
            options[name] = os.fspath(value)
        elif name in ("text", "categorical") and not isinstance(value, str | int | None):
            options[name] = listed(value)
        elif dataclasses.is_dataclass(value):
            options[name] = _trees.encode(value, f"options.{name}", tensors)
    columns = learned and dataclasses.astuple(learned.columns)
    return Contents(
        {"kind": kind, "options": options, "columns": columns, "state": state}, tensors, 3
    )


def _options(contents: Contents) -> dict[str, Any]:
    options = dict(contents.description["options"])
    for name, value in options.items():
        if isinstance(value, dict):
            options[name] = _trees.decode(value, contents.tensors)
        elif name in MAPPINGS and isinstance(value, list):
            options[name] = dict(value)
    return options


def _learned(contents: Contents, options: dict[str, Any]) -> Any:
    description, tensors = contents.description, contents.tensors
    codec = _codec(description["kind"])
    return codec.decode(description["state"], tensors, _columns(description), options)


def _columns(description: dict[str, Any]) -> Schema:
    count, *rest = description["columns"]
    names, spelled, text = [*rest, None, None][:3]
    text = text and TextColumns(tuple(text[0]), *text[1:])
    return Schema(count, names and tuple(names), spelled and tuple(spelled), text)


def _decode(contents: Contents) -> Any:
    description = contents.description
    if description["kind"] not in ESTIMATORS:
        convert = np.asarray if description["kind"] == "features.FourierMap" else _trees.to_jax
        return _trees.decode(description["value"], contents.tensors, convert)
    options = _options(contents)
    model = getattr(jaxcl, description["kind"])(**options)
    if description["state"] is not None:
        model._learned = _learned(contents, options)
    return model
