"""Evaluate a function of a number for 0, 1, 2, ..., in chunks that share one compiled program."""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcl import sharding
from jaxcl._core.checks import format_bytes
from jaxcl._host.limits import parse_bytes
from jaxcl._host.terminal import progress

PROGRAMS_KEPT = 64  # Each holds its machine code and its constants.


def in_chunks(run: Callable, count: int, length: int, label: str | None = None) -> Any:
    """Call `run(numbers)` on chunks of the numbers below `count`, and join its NumPy results.

    Every chunk has the same `length`, so the last may go past `count`. With a `label`, a terminal
    shows a progress bar.
    """
    chunks = np.arange(-(-count // length) * length, dtype=np.int32).reshape(-1, length)
    with progress(label is not None) as bar:
        parts = [run(numbers) for numbers in bar.track(chunks, description=label or "")]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def within_budget(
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

    def run(numbers: np.ndarray) -> list[np.ndarray]:
        # A kept program may have been made for another kind of container with the same arrays.
        return sharding.to_host(jax.tree.leaves(program(inputs, np.minimum(numbers, count - 1))))

    return jax.tree.unflatten(whole.out_tree, in_chunks(run, count, length))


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
