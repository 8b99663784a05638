"""Read an `OnlineClassifier` from a file of format 3, the first that could hold one."""

from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.estimators.online_state import SETTINGS, FeatureLayout, OnlineState
from jaxcl.files import legacy
from jaxcl.online.error_log import ErrorLog
from jaxcl.online.packed import StoredStream
from jaxcl.tables.schema import Schema


def read(
    state: dict[str, Any], tensors: Any, columns: Schema, options: dict[str, Any], version: int
) -> Learned:
    """Return what the model had learned, in the form in which it is saved today."""
    (rows, mistakes, span), origin = state["record"], tensors["origin"]
    totals, drifts = (tuple(tensors[name].tolist()) for name in ("totals", "drifts"))
    log = ErrorLog(rows, mistakes, tensors["recent"].tobytes(), span, totals, drifts)
    stream: Any = StoredStream(legacy.tree(state["stream"], tensors), log)
    places = tensors.get("places", np.arange(len(origin)))
    layout = FeatureLayout(columns, legacy.encoding(state), places, origin, tensors.get("opening"))
    settings = SETTINGS.check("settings", options["settings"] or {})
    batches = BatchLog(dict.fromkeys(state["batches"], (None,)))
    return Learned(OnlineState(settings, positions(state["classes"]), layout, stream), batches)
