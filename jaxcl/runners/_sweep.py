"""A grid of experiments in one call, in chunks that fit a memory budget."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcl import sharding
from jaxcl._core.meshes import on_host
from jaxcl._host.limits import format_bytes, parse_bytes
from jaxcl.runners import _programs

# JAX and jaxcl refuse a traced value with many types of exception, but all in such words.
ABOUT_TRACING = re.compile(r"tracer|traced|concrete|static", re.IGNORECASE)


@on_host
def sweep(
    function: Callable[..., Any],
    axes: Mapping[str, Any],
    *shared: Any,
    static: str | Collection[str] = (),
    memory: int | str = "1GiB",
    mesh: Mesh | None = None,
) -> Any:
    """Evaluate a pure JAX function at every combination of its arguments' values.

    One program covers all values of the traced axes. An axis that decides a shape or an algorithm,
    such as a window or a method's name, must be static: each combination of static values gets a
    program of its own.

    Every call traces the function, so it sees the present value of any variable that it reads.
    It compiles only if the program is not among the last 64 used. New values of the traced axes
    or of `shared` need no new program, as long as their shapes and dtypes stay the same. A function
    that calls back to Python, as `jax.debug.print` does, is compiled every time.

    Args:
        function: Called as `function(*shared, name=value, ...)` under `jit` and `vmap`.
        axes: For each argument's name, its values along a first axis.
        *shared: Arrays or containers that every point needs. These compile faster than closures.
        static: The axes whose values are passed as plain Python values, which must be hashable.
            An axis that holds text or `None` is static without being named.
        memory: The most that one device may use for a chunk, by the compiler's own account.
        mesh: Devices to share each chunk among.

    Returns:
        The function's results as NumPy arrays, with one leading axis for each of `axes`, in their
        order. The results must have the same shapes for all static values.

    >>> sweep(lambda base, power: base**power, {"base": [2, 3], "power": [1, 2, 3]}).tolist()
    [[2, 4, 8], [3, 9, 27]]

    Here `window` is the length of a slice, and `method` is text:

    >>> def latest(rows, method, window, scale):
    ...     return scale * getattr(jnp, method)(rows[-window:])
    >>> axes = {"method": ["min", "sum"], "window": [1, 3], "scale": [1, 10]}
    >>> sweep(latest, axes, jnp.arange(5), static="window").tolist()
    [[[4, 40], [2, 20]], [[4, 40], [9, 90]]]
    """
    fixed, traced = _split(axes, static)
    settings = [
        dict(zip(fixed, values, strict=True)) for values in itertools.product(*fixed.values())
    ]
    results = []
    for setting in settings:
        results.append(_grid(functools.partial(function, **setting), traced, shared, memory, mesh))
        first, last = (_shapes(results[index], len(traced)) for index in (0, -1))
        if first != last:
            raise ValueError(
                "the results must have the same shapes for all static values, not "
                f"{jax.tree.unflatten(*first)} for {settings[0]} and "
                f"{jax.tree.unflatten(*last)} for {setting}. Pad or summarise them."
            )

    def join(*leaves: np.ndarray) -> np.ndarray:
        grid = np.stack(leaves).reshape(*map(len, fixed.values()), *leaves[0].shape)
        return np.moveaxis(grid, [[*fixed, *traced].index(name) for name in axes], range(len(axes)))

    return jax.tree.map(join, *results) if fixed else results[0]


def _split(
    axes: Mapping[str, Any], static: str | Collection[str]
) -> tuple[dict[str, list[Hashable]], dict[str, jax.Array]]:
    """Check the axes, and return the static ones and the traced ones."""
    if not axes:
        raise ValueError("axes must name at least one argument")
    named = [static] if isinstance(static, str) else list(static)
    for name in named:
        if name not in axes:
            raise ValueError(f"static names {name!r}, which is not among the axes {list(axes)}")
    fixed, traced = {}, {}
    for name, axis in axes.items():
        if name in named or _holds_text_or_none(axis):
            fixed[name] = _static_values(name, axis)
            empty = not fixed[name]
        else:
            try:
                traced[name] = jnp.asarray(axis)
            except (TypeError, ValueError) as error:
                error.add_note(f"If axes[{name!r}] is no array of numbers, name it in static=.")
                raise
            empty = traced[name].ndim == 0 or len(traced[name]) == 0
        if empty:
            raise ValueError(f"axes[{name!r}] must hold at least one value along a first axis")
    return fixed, traced


def _holds_text_or_none(axis: Any) -> bool:
    if isinstance(axis, jax.Array) or getattr(axis, "ndim", 1) != 1:
        return False
    # An iterator is no collection, and looking through it would use it up.
    return isinstance(axis, Collection) and any(isinstance(value, str | None) for value in axis)


def _static_values(name: str, axis: Any) -> list[Hashable]:
    ordered = isinstance(axis, Iterable) and not isinstance(axis, str | bytes | Set | Mapping)
    if not ordered or getattr(axis, "ndim", 1) == 0:
        raise ValueError(f"axes[{name!r}] must be a sequence of values, not {axis!r}")
    values = [
        value.item()
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
        else value
        for value in axis
    ]
    for value in values:
        try:
            hash(value)
        except TypeError:
            raise ValueError(
                f"axes[{name!r}] is static, so its values must be hashable, such as numbers, text "
                f"or tuples, not {value!r}"
            ) from None
    return values


def _shapes(result: Any, leading: int) -> tuple[Any, list[tuple[int, ...]]]:
    """The structure of one point's result, and its leaves' shapes."""
    leaves, structure = jax.tree.flatten(result)
    return structure, [leaf.shape[leading:] for leaf in leaves]


def _grid(
    function: Callable[..., Any],
    axes: dict[str, jax.Array],
    shared: tuple[Any, ...],
    memory: int | str,
    mesh: Mesh | None,
) -> Any:
    """Sweep axes that are all traced. With none, there is one point."""
    budget = parse_bytes(memory)
    shape = tuple(len(axis) for axis in axes.values())
    points, devices = math.prod(shape), 1 if mesh is None else mesh.size
    # A program takes and gives only leaves, so that it can serve containers of other kinds too.
    inputs, structure = jax.tree.flatten((shared, list(axes.values())))

    def point(inputs: list[Any], number: jax.Array) -> Any:
        arguments, values = jax.tree.unflatten(structure, inputs)
        indexed = zip(axes, values, jnp.unravel_index(number, shape), strict=True)
        try:
            return function(*arguments, **{name: axis[index] for name, axis, index in indexed})
        except Exception as error:
            if axes and ABOUT_TRACING.search(str(error)):
                error.add_note(
                    f"sweep traces the axes {list(axes)}. If the function needs one of them as a "
                    "plain Python value, such as a size or a condition, name it in static=."
                )
            raise

    def lower(each: int) -> jax.stages.Lowered:
        # With unused inputs dropped, programs that read different ones could have the same text.
        chunk = jax.jit(lambda *given: sharding.map_batch(point, mesh, *given), keep_unused=True)
        return chunk.lower(inputs, np.zeros(each * devices, np.int32))

    each = -(-points // devices)
    whole = lower(each)

    def compile_within_budget(each: int) -> tuple[jax.stages.Compiled, int]:
        program = whole.compile()
        while (needed := _bytes_needed(program)) > budget:
            if each == 1:
                raise MemoryError(
                    f"one point needs {format_bytes(needed)}, more than memory={memory!r}"
                )
            each = max(1, int(0.9 * each * budget / needed))
            program = lower(each).compile()
        return program, each * devices

    key = _programs.fingerprint(whole, inputs)
    program, length = _programs.reuse(
        key and (key, mesh, budget, points), lambda: compile_within_budget(each)
    )
    numbers = np.minimum(np.arange(-(-points // length) * length, dtype=np.int32), points - 1)
    parts = [
        sharding.to_host(jax.tree.leaves(program(inputs, part)))
        for part in numbers.reshape(-1, length)
    ]
    leaves = [
        np.concatenate(pieces)[:points].reshape((*shape, *pieces[0].shape[1:]))
        for pieces in zip(*parts, strict=True)
    ]
    return jax.tree.unflatten(whole.out_tree, leaves)


def _bytes_needed(program: jax.stages.Compiled) -> int:
    usage: Any = program.memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes
