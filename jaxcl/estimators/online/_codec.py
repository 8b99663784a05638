"""An online classifier's state as JSON and tensors, and back."""

from typing import Any

import numpy as np

from jaxcl.estimators import _trees
from jaxcl.estimators._columns import Columns
from jaxcl.estimators.online._learned import Learned
from jaxcl.estimators.online._record import Record
from jaxcl.estimators.online._stream import Stream


def encode(learned: Learned, model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Classes are listed in their order of arrival."""
    record = learned.stream.record
    tensors = {
        "origin": learned.origin,
        "recent": np.frombuffer(record.recent, np.uint8),
        "totals": np.array(record.totals, np.int64),
        "drifts": np.array(record.drifts, np.int64),
    }
    state = {
        "classes": list(learned.numbers),
        "batches": sorted(learned.batches, key=repr),
        "record": [record.rows, record.mistakes, record.span],
        "stream": _trees.encode(learned.stream.state, "stream", tensors),
    }
    return state, tensors | ({} if learned.opening is None else {"opening": learned.opening})


def decode(
    state: dict[str, Any], tensors: dict[str, np.ndarray], columns: Columns, options: dict[str, Any]
) -> Learned:
    """The state that was encoded."""
    rows, mistakes, span = state["record"]
    totals, drifts = (tuple(tensors[name].tolist()) for name in ("totals", "drifts"))
    record = Record(rows, mistakes, tensors["recent"].tobytes(), span, totals, drifts)
    return Learned(
        columns,
        {label: number for number, label in enumerate(state["classes"])},
        Stream(_trees.decode(state["stream"], tensors), record),
        tensors["origin"],
        tensors.get("opening"),
        options["settings"],
        frozenset(state["batches"]),
    )
