"""Run a function over a grid in *blocks*: smaller grids that fit in memory.

A block runs under one `vmap` for each axis, so work that depends on only some of the axes is done
once for each of their values. Cutting an axis repeats the work that does not depend on it.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcl import sharding
from jaxcl._core.checks import format_bytes
from jaxcl._core.hosting import one_blas_thread
from jaxcl._host.limits import parse_bytes
from jaxcl.runners._fingerprint import fingerprint

PROGRAMS_KEPT = 64  # Each holds its machine code and its constants.

Shape = tuple[int, ...]


def in_blocks(
    function: Callable, inputs: list[Any], grid: Shape, memory: int | str, mesh: Mesh | None
) -> Any:
    """Evaluate `function(inputs, *position)` all over a grid. Each device takes a block in turn."""
    budget, devices = parse_bytes(memory), 1 if mesh is None else mesh.size

    @functools.cache
    def trace(block: Shape) -> Any:
        run = functools.partial(_run_block, function, grid, block)
        program = jax.jit(lambda *given: sharding.map_batch(run, mesh, *given))
        return program.trace(inputs, np.zeros(devices, np.int32))

    @functools.cache
    def cost(block: Shape) -> float:
        lowered = trace(block).lower()  # An accelerator reckons only what it has compiled.
        reckoned = lowered.cost_analysis() or lowered.compile().cost_analysis()
        return 1 + sum(max(reckoned.get(each, 0), 0) for each in ("flops", "bytes accessed"))

    places = tuple(leaf.sharding if getattr(leaf, "committed", False) else None for leaf in inputs)
    key = fingerprint(trace(grid).jaxpr), places, repr(jax.config.values)
    kept = _kept_program(key, grid, mesh, budget)
    block = grid if kept else _cut(grid, cost, devices=devices)
    while not kept:
        program = trace(block).lower().compile()
        usage = program.memory_analysis()
        if (needed := usage.temp_size_in_bytes + usage.output_size_in_bytes) <= budget:
            kept[:] = program, block
        elif math.prod(block) == 1:
            raise MemoryError(f"one point needs {format_bytes(needed)}, more than {memory=}")
        else:
            block = _cut(block, cost, most_points=0.9 * math.prod(block) * budget / needed)
    program, block = kept

    @one_blas_thread  # On a CPU, XLA calls SciPy's LAPACK.
    def run(numbers: np.ndarray) -> list[np.ndarray]:
        # The program may have been made for another kind of container, so only its arrays are used.
        return sharding.to_host(jax.tree.leaves(program(inputs, numbers)))

    def join(*turns: np.ndarray) -> np.ndarray:
        blocks, at = np.concatenate(turns)[:count], np.indices(grid, sparse=True)
        blocks = blocks.reshape(counts + blocks.shape[1:])
        return blocks[*map(np.floor_divide, at, block), *map(np.mod, at, block)]

    counts = _counts(grid, block)
    count = math.prod(counts)  # Devices that have no block in the last turn repeat the last block.
    numbers = np.pad(np.arange(count, dtype=np.int32), (0, -count % devices), "edge")
    leaves = map(join, *map(run, numbers.reshape(-1, devices)))
    return jax.tree.unflatten(jax.tree.structure(trace(grid).out_info), leaves)


def _counts(grid: Shape, block: Shape) -> Shape:
    return tuple(-(-size // length) for size, length in zip(grid, block, strict=True))


def _run_block(function: Callable, grid: Shape, block: Shape, inputs: Any, number: Any) -> Any:
    """Evaluate the block that has this number. Past the grid's edge it repeats the last value."""
    positions = []
    for axis, place in enumerate(jnp.unravel_index(number, _counts(grid, block))):
        along = place * block[axis] + jnp.arange(block[axis])
        positions.append(jnp.minimum(along, grid[axis] - 1))
    for axis in reversed(range(len(grid))):
        function = jax.vmap(function, [None, *(0 if x == axis else None for x in range(len(grid)))])
    return function(inputs, *positions)


def _cut(
    block: Shape, cost: Callable[[Shape], float], devices: int = 1, most_points: float = math.inf
) -> Shape:
    """Cut a block into one for each device, or until it has few enough points.

    Each cut is along the axis that repeats the least work.
    """

    def estimate(smaller: Shape) -> float:
        """Guess a smaller block's share of the cost, since each call of `cost` lowers a program."""
        share = 1.0
        for axis in np.flatnonzero(np.less(smaller, block)):
            thin = cost((*block[:axis], 1, *block[axis + 1 :])) / cost(block)
            share *= np.interp(smaller[axis], [1, block[axis]], [min(thin, 1), 1])
        # Devices work side by side, so then one block's cost counts. Otherwise a point's does.
        return share if devices > 1 else share / math.prod(smaller)

    cut = block
    while math.prod(cut) > 1 and (devices > 1 or math.prod(cut) > most_points):
        parts = next((x for x in range(2, devices + 1) if devices % x == 0), 2)
        options = [(*cut[:at], -(-n // parts), *cut[at + 1 :]) for at, n in enumerate(cut) if n > 1]
        cut = min(options, key=estimate) if len(options) > 1 else options[0]
        devices = max(devices // parts, 1)
    return cut


@functools.lru_cache(PROGRAMS_KEPT)
def _kept_program(*key: Hashable) -> list[Any]:
    """Return the list in which this key's program and block are kept. It starts empty."""
    return []
