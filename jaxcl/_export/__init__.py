"""Export of a fitted model to one ONNX file.

The model's prediction is run once on stand-in arrays, which record it (`graph`), and the record is
then written (`file`). Each estimator has a module with a function `network`, listed in `EXPORTERS`.
"""

import copy
import os
from pathlib import Path
from typing import Any

from jaxcl._core.hosting import without_mesh
from jaxcl._export import continual, ensemble, file, online
from jaxcl._export.graph import Network
from jaxcl.estimators import kind_of

EXPORTERS: dict[str, Any] = {
    "ContinualClassifier": continual.network,
    "OnlineClassifier": online.network,
    "PersonalizedEnsemble": ensemble.network,
}
ONLY_FOR = {"task": "ContinualClassifier", "user": "PersonalizedEnsemble"}  # `export`'s options


def export(model: Any, path: str | os.PathLike[str], task: Any = None, user: Any = None) -> None:
    """Write an ONNX file that predicts as the model does now. This needs the `export` extra.

    The file's input `"X"` is float32 (rows, n). For a classifier it holds the columns of numbers in
    the table's order, with NaN for a gap, and then each text's embedding. Columns of categories go
    in a second input, `"categories"`, as strings. For an ensemble, `"X"` holds each expert's vote
    as a position in `classes_`, with -1 for none, or else each expert's probabilities in turn.
    If float32 would lose a column's digits, as it may a timestamp's, `"X"` is float64.

    The outputs are `"label"` (rows,) and `"probabilities"` (rows, `classes_`). The file's metadata
    names the columns and the classes.

    Args:
        model: A fitted `ContinualClassifier`, `OnlineClassifier` or `PersonalizedEnsemble`.
        path: Where to write. A file there is replaced only if it is an ONNX file, or empty.
        task: For a `ContinualClassifier`: the one task that all rows belong to. By default the
            task is unknown, as in `predict`.
        user: For an ensemble: the user whose weights the file holds. A user who was never seen
            gets the offline weights, as in `predict`.

    Example:
        >>> import jaxcl, onnxruntime, tempfile
        >>> model = jaxcl.ContinualClassifier().fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxcl.export(model, f"{folder}/model.onnx")
        ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
        >>> session.run(["label"], {"X": [[4, 3]]})[0].tolist()
        ['b']
    """
    file.write(network(model, task=task, user=user), Path(path))


def network(model: Any, **options: Any) -> Network:
    """Record what the file computes. The options are those of `export`."""
    if (kind := kind_of(model)) not in EXPORTERS:
        raise ValueError(f"only jaxcl's classifiers can be exported, not {type(model).__name__}")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if kind != ONLY_FOR[name]:
            raise ValueError(f"{name} is only for a {ONLY_FOR[name]}")
    with without_mesh():  # A shallow copy stays as it is, even if another thread goes on learning.
        return EXPORTERS[kind](copy.copy(model), **given)
