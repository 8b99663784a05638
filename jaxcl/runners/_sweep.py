"""Evaluate a function at every point of a grid.

A *traced* axis is an array, and one program serves all its values. A *static* axis has plain Python
values, and each combination of those gets its own program. The points of one program are run in
blocks that fit in memory.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcl._core.checks import require
from jaxcl._core.meshes import on_host
from jaxcl.runners._blocks import in_blocks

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

    As under nested `vmap`, work that depends on only some of the traced axes is shared among the
    others, in whatever order they come. A grid that does not fit in `memory` is cut into blocks,
    along the axes that repeat the least work by the compiler's reckoning.

    Every call traces the function, so it sees the present value of any variable that it reads.
    It compiles only if the program is not among the last 64 used. New values of the traced axes
    or of `shared` need no new program, as long as their shapes and dtypes stay the same. A function
    that calls back to Python, as `jax.debug.print` does, may be compiled every time.

    Args:
        function: It is called as `function(*shared, name=value, ...)`, under `jit` and `vmap`.
        axes: For each argument's name, its values along a first axis.
        *shared: Arrays or containers that every point needs. These compile faster than values that
            the function closes over.
        static: The names of the axes whose values are passed as plain Python values, which must be
            hashable. An axis that holds text or `None` is static without being named.
        memory: The most that one device may use for a block of points, as the compiler reckons it:
            a number of bytes, or text such as the default, `"1GiB"`.
        mesh: Devices to share the blocks among, from `sharding.mesh`. By default one is used.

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

    def point(setting: dict[str, Any], inputs: list[Any], *position: jax.Array) -> Any:
        arguments, values = jax.tree.unflatten(structure, inputs)
        indexed = zip(traced, values, position, strict=True)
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
        results.append(in_blocks(at_setting, inputs, shape, memory, mesh))
        first, last = (jax.tree.map(lambda x: x.shape[len(shape) :], results[at]) for at in (0, -1))
        if jax.tree.flatten(first) != jax.tree.flatten(last):
            raise ValueError(
                f"the results must have the same shapes for all static values, not {first} for "
                f"{settings[0]} and {last} for {setting}. Pad or summarise them."
            )

    def join(*leaves: np.ndarray) -> np.ndarray:
        grid = np.reshape(leaves, (*sizes.values(), *leaves[0].shape[len(shape) :]))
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
