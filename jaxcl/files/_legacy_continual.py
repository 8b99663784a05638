"""Read a `ContinualClassifier` from a file of format 1, 2 or 3.

What is read here is checked afterwards, as the contents of any other file are.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcl._core.checks import require
from jaxcl.estimators.continual_options import ContinualOptions
from jaxcl.estimators.continual_state import ContinualState
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.estimators.options import checked_options
from jaxcl.estimators.predictor import Fitted, request_of
from jaxcl.files import legacy
from jaxcl.selection.choice import Extent, Selection
from jaxcl.stats.kernel import NO_ROWS, KernelStats
from jaxcl.stats.sample import CellRows, Sample
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Part, Store, key_of
from jaxcl.stats.summary import Summary
from jaxcl.tables.schema import Schema

Tensors = Mapping[str, np.ndarray]


def read(
    state: dict[str, Any], tensors: Tensors, columns: Schema, options: dict[str, Any], version: int
) -> Learned:
    """Return what the model had learned."""
    parts = len(tensors["counts"])
    if version < 3:  # There were no kept rows, no kernel rule and no spreads.
        state = state | {"grouped": [], "rearranged": [], "keep_rows": 0, "kernel": None}
        tensors = {**tensors, "shaped": np.zeros(parts, bool), "shapes": np.zeros(0)}
    if version == 1:  # Rows had no weights, and nothing that was chosen was saved.
        state = state | {"selection": None, "rules": {}}
        tensors = {**tensors, "weights": np.ones((parts, 2))}
        batches = BatchLog((batch, tuple(tasks)) for batch, tasks in state["batches"])
    else:
        batches = legacy.batches(state, tensors, state["tasks"])

    (count, seed), kernel = state["projection"], None
    if old := state["kernel"]:
        waiting = _sample(0 if old["map"] else NO_ROWS.most, _under("waiting.", tensors))
        store = old["store"] and _store(old["store"], _under("kernel.", tensors))
        feature_map = legacy.tree(old["map"], tensors)
        kernel = KernelStats(old["count"], seed, columns.names, waiting, feature_map, store)
    store = _store(state["store"], tensors)
    kept = _sample(state["keep_rows"], _under("kept.", tensors))
    summary = Summary(columns.width, count, seed, legacy.encoding(state), store, kept, kernel)
    marked = (frozenset(state[name]) for name in ("declared", "grouped", "rearranged"))
    summary = summary.without_stale_limits()
    learned = ContinualState(columns, summary, state["tasks"], state["classes"], *marked)

    chosen, rules = legacy.tree(state["selection"], tensors), state["rules"]
    if not chosen and not rules:
        return Learned(learned, batches)
    selection = chosen and Selection(Extent(*chosen[0]), *chosen[1:])
    rules = {name: legacy.tree(rule, tensors) for name, rule in rules.items()}
    given = checked_options(ContinualOptions(**options), learned)
    fitted = Fitted(request_of(given, learned), given.retune, selection, rules)
    return Learned(learned, batches, fitted)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _keys(numbers: np.ndarray) -> list[int]:
    """Pack rows of (fold, task, class). A group's row may stop after its fold or its task."""
    fold, task, label = np.pad(numbers, ((0, 0), (0, 3 - numbers.shape[1]))).T
    keys = key_of(task, label, fold).tolist()
    require(len(set(keys)) == len(keys), "its parts repeat")
    return keys


def _scattered(present: np.ndarray, values: np.ndarray) -> list[Any]:
    """Return the next of the values for each entry that is present, and None for the others."""
    require(present.sum() == len(values) and np.isin(present, (0, 1)).all(), "a list is cut short")
    remaining = iter(values)
    return [next(remaining) if each else None for each in present]


def _store(sizes: list[Any], own: Tensors) -> Store:
    (mean_weights, typical), (lengths, has_full, has_diagonal) = own["weights"].T, own["layouts"].T
    require(lengths.min() >= 0 and lengths.sum() == len(own["factors"]), "a factor is cut short")
    numbers = own["counts"].tolist(), (own["counts"] * mean_weights).tolist(), typical.tolist()
    parts = zip(*numbers, own["means"], _scattered(own["shaped"], own["shapes"]), strict=True)
    scatters = map(
        Scatter,
        np.split(own["factors"], lengths[:-1].cumsum()),
        _scattered(has_full, own["fulls"]),
        _scattered(has_diagonal, own["diagonals"]),
    )
    return Store(
        *sizes,
        {key: Part(*part) for key, part in zip(_keys(own["parts"]), parts, strict=True)},
        dict(zip(_keys(own["groups"]), scatters, strict=True)),
        dict(enumerate(own["limits"])),
    )


def _sample(most: int, own: Tensors) -> Sample:
    if not own:
        return Sample(most, {})
    sizes, names = own["sizes"], ("hashes", "X", "fold", "copies", "weights")
    require(sizes.min() > 0 and sizes.sum() == len(own["X"]), "its rows are cut short")
    cells = map(CellRows, *(np.split(own[name], sizes[:-1].cumsum()) for name in names))
    keys = _keys(np.pad(own["cells"], ((0, 0), (1, 0))))  # A cell's key has the fold 0.
    return Sample(most, dict(zip(keys, cells, strict=True)))
