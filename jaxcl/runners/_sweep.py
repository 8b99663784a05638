"""Evaluate a function at every point of a grid.

A *traced* axis is an array, and one program serves all its values. A *static* axis has plain Python
values, and each combination of those gets its own program. The points of one program are run in
chunks that fit in memory.
"""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcl import sharding
from jaxcl._core.checks import format_bytes, require
from jaxcl._core.meshes import on_host
from jaxcl._host.limits import parse_bytes

PROGRAMS_KEPT = 64  # Each holds its machine code and its constants.
# JAX and jaxcl refuse a traced value with many types of exception, but all use one of these words.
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
        function: It is called as `function(*shared, name=value, ...)`, under `jit` and `vmap`.
        axes: For each argument's name, its values along a first axis.
        *shared: Arrays or containers that every point needs. These compile faster than values that
            the function closes over.
        static: The names of the axes whose values are passed as plain Python values, which must be
            hashable. An axis that holds text or `None` is static without being named.
        memory: The most that one device may use for a chunk of points, as the compiler reckons it:
            a number of bytes, or text such as the default, `"1GiB"`.
        mesh: Devices to share each chunk among, from `sharding.mesh`. By default one is used.

    Returns:
        The function's results as NumPy arrays, with one leading axis for each of `axes`, in their
        order. The results must have the same shapes for all static values.

    Raises:
        MemoryError: If a single point needs more than `memory`.

    Example:
        >>> sweep(lambda base, power: base**power, {"base": [2, 3], "power": [1, 2, 3]}).tolist()
        [[2, 4, 8], [3, 9, 27]]

        Here `window` is the length of a slice, so it must be static, and `method` is text:

        >>> def latest(rows, method, window, scale):
        ...     return scale * getattr(jnp, method)(rows[-window:])
        >>> axes = {"method": ["min", "sum"], "window": [1, 3], "scale": [1, 10]}
        >>> sweep(latest, axes, jnp.arange(5), static="window").tolist()
        [[[4, 40], [2, 20]], [[4, 40], [9, 90]]]
    """
    require(axes, "axes must name at least one argument")
    named = [static] if isinstance(static, str) else list(static)
    for name in named:
        require(name in axes, f"static names {name!r}, which is not among the axes {list(axes)}")
    fixed = {x: _static_values(x, axes[x]) for x in axes if x in named or _is_static(axes[x])}
    traced = {name: _traced_values(name, axes[name]) for name in axes if name not in fixed}
    sizes = {name: len(x) if np.iterable(x) else 0 for name, x in (fixed | traced).items()}
    for name, size in sizes.items():
        require(size, f"axes[{name!r}] must hold at least one value along a first axis")

    # A program takes only arrays, so that it can serve other kinds of container too.
    inputs, structure = jax.tree.flatten((shared, list(traced.values())))
    shape = tuple(sizes[name] for name in traced)

    def point(setting: dict[str, Any], inputs: list[Any], number: jax.Array) -> Any:
        arguments, values = jax.tree.unflatten(structure, inputs)
        indexed = zip(traced, values, jnp.unravel_index(number, shape), strict=True)
        try:
            return function(*arguments, **setting, **{name: x[at] for name, x, at in indexed})
        except Exception as error:
            if traced and ABOUT_TRACING.search(str(error)):
                error.add_note(
                    f"sweep traces the axes {list(traced)}. If the function needs one of them as a "
                    "plain Python value, such as a size or a condition, name it in static=."
                )
            raise

    settings = [dict(zip(fixed, x, strict=True)) for x in itertools.product(*fixed.values())]
    results = []
    for setting in settings:
        at_setting = functools.partial(point, setting)
        results.append(_in_chunks(at_setting, inputs, math.prod(shape), memory, mesh))
        first, last = (jax.tree.map(lambda leaf: leaf.shape[1:], results[at]) for at in (0, -1))
        if jax.tree.flatten(first) != jax.tree.flatten(last):
            raise ValueError(
                f"the results must have the same shapes for all static values, not {first} for "
                f"{settings[0]} and {last} for {setting}. Pad or summarise them."
            )

    def join(*leaves: np.ndarray) -> np.ndarray:
        grid = np.reshape(leaves, (*sizes.values(), *leaves[0].shape[1:]))
        return np.moveaxis(grid, [list(sizes).index(name) for name in axes], range(len(axes)))

    return jax.tree.map(join, *results)


def _is_static(axis: Any) -> bool:
    """Return whether an axis holds text or None, which cannot be traced."""
    # An iterator is no collection, and looking through it would use it up.
    is_list = isinstance(axis, Collection) and getattr(axis, "ndim", 1) == 1
    may_hold_text = is_list and not isinstance(axis, jax.Array)
    return may_hold_text and any(isinstance(value, str | None) for value in axis)


def _traced_values(name: str, axis: Any) -> jax.Array:
    try:
        return jnp.asarray(axis)
    except (TypeError, ValueError) as error:
        error.add_note(f"If axes[{name!r}] is no array of numbers, name it in static=.")
        raise


def _static_values(name: str, axis: Any) -> list[Hashable]:
    if not np.iterable(axis) or isinstance(axis, str | bytes | Set | Mapping):
        raise ValueError(f"axes[{name!r}] must be a sequence of values, not {axis!r}")
    arrays = np.generic | np.ndarray | jax.Array
    values = [x.item() if isinstance(x, arrays) and x.ndim == 0 else x for x in axis]
    try:
        hash(tuple(values))
    except TypeError as error:
        raise ValueError(
            f"axes[{name!r}] is static, so its values must be hashable, such as numbers, text or "
            f"tuples ({error})"
        ) from None
    return values


def _in_chunks(
    function: Callable, inputs: list[Any], count: int, memory: int | str, mesh: Mesh | None
) -> Any:
    """Evaluate `function(inputs, number)` for each number below `count`, and stack the results.

    Chunks are as long as `memory` allows on each device.
    """
    budget, devices = parse_bytes(memory), 1 if mesh is None else mesh.size

    def lower(each: int) -> jax.stages.Lowered:
        # With unused inputs dropped, programs that read different ones could have the same text.
        chunk = jax.jit(lambda *given: sharding.map_batch(function, mesh, *given), keep_unused=True)
        return chunk.lower(inputs, np.zeros(each * devices, np.int32))

    each = -(-count // devices)  # numbers for each device
    whole = lower(each)
    key = _fingerprint(whole, inputs)
    kept = [] if key is None else _kept_program(key, mesh, budget, count)
    while not kept:
        program = (whole if each * devices >= count else lower(each)).compile()
        usage: Any = program.memory_analysis()
        if (needed := usage.temp_size_in_bytes + usage.output_size_in_bytes) <= budget:
            kept[:] = program, each * devices
        elif each == 1:
            raise MemoryError(f"one point needs {format_bytes(needed)}, more than {memory=}")
        else:
            each = max(1, int(0.9 * each * budget / needed))
    program, length = kept

    # Every chunk has the same length, so the last is filled by repeating the last number.
    numbers = np.pad(np.arange(count, dtype=np.int32), (0, -count % length), "edge")
    # A kept program may have been made for another kind of container, so only its arrays are used.
    chunks = (jax.tree.leaves(program(inputs, own)) for own in numbers.reshape(-1, length))
    by_leaf = zip(*map(sharding.to_host, chunks), strict=True)
    return jax.tree.unflatten(whole.out_tree, [np.concatenate(each)[:count] for each in by_leaf])


@functools.lru_cache(PROGRAMS_KEPT)
def _kept_program(*key: Hashable) -> list[Any]:
    """Return the list in which this key's program and chunk length are kept. It starts empty."""
    return []


def _fingerprint(lowered: jax.stages.Lowered, inputs: list[Any]) -> Hashable | None:
    """Return a key that is equal only for programs that can replace each other, or else None.

    `jax.jit` keeps programs by their Python function. So it misses a change to a variable that the
    function reads, and it compiles again for every new lambda. A key made from the program's text
    has neither fault.
    """
    text = lowered.as_text()
    # The text holds the constants. It does not hold a callback's Python function, or an array that
    # JAX passes as a hidden argument, such as a reference that the function closes over.
    signature = text.partition("func.func public @main(")[2].partition("\n")[0]
    arguments = jax.tree.leaves(lowered.args_info)
    calls_back = re.search(r"@\w*callback|is_host_transfer", text)
    if calls_back or signature.count("%arg") != len(arguments):
        return None
    # Nor does it name the devices, or tell random keys from their bits.
    types = tuple(str(leaf.dtype) for leaf in [*arguments, *jax.tree.leaves(lowered.out_info)])
    places = tuple(leaf.sharding if getattr(leaf, "committed", False) else None for leaf in inputs)
    defaults = jax.config.values["jax_default_device"], jax.sharding.get_mesh()
    return hashlib.sha256(text.encode()).digest(), types, places, defaults
