"""One walker that saves, loads and checks any tree of containers.

A tree may hold containers, tuples, lists, frozensets, dicts, `ById` stores, arrays, bytes, text,
numbers and None. It becomes JSON and tensors, as docs/file-format.md describes.

The walker takes all the values at one place in the tree together, as a *column*. So a million
users' arrays become one tensor, and are checked in one step.

Loading checks what each field declares (see `jaxcl._core.containers`), and that a field holds None
only if its annotation allows that. A container may also have these methods:

- `check()` raises `ValueError` if its fields contradict each other.
- `stored()` returns another container to save in its place, if it holds what cannot be saved.
- `restored()`, on that other container, returns the original.
"""

import dataclasses
import functools
import importlib
import itertools
import pkgutil
import re
from collections.abc import Callable, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxcl._core.checks import require
from jaxcl._core.codes import numbered, rows_by_code
from jaxcl._core.containers import CONTAINERS, SIZE_NAMES, ArraySpec, container_name
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.learned import BatchLog

Node = dict[str, Any]  # a column's JSON
Tensors = dict[str, np.ndarray]
Sizes = dict[str, np.ndarray]  # for each name, the size that it stands for at each value

SEQUENCES = {kind.__name__: kind for kind in (tuple, list, frozenset)}
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (BatchLog, ById, dict)}
PLAIN = (str, bool, int, float, type(None))
LEAVES: dict[str, Any] = {
    "array": np.ndarray | jax.Array,
    "scalar": np.number | np.bool_,
    "bytes": bytes,
    "plain": PLAIN,
}
LONGEST_LIST = 64  # A longer column of numbers becomes a tensor, and one of text is numbered.


def encode(column: list[Any], path: str, tensors: Tensors) -> Node:
    """Return a column's JSON, and put its arrays into `tensors` under names that begin `path`."""
    types = set(map(type, column))
    if any(hasattr(kind, "stored") for kind in types):
        return encode([x.stored() if hasattr(x, "stored") else x for x in column], path, tensors)
    if types <= {*PLAIN}:
        return _encode_plain(column, types, path, tensors)
    forms = list(map(_form, column))
    if forms.count(forms[0]) < len(forms):
        _, which = numbered(forms)
        groups = [[column[row] for row in rows] for _, rows in rows_by_code(which)]
        return {
            "mixed": [encode(group, f"{path}.{i}", tensors) for i, group in enumerate(groups)],
            "which": encode(which.tolist(), f"{path}.which", tensors),
        }
    kind, first = forms[0][0], column[0]
    if kind == "plain":
        return {"values": column}
    if kind == "container":
        names = [field.name for field in dataclasses.fields(first)]
        fields = {
            name: encode([getattr(each, name) for each in column], f"{path}.{name}", tensors)
            for name in names
        }
        return {"container": container_name(type(first)), "fields": fields}
    if kind == "bytes":
        joined = np.frombuffer(b"".join(column), np.uint8).reshape(len(column), len(first))
        return _tensor_node(kind, joined, path, tensors)
    if kind in ("array", "scalar"):
        stacked = np.asarray(column) if len(column) > 1 else np.asarray(first)[None]
        return _tensor_node(kind, stacked, path, tensors)

    node = {"type": kind, "lengths": encode(list(map(len, column)), f"{path}.lengths", tensors)}
    if kind == "frozenset":  # Sorted, so that equal models give equal files.
        column = [sorted(each, key=repr) for each in column]
    items = list(
        itertools.chain.from_iterable(x.items() if kind in MAPPINGS else x for x in column)
    )
    if kind in MAPPINGS:
        node["keys"] = encode([key for key, _ in items], f"{path}.keys", tensors)
        items = [value for _, value in items]
    return node | {"items": encode(items, path, tensors)}


def _form(value: Any) -> tuple[Any, ...]:
    """Return what values must share to be saved together: first of all, their kind of node."""
    kind = _kind_of_node(value.__class__)
    if kind in ("array", "scalar"):
        return kind, value.dtype, value.shape
    return kind, len(value) if kind == "bytes" else kind == "container" and type(value)


@functools.cache
def _kind_of_node(cls: Any) -> str:
    for kind, classes in LEAVES.items():
        if issubclass(cls, classes):
            return kind
    if CONTAINERS.get(container_name(cls)) is cls:
        return "container"
    if cls.__name__ in SEQUENCES | MAPPINGS:
        return cls.__name__
    raise TypeError(f"a value of type {cls.__name__} cannot be saved")


def _encode_plain(column: list[Any], types: set[type], path: str, tensors: Tensors) -> Node:
    if len(column) <= LONGEST_LIST:
        return {"values": column}
    if types == {str}:
        words, which = numbered(column)
        if len(words) < len(column):
            return {"words": words, "which": encode(which.tolist(), f"{path}.which", tensors)}
    elif types == {int} and 0 <= min(column) <= max(column) < 2**63:
        integers = np.array(column, np.min_scalar_type(max(column)))
        return _tensor_node("number", integers, path, tensors)
    elif types == {float} and np.isfinite(column).all():
        return _tensor_node("number", np.array(column), path, tensors)
    return {"values": column}


def _tensor_node(kind: str, tensor: np.ndarray, path: str, tensors: Tensors) -> Node:
    while path in tensors:  # A list of lists gives both of its levels the same path.
        path += "_"
    tensors[path] = tensor
    return {"type": kind, "tensor": path, **describe(tensor)}


def describe(tensor: np.ndarray) -> dict[str, Any]:
    """Return what a file records of a tensor, to be checked when it is loaded."""
    finite = bool(np.isfinite(_extremes(tensor)).all())
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "finite": finite}


def tensor_of(node: Node, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the tensor that a node names, if it is as the node describes it."""
    name = node["tensor"]
    require(name in tensors, f"it lacks the tensor {name!r}")
    for what, value in describe(tensors[name]).items():
        require(node.get(what, value) == value, f"{name!r} is not as it was saved")
    return tensors[name]


def container_named(name: str) -> Any:
    """Return one of jaxcl's own containers, importing as little of its package as will do."""
    if name not in CONTAINERS:
        package = importlib.import_module(f"jaxcl.{name.partition('.')[0]}")
        for module in pkgutil.iter_modules(getattr(package, "__path__", ())):
            if name not in CONTAINERS:
                importlib.import_module(f"{package.__name__}.{module.name}")
    return CONTAINERS[name]


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Rebuilds and checks what `encode` took apart.

    Attributes:
        tensors: The file's tensors.
        convert: Is applied to each array, as `jax.numpy.asarray` might be.
        copy: Whether arrays that were saved together are copied apart, so that dropping one
            user's array frees its memory. Without it the values are fit only to be checked, and
            `restored` is not called.
    """

    tensors: Mapping[str, np.ndarray]
    convert: Callable[[np.ndarray], Any] = np.asarray
    copy: bool = True

    def column(
        self, node: Node, count: int, sizes: Sizes | None = None, spec: ArraySpec | None = None
    ) -> list[Any]:
        """Return the `count` values of a node. Any arrays among them must be as `spec` says."""
        sizes = sizes or {}
        if "values" in node:
            column = list(node["values"])
            sound = all(isinstance(x, PLAIN) and x == x for x in column)
            require(sound, "it holds NaN, or a list in place of a value")
            require(spec is None or {*column} <= {None}, "it holds a value in place of an array")
        elif "words" in node:
            column = list(map(node["words"].__getitem__, self.column(node["which"], count)))
        elif "mixed" in node:
            column = self._mixed(node, count, sizes, spec)
        elif "container" in node:
            column = self._containers(node, count, sizes)
        elif "tensor" in node:
            column = self._arrays(node, sizes, spec)
        else:
            column = self._collections(node, count, sizes, spec)
        require(len(column) == count, "one of its lists has the wrong length")
        return column

    def _mixed(self, node: Node, count: int, sizes: Sizes, spec: ArraySpec | None) -> list[Any]:
        which, groups = self.column(node["which"], count), {}
        for group, rows in rows_by_code(np.array(which)):
            own = {name: size[rows] for name, size in sizes.items()}
            groups[group] = iter(self.column(node["mixed"][group], len(rows), own, spec))
        return [next(groups[group]) for group in which]

    def _containers(self, node: Node, count: int, sizes: Sizes) -> list[Any]:
        kind, columns, sizes = container_named(node["container"]), [], dict(sizes)
        for field in dataclasses.fields(kind):
            name, child = field.name, node["fields"][field.name]
            column = self.column(child, count, sizes, field.metadata.get("array"))
            columns.append(column)
            if constraint := field.metadata.get("allowed"):
                for value in column:
                    constraint.check(f"its {name}", value)
            elif field.default is not None and not re.search("None|Optional", str(field.type)):
                require(all(value is not None for value in column), f"its {name} is null")
            if name in SIZE_NAMES:
                sizes[name] = np.array(list(map(_size, column)))
        column = list(map(kind, *columns)) if columns else [kind()] * count
        for each in column if hasattr(kind, "check") else ():
            each.check()
        restores = self.copy and hasattr(kind, "restored")
        return [each.restored() for each in column] if restores else column

    def _arrays(self, node: Node, sizes: Sizes, spec: ArraySpec | None) -> list[Any]:
        tensor = tensor_of(node, self.tensors)
        if spec:
            _check_arrays(node["tensor"], tensor, spec, sizes)
        if node["type"] == "array":
            copies = self.copy and len(tensor) > 1
            return list(map(self.convert, map(np.array, tensor) if copies else tensor))
        if node["type"] == "bytes":
            return [row.tobytes() for row in tensor]
        return tensor.tolist() if node["type"] == "number" else list(tensor)

    def _collections(
        self, node: Node, count: int, sizes: Sizes, spec: ArraySpec | None
    ) -> list[Any]:
        lengths = self.column(node["lengths"], count)
        sizes = {name: size.repeat(lengths) for name, size in sizes.items()}
        items = iter(self.column(node["items"], sum(lengths), sizes, spec))
        if node["type"] in MAPPINGS:
            items = zip(self.column(node["keys"], sum(lengths)), items, strict=True)
        kind = (SEQUENCES | MAPPINGS)[node["type"]]
        column = [kind(itertools.islice(items, length)) for length in lengths]
        require(list(map(len, column)) == lengths, "its ids repeat")
        return column


def _extremes(tensor: np.ndarray) -> np.ndarray:
    """Return the least and greatest values, or NaN if there is one, with no large temporary."""
    return np.array([tensor.min(), tensor.max()]) if tensor.size else tensor


def _size(value: Any) -> int:
    """Return the size that a field's name stands for, or -1 if it stands for none."""
    if type(value) is int:
        return value
    return len(value) if isinstance(value, Sized) and getattr(value, "shape", None) != () else -1


def _check_arrays(name: str, stacked: np.ndarray, spec: ArraySpec, sizes: Sizes) -> None:
    """Check a column of arrays, stacked along a first axis, against their field's declaration."""
    shape = stacked.shape[1:]
    fits = len(shape) == len(spec.shape) and all(
        size is None or np.all(length == (sizes[size] if isinstance(size, str) else size))
        for length, size in zip(shape, spec.shape, strict=True)
    )
    require(fits, f"{name!r} has the wrong shape, {shape}")
    require(stacked.dtype.kind in spec.kind, f"{name!r} holds {stacked.dtype}")
    if not (spec.below or spec.gaps or np.ndim(spec.low) or np.ndim(spec.high)):
        stacked = _extremes(stacked)
    high = sizes[spec.below].reshape(-1, *[1] * len(shape)) - 1 if spec.below else spec.high
    inside = (stacked >= spec.low) & (stacked <= high)
    if spec.gaps:
        inside |= np.isnan(stacked)
    require(inside.all(), f"{name!r} holds NaN, or a number that is out of range")
