"""An online classifier's state as JSON and tensors, and back."""

from typing import Any

import numpy as np

from jaxcl.estimators._online_layout import Layout
from jaxcl.estimators._online_record import Record
from jaxcl.estimators._online_stream import Stream
from jaxcl.estimators.online_state import Learned
from jaxcl.features.encoding import Encoding
from jaxcl.files import _trees
from jaxcl.tables.schema import Schema


def encode(learned: Learned, model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Classes are listed in their order of arrival."""
    record, layout = learned.stream.record, learned.layout
    tensors = {
        "origin": layout.origin,
        "recent": np.frombuffer(record.recent, np.uint8),
        "totals": np.array(record.totals, np.int64),
        "drifts": np.array(record.drifts, np.int64),
    }
    state = {
        "classes": list(learned.numbers),
        "batches": sorted(learned.batches, key=repr),
        **layout.encoding.saved(),
        "record": [record.rows, record.mistakes, record.span],
        "stream": _trees.encode(learned.stream.state, "stream", tensors),
    }
    if layout.opening is not None:
        tensors["opening"] = layout.opening
    if (np.diff(layout.places) < 0).any():
        tensors["places"] = layout.places.astype(np.int64)
    return state, tensors


def decode(
    state: dict[str, Any], tensors: dict[str, np.ndarray], columns: Schema, options: dict[str, Any]
) -> Learned:
    """The state that was encoded."""
    rows, mistakes, span = state["record"]
    totals, drifts = (tuple(tensors[name].tolist()) for name in ("totals", "drifts"))
    record = Record(rows, mistakes, tensors["recent"].tobytes(), span, totals, drifts)
    origin = tensors["origin"]
    places = tensors.get("places", np.arange(len(origin)))
    return Learned(
        Layout(columns, Encoding.loaded(state), places, origin, tensors.get("opening")),
        {label: number for number, label in enumerate(state["classes"])},
        Stream(_trees.decode(state["stream"], tensors), record),
        options["settings"],
        frozenset(state["batches"]),
    )
