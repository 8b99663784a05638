"""Export of a fitted model to one ONNX file.

Each estimator has a module with a function `network`, listed in `EXPORTERS`. It has JAX trace the
learner's own functions, and `lowering` turns what was traced into ONNX. `learning` puts a state
into one vector, and `file` writes the result. All of those need the package `onnx`.
"""

import copy
import importlib.util
import os
from pathlib import Path
from typing import Any

from jaxcl._core.checks import BOOLEAN
from jaxcl._core.hosting import without_mesh
from jaxcl.estimators import kind_of

# Each estimator's module, and the options of `export` that it takes.
EXPORTERS = {
    "ContinualClassifier": ("continual", {"task"}),
    "OnlineClassifier": ("online", {"learn"}),
    "PersonalizedClassifier": ("personalized", {"user", "learn"}),
    "PersonalizedEnsemble": ("ensemble", {"user"}),
}


def export(
    model: Any,
    path: str | os.PathLike[str],
    task: Any = None,
    user: Any = None,
    *,
    learn: bool = False,
) -> None:
    """Write an ONNX file that predicts as the model does now. This needs the `export` extra.

    The file's input `"X"` is float32 (rows, n). For a classifier it holds the columns of numbers in
    the table's order, with NaN for a gap, and then each text's embedding. Columns of categories go
    in a second input, `"categories"`, as strings. For an ensemble, `"X"` holds each expert's vote
    as a position in `classes_`, with -1 for none, or else each expert's probabilities in turn.
    If float32 would lose a column's digits, as it may a timestamp's, `"X"` is float64.
    A `PersonalizedClassifier` has a second input, `"shipped"`.

    The outputs are `"label"` (rows,) and `"probabilities"` (rows, `classes_`). The file's metadata
    names the columns and the classes.

    A file that is to `learn` takes one row at a time, and three more inputs. `"y"` (1,) is the
    class's position, `"learn"` (1,) is false to predict only, and `"state"` is a vector of float32.
    Give it zeros at first, and then the third output, `"next_state"`. Its `"probabilities"` have
    a few more columns, for classes that are added on the device.

    Args:
        model: A `ContinualClassifier`, `OnlineClassifier`, `PersonalizedClassifier` or
            `PersonalizedEnsemble` that has learned.
        path: Where to write. A file there is replaced only if it is an ONNX file, or empty.
        task: For a `ContinualClassifier`: the one task that all rows belong to. By default the
            task is unknown, as in `predict`.
        user: For a personalised model: the user whose weights or corrections the file holds. A user
            who was never seen gets what a newcomer gets from `predict`.
        learn: Whether the file goes on learning, which that of an `OnlineClassifier` or a
            `PersonalizedClassifier` can. The default is false.

    Example:
        >>> import jaxcl, onnxruntime, tempfile
        >>> model = jaxcl.ContinualClassifier().fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxcl.export(model, f"{folder}/model.onnx")
        ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
        >>> session.run(["label"], {"X": [[4, 3]]})[0].tolist()
        ['b']
    """
    write(model, Path(path), task=task, user=user, learn=learn)


def write(model: Any, path: Path, learn: bool, **whose: Any) -> tuple[Any, int]:
    """Do as `export`, and return the file's `Network` and its size."""
    if (kind := kind_of(model)) not in EXPORTERS:
        raise ValueError(f"only jaxcl's classifiers can be exported, not {type(model).__name__}")
    options = whose | {"learn": BOOLEAN.check("learn", learn) or None}
    given = {name: value for name, value in options.items() if value is not None}
    if name := min(given.keys() - EXPORTERS[kind][1], default=None):
        kinds = " or ".join(each for each in EXPORTERS if name in EXPORTERS[each][1])
        raise ValueError(f"{name} is only for {kinds}, not {kind}")
    if not importlib.util.find_spec("onnx"):
        raise ValueError("export needs jaxcl's export extra: pip install '.[export]' in its clone")
    from jaxcl._export import file

    exporter = importlib.import_module(f"jaxcl._export.{EXPORTERS[kind][0]}")
    with without_mesh():  # A shallow copy stays as it is, even if another thread goes on learning.
        network = exporter.network(copy.copy(model), **given)
        return network, file.write(network, path)
