"""Run any number of learners from Python, with one compiled program.

A *lane* is one learner's state, packed into bytes. Bytes never change, so new users can share the
lane that they start from, and a refused call cannot spoil one.

A call of a program costs more than a small step does. So one array goes in, one comes out, and each
call takes several lanes.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.hosting import check_not_forked, without_mesh
from jaxcl._core.loops import put, take
from jaxcl._core.packing import WORD, Packer

T = TypeVar("T")
Lane = bytes

CALLS_AT_ONCE = 16  # They run while Python prepares the later ones, and reads the earlier ones.
MOST_WORDS = 2**17  # A call copies the room for all its lanes, however few of them are in use.


class LaneProgram:
    """A function of one lane, compiled to take several.

    The lanes of a call run under `vmap`, so that they share the cost of launching each operation.
    Inside a `fused` kernel there is no such cost, so there they run in turn, and only those in use.

    Args:
        function: It takes a lane's tree, and returns words.
        packer: Packs that tree.
        most: The most lanes in one call.
        kernel: If the function can be a kernel, the length of its longest vector.
    """

    def __init__(self, function: Callable, packer: Packer, most: int, kernel: int = 0) -> None:
        self._room = room = min(max(MOST_WORDS // packer.words, 1), most)

        def every_lane(words: Array) -> Array:
            lanes, count = words[:-1].reshape(room, -1), words[-1]
            one_lane = jax.jit(lambda lane: function(packer.unpack([lane])))
            if not kernel:
                return jax.vmap(one_lane)(lanes)

            def turn(at: Array, done: Array) -> Array:
                return put(done, at, one_lane(take(lanes, at)))

            blank = jnp.zeros((room, jax.eval_shape(one_lane, lanes[0]).size), WORD)
            return lax.fori_loop(0, count, turn, blank)

        whole = functools.partial(fused, every_lane, kernel) if kernel else every_lane
        self._compiled = _jit_on_cpu(whole)

    def groups(self, lanes: Sequence[T]) -> list[Sequence[T]]:
        """Cut any number of lanes into groups that are small enough to `start` together."""
        size = CALLS_AT_ONCE * self._room
        return [lanes[first : first + size] for first in range(0, len(lanes), size)]

    def start(self, lanes: list[tuple[Any, ...]]) -> Iterator[np.ndarray]:
        """Begin to run some lanes, and return an iterator over the calls' results (lanes, words).

        Each lane is given as the bytes or arrays that together make its packed tree.
        """
        check_not_forked()
        running = []
        with without_mesh():
            for first in range(0, len(lanes), self._room):
                some = lanes[first : first + self._room]
                filled = some + some[-1:] * (self._room - len(some))  # Copies fill the room.
                words = itertools.chain(*filled, [struct.pack("i", len(some))])
                running.append((self._compiled(np.frombuffer(b"".join(words), WORD)), len(some)))
        return (np.asarray(words)[:count] for words, count in running)


def _jit_on_cpu(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a small program with many branches, to which an accelerator only adds latency."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # `JAX_PLATFORMS` leaves out the CPU.
        device = jax.local_devices()[0]
    on_device = jax.sharding.make_single_device_sharding(device)
    return jax.jit(function, in_shardings=on_device, out_shardings=on_device)
