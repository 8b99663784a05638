"""Build an ONNX graph, one operator at a time.

Three habits keep a file small and quick. An operator on constants is worked out at once, an
operator that repeats an earlier one is left out, and an array is reshaped only when it is used.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from jaxcl._core.checks import format_bytes

# These versions of the format and the operators are ONNX 1.8's, so old runtimes load the file too.
IR, OPSETS = 7, {"": 13, "ai.onnx.ml": 2}
MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less some room for names and categories
[ROWS] = jax.export.symbolic_shape("rows")  # the length of an axis that holds any number of rows

Shape = Sequence[Any]


@dataclass(frozen=True)
class Value:
    """An array that the file is given or computes. A constant is a NumPy array instead."""

    name: str
    shape: Any = None  # None until it is needed
    dtype: Any = np.float32
    stored: Any = None  # If the array of this name has another shape, then that shape.


class Graph:
    """The inputs, operators and constants of one file.

    Attributes:
        inputs: Each input, with what it holds, in words.
        nodes: The operators, in order.
        constants: The constant arrays, by name.
    """

    def __init__(self) -> None:
        self.inputs: dict[Value, str] = {}
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._names: dict[Any, str] = {}  # by what they stand for
        self._room = MOST_BYTES

    def input(self, name: str, dtype: Any, shape: Shape, meaning: str) -> Value:
        """Add an input. The first one must have the rows on its first axis."""
        self.inputs[value := Value(name, tuple(shape), dtype)] = meaning
        return value

    def op(self, operator: str, *operands: Any, shape: Any = None, **attributes: Any) -> Any:
        """Apply an operator, whose result has this `shape`. A list stands for int64 numbers."""
        arrays = [np.array(x, np.int64) if isinstance(x, list) else x for x in operands]
        if any(isinstance(x, Value) for x in arrays):
            return self.node(operator, arrays, shape, **attributes)
        given: Any = {f"x{at}": np.asarray(x) for at, x in enumerate(arrays)}
        node = helper.make_node(operator, list(given), ["y"], **attributes)
        with np.errstate(all="ignore"):
            [result] = ReferenceEvaluator(node, OPSETS).run(None, given)
        return np.asarray(result)

    def node(self, operator: str, operands: Any, shape: Any, **attributes: Any) -> Value:
        """Add an operator, even on constants, unless it is there already."""
        names = [self.name(each) for each in operands]
        if (key := (operator, *names, repr(attributes))) not in self._names:
            name = self._names[key] = f"v{len(self._names)}"
            # onnxruntime 1.20 refuses some graphs whose nodes have no names.
            self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return Value(self._names[key], None if shape is None else tuple(shape))

    def name(self, x: Any) -> str:
        """Return the name of an array that holds `x`, which is added if there is none."""
        if isinstance(x, Value):
            if x.stored in (None, x.shape):
                return x.name
            lengths = [-1 if jax.export.is_symbolic_dim(n) else n for n in x.shape]
            return self.op("Reshape", Value(x.name), lengths).name
        if x.nbytes > self._room:
            advice = "Use fewer features, or a smaller rule such as rule='discriminant'"
            limit = format_bytes(MOST_BYTES)
            raise ValueError(f"the file would take over {limit}; ONNX allows 2 GiB. {advice}.")
        key = x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
        if key not in self._names:
            name = self._names[key] = f"v{len(self._names)}"
            self.constants[name], self._room = np.asarray(x), self._room - x.nbytes
        return self._names[key]

    def cast(self, x: Any, dtype: Any) -> Any:
        """Convert to another type."""
        if x.dtype == dtype and x.shape is not None:
            return x
        return typed(self.op("Cast", x, to=element(dtype), shape=x.shape), None, dtype)

    def expand(self, x: Any, shape: Shape) -> Any:
        """Broadcast to a shape."""
        if 0 in shape or (1,) * (len(shape) - len(x.shape)) + x.shape == tuple(shape):
            return x if 0 in shape else reshape(x, shape)
        lengths: Any = [0 if n == ROWS else n for n in shape]
        if ROWS in shape:
            rows = self.op("Gather", self.op("Shape", next(iter(self.inputs))), [0])
            lengths = self.op("Add", self.op("Mul", rows, [n == ROWS for n in shape]), lengths)
        return typed(self.op("Expand", x, lengths), tuple(shape), x.dtype)

    def transpose(self, x: Any, order: Any) -> Any:
        """Put the axes in another order."""
        shape, long = [x.shape[at] for at in order], [at for at in order if x.shape[at] != 1]
        if long == sorted(long):
            return reshape(x, shape)
        return self.op("Transpose", x, perm=[*map(int, order)], shape=shape)

    def model(self, outputs: dict[str, Value]) -> Any:
        """Return the graph as an `onnx.ModelProto`, with these outputs."""

        def described(name: str, x: Value, meaning: str = "") -> Any:
            shape = [n if isinstance(n, int) else str(n) for n in x.shape]
            return helper.make_tensor_value_info(name, element(x.dtype), shape, meaning)

        last = [helper.make_node("Identity", [self.name(x)], [name]) for name, x in outputs.items()]
        graph = helper.make_graph(
            self.nodes + last,
            "jaxcl",
            [described(x.name, x, meaning) for x, meaning in self.inputs.items()],
            [described(name, x) for name, x in outputs.items()],
            [numpy_helper.from_array(x, name) for name, x in self.constants.items()],
        )
        opsets = [helper.make_opsetid(x, OPSETS[x]) for x in sorted({x.domain for x in graph.node})]
        return helper.make_model(graph, ir_version=IR, opset_imports=opsets, producer_name="jaxcl")


def element(dtype: Any) -> int:
    """Return ONNX's number for a type."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def typed(x: Any, shape: Any, dtype: Any) -> Any:
    """Note an array's type and, unless it is known, its shape."""
    if not isinstance(x, Value):
        return np.asarray(x, dtype)
    return replace(x, shape=shape if x.shape is None else x.shape, dtype=dtype)


def reshape(x: Any, shape: Shape) -> Any:
    """Give an array another shape, in which only one axis may depend on the rows."""
    if not isinstance(x, Value):
        return x.reshape(shape)
    return replace(x, shape=tuple(shape), stored=x.shape if x.stored is None else x.stored)
