"""A classifier's state as JSON and tensors, and back."""

from typing import Any

import numpy as np

from jaxcl.estimators._columns import Columns
from jaxcl.estimators._ids import ordered
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual.storage.scatter import Scatter
from jaxcl.estimators.continual.storage.store import Part, Store


def encode(learned: Learned) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Tasks and classes are numbered by their positions in the two lists."""
    store, tasks, classes = learned.store, ordered(learned.store.limits), learned.classes
    numbers = [
        {each: number for number, each in enumerate(ids)}
        for ids in (range(store.folds), tasks, classes)
    ]
    scatters, width = list(store.scatters.values()), store.features

    def numbered(keys: Any) -> np.ndarray:
        return np.array(
            [[number[each] for number, each in zip(numbers, key, strict=False)] for key in keys],
            np.int64,
        )

    def stacked(name: str, *shape: int) -> np.ndarray:
        arrays = [getattr(each, name) for each in scatters if getattr(each, name) is not None]
        return np.array(arrays, np.float32).reshape(-1, *shape)

    state = {
        "tasks": tasks,
        "classes": classes,
        "declared": ordered(learned.declared),
        "batches": [[batch, ordered(taught)] for batch, taught in learned.batches.items()],
        "projection": learned.projection,
        "store": [width, store.folds, store.form, store.rank],
    }
    return state, {
        "parts": numbered(store.parts),
        "counts": np.array([part.rows for part in store.parts.values()], np.int64),
        "means": np.array([part.mean for part in store.parts.values()], np.float64),
        "limits": np.array([store.limits[task] for task in tasks], np.float64),
        "groups": numbered(store.scatters),
        "layouts": np.array(
            [[len(s.factor), s.full is not None, s.diagonal is not None] for s in scatters],
            np.int64,
        ),
        "factors": np.concatenate([each.factor for each in scatters], dtype=np.float32),
        "fulls": stacked("full", width, width),
        "diagonals": stacked("diagonal", width),
    }


def decode(state: dict[str, Any], tensors: dict[str, np.ndarray], columns: Columns) -> Learned:
    """Every array is copied out, so that forgetting or replacing it frees its memory."""
    width, folds, form, rank = state["store"]

    def keys(name: str) -> list[Any]:
        ids = range(folds), state["tasks"], state["classes"]
        return [
            tuple(each[number] for each, number in zip(ids, key, strict=False))
            for key in tensors[name].tolist()
        ]

    layouts = tensors["layouts"]
    factors = np.split(tensors["factors"], layouts[:-1, 0].cumsum())
    fulls, diagonals = (map(np.array, tensors[name]) for name in ("fulls", "diagonals"))
    scatters = [
        Scatter(factor.copy(), next(fulls) if full else None, next(diagonals) if diagonal else None)
        for factor, (_, full, diagonal) in zip(factors, layouts, strict=True)
    ]
    parts = map(Part, tensors["counts"].tolist(), map(np.array, tensors["means"]))
    store = Store(
        width,
        folds,
        form,
        rank,
        dict(zip(keys("parts"), parts, strict=True)),
        dict(zip(keys("groups"), scatters, strict=True)),
        dict(zip(state["tasks"], map(np.array, tensors["limits"]), strict=True)),
    )
    batches = {batch: frozenset(taught) for batch, taught in state["batches"]}
    return Learned(
        columns, store, tuple(state["projection"]), frozenset(state["declared"]), batches
    )
