"""The recorder: stand-in arrays that note what is done to them, as ONNX operators.

NumPy hands its functions over to these arrays. So running a formula that was written for NumPy
builds that formula's graph. All arithmetic is float32, which is all that some runtimes have.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxcl._core.containers import container
from jaxcl._host.ids import Id

ANY_ROWS = sys.maxsize  # what `len` gives, so that `reshape` can tell the rows from a fixed length
FLOAT, INT64 = 1, 7  # ONNX's numbers for these types


class Value(NDArrayOperatorsMixin):
    """The result of one ONNX operator, whose first axis is any number of rows.

    Args:
        operator: The operator's name in ONNX.
        *operands: Other values, or constant arrays.
        **attributes: The operator's attributes, and its `domain` if that is not the usual one.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, operator: str, *operands: Any, **attributes: Any) -> None:
        self.operator, self.attributes = operator, attributes
        self.operands = [x if isinstance(x, Value) else np.asarray(x) for x in operands]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in UFUNCS:
            return NotImplemented
        how, operands = UFUNCS[ufunc], tuple(map(_as_float, operands))
        return Value(how, *operands) if isinstance(how, str) else how(*operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return FUNCTIONS[function](*arguments, **options)

    def __len__(self) -> int:
        return ANY_ROWS

    def __getitem__(self, key: tuple[slice, Any]) -> "Value":
        """Record `self[:, positions]`."""
        return Value("Gather", self, np.asarray(key[1], np.int64), axis=1)

    def astype(self, dtype: Any) -> "Value":
        """Convert to int64 or to float32."""
        return Value("Cast", self, to=INT64 if np.dtype(dtype).kind == "i" else FLOAT)

    def reshape(self, rows: int, *shape: int) -> "Value":
        """Give each row another shape. `rows` must be `len(self)`."""
        assert rows == ANY_ROWS
        return Value("Reshape", self, [0, *shape])

    def sum(self, axis: int, keepdims: bool = False) -> "Value":
        """Sum along one axis."""
        return Value("ReduceSum", self, [axis], keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> "Value":
        """Take the largest along one axis."""
        return Value("ReduceMax", self, axes=[axis], keepdims=int(keepdims))

    def columns(self, positions: Any, filler: float = 0) -> "Value":
        """Take some columns of a matrix. The position -1 gives `filler`."""
        return Value("Pad", self, [0, 0, 0, 1], np.float32(filler))[:, positions]


class Input(Value):
    """A matrix (rows, `width`) that the file is given. Its `kind` is a float, or `object`."""

    def __init__(self, name: str, kind: type, width: int | str, meaning: str) -> None:
        super().__init__("")
        self.name, self.kind, self.width, self.meaning = name, kind, width, meaning


@container
class Network:
    """All that an exported file holds."""

    inputs: list[Input]
    logits: Value  # (rows, classes)
    classes: list[Id]
    metadata: dict[str, Any]


def _as_float(operand: Any) -> Any:
    return operand if isinstance(operand, Value) else np.asarray(operand, np.float32)


SAME_NAME = "Add", "MatMul", "Abs", "Sqrt", "Exp", "Log", "Cos", "Sin", "IsNaN", "Equal", "Greater"
# For each function of NumPy's: the operator's name, or a function that records it.
UFUNCS: dict[np.ufunc, str | Callable[..., Value]] = {
    **{getattr(np, name.lower()): name for name in SAME_NAME},
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.negative: "Neg",
    np.maximum: "Max",
    np.arcsinh: "Asinh",
    np.less: "Less",
    np.greater_equal: "GreaterOrEqual",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.log1p: lambda x: np.log(1 + x),
    np.logaddexp: lambda a, b: a + Value("Softplus", b - a),
}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Value]] = {
    np.where: lambda condition, *sides: Value("Where", condition, *map(_as_float, sides)),
    np.concatenate: lambda values, axis: Value("Concat", *values, axis=axis),
    np.isin: lambda x, some: functools.reduce(
        np.bitwise_or, (x == y for y in np.unique(_as_float(some)))
    ),
    np.hstack: lambda values: Value("Concat", *values, axis=1),
}
