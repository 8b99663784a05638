"""A classifier's state as JSON and tensors, and back."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxcl._host.ids import ordered, positions
from jaxcl.estimators import _trees
from jaxcl.estimators._batches import batch_tensors, decode_batches, encode_batches
from jaxcl.estimators._columns import Columns
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual._options import Options
from jaxcl.estimators.continual._predictor import Predictor
from jaxcl.estimators.continual._selection import Extent, Selection
from jaxcl.estimators.continual.storage.store import Part, Store
from jaxcl.stats.scatter import Scatter


def encode(learned: Learned, model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Tasks and classes are numbered by their positions in the two lists."""
    store, tasks, classes = learned.store, learned.tasks, learned.classes
    numbers = [positions(each) for each in (range(store.folds), tasks, classes)]
    scatters, width = list(store.scatters.values()), store.features

    def numbered(keys: Any) -> np.ndarray:
        return np.array(
            [[number[each] for number, each in zip(numbers, key, strict=False)] for key in keys],
            np.int64,
        )

    def stacked(name: str, *shape: int) -> np.ndarray:
        arrays = [getattr(each, name) for each in scatters if getattr(each, name) is not None]
        return np.array(arrays, store.dtype).reshape(-1, *shape)

    state = {
        "tasks": tasks,
        "classes": classes,
        "declared": ordered(learned.declared),
        "batches": list(learned.batches),
        "projection": learned.projection,
        "store": [width, store.folds, store.form, store.rank],
    }
    tensors = {
        **encode_batches(learned.batches, tasks),
        "parts": numbered(store.parts),
        "counts": np.array([part.rows for part in store.parts.values()], np.int64),
        "weights": np.array([(p.mean_weight, p.typical) for p in store.parts.values()], np.float64),
        "means": np.array([part.mean for part in store.parts.values()], np.float64),
        "limits": np.array([store.limits[task] for task in tasks], np.float64),
        "groups": numbered(store.scatters),
        "layouts": np.array(
            [[len(s.factor), s.full is not None, s.diagonal is not None] for s in scatters],
            np.int64,
        ),
        "factors": np.concatenate([each.factor for each in scatters], dtype=store.dtype),
        "fulls": stacked("full", width, width),
        "diagonals": stacked("diagonal", width),
    }
    return state | _encode_derived(learned, Options.of(model), tensors), tensors


def _encode_derived(
    learned: Learned, options: Options, tensors: dict[str, np.ndarray]
) -> dict[str, Any]:
    """The selection and the rules that have been made, and that hold for these options."""
    try:
        predictor = Predictor.of(learned, options)
    except ValueError:  # Wrong options can be saved, and mended later.
        return {"selection": None, "rules": {}}
    rules, selection = predictor.rules, predictor.selection
    chosen = selection and (selection.extent, selection.choice, selection.known)
    return {
        "selection": _trees.encode(chosen, "selection", tensors),
        "rules": {name: _trees.encode(rules[name], f"rules.{name}", tensors) for name in rules},
    }


def from_version_1(
    state: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its state listed each batch's tasks, all its rows had weight 1, and nothing was chosen."""
    number, batches = positions(state["tasks"]), dict(state["batches"])
    taught = batch_tensors([[number[task] for task in tasks] for tasks in batches.values()])
    return (
        state | {"batches": list(batches), "selection": None, "rules": {}},
        tensors | taught | {"weights": np.ones((len(tensors["counts"]), 2))},
    )


def decode(
    state: dict[str, Any], tensors: dict[str, np.ndarray], columns: Columns, options: dict[str, Any]
) -> Learned:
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
    parts = map(
        Part,
        tensors["counts"].tolist(),
        map(np.array, tensors["means"]),
        *tensors["weights"].T.tolist(),
    )
    store = Store(
        width,
        folds,
        form,
        rank,
        dict(zip(keys("parts"), parts, strict=True)),
        dict(zip(keys("groups"), scatters, strict=True)),
        dict(zip(state["tasks"], map(np.array, tensors["limits"]), strict=True)),
    )
    batches = decode_batches(state["batches"], tensors, state["tasks"])
    learned = Learned(
        columns, store, tuple(state["projection"]), frozenset(state["declared"]), batches
    )
    if state["selection"] or state["rules"]:
        predictor = Predictor.of(learned, Options.of(SimpleNamespace(**options)))
        if chosen := _trees.decode(state["selection"], tensors):
            extent, choice, known = chosen
            predictor.selection = Selection(predictor.options, Extent(*extent), choice, known)
        predictor.rules = {name: _trees.decode(x, tensors) for name, x in state["rules"].items()}
    return learned
