"""Save and load estimators, statistics, fitted rules and the states of solvers."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._core.checks import check_choice, require
from jaxcl._core.containers import container_name
from jaxcl._core.hosting import check_not_forked
from jaxcl._host import ids
from jaxcl.estimators import ESTIMATORS, estimator_named, kind_of
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.files import disk_format, updates, walker
from jaxcl.files.disk_format import Contents, as_damage

# The public containers, and whether each loads with JAX's arrays, as its functions return it.
CONTAINERS = {
    "stats.Cells": True,
    "features.FourierMap": False,
    "rules.Rule": True,
    "oscl.Problem": True,
    "oscl.Fit": True,
    "oscl.Classifier": True,
    "lp.State": True,
    "lp.Basis": True,
    "ist.State": True,
    "ensemble.State": True,
    "ensemble.Settings": True,
    "online.State": True,
    "quantiles.State": True,
    "quantiles.Settings": True,
    "online.Settings": True,
}


def save(model: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a model to one file. Whatever happens, the path then holds the old file or the new one.

    A classifier's chosen settings and fitted rules are saved too, if a prediction has made them.

    Args:
        model: An estimator, a `stats.Cells`, a `rules.Rule`, a `feature_map_`, a learner's
            `State`, the `Settings` of `ensemble`, `online` or `quantiles`, an `lp.Basis`, or an
            `oscl.Problem`, `Fit` or `Classifier`. These containers may have leading axes.
        path: Where to write.
        overwrite: Whether to replace whatever is there. By default, saving refuses to replace a
            file that is no model, or one that has changed since this model was read from it or
            last saved to it, since that would undo another's update.

    Raises:
        TypeError: If the model is none of those, or holds an object of your own class.
        ValueError: If the file may not be replaced, or if the model is so unsound that it could
            not be loaded again.

    Example:
        >>> import jaxcl, tempfile
        >>> path = Path(tempfile.mkdtemp(), "pets.jaxcl")
        >>> jaxcl.save(jaxcl.ContinualClassifier().fit([[0], [9]], ["cat", "dog"]), path)
        >>> jaxcl.load(path).predict([[8]]).tolist()
        ['dog']
    """
    if (kind := container_name(type(model))) in CONTAINERS:
        contents = _encode(kind, model)
    elif estimator := kind_of(model):
        contents = _encode(estimator, model.snapshot())
    else:
        saved = ", ".join(["jaxcl's estimators", *CONTAINERS])
        raise TypeError(f"only {saved} can be saved, not {type(model).__name__}")
    path = Path(path)
    with as_damage(path, "was not written, as it could not be read again ({})."):
        _decode(contents, copy=False)
    updates.write(model, path, contents, overwrite)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file that `save` wrote, with this or any earlier release. Nothing in it is executed.

    Args:
        path: The file to read.

    Returns:
        The estimator or container that was saved.

    Raises:
        ValueError: If the file is cut short, damaged, foreign or of a newer format.
    """
    kind, value, checksum = read(Path(path))
    with as_damage(Path(path)):
        model = estimator_named(kind).from_snapshot(*value) if kind in ESTIMATORS else value
    updates.remember(model, Path(path), checksum)
    return model


def read(path: Path) -> tuple[str, Any, str]:
    """Return a file's kind, its container or its estimator's `snapshot`, and its checksum.

    This builds no estimator, so it need not import scikit-learn.
    """
    contents = disk_format.read(path)
    with as_damage(path):
        kind, checksum = contents.description["kind"], contents.checksum
        check_choice("its kind", kind, (*ESTIMATORS, *CONTAINERS))
        if contents.version < disk_format.VERSION:
            from jaxcl.files import legacy  # It imports every learner.

            contents = _encode(kind, legacy.read(contents))
        convert = _to_jax if CONTAINERS.get(kind) else np.asarray
        return kind, _decode(contents, convert=convert), checksum


def _encode(kind: str, value: Any) -> Contents:
    """Return the contents of a file from which `read` would give this kind and value."""
    parts = {"value": value}
    if kind in ESTIMATORS:
        options, learned = value
        parts = {"options": _plain(options)} | (vars(learned) if learned else {})
    tensors: walker.Tensors = {}
    nodes = {name: walker.encode([part], name, tensors) for name, part in parts.items()}
    return Contents(json.loads(json.dumps({"kind": kind} | nodes)), tensors)


def _decode(contents: Contents, **options: Any) -> Any:
    nodes, tensors, parts = dict(contents.description), dict(contents.tensors), {}
    kind = nodes.pop("kind")
    for name, node in nodes.items():
        is_learned = name not in ("options", "value")
        [parts[name]] = walker.Decoder(tensors, is_learned, **options).column(node, 1)
    if kind in CONTAINERS:
        require(container_name(type(parts["value"])) == kind, f"it holds no {kind}")
        return parts["value"]
    given = dict(parts.pop("options"))
    if not parts:
        return given, None
    learned = Learned(**parts)
    require(learned.state is not None and isinstance(learned.batches, BatchLog), "it is incomplete")
    ids.check_saved("classes", getattr(learned.state, "classes", ()))
    return given, learned


def _plain(option: Any) -> Any:
    """Return an option in a form that can be saved. Users give paths, ranges and pandas' types."""
    if isinstance(option, os.PathLike):
        return os.fspath(option)
    if isinstance(option, Mapping):
        return {key: _plain(value) for key, value in option.items()}
    if hasattr(option, "tolist"):
        return option.tolist()
    if isinstance(option, Iterable) and not isinstance(option, str):
        return (tuple if isinstance(option, tuple) else list)(map(_plain, option))
    return option


def _to_jax(array: np.ndarray) -> Any:
    """Return a JAX array, unless that would round it: float64 stays NumPy's while x64 is off."""
    check_not_forked()
    is_exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if is_exact else np.asarray(array)
