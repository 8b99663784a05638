"""Containers as JSON and tensors, and back. Only jaxcl's own containers are ever built."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._core.containers import CONTAINERS, container_name
from jaxcl._core.forks import check_not_forked
from jaxcl.files._soundness import describe

# What to import so that a container of this name, or of this package, is known.
HOMES = {
    "rules.Votes": "rules.votes",
    "rules.Kernel": "rules._kernel",
    "selection": "selection.choice",
    **{name: name for name in ("stats", "features", "rules", "oscl", "ist", "ensemble", "online")},
}
RENAMED = {
    "ensemble.Coefficients": "ensemble.RegressionState",
    "oscl.Layout": "oscl.ContrastScheme",
    "online.Columns": "online.ColumnModels",
    "online.Members": "online.StreamMembers",
    "online.Mixture": "online.MixtureWeights",
    "online.Watch": "online.DriftWatch",
    "online.Late": "online.LateLabels",
}


def encode(value: Any, path: str, tensors: dict[str, np.ndarray]) -> Any:
    """A value's JSON. Its arrays go into `tensors`, under names that begin with `path`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        tensors[path] = np.asarray(value)
        return {"tensor": path, **describe(tensors[path])}
    if isinstance(value, tuple):
        return [encode(each, f"{path}.{index}", tensors) for index, each in enumerate(value)]
    if not dataclasses.is_dataclass(value):
        return value
    if CONTAINERS.get(container_name(type(value))) is not type(value):
        raise TypeError(f"only jaxcl's own containers can be saved, not {type(value).__name__}")
    fields = {
        field.name: encode(getattr(value, field.name), f"{path}.{field.name}", tensors)
        for field in dataclasses.fields(value)
    }
    return {"container": container_name(type(value)), "fields": fields}


def decode(
    encoded: Any,
    tensors: Mapping[str, np.ndarray],
    convert: Callable[[np.ndarray], Any] = np.asarray,
) -> Any:
    """The value that was encoded, with its arrays converted."""
    if isinstance(encoded, list):
        return tuple(decode(each, tensors, convert) for each in encoded)
    if not isinstance(encoded, dict):
        return encoded
    if "tensor" in encoded:
        return convert(tensors[encoded["tensor"]])
    name = RENAMED.get(encoded["container"], encoded["container"])
    importlib.import_module(f"jaxcl.{HOMES.get(name) or HOMES[name.partition('.')[0]]}")
    fields = {field: decode(each, tensors, convert) for field, each in encoded["fields"].items()}
    return CONTAINERS[name](**fields)


def to_jax(array: np.ndarray) -> Any:
    """A JAX array, unless that would round it: float64 stays NumPy's while x64 is off."""
    check_not_forked()
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )
