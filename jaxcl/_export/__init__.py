"""A fitted model as one ONNX file. `graph` records the arithmetic, and `file` writes it."""

import os
from pathlib import Path
from typing import Any

from jaxcl._core.meshes import without_mesh
from jaxcl._export import continual, file, online, personal
from jaxcl._export.graph import Network
from jaxcl.estimators.continual import ContinualClassifier
from jaxcl.estimators.ensemble import PersonalizedEnsemble
from jaxcl.estimators.online import OnlineClassifier
from jaxcl.estimators.predictor import Predictor


def export(model: Any, path: str | os.PathLike[str], task: Any = None, user: Any = None) -> None:
    """Write an ONNX file that predicts as a model does now. It needs the `export` extra.

    The input `"X"` is float32 (rows, n): the columns of numbers in the table's order, with NaN for
    a gap, and then each text's embedding. Columns of categories go in `"categories"`, as strings.
    An ensemble's `"X"` holds each expert's vote as a position in `classes_`, with -1 for none, or
    else each expert's probabilities in turn. The outputs are `"label"` (rows,) and
    `"probabilities"` (rows, `classes_`). The file's metadata names the columns and the classes.

    Args:
        model: A `ContinualClassifier`, an `OnlineClassifier` or a `PersonalizedEnsemble`.
        path: Where to write. A saved jaxcl model there is not replaced.
        task: For a `ContinualClassifier`: the one task of all rows, as `predict` takes it.
        user: For an ensemble: whose weights the file holds. A user never seen gets the offline
            ones, as in `predict`.
    """
    file.write(network(model, task, user), Path(path))


def network(model: Any, task: Any, user: Any) -> Network:
    """What the file computes."""
    if not isinstance(
        model, ContinualClassifier | Predictor | OnlineClassifier | PersonalizedEnsemble
    ):
        raise ValueError(f"only jaxcl's estimators can be exported, not {type(model).__name__}")
    if task is not None and not isinstance(model, ContinualClassifier | Predictor):
        raise ValueError("task is only for a ContinualClassifier")
    if user is not None and not isinstance(model, PersonalizedEnsemble):
        raise ValueError("user is only for a PersonalizedEnsemble")
    with without_mesh():
        if isinstance(model, PersonalizedEnsemble):
            return personal.network(model._fitted(), user)
        if isinstance(model, OnlineClassifier):
            return online.network(model._fitted())
        return continual.network(
            model if isinstance(model, Predictor) else model._predictor(), task
        )
