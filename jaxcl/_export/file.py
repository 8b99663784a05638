"""A network as a file. Only this module needs onnx."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._export.graph import Input, Network, Value, take
from jaxcl._host import ids
from jaxcl._host.disk import replacing
from jaxcl._host.limits import format_bytes
from jaxcl.files.disk_format import is_model

# These are ONNX 1.8's, from 2020, so that old runtimes load the file too.
IR_VERSION, OPSETS = 7, {"": 13, "ai.onnx.ml": 2}
DOMAINS = {"LabelEncoder": "ai.onnx.ml"}
MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less some room for names and categories
TIE = 1e-6  # Probabilities this close differ only by rounding, and then the first class wins.


def write(network: Network, path: Path) -> int:
    """Replace the path's file whole or not at all, and return the new one's size."""
    if path.is_file() and is_model(path):
        raise ValueError(f"{path} is a jaxcl model, and would be lost. Choose another name.")
    contents = _model(network).SerializeToString()
    try:
        with replacing(path) as temporary:
            temporary.write_bytes(contents)
    except OSError as error:
        raise OSError(error.errno, f"{path} was not written: {error.strerror}") from None
    return len(contents)


def _model(network: Network) -> Any:
    try:
        from onnx import helper, numpy_helper
    except ImportError:
        raise ValueError(
            "export needs jaxcl's export extra: pip install '.[export]' in its clone"
        ) from None

    def described(name: str, kind: Any, shape: list[Any], meaning: str = "") -> Any:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        return helper.make_tensor_value_info(name, element, ["rows", *shape], meaning)

    labels, probabilities = _labels(network.classes), Value("Softmax", network.logits, axis=1)
    is_best = probabilities >= probabilities.max(1, keepdims=True) - TIE
    label = take(labels, Value("ArgMax", is_best.astype(np.float32), axis=1, keepdims=0))

    values, constants = _needed(label)
    if (size := sum(each.nbytes for each in constants)) > MOST_BYTES:
        raise ValueError(
            f"the file would take {format_bytes(size)}, and ONNX allows 2 GiB. "
            "Use fewer features, or a smaller rule such as rule='discriminant'."
        )
    names = {id(each): f"value{at}" for at, each in enumerate([*values, *constants])}
    names |= {id(each): each.name for each in network.inputs}
    names |= {id(label): "label", id(probabilities): "probabilities"}
    nodes = [
        helper.make_node(
            each.operator,
            [names[id(operand)] for operand in each.operands],
            [names[id(each)]],
            domain=DOMAINS.get(each.operator, ""),
            **each.attributes,
        )
        for each in values
    ]
    graph = helper.make_graph(
        nodes,
        "jaxcl",
        [described(each.name, each.kind, [each.width], each.meaning) for each in network.inputs],
        [described("label", labels.dtype, []), described("probabilities", "f4", [len(labels)])],
        [numpy_helper.from_array(each, names[id(each)]) for each in constants],
    )
    domains = sorted({node.domain for node in nodes})
    opsets = [helper.make_opsetid(domain, OPSETS[domain]) for domain in domains]
    model = helper.make_model(
        graph, producer_name="jaxcl", ir_version=IR_VERSION, opset_imports=opsets
    )
    metadata = {"classes": network.classes, **network.metadata}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return model


def _labels(classes: list[ids.Id]) -> np.ndarray:
    """In their own kind, but for integers that no one type holds, which become text."""
    if bad := [x for x in map(str, classes) if x.encode(errors="replace").decode() != x]:
        raise ValueError(f"ONNX cannot hold labels that are not valid Unicode: {ids.listing(bad)}")
    labels = ids.as_array(classes)
    return labels if labels.dtype != object else np.array([*map(str, classes)], object)


def _needed(output: Value) -> tuple[list[Value], list[np.ndarray]]:
    """The operators that an output depends on, each after its operands; and their constants."""
    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if id(value) not in found and not isinstance(value, Input):
            for operand in getattr(value, "operands", ()):
                visit(operand)
            found[id(value)] = value

    visit(output)
    values = [each for each in found.values() if isinstance(each, Value)]
    return values, [each for each in found.values() if not isinstance(each, Value)]
