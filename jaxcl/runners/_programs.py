"""Compiled programs, kept by what they compute and not by the function that they came from.

`jax.jit` keeps programs by function, so it misses a change to a variable that the function reads,
and compiles again for each new lambda or partial. The lowered text has neither fault.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

T = TypeVar("T")

PROGRAMS_KEPT = 64  # Each holds its machine code and its constants.


def fingerprint(lowered: jax.stages.Lowered, inputs: Sequence[Any]) -> Hashable | None:
    """A key that is equal only for programs that can stand for each other; None if there is none.

    The program must have been lowered with `keep_unused=True`. `inputs` are the arguments that may
    be committed to a device.
    """
    text = lowered.as_text()
    # The text holds the constants. It does not hold a callback's Python function, or any array
    # that JAX passes as a hidden argument, such as a reference that the function closes over.
    signature = text.partition("func.func public @main(")[2].partition("\n")[0]
    arguments = jax.tree.leaves(lowered.args_info)
    if signature.count("%arg") != len(arguments) or re.search(
        r"@\w*callback|is_host_transfer", text
    ):
        return None
    # Nor does it name the devices, or tell random keys from their bits.
    types = tuple(str(leaf.dtype) for leaf in [*arguments, *jax.tree.leaves(lowered.out_info)])
    places = tuple(leaf.sharding if getattr(leaf, "committed", False) else None for leaf in inputs)
    defaults = jax.config.values["jax_default_device"], jax.sharding.get_mesh()
    return hashlib.sha256(text.encode()).digest(), types, places, defaults


def reuse(key: Hashable | None, build: Callable[[], T]) -> T:
    """What was built for this key, if it was among the latest. None never finds anything."""
    slot = [] if key is None else _slot(key)
    if not slot:
        slot.append(build())
    return slot[0]


@functools.lru_cache(PROGRAMS_KEPT)
def _slot(key: Hashable) -> list[Any]:
    return []
