"""Each of JAX's primitives that the learners use, in ONNX's operators.

A rule in `RULES` takes the graph, the equation and its operands. One in `ELEMENTWISE` is an
operator's name, or a function of `Graph.op` and the operands.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn as Equation

from jaxcl._core.codes import ranks
from jaxcl._export.builder import Graph, Value, reshape

ONE, TWO, INFINITY = map(np.float32, (1, 2, np.inf))

SAME_NAME = "Add Sub Mul Div Neg Abs Sign Max Min Sqrt Exp Log Sin Cos Asinh And Or Not"
ELEMENTWISE: dict[str, Any] = {
    **{name.lower(): name for name in SAME_NAME.split()},
    **{"eq": "Equal", "lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"},
    **dict.fromkeys(["stop_gradient", "convert_element_type", "integer_pow"]),  # See `elementwise`.
    "logistic": "Sigmoid",
    "select_n": lambda op, which, no, yes: op("Where", which, yes, no),
    "ne": lambda op, a, b: op("Not", op("Equal", a, b)),
    "rem": lambda op, a, b: op("Mod", a, b, fmod=1),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "is_finite": lambda op, x: op("Less", op("Abs", x), INFINITY),
    "log1p": lambda op, x: op("Log", op("Add", x, ONE)),  # It is only used for log-probabilities.
    "expm1": lambda op, x: op("Mul", op("Tanh", op("Div", x, TWO)), op("Add", op("Exp", x), ONE)),
}
REDUCTIONS = {"sum": "Sum", "or": "Sum", "max": "Max", "and": "Min"}


def require(is_known: bool, what: str) -> None:
    """Refuse what has no rule."""
    if not is_known:
        raise NotImplementedError(f"jaxcl cannot export JAX's {what} to ONNX")


def shape_of(equation: Equation) -> Any:
    """Return the shape of the first result."""
    return equation.outvars[0].aval.shape  # type: ignore[attr-defined]


def elementwise(graph: Graph, equation: Equation, *operands: Any) -> Any:
    """Apply a primitive to each number. Leading axes of length one are left out."""
    lean = [reshape(x, [*itertools.dropwhile(lambda n: n == 1, x.shape)]) for x in operands]
    name, shape = equation.primitive.name, jax.lax.broadcast_shapes(*(x.shape for x in lean))
    how, op, x = ELEMENTWISE[name], functools.partial(graph.op, shape=shape), lean[-1]
    if name == "or" and not isinstance(lean[0], Value) and not lean[0].any():
        return x  # This is how flags join a status of zero. Opset 13 has no operators on bits.
    require(how not in ("And", "Or", "Not") or x.dtype == bool, f"{name} of integers")
    if name == "integer_pow":
        power = equation.params["y"]
        return op("Mul", x, x) if power == 2 else op("Pow", x, np.float32(power))
    if how is None:
        return graph.cast(x, equation.params.get("new_dtype", x.dtype))
    if name == "select_n" and x.dtype == bool:  # onnxruntime's Where takes no booleans.
        return op("Or", op("And", lean[0], x), op("And", op("Not", lean[0]), lean[1]))
    return op(how, *lean) if isinstance(how, str) else how(op, *lean)


def broadcast(x: Any, equation: Equation, axes: Sequence[int]) -> Any:
    """Give an array new axes of length one, so that its own become these `axes` of the result."""
    lengths = dict(zip(reversed(axes), reversed(x.shape), strict=False))
    return reshape(x, [lengths.get(axis, 1) for axis in range(len(shape_of(equation)))])


def _reshape(graph: Graph, equation: Equation, x: Any) -> Any:
    require(equation.params["dimensions"] is None, "reshape that also transposes")
    return reshape(x, shape_of(equation))


def _iota(graph: Graph, equation: Equation) -> Any:
    axis = equation.params["dimension"]
    return broadcast(np.arange(shape_of(equation)[axis]), equation, [axis])


def _concatenate(graph: Graph, equation: Equation, *parts: Any) -> Any:
    """Join arrays along an axis, or stack them along a new one."""
    if (axis := equation.params.get("dimension")) is None:
        axis = equation.params["axis"]
        parts = tuple(reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    parts = tuple(x for x in parts if 0 not in x.shape)
    return graph.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


def _slice(graph: Graph, equation: Equation, x: Any) -> Any:
    starts, ends, steps = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    axes = [axis for axis, n in enumerate(shape_of(equation)) if n != x.shape[axis]]
    bounds: Any = starts, ends, range(len(x.shape)), steps or [1] * len(x.shape)
    return graph.op("Slice", x, *([each[axis] for axis in axes] for each in bounds)) if axes else x


def _unstack(graph: Graph, equation: Equation, x: Any) -> Any:
    axis = equation.params["axis"]
    return [graph.op("Gather", x, np.int32(at), axis=axis) for at in range(x.shape[axis])]


def _dynamic_slice(graph: Graph, lengths: Any, x: Any, starts: Any) -> Any:
    for axis, (length, start) in enumerate(zip(lengths, starts, strict=False)):
        if length != x.shape[axis]:
            start = graph.op("Clip", start, np.int32(0), np.int32(x.shape[axis] - length))
            taken = graph.op("Add", start, np.arange(length, dtype=np.int32))
            shape = *lengths[: axis + 1], *x.shape[axis + 1 :]
            x = graph.op("Gather", x, taken, axis=axis, shape=shape)
    return x


def _gather(graph: Graph, equation: Equation, x: Any, indices: Any, shape: Any = None) -> Any:
    """Index an array. Its indexed axes are moved first, as onnxruntime is slow along later ones."""
    offsets, collapsed, axes, batching, *_ = equation.params["dimension_numbers"]
    shape, whole = shape or shape_of(equation), equation.params.get("slice_sizes", x.shape)
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    lengths, inner = ([x.shape[axis] for axis in each] for each in (axes, rest))
    is_plain = not batching and collapsed == axes and inner == [whole[axis] for axis in rest]
    require(is_plain, "gather of windows or of batches")
    require(equation.params["mode"].name == "PROMISE_IN_BOUNDS", "indices that may be out of range")
    if len(axes) > 1:  # They are flattened into one.
        require(not isinstance(indices, Value), "gather along several axes")
        indices = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), lengths)[..., None]
    elif np.array_equal(indices, np.arange(*lengths)[:, None]) and [*offsets] == rest:
        return x  # It takes everything, in order.
    x = reshape(graph.transpose(x, [*axes, *rest]), [math.prod(lengths), *inner])
    batch = indices.shape[:-1]
    x = graph.op("Gather", x, reshape(indices, batch), shape=[*batch, *inner])
    return graph.transpose(x, np.argsort([*np.setdiff1d(range(len(shape)), offsets), *offsets]))


def _overwrite(graph: Graph, x: Any, values: Any, find: Callable, is_added: bool = False) -> Any:
    """Write or add values to the cells that `find` takes from an array of the cells' numbers."""
    size = math.prod(x.shape)  # As a constant, so many numbers would swell the file.
    numbers = graph.node("Range", map(np.int32, (0, size, 1)), [size])
    cells = find(reshape(numbers, x.shape))
    flat, cells, values = (reshape(each, [math.prod(each.shape)]) for each in (x, cells, values))
    values = graph.op("Add", graph.op("Gather", flat, cells), values) if is_added else values
    return reshape(graph.op("ScatterElements", flat, cells, values, shape=flat.shape), x.shape)


def _update_slice(graph: Graph, equation: Equation, x: Any, values: Any, *starts: Any) -> Any:
    return _overwrite(graph, x, values, lambda at: _dynamic_slice(graph, values.shape, at, starts))


def _scatter(graph: Graph, equation: Equation, x: Any, indices: Any, values: Any) -> Any:
    """Add values at indices, or keep the largest. In opset 13 only constant indices may repeat."""
    is_added = equation.primitive.name == "scatter-add"
    if isinstance(indices, Value):
        require(is_added and equation.params["unique_indices"], "scatter to indices that repeat")
        find = functools.partial(_gather, graph, equation, indices=indices, shape=values.shape)
        return _overwrite(graph, x, values, find, is_added)
    # The values for each place are gathered side by side, and padded with one that has no effect.
    window, _, [axis], *_ = equation.params["dimension_numbers"]
    [own], [places] = {*range(len(values.shape))} - {*window}, indices.T
    members = np.full((x.shape[axis], ranks(places).max() + 1), len(places), np.int32)
    members[places, ranks(places)] = np.arange(len(places))
    values = graph.transpose(values, [own, *window])
    pads = [0] * len(x.shape) + [1] + [0] * len(window)
    padded = graph.op("Pad", values, pads, np.float32(0 if is_added else -np.inf))
    side_by_side = graph.op("Gather", padded, members, shape=[*members.shape, *values.shape[1:]])
    reduced = _reduced(graph, "Sum" if is_added else "Max", side_by_side, [1])
    order = np.insert(np.arange(1, len(x.shape)), axis, 0)
    return graph.op("Add" if is_added else "Max", x, graph.transpose(reduced, order))


def _reduced(graph: Graph, kind: str, x: Any, axes: Any) -> Any:
    shape = [length for axis, length in enumerate(x.shape) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    if x.dtype == bool:
        return graph.cast(_reduced(graph, kind, graph.cast(x, np.float32), axes), bool)
    if kind == "Sum":
        return graph.op("ReduceSum", x, [*axes], keepdims=0, shape=shape)
    return graph.op(f"Reduce{kind}", x, axes=axes, keepdims=0, shape=shape)


def _reduce(graph: Graph, equation: Equation, x: Any) -> Any:
    kind = REDUCTIONS[equation.primitive.name.removeprefix("reduce_")]
    return _reduced(graph, kind, x, equation.params["axes"])


def _argmax(graph: Graph, equation: Equation, x: Any) -> Any:
    x, [axis] = graph.cast(x, np.float32) if x.dtype == bool else x, equation.params["axes"]
    return graph.cast(graph.op("ArgMax", x, axis=axis, keepdims=0), equation.params["index_dtype"])


def _dot(graph: Graph, equation: Equation, *operands: Any) -> Any:
    """Arrange each operand as a stack of matrices, and multiply them."""
    matrices: list[Any] = []
    for x, summed, batch in zip(operands, *equation.params["dimension_numbers"], strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
        groups = (summed, free) if matrices else (free, summed)
        sizes = [math.prod(x.shape[axis] for axis in each) for each in (*zip(batch), *groups)]
        matrices.append(reshape(graph.transpose(x, [*batch, *groups[0], *groups[1]]), sizes))
    shape = *matrices[0].shape[:-1], matrices[1].shape[-1]
    return reshape(graph.op("MatMul", *matrices, shape=shape), shape_of(equation))


def _of_one_value(graph: Graph, equation: Equation, *operands: Any) -> Any:
    """Sort one value, or take its running sum. A file learns one row at a time."""
    axis = equation.params.get("dimension", equation.params.get("axis"))
    require(shape_of(equation)[axis] == 1, f"{equation.primitive.name} of several values")
    return operands if equation.primitive.multiple_results else operands[0]


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["concatenate", "stack"], _concatenate),
    **dict.fromkeys(["scatter-add", "scatter-max"], _scatter),
    **dict.fromkeys(["sort", "cumsum"], _of_one_value),
    **{f"reduce_{kind}": _reduce for kind in REDUCTIONS},
    "reshape": _reshape,
    "squeeze": lambda graph, eq, x: reshape(x, shape_of(eq)),
    "transpose": lambda graph, eq, x: graph.transpose(x, eq.params["permutation"]),
    "platform_index": lambda graph, eq: eq.params["platforms"].index(None),  # the default's
    "dynamic_slice": lambda graph, eq, x, *starts: _dynamic_slice(graph, shape_of(eq), x, starts),
    "dynamic_update_slice": _update_slice,
    "argmax": _argmax,
    "iota": _iota,
    "slice": _slice,
    "unstack": _unstack,  # jax 0.10 slices instead.
    "gather": _gather,
    "dot_general": _dot,
}
