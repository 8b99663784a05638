"""A recorded network as an ONNX file. Only this module needs the package `onnx`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._core.checks import format_bytes
from jaxcl._export.graph import Network, Value
from jaxcl._host import ids
from jaxcl._host.disk import write_whole
from jaxcl.files.disk_format import is_model

# These versions of the format and the operators are ONNX 1.8's, so old runtimes load the file too.
IR, OPSETS = 7, {"": 13, "ai.onnx.ml": 2}
MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less some room for names and categories
TIE = 1e-6  # Probabilities this close differ only by rounding, and then the first class wins.
# An ONNX file begins with the tag of its version, that version, and the tag of a later field.
ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]")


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
    try:
        from onnx import helper, numpy_helper
    except ImportError:
        advice = "pip install '.[export]' in its clone"
        raise ValueError(f"export needs jaxcl's export extra: {advice}") from None

    labels, probabilities = _labels(network.classes), Value("Softmax", network.logits, axis=1)
    is_best = probabilities >= probabilities.max(1, keepdims=True) - TIE
    label = Value("Gather", labels, Value("ArgMax", is_best.astype(np.float32), axis=1, keepdims=0))

    names, nodes, constants = {id(each): each.name for each in network.inputs}, [], {}

    def add(value: Any, name: str = "") -> str:
        """Add a constant, or an operator after its operands. Return the name of its result."""
        if id(value) not in names:
            operands = [add(each) for each in getattr(value, "operands", ())]
            name = names[id(value)] = name or f"value{len(names)}"
            if isinstance(value, Value):
                nodes.append(helper.make_node(value.operator, operands, [name], **value.attributes))
            else:
                constants[name] = value
        return names[id(value)]

    add(probabilities, "probabilities")
    add(label, "label")
    if (size := sum(each.nbytes for each in constants.values())) > MOST_BYTES:
        advice = "Use fewer features, or a smaller rule such as rule='discriminant'"
        raise ValueError(f"the file would take {format_bytes(size)}; ONNX allows 2 GiB. {advice}.")

    def described(name: str, kind: Any, shape: list[Any], meaning: str = "") -> Any:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        return helper.make_tensor_value_info(name, element, ["rows", *shape], meaning)

    graph = helper.make_graph(
        nodes,
        "jaxcl",
        [described(each.name, each.kind, [each.width], each.meaning) for each in network.inputs],
        [described("label", labels.dtype, []), described("probabilities", "f4", [len(labels)])],
        [numpy_helper.from_array(each, name) for name, each in constants.items()],
    )
    opsets = [helper.make_opsetid(x, OPSETS[x]) for x in sorted({x.domain for x in nodes})]
    model = helper.make_model(graph, ir_version=IR, opset_imports=opsets, producer_name="jaxcl")
    metadata = {"classes": network.classes, **network.metadata}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return model


def _labels(classes: list[ids.Id]) -> np.ndarray:
    """Return the labels in their own type. Integers that no one type can hold become text."""
    if bad := [x for x in map(str, classes) if x.encode(errors="replace").decode() != x]:
        raise ValueError(f"ONNX cannot hold labels that are not valid Unicode: {ids.listing(bad)}")
    labels = ids.as_array(classes)
    return labels if labels.dtype != object else np.array([*map(str, classes)], object)
