"""Turn a JAX function into ONNX operators, by following its jaxpr.

This module follows calls and loops, and `primitives` has a rule for everything else.
Broadcasting is left to ONNX for as long as it can be, so an array may be smaller than JAX says.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxcl._core.batching import lockstep_everywhere
from jaxcl._export.builder import ROWS, Graph, Value, reshape, typed
from jaxcl._export.primitives import ELEMENTWISE, RULES, broadcast, elementwise, require, shape_of

CALLS = "jit", "custom_jvp_call"


def call(graph: Graph, function: Callable[..., Any], *arguments: Any) -> Any:
    """Add `function(*arguments)` to a graph, in float32. What it closes over becomes constants."""
    given = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    # The accelerators' programs have masks where a CPU's have loops, and so they suit ONNX.
    with lockstep_everywhere(True), jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*given)
    found = _in_full(graph, _follow(graph, traced, arguments), traced.jaxpr.outvars)
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _follow(graph: Graph, traced: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr: Any = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]
    pairs = zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True)
    values = {name: typed(x, None, name.aval.dtype) for name, x in pairs}

    def read(name: Any) -> Any:
        return typed(name.val, None, name.aval.dtype) if hasattr(name, "val") else values[name]

    for equation in jaxpr.eqns:
        results = _apply(graph, equation, [*map(read, equation.invars)])
        results = results if equation.primitive.multiple_results else [results]
        for name, x in zip(equation.outvars, results, strict=True):
            values[name] = typed(x, name.aval.shape, name.aval.dtype)
    return [*map(read, jaxpr.outvars)]


def _apply(graph: Graph, equation: Any, operands: list[Any]) -> Any:
    name, options, shape = equation.primitive.name, equation.params, shape_of(equation)
    if name in CALLS:
        return _follow(graph, options.get("jaxpr") or options["call_jaxpr"], operands)
    if name == "cond":
        require(not isinstance(operands[0], Value), "cond that depends on an input")
        return _follow(graph, options["branches"][int(operands[0])], operands[1:])
    if 0 in shape and not equation.primitive.multiple_results:
        return np.zeros([1 if n == ROWS else n for n in shape])
    if name in ELEMENTWISE:
        return elementwise(graph, equation, *operands)
    if name == "broadcast_in_dim":
        return broadcast(operands[0], equation, options["broadcast_dimensions"])
    require(name in RULES or name == "scan", name)
    return RULES.get(name, _scan)(graph, equation, *_in_full(graph, operands, equation.invars))


def _in_full(graph: Graph, values: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    return [graph.expand(x, name.aval.shape) for x, name in zip(values, names, strict=True)]


def _scan(graph: Graph, equation: Any, *operands: Any) -> Any:
    """Write out every step. A file learns one row at a time, so a scan of rows has only one."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    shapes = [each.shape for each in (*body.in_avals, *body.out_avals)]
    has_no_rows = shapes == [each.aval.shape for each in (*equation.invars, *equation.outvars)]
    require(length == 1 or has_no_rows, "scan of several rows")
    given = [*map(reshape, operands, shapes)]
    for _ in range(length):
        results = _follow(graph, body, given)
        given[-len(results) :] = results  # The carry comes after the constants.
    return results
