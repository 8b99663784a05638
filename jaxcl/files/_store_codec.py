"""Stores and samples as tensors, and back. Tasks and classes are numbered by position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id
from jaxcl.stats.parts import Part
from jaxcl.stats.sample import Rows, Sample
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Store

Tensors = dict[str, np.ndarray]


def under(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """The tensors whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _numbered(keys: Iterable[Sequence[Id]], *ids: Sequence[Id]) -> np.ndarray:
    numbers = list(map(positions, ids))
    rows = [[number[each] for number, each in zip(numbers, key, strict=False)] for key in keys]
    return np.array(rows, np.int64)


def _named(numbers: np.ndarray, *ids: Sequence[Id]) -> list[Any]:
    return [tuple(map(lambda each, at: each[at], ids, key)) for key in numbers.tolist()]


def encode_store(
    store: Store, tasks: Sequence[Id], classes: Sequence[Id]
) -> tuple[list[Any], Tensors]:
    """Its sizes and form, and its tensors."""
    parts, scatters, width = list(store.parts.values()), store.scatters.values(), store.features

    def stacked(name: str, *shape: int) -> np.ndarray:
        arrays = [getattr(each, name) for each in scatters if getattr(each, name) is not None]
        return np.array(arrays, store.dtype).reshape(-1, *shape)

    shapes = [part.shape[None] for part in parts if part.shape is not None]
    return [width, store.folds, store.form, store.rank], {
        "parts": _numbered(store.parts, range(store.folds), tasks, classes),
        "counts": np.array([part.rows for part in parts], np.int64),
        "weights": np.array([(part.mean_weight, part.typical) for part in parts], np.float64),
        "means": np.array([part.mean for part in parts], np.float64),
        "shaped": np.array([part.shape is not None for part in parts]),
        "shapes": np.concatenate([np.zeros((0, 2, width), np.float32), *shapes]),
        "limits": np.array([store.limits[task] for task in tasks], np.float64),
        "groups": _numbered(store.scatters, range(store.folds), tasks, classes),
        "layouts": np.array(
            [[len(s.factor), s.full is not None, s.diagonal is not None] for s in scatters],
            np.int64,
        ),
        "factors": np.concatenate([each.factor for each in scatters], dtype=store.dtype),
        "fulls": stacked("full", width, width),
        "diagonals": stacked("diagonal", width),
    }


def decode_store(
    sizes: Sequence[Any], tensors: Tensors, tasks: Sequence[Id], classes: Sequence[Id]
) -> Store:
    """Every array is copied out, so that forgetting or replacing it frees its memory."""
    (width, folds, form, rank), layouts = sizes, tensors["layouts"]
    factors = np.split(tensors["factors"], layouts[:-1, 0].cumsum())
    fulls, diagonals, shapes = (map(np.array, tensors[x]) for x in ("fulls", "diagonals", "shapes"))
    scatters = [
        Scatter(factor.copy(), next(fulls) if full else None, next(diagonals) if diagonal else None)
        for factor, (_, full, diagonal) in zip(factors, layouts, strict=True)
    ]
    parts = map(
        Part,
        tensors["counts"].tolist(),
        map(np.array, tensors["means"]),
        *tensors["weights"].T.tolist(),
        [next(shapes) if shaped else None for shaped in tensors["shaped"]],
    )
    keys, groups = (_named(tensors[x], range(folds), tasks, classes) for x in ("parts", "groups"))
    return Store(
        width,
        folds,
        form,
        rank,
        dict(zip(keys, parts, strict=True)),
        dict(zip(groups, scatters, strict=True)),
        dict(zip(tasks, map(np.array, tensors["limits"]), strict=True)),
    )


def encode_sample(sample: Sample, tasks: Sequence[Id], classes: Sequence[Id]) -> Tensors:
    """Its cells' rows, end to end. An empty one has no tensors."""
    if not sample.cells:
        return {}
    every = Rows(*map(np.concatenate, zip(*sample.cells.values(), strict=True)))
    sizes = np.array([len(rows.X) for rows in sample.cells.values()], np.int64)
    return {"cells": _numbered(sample.cells, tasks, classes), "sizes": sizes, **every._asdict()}


def decode_sample(
    most: int, tensors: Tensors, tasks: Sequence[Id], classes: Sequence[Id]
) -> Sample:
    """The sample that was encoded."""
    if not tensors:
        return Sample(most)
    every, sizes = Rows(*(tensors[name] for name in Rows._fields)), tensors["sizes"]
    rows = map(every.take, np.split(np.arange(sizes.sum()), sizes[:-1].cumsum()))
    return Sample(most, dict(zip(_named(tensors["cells"], tasks, classes), rows, strict=True)))
