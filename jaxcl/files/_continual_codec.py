"""A classifier's state as JSON and tensors, and back."""

from dataclasses import astuple
from numbers import Integral
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._host.ids import ordered
from jaxcl.estimators._batches import batch_tensors, decode_batches, encode_batches
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.estimators.predictor import Fitted
from jaxcl.features.encoding import Encoding
from jaxcl.files import _store_codec as codec
from jaxcl.files import _trees
from jaxcl.files._store_codec import Tensors, under
from jaxcl.selection.choice import Extent, Selection
from jaxcl.stats.kernel import EVERY_ROW, Lifted
from jaxcl.tables.schema import Schema


def encode(learned: Learned, model: Any) -> tuple[dict[str, Any], Tensors]:
    """Tasks and classes are numbered by their positions in the two lists."""
    lists, sample, kernel = (learned.tasks, learned.classes), learned.sample, None
    if isinstance(model.keep_rows, Integral) and int(model.keep_rows) >= 0:
        sample = sample.at_most(int(model.keep_rows))
    sizes, tensors = codec.encode_store(learned.store, *lists)
    tensors |= encode_batches(learned.batches, learned.tasks)
    tensors |= _prefixed("kept.", codec.encode_sample(sample, *lists))
    if (lifted := learned.lifted) is not None:
        its_sizes, its_tensors = (
            codec.encode_store(lifted.store, *lists) if lifted.store else (None, {})
        )
        tensors |= _prefixed("kernel.", its_tensors)
        tensors |= _prefixed("waiting.", codec.encode_sample(lifted.waiting, *lists))
        feature_map = _trees.encode(lifted.map, "map", tensors)
        kernel = {"count": lifted.count, "map": feature_map, "store": its_sizes}
    state = {
        "tasks": learned.tasks,
        "classes": learned.classes,
        "declared": ordered(learned.declared),
        "grouped": ordered(learned.grouped),
        "rearranged": ordered(learned.rearranged),
        "batches": list(learned.batches),
        "projection": learned.projection,
        "store": sizes,
        "keep_rows": sample.most,
        "kernel": kernel,
        **learned.encoding.saved(),
    }
    return state | _encode_derived(learned, Options.of(model), tensors), tensors


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _encode_derived(
    learned: Learned, options: Options, tensors: dict[str, np.ndarray]
) -> dict[str, Any]:
    """The selection and the rules that have been made, and that hold for these options."""
    try:
        predictor = learned.predictor(options)
    except ValueError:  # Wrong options can be saved, and mended later.
        return {"selection": None, "rules": {}}
    rules, selection = predictor.fitted.rules, predictor.fitted.selection
    chosen = selection and (astuple(selection.extent), selection.choice, selection.known)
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


def from_version_2(state: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """It had no kept rows, no kernel rule, and no third moments."""
    shaped, shapes = np.zeros(len(tensors["counts"]), bool), np.zeros((0, 2, state["store"][0]))
    return (
        state | {"grouped": [], "rearranged": [], "keep_rows": 0, "kernel": None},
        tensors | {"shaped": shaped, "shapes": shapes},
    )


def decode(
    state: dict[str, Any], tensors: Tensors, columns: Schema, options: dict[str, Any]
) -> Learned:
    """The state that was encoded."""
    lists, lifted = (state["tasks"], state["classes"]), None
    if kernel := state["kernel"]:
        sizes = kernel["store"]
        lifted = Lifted(
            kernel["count"],
            state["projection"][1],
            codec.decode_sample(EVERY_ROW, under("waiting.", tensors), *lists),
            _trees.decode(kernel["map"], tensors),
            sizes and codec.decode_store(sizes, under("kernel.", tensors), *lists),
        )
    learned = Learned(
        columns,
        codec.decode_store(state["store"], tensors, *lists),
        tuple(state["projection"]),
        frozenset(state["declared"]),
        decode_batches(state["batches"], tensors, state["tasks"]),
        sample=codec.decode_sample(state["keep_rows"], under("kept.", tensors), *lists),
        lifted=lifted,
        grouped=frozenset(state["grouped"]),
        rearranged=frozenset(state["rearranged"]),
        encoding=Encoding.loaded(state),
    )
    if state["selection"] or state["rules"]:
        predictor, selection = learned.predictor(Options.saved(options)), None
        if chosen := _trees.decode(state["selection"], tensors):
            selection = Selection(Extent(*chosen[0]), *chosen[1:])
        rules = {name: _trees.decode(x, tensors) for name, x in state["rules"].items()}
        predictor.fitted = Fitted(predictor.request, predictor.options.retune, selection, rules)
    return learned
