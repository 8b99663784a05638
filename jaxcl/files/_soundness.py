"""Whether a file's contents make a model. It is asked before one is read, and before it is written.

A checksum shows only that the bytes are those that some program wrote. Each check raises
`ValueError`, or whatever a description of the wrong form leads to.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxcl._core.checks import check_choice, check_count
from jaxcl._host import ids
from jaxcl.features.encoding import Encoding
from jaxcl.files._store_codec import under
from jaxcl.stats.store import FORMS, KEY_LENGTHS
from jaxcl.tables.rows import check_encodings
from jaxcl.tables.schema import Schema

Tensors = Mapping[str, np.ndarray]
OPTIONAL = {"selection", "outcomes", "baseline", "shared", "transfer", "pairs", "projection"}
OPTIONAL |= {"labels", "tasks", "knee", "weight", "odds", "names"}
LARGEST = float(np.finfo(np.float32).max)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _tensor(
    tensors: Tensors, name: str, kind: str, *shape: int, low: Any = -LARGEST, high: Any = LARGEST
) -> np.ndarray:
    """A tensor of this kind of number, shape and range. The bounds may differ by column."""
    _require(name in tensors, f"it lacks the tensor {name!r}")
    tensor = tensors[name]
    _require(tensor.dtype.kind == kind, f"{name!r} holds {tensor.dtype}")
    _require(tensor.shape == shape, f"{name!r} has shape {tensor.shape}, not {shape}")
    if tensor.size:
        inside = (tensor.min(0) >= low).all() and (tensor.max(0) <= high).all()
        _require(inside, f"{name!r} holds NaN, or a number that is out of range")
    return tensor


def _ids(state: dict[str, Any], name: str) -> int:
    """The length of a list of different ids."""
    values = state[name]
    _require(isinstance(values, list) and len(set(values)) == len(values), f"its {name} repeat")
    for value in values:
        _require(
            ids.plain(value, f"its {name}") is not None or name != "classes", "a class is null"
        )
    if name != "batches":
        ids.check_kinds(f"its {name}", values)
    return len(values)


def _batches(state: dict[str, Any], tensors: Tensors, owners: int) -> None:
    sizes = _tensor(tensors, "batches.sizes", "i", _ids(state, "batches"), low=0)
    _tensor(tensors, "batches.members", "i", int(sizes.sum()), low=0, high=owners - 1)


def check_tree(tree: Any, tensors: Tensors) -> None:
    """Each of a tree's tensors must be as the tree says. Early files say only its name."""
    if isinstance(tree, dict) and "tensor" in tree:
        name = tree["tensor"]
        _require(name in tensors, f"it lacks the tensor {name!r}")
        now = describe(tensors[name])
        _require({**now, **tree} == {**tree, **now}, f"{name!r} is not as it was saved")
    elif isinstance(tree, dict | list):
        for each in tree.values() if isinstance(tree, dict) else tree:
            check_tree(each, tensors)


def _check_filled(tree: Any, name: str) -> None:
    """What a search found has no NaN, and null only where it is optional."""
    if isinstance(tree, dict | list):
        for key, each in tree.items() if isinstance(tree, dict) else ((name, x) for x in tree):
            _check_filled(each, key)
    else:
        _require(tree == tree and (tree is not None or name in OPTIONAL), f"its {name} is {tree}")


def describe(tensor: np.ndarray) -> dict[str, Any]:
    """What a tree records of a tensor."""
    finite = bool(np.isfinite(tensor).all())
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "finite": finite}


def check_columns(count: Any, names: Any, spelled: Any = None, text: Any = None) -> None:
    """Names, if there are any, are text and are as many as the columns."""
    check_count("its number of columns", count)
    for each in (names, spelled):
        named = each is None or (len(each) == count and all(isinstance(x, str) for x in each))
        _require(named, "its columns' names are not one for each")
    if text is not None:
        columns, model, digest, width = text
        check_count("its embedding's width", width)
        _require(set() < {*columns} <= {*range(count)}, "its text is in no column")
        _require(isinstance(model, str) and isinstance(digest, str), "its text model has no name")


def _features(state: dict[str, Any], columns: Schema) -> int:
    """How many its encoding makes."""
    encoding = Encoding.loaded(state)
    check_encodings(columns, encoding)
    _require(len({*encoding.indicators}) == len(encoding.indicators), "its indicators repeat")
    for column, category in encoding.indicators:
        sound = type(column) is int and 0 <= column < columns.count
        _require(sound and isinstance(category, str | None), "an indicator is of no column")
    _require({*encoding.fill, *encoding.blank} <= {*encoding.filled}, "its gaps have no flags")
    _require(all(abs(x) <= LARGEST for x in encoding.fill.values()), "its gaps' fill is not finite")
    return columns.width + len(encoding.indicators)


def _without_gaps(tensors: Tensors, name: str, columns: Collection[int]) -> Tensors:
    """In these columns of a tensor, NaN is a gap and no damage."""
    if not columns or name not in tensors:
        return tensors
    allowed = np.isin(np.arange(tensors[name].shape[-1]), list(columns))
    return {**tensors, name: np.where(np.isnan(tensors[name]) & allowed, 0, tensors[name])}


def check_classifier(state: dict[str, Any], tensors: Tensors, columns: Schema) -> None:
    """A `ContinualClassifier`'s."""
    width, features = columns.width, _features(state, columns)
    for name in ("kept.X", "waiting.X"):
        tensors = _without_gaps(tensors, name, Encoding.loaded(state).flags)
    random_features, seed = state["projection"]
    for name, value in [
        ("random_features", random_features),
        ("seed", seed),
        ("keep_rows", state["keep_rows"]),
    ]:
        check_count(name, value, 0)
    lists = _ids(state, "tasks"), _ids(state, "classes")
    _require({*state["grouped"], *state["rearranged"]} <= {*state["tasks"]}, "a task is unknown")
    _batches(state, tensors, lists[0])
    parts = _store(state["store"], tensors, features + random_features, *lists)
    taught = {state["classes"][number] for number in np.unique(parts[:, 2])}
    _require(ids.ordered(taught.union(state["declared"])) == state["classes"], "its classes differ")
    _sample(under("kept.", tensors), parts if state["keep_rows"] else None, width)
    if (kernel := state["kernel"]) is not None:
        check_count("random_features", kernel["count"], 0)
        check_tree(kernel["map"], tensors)
        _sample(under("waiting.", tensors), None if kernel["map"] else parts, width)
        if kernel["map"] or kernel["store"]:
            pairs = sum(kernel["map"]["fields"]["sizes"])
            _tensor(tensors, "map.frequencies", "f", width, pairs)
            own = _store(kernel["store"], under("kernel.", tensors), features + 2 * pairs, *lists)
            _require(_cells(own) == _cells(parts), "its kernel rule's cells are not its own")
    check_tree([state["selection"], state["rules"]], tensors)
    _check_filled([state["selection"] or [], state["rules"]], "selection")


def _cells(keys: np.ndarray) -> set[tuple[int, ...]]:
    return set(map(tuple, keys[:, -2:].tolist()))


def _store(sizes: Any, tensors: Tensors, features: int, tasks: int, classes: int) -> np.ndarray:
    """Returns its parts' folds, tasks and classes."""
    width, folds, form, rank = sizes
    check_count("folds", folds)
    check_count("rank", rank)
    check_choice("its form", form, FORMS)
    _require(width == features, "its features are not its columns")
    count, last = len(tensors.get("parts", ())), np.array([folds, tasks, classes]) - 1
    parts = _tensor(tensors, "parts", "i", count, 3, low=0, high=last)
    _require(len(np.unique(parts, axis=0)) == count > 0, "its parts repeat, or it has none")
    _require(len(np.unique(parts[:, 1])) == tasks, "a task has no rows")
    _tensor(tensors, "counts", "i", count, low=1)
    _tensor(tensors, "weights", "f", count, 2, low=1 / LARGEST)
    _tensor(tensors, "means", "f", count, width)
    shaped = _tensor(tensors, "shaped", "b", count, low=0, high=1)
    _tensor(tensors, "shapes", "f", int(shaped.sum()), 2, width, low=[[0], [-LARGEST]])
    limits = _tensor(tensors, "limits", "f", tasks, 2, width)
    _require((limits[:, 0] <= limits[:, 1]).all(), "a least value is above the greatest")

    needed = np.unique(parts[:, : KEY_LENGTHS[FORMS[form]]], axis=0)
    groups = _tensor(tensors, "groups", "i", *needed.shape)
    _require(np.array_equal(np.unique(groups, axis=0), needed), "its scatters are not its parts'")
    layouts = _tensor(tensors, "layouts", "i", len(groups), 3, low=0, high=[LARGEST, 1, 1])
    rows, fulls, diagonals = layouts.sum(0).tolist()
    _tensor(tensors, "factors", "f", rows, width)
    _tensor(tensors, "diagonals", "f", diagonals, width, low=0)
    variances = _tensor(tensors, "fulls", "f", fulls, width, width).diagonal(0, 1, 2)
    _require((variances >= 0).all(), "a variance is negative")
    return parts


def _sample(tensors: Tensors, parts: np.ndarray | None, columns: int) -> None:
    """It must have rows in every cell of these parts, or if there are none, no rows."""
    if parts is None:
        return _require(not tensors, "it holds rows that it should not")
    needed = _cells(parts)
    cells = _tensor(tensors, "cells", "i", len(needed), 2)
    _require(_cells(cells) == needed, "its rows' cells are not its own")
    rows = int(_tensor(tensors, "sizes", "i", len(cells), low=1).sum())
    _tensor(tensors, "hashes", "u", rows, low=0)
    _tensor(tensors, "X", "f", rows, columns)
    _tensor(tensors, "fold", "i", rows, low=0, high=parts[:, 0].max())
    _tensor(tensors, "copies", "i", rows, low=1)
    _tensor(tensors, "weights", "f", rows, low=1 / LARGEST)
    return None
