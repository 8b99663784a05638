"""Give a network its outputs and its metadata, and write it as an ONNX file."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import helper

from jaxcl._core.containers import container
from jaxcl._export.builder import Graph, Value, typed
from jaxcl._export.lowering import call
from jaxcl._host import ids
from jaxcl._host.disk import write_whole
from jaxcl.files.disk_format import is_model

TIE = 1e-6  # Probabilities this close differ only by rounding, and then the first class wins.
# An ONNX file begins with the tag of its version, that version, and the tag of a later field.
ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]")


@container
class Network:
    """All that an exported file holds."""

    graph: Graph
    classes: list[ids.Id]
    metadata: dict[str, Any]
    logits: Any = None  # (rows, classes), and then any spare classes
    state: Value | None = None  # the next state, if the file learns

    def predicting(self, function: Callable[..., Any], *arguments: Value) -> Self:
        """Return the network whose logits are those of a JAX function."""
        return replace(self, logits=call(self.graph, function, *arguments))


def write(network: Network, path: Path) -> int:
    """Write the file, whole or not at all, and return its size. Only an ONNX file is replaced."""
    contents = _model(network).SerializeToString()
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as old:
            if is_model(path) or not ONNX_START.match(old.read(3)):
                what = "a jaxcl model" if is_model(path) else "not an ONNX file"
                raise ValueError(f"{path} is {what}, and would be lost. Choose another name.")
    return write_whole(path, contents)


def _model(network: Network) -> Any:
    """Return the network as an `onnx.ModelProto`, with the outputs `label` and `probabilities`."""

    def first_of_the_best(shares: Any) -> Any:
        return (shares >= shares.max(1, keepdims=True) - TIE).argmax(1)

    graph, shape = network.graph, network.logits.shape
    labels = _labels(network.classes + network.metadata.get("spare_classes", []))
    probabilities = graph.op("Softmax", network.logits, axis=1, shape=shape)
    label = graph.op("Gather", labels, call(graph, first_of_the_best, probabilities))
    outputs = {"label": typed(label, shape[:1], labels.dtype), "probabilities": probabilities}
    model = graph.model(outputs | ({"next_state": network.state} if network.state else {}))
    metadata = {"classes": network.classes, **network.metadata}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return model


def _labels(classes: list[ids.Id]) -> np.ndarray:
    """Return the labels in their own type. Integers that no one type can hold become text."""
    if bad := [x for x in map(str, classes) if x.encode(errors="replace").decode() != x]:
        raise ValueError(f"ONNX cannot hold labels that are not valid Unicode: {ids.listing(bad)}")
    labels = ids.as_array(classes)
    return labels if labels.dtype != object else np.array([*map(str, classes)], object)
