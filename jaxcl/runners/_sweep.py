"""A grid of experiments in one call, in chunks that fit a memory budget."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl import sharding
from jaxcl.runners._memory import format_bytes, parse_bytes


def sweep(
    function: Callable[..., Any],
    axes: Mapping[str, ArrayLike],
    *shared: Any,
    memory: int | str = "1GiB",
    mesh: Mesh | None = None,
) -> Any:
    """Evaluate a pure JAX function at every combination of its arguments' values.

    Args:
        function: Called as `function(*shared, name=value, ...)` under `jit` and `vmap`.
        axes: For each argument's name, its values along a first axis.
        *shared: Arrays or containers that every point needs. These compile faster than closures.
        memory: The most that one device may use for a chunk, by the compiler's own account.
        mesh: Devices to share each chunk among.

    Returns:
        The function's results as NumPy arrays, with one leading axis for each of `axes`.

    >>> sweep(lambda base, power: base**power, {"base": [2, 3], "power": [1, 2, 3]}).tolist()
    [[2, 4, 8], [3, 9, 27]]
    """
    budget = parse_bytes(memory)
    values = {name: jnp.asarray(axis) for name, axis in axes.items()}
    if not values:
        raise ValueError("axes must name at least one argument")
    for name, axis in values.items():
        if axis.ndim == 0 or len(axis) == 0:
            raise ValueError(f"axes[{name!r}] must hold at least one value along a first axis")
    shape = tuple(len(axis) for axis in values.values())
    points, devices = math.prod(shape), 1 if mesh is None else mesh.size

    def point(given: tuple[Any, dict[str, jax.Array]], number: jax.Array) -> Any:
        indices = zip(axes, jnp.unravel_index(number, shape), strict=True)
        return function(*given[0], **{name: given[1][name][index] for name, index in indices})

    chunk = jax.jit(lambda given, numbers: sharding.map_batch(point, mesh, given, numbers))
    each = -(-points // devices)
    while True:
        program = chunk.lower((shared, values), np.zeros(each * devices, np.int32)).compile()
        usage: Any = program.memory_analysis()
        needed = usage.temp_size_in_bytes + usage.output_size_in_bytes
        if needed <= budget:
            break
        if each == 1:
            raise MemoryError(
                f"one point needs {format_bytes(needed)}, more than memory={memory!r}"
            )
        each = max(1, int(0.9 * each * budget / needed))

    length = each * devices
    numbers = np.minimum(np.arange(-(-points // length) * length, dtype=np.int32), points - 1)
    parts = [
        sharding.to_host(program((shared, values), part)) for part in numbers.reshape(-1, length)
    ]
    return jax.tree.map(
        lambda *leaves: np.concatenate(leaves)[:points].reshape(*shape, *leaves[0].shape[1:]),
        *parts,
    )
