"""One walker that saves, loads and checks any tree of containers.

A tree may hold containers, tuples, lists, frozensets, dicts, `ById` stores, arrays, bytes, text,
numbers and None. It becomes JSON and tensors, as docs/file-format.md describes.

The walker takes all the values at one place in the tree together, as a *column*. So a million
users' arrays become one tensor, and are checked in one step.

Loading checks that each tensor is as it was saved. In what an estimator has learned, it also checks
what each field declares (see `jaxcl._core.containers`), that no number is NaN, and that a field
holds None only if its annotation allows that. A container there may also have these methods:

- `check()` raises `ValueError` if its fields contradict each other.
- `stored()` returns another container to save in its place, if it holds what cannot be saved.
- `restored()`, on that other container, returns the original.
"""

import dataclasses
import functools
import importlib
import itertools
import operator
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcl._core.checks import require
from jaxcl._core.codes import numbered, rows_by_code
from jaxcl._core.containers import CONTAINERS, container_name, extremes
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.learned import BatchLog

Node = dict[str, Any]  # a column's JSON
Tensors = dict[str, np.ndarray]

MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (BatchLog, ById, dict)}
COLLECTIONS = MAPPINGS | {kind.__name__: kind for kind in (tuple, list, frozenset)}
PLAIN = (str, bool, int, float, type(None))
LEAVES: dict[str, Any] = {
    "array": np.ndarray | jax.Array,
    "scalar": np.number | np.bool_,
    "bytes": bytes,
    "plain": PLAIN,
}
LEARNERS = {"stats", "features", "rules", "selection", "oscl", "lp", "ist", "ensemble", "online"}
# A file can make jaxcl import no others.
PACKAGES = LEARNERS | {"corrections", "quantiles", "tables", "estimators"}
LONGEST_LIST = 64  # A longer column of numbers becomes a tensor, and one of text is numbered.


def encode(column: list[Any], path: str, tensors: Tensors) -> Node:
    """Return a column's JSON, and put its arrays into `tensors` under names that begin `path`."""

    def child(name: str, values: Any) -> Node:
        return encode(list(values), f"{path}.{name}", tensors)

    def tensor_node(kind: str, tensor: np.ndarray) -> Node:
        name = path
        while name in tensors:  # A list of lists gives both of its levels the same path.
            name += "_"
        tensors[name] = tensor
        return {"type": kind, "tensor": name, **_describe(tensor)}

    types, is_long = set(map(type, column)), len(column) > LONGEST_LIST
    if is_long and types == {str} and len(set(column)) < len(column):
        words, which = numbered(column)
        return {"words": words, "which": child("which", which.tolist())}
    if is_long and types == {int} and 0 <= min(column) <= max(column) < 2**63:
        return tensor_node("number", np.array(column, np.min_scalar_type(max(column))))
    if is_long and types == {float} and np.isfinite(column).all():
        return tensor_node("number", np.array(column))
    if any(hasattr(each, "stored") for each in types):
        return encode([x.stored() if hasattr(x, "stored") else x for x in column], path, tensors)
    if all(_kind_of_node(each) == "plain" for each in types):
        return {"values": column}

    forms, first = list(map(_form, column)), column[0]
    if forms.count(forms[0]) < len(forms):
        _, which = numbered(forms)
        mixed = [child(str(i), (column[row] for row in rows)) for i, rows in rows_by_code(which)]
        return {"mixed": mixed, "which": child("which", which.tolist())}
    kind = forms[0][0]
    if kind == "container":
        names = [field.name for field in dataclasses.fields(first)]
        fields = {name: child(name, map(operator.attrgetter(name), column)) for name in names}
        return {"container": container_name(type(first)), "fields": fields}
    if kind == "bytes":
        return tensor_node(kind, np.stack([np.frombuffer(each, np.uint8) for each in column]))
    if kind in ("array", "scalar"):  # One array needs no copy.
        return tensor_node(kind, np.asarray(column) if column[1:] else np.asarray(first)[None])

    node = {"type": kind, "lengths": child("lengths", map(len, column))}
    if kind == "frozenset":  # Sorted, so that equal models give equal files.
        column = [sorted(each, key=repr) for each in column]
    items = [item for each in column for item in (each.items() if kind in MAPPINGS else each)]
    if kind in MAPPINGS:
        node["keys"] = child("keys", (key for key, _ in items))
        items = [value for _, value in items]
    return node | {"items": encode(items, path, tensors)}


def _form(value: Any) -> tuple[Any, ...]:
    """Return what values must share to be saved together: first of all, their kind of node."""
    kind = _kind_of_node(value.__class__)
    if kind in ("array", "scalar"):
        return kind, value.dtype, value.shape
    return kind, len(value) if kind == "bytes" else type(value)


@functools.cache
def _kind_of_node(cls: Any) -> str:
    for kind, classes in LEAVES.items():
        if issubclass(cls, classes):
            return kind
    if CONTAINERS.get(container_name(cls)) is cls:
        return "container"
    if cls in COLLECTIONS.values():
        return cls.__name__
    raise TypeError(f"a value of type {cls.__name__} cannot be saved")


def _describe(tensor: np.ndarray) -> dict[str, Any]:
    finite = bool(np.isfinite(extremes(tensor)).all())
    described = {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "finite": finite}
    return described if finite else described | {"nan": bool(np.isnan(extremes(tensor)).any())}


def take_tensor(node: Node, tensors: Tensors) -> np.ndarray:
    """Remove and return the tensor that a node names, if it is as the node describes it.

    Each can be taken only once, so a small file cannot ask for many copies of a tensor.
    """
    name = node["tensor"]
    require(name in tensors, f"it lacks the tensor {name!r}")
    for what, value in _describe(tensors[name]).items():
        require(node.get(what, value) == value, f"{name!r} is not as it was saved")
    return tensors.pop(name)


def container_named(name: str) -> Any:
    """Return one of jaxcl's own containers, importing as little of its package as will do."""
    if name not in CONTAINERS and (home := name.partition(".")[0]) in PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(f"jaxcl.{home}").__path__):
            if name not in CONTAINERS:
                importlib.import_module(f"jaxcl.{home}.{module.name}")
    require(name in CONTAINERS, f"jaxcl has no container {name!r}")
    return CONTAINERS[name]


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Rebuilds and checks what `encode` took apart.

    Attributes:
        tensors: The file's tensors. Each is removed when it is used.
        is_learned: Whether the values are what an estimator has learned, and so must be sound.
            Options and public containers come back as the user had them, even if they are wrong.
        convert: Is applied to each array, as `jax.numpy.asarray` might be.
        copy: Whether arrays that were saved together are copied apart, so that dropping one
            user's array frees its memory. Without it the values are fit only to be checked, and
            `restored` is not called.
    """

    tensors: Tensors
    is_learned: bool
    convert: Callable[[np.ndarray], Any] = np.asarray
    copy: bool = True

    def column(self, node: Node, count: int, size_of: Any = None, check: Any = None) -> list[Any]:
        """Return the `count` values of a node.

        `check` is what their field declares of its arrays, if anything. `size_of` takes the name of
        a size in that declaration, and returns that size for each of the values.
        """
        if "values" in node:
            column = list(node["values"])
            require(all(isinstance(x, PLAIN) for x in column), "it holds a list for a value")
            require(not self.is_learned or all(x == x for x in column), "it holds NaN")
            require(check is None or {*column} <= {None}, "it holds a value for an array")
        elif "words" in node:
            column = list(map(node["words"].__getitem__, self.column(node["which"], count)))
        elif "mixed" in node:
            column = self._mixed(node, count, size_of, check)
        elif "container" in node:
            column = self._containers(node, count, size_of)
        elif "tensor" in node:
            column = self._arrays(node, count, size_of, check)
        else:
            column = self._collections(node, count, size_of, check)
        require(len(column) == count, "one of its lists has the wrong length")
        return column

    def _mixed(self, node: Node, count: int, size_of: Any, check: Any) -> list[Any]:
        def values_of(group: int, rows: np.ndarray) -> list[Any]:
            return self.column(node["mixed"][group], len(rows), lambda x: size_of(x)[rows], check)

        which = self.column(node["which"], count)
        groups = {i: iter(values_of(i, rows)) for i, rows in rows_by_code(np.array(which))}
        return [next(groups[group]) for group in which]

    def _containers(self, node: Node, count: int, outer_size_of: Any) -> list[Any]:
        kind, columns = container_named(node["container"]), dict[str, list[Any]]()

        def size_of(name: str) -> np.ndarray:
            if name not in columns:
                return outer_size_of(name)
            return np.array([x if isinstance(x, int) else len(x) for x in columns[name]])

        for field in dataclasses.fields(kind):
            check = field.metadata.get("check_arrays") if self.is_learned else None
            columns[field.name] = self.column(node["fields"][field.name], count, size_of, check)
            if self.is_learned:
                _check_field(field, columns[field.name])
        column = list(map(kind, *columns.values()))
        if self.is_learned and hasattr(kind, "check"):
            for each in column:
                each.check()
        restores = self.is_learned and self.copy and hasattr(kind, "restored")
        return [each.restored() for each in column] if restores else column

    def _arrays(self, node: Node, count: int, size_of: Any, check: Any) -> list[Any]:
        tensor = take_tensor(node, self.tensors)
        require(len(tensor) == count, f"{node['tensor']!r} has the wrong length")
        if check:
            check(node["tensor"], tensor, size_of)
        if node["type"] == "array":
            copies = self.copy and count > 1
            return list(map(self.convert, map(np.array, tensor) if copies else tensor))
        if node["type"] == "bytes":
            return [row.tobytes() for row in tensor]
        return tensor.tolist() if node["type"] == "number" else list(tensor)

    def _collections(self, node: Node, count: int, size_of: Any, check: Any) -> list[Any]:
        lengths, kind = self.column(node["lengths"], count), COLLECTIONS[node["type"]]
        total = sum(lengths)
        items = iter(self.column(node["items"], total, lambda x: size_of(x).repeat(lengths), check))
        if node["type"] in MAPPINGS:
            items = zip(self.column(node["keys"], total), items, strict=True)
        column = [kind(itertools.islice(items, length)) for length in lengths]
        require(list(map(len, column)) == lengths, "its ids repeat")
        return column


def _check_field(field: dataclasses.Field[Any], column: list[Any]) -> None:
    if constraint := field.metadata.get("allowed"):
        for value in column:
            constraint.check(f"its {field.name}", value)
    elif field.default is not None and not re.search("None|Optional", str(field.type)):
        require(all(value is not None for value in column), f"its {field.name} is null")
