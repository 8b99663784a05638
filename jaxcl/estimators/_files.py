"""Saving and loading estimators, cells, fitted rules and solver states.

Each estimator is imported only when a file needs it, so that `jaxcl predict` starts quickly.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jaxcl
from jaxcl._core import container_name
from jaxcl.estimators import _disk_format, _trees
from jaxcl.estimators._columns import Columns
from jaxcl.estimators._disk_format import Contents
from jaxcl.estimators.continual import _codec as continual_codec
from jaxcl.estimators.continual._options import Options
from jaxcl.estimators.continual._predictor import Predictor

ESTIMATORS = ("ContinualClassifier", "PersonalizedEnsemble")
CONTAINERS = (
    "stats.Cells",
    "rules.Rule",
    "oscl.Problem",
    "oscl.Fit",
    "oscl.Classifier",
    "ist.State",
    "ensemble.State",
    "ensemble.Settings",
)
# These options are saved as pairs, since JSON's keys are only text.
MAPPINGS = ("task_weights", "class_weight", "settings")


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model. Whatever happens, the path then holds the old file or the new one, whole.

    A classifier's chosen settings and fitted rules are saved if a prediction has made them.

    Args:
        model: An estimator, a `stats.Cells`, a `rules.Rule`, an `ist.State`, an `ensemble.State` or
            `Settings`, or an `oscl.Problem`, `Fit` or `Classifier`.
            Those may have leading axes, as from `vmap`.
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
    _disk_format.write(Path(path), contents)


def load(path: str | os.PathLike[str]) -> Any:
    """Read whatever `save` wrote, with any release. Nothing in the file is executed."""
    return _decode(_disk_format.read(Path(path)))


def load_to_predict(path: Path) -> Any:
    """As `load`, but a classifier that has learned comes as its `Predictor`."""
    contents = _disk_format.read(path)
    if contents.description["kind"] != "ContinualClassifier" or not contents.description["state"]:
        return _decode(contents)
    options = _options(contents)
    return Predictor.of(_learned(contents, options), Options(**options))


def _codec(kind: str) -> Any:
    if kind == "ContinualClassifier":
        return continual_codec
    from jaxcl.estimators.personal import _codec as personal_codec

    return personal_codec


def _encode_estimator(model: Any) -> Contents:
    kind = next((name for name in ESTIMATORS if isinstance(model, getattr(jaxcl, name))), None)
    if kind is None:
        raise TypeError(
            f"only jaxcl's estimators and {', '.join(CONTAINERS)} can be saved, "
            f"not {type(model).__name__}"
        )
    options, learned = model.get_params(), model._learned
    state, tensors = _codec(kind).encode(learned, model) if learned else (None, {})
    for name, value in options.items():
        if isinstance(value, Mapping):
            options[name] = list(value.items())
        elif dataclasses.is_dataclass(value):
            options[name] = _trees.encode(value, f"options.{name}", tensors)
    columns = learned and [learned.columns.count, learned.columns.names]
    return Contents({"kind": kind, "options": options, "columns": columns, "state": state}, tensors)


def _options(contents: Contents) -> dict[str, Any]:
    options = dict(contents.description["options"])
    for name, value in options.items():
        if isinstance(value, dict):
            options[name] = _trees.decode(value, contents.tensors)
        elif name in MAPPINGS and isinstance(value, list):
            options[name] = dict(value)
    return options


def _learned(contents: Contents, options: dict[str, Any]) -> Any:
    description, tensors, version = contents
    codec, state, (count, names) = (
        _codec(description["kind"]),
        description["state"],
        description["columns"],
    )
    if version == 1:
        state, tensors = codec.from_version_1(state, tensors)
    return codec.decode(state, tensors, Columns(count, names and tuple(names)), options)


def _decode(contents: Contents) -> Any:
    description = contents.description
    if description["kind"] not in ESTIMATORS:
        return _trees.decode(description["value"], contents.tensors, _trees.to_jax)
    options = _options(contents)
    model = getattr(jaxcl, description["kind"])(**options)
    if description["state"] is not None:
        model._learned = _learned(contents, options)
    return model
