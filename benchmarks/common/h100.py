"""Compile for an H100 that is not there, and count what the compiled program would do.

This needs `jax[cuda12]` installed, and no GPU.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass

import jax
from jax.experimental import topologies

DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
TARGET = (
    "gpu_device_info { " + " ".join(f"{name}: {value}" for name, value in DEVICE.items()) + " } "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "runtime_version { major: 12 minor: 8 } dnn_version_info { major: 9 minor: 7 }"
)

# These only name or regroup buffers. Every other operation but a loop launches a kernel.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")


def compile_text(function, *arguments):
    """The optimised program for arguments of these shapes and types."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    placed = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    return jax.jit(function).lower(*placed).compile().as_text()


@dataclass
class Loop:
    """One turn of a loop, or a whole program."""

    own: Counter  # its `kernels` and their `bytes`, without those of the loops inside it
    inside: list["Loop"]  # in the order in which they run
    turns: int | None = 1  # None if the host is asked before each

    def cost(self, *expected):
        """One turn's kernels, bytes and waits.

        `expected` are the turns of loops of unknown length, from the outside in; then none.
        """
        total = Counter(self.own)
        for loop in self.inside:
            is_open = loop.turns is None
            turns, *rest = (*expected, 0) if is_open else (loop.turns, *expected)
            total.update({name: turns * count for name, count in loop.cost(*rest).items()})
            total["waits"] += (turns + 1) * is_open
        return total


def _bytes(shape):
    return sum(
        max(int(bits or 8), 8) // 8 * math.prod(int(n) for n in axes.split(",") if n)
        for bits, axes in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    )


def loops(text):
    """A compiled program as its nest of loops. A kernel's bytes are its operands' and results'."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def read(*names, turns=1):
        loop = Loop(Counter(), [], turns)
        lines = [INSTRUCTION.match(line) for name in names for line in bodies[name].splitlines()]
        sizes = {line[1]: _bytes(line[2]) for line in lines}
        for name, _, operation, operands, rest in (line.groups() for line in lines):
            if operation == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                condition, body = re.search(r"condition=(\S+), body=([^\s,]+)", rest).groups()
                parts = [body] if known else [body, condition]
                loop.inside.append(read(*parts, turns=known and int(known[1])))
            elif operation in ("call", "conditional"):
                raise NotImplementedError(f"{name} is a {operation}, which is not counted")
            elif operation not in FREE:
                loop.own["kernels"] += 1
                loop.own["bytes"] += sum(map(sizes.get, [name, *re.findall(r"%[^\s,]+", operands)]))
        return loop

    return read(re.search(r"^ENTRY (%\S+)", text, re.M)[1])
