"""Arrays that record what is done to them as ONNX operators.

NumPy hands its functions over to them, so a formula that is written for NumPy's arrays emits its
own graph. Every number is float32, which is all that some runtimes have.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxcl._host.ids import Id

ANY_ROWS = sys.maxsize  # what `len` gives, so that `reshape` can tell it from a fixed length
FLOAT, INT64 = 1, 7  # ONNX's numbers for these types


class Value(NDArrayOperatorsMixin):
    """What one operator gives. Its first axis is the rows.

    A file holds only the values and constants that its outputs depend on.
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

    def astype(self, dtype: Any) -> "Value":
        """As int64 or as float32."""
        return Value("Cast", self, to=INT64 if np.dtype(dtype).kind == "i" else FLOAT)

    def reshape(self, *shape: int) -> "Value":
        """The same rows in another shape."""
        assert shape[0] == ANY_ROWS
        return Value("Reshape", self, _indices([0, *shape[1:]]))

    def columns(self, index: Any) -> "Value":
        """`self[:, index]`."""
        return Value("Gather", self, _indices(index), axis=1)

    def padded(self, filler: float) -> "Value":
        """A matrix with one more column, which the index -1 reads."""
        return Value("Pad", self, _indices([0, 0, 0, 1]), np.float32(filler))

    def sum(self, axis: int, keepdims: bool = False) -> "Value":
        """As NumPy's."""
        return Value("ReduceSum", self, _indices([axis]), keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> "Value":
        """As NumPy's."""
        return Value("ReduceMax", self, axes=[axis], keepdims=int(keepdims))

    def same_for_all(self, numbers: np.ndarray) -> "Value":
        """These numbers, once for each row of a matrix."""
        return self.padded(0).columns([-1]) + numbers


class Input(Value):
    """A matrix that the file is given."""

    def __init__(self, name: str, kind: type, width: int | str, meaning: str) -> None:
        super().__init__("")
        self.name, self.kind, self.width, self.meaning = name, kind, width, meaning


class Network(NamedTuple):
    """All that a file says."""

    inputs: list[Input]
    logits: Value  # (rows, classes)
    classes: list[Id]
    metadata: dict[str, Any]


def take(table: np.ndarray, index: Value) -> Value:
    """`table[index]`."""
    return Value("Gather", table, index)


def _indices(numbers: Any) -> np.ndarray:
    return np.asarray(numbers, np.int64)


def _as_float(operand: Any) -> Any:
    return operand if isinstance(operand, Value) else np.asarray(operand, np.float32)


def _joined(values: Sequence[Value], axis: int) -> Value:
    return Value("Concat", *values, axis=axis)


UFUNCS: dict[np.ufunc, str | Callable[..., Value]] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.maximum: "Max",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.cos: "Cos",
    np.sin: "Sin",
    np.arcsinh: "Asinh",
    np.isnan: "IsNaN",
    np.equal: "Equal",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.fmod: functools.partial(Value, "Mod", fmod=1),
    np.log1p: lambda x: np.log(1 + x),
    np.logaddexp: lambda a, b: a + Value("Softplus", b - a),
}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Value]] = {
    np.where: lambda condition, *sides: Value("Where", condition, *map(_as_float, sides)),
    np.concatenate: _joined,
    np.hstack: functools.partial(_joined, axis=1),
}
