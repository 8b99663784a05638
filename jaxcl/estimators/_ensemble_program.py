"""The compiled program that teaches a few lanes. Bytes go in and bytes come out.

A call costs more than a lane's pivots, and more for each array and each reduction that it has. So
there is one array each way, and the whole program is one kernel.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.forks import check_not_forked
from jaxcl._core.loops import put, take, total
from jaxcl.ensemble import records
from jaxcl.estimators._ensemble_recipe import Recipe

MOST_LANES = 6
MOST_BYTES = 2**18  # A call copies the room for all its lanes, however few it teaches.


class Program:
    """For each lane it reads a record, the record that it started from, a window and maybe a row.

    It writes the record, a byte that says if the window is whole numbers, and the window as int8
    and as floats. With no row, a lane is solved again.
    """

    def __init__(self, recipe: Recipe, teach: bool) -> None:
        numbers, structure = jax.tree.flatten(recipe.learner())
        fields: list[Any] = [("record", recipe.fields), ("start", recipe.fields)]
        fields += [("window", "<f4", (recipe.window, recipe.experts))]
        fields += [("row", "<f4", (recipe.width,))] * teach
        layout = np.dtype(fields)
        self._room = min(max(MOST_BYTES // layout.itemsize, 1), MOST_LANES)
        self._numbers, self._blank = np.array(numbers, "<f4").tobytes(), bytes(layout.itemsize)
        self._call = _compiled(layout, structure, self._room)

    def __call__(self, lanes: Iterator[bytes]) -> Iterator[np.ndarray]:
        """Each lane's bytes, as a view not to be kept. It works one call ahead of the reader."""

        def results(count: int, running: Array | None) -> Iterator[np.ndarray]:
            while count:
                ahead = self._start(lanes)
                yield from np.asarray(running)[:count]
                count, running = ahead

        return results(*self._start(lanes))

    def _start(self, lanes: Iterator[bytes]) -> tuple[int, Array | None]:
        if not (some := list(itertools.islice(lanes, self._room))):
            return 0, None
        check_not_forked()
        unused = [self._blank] * (self._room - len(some))
        given = b"".join([*some, *unused, self._numbers, bytes([len(some)])])
        return len(some), self._call(np.frombuffer(given, np.uint8))


program = functools.lru_cache(16)(Program)


@functools.lru_cache(16)
def _compiled(layout: np.dtype, structure: Any, room: int) -> Callable[[np.ndarray], Array]:
    """Recipes that differ only in their numbers share it."""
    record = layout["record"]
    names, written = record.names or (), record.itemsize + 1 + 5 * math.prod(layout["window"].shape)

    def one_lane(learner: Any, data: Array) -> Array:
        given = _unpacked(data, layout)
        start = given["start"]
        # Once a signed learner has begun, only its members on the simplex still read the prior.
        prior = jnp.pad(start["averages"][0], (0, 1)) if "surprise" in start else start["weights"]
        known = learner, given["record"] | {"window": given["window"]}, prior
        after = records.taught(*known, given["row"]) if "row" in given else records.solved(*known)
        window = after["window"].ravel()
        is_hard = total(jnp.abs(window - jnp.trunc(window))) == 0
        results = *(after[name] for name in names), is_hard, window.astype(np.int8), window
        return jnp.concatenate([each.ravel().view(np.uint8) for each in results])

    def every_lane(data: Array) -> Array:
        lanes, numbers, count = jnp.split(data, [room * layout.itemsize, data.size - 1])
        numbers = _unpacked(numbers, np.dtype(("<f4", (structure.num_leaves,))))
        learner, lanes = jax.tree.unflatten(structure, numbers), lanes.reshape(room, -1)

        def turn(index: Array, done: Array) -> Array:
            return put(done, index, one_lane(learner, take(lanes, index)))

        return lax.fori_loop(0, count[0].astype(int), turn, jnp.zeros((room, written), np.uint8))

    # A small program with many branches: an accelerator would only add latency.
    cpu = jax.sharding.make_single_device_sharding(_host_device())
    longest = max(math.prod(record[name].shape) for name in names)
    whole = functools.partial(fused, every_lane, longest)
    return jax.jit(whole, in_shardings=cpu, out_shardings=cpu)


def _host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # `JAX_PLATFORMS` leaves the CPU out.
        return jax.local_devices()[0]


def _unpacked(data: Array, kind: np.dtype) -> Any:
    """Bytes as an array of this type or, for a structured type, as a dict of them."""
    if kind.fields:
        places: Any = kind.fields.items()
        return {name: _unpacked(data[at:][: own.itemsize], own) for name, (own, at) in places}
    if kind.base.itemsize > 1:  # XLA's own cast would be a reduction.
        shifted = [data[byte::4].astype(np.uint32) << 8 * byte for byte in range(4)]
        data = functools.reduce(jnp.bitwise_or, shifted)
    return data.view(kind.base).reshape(kind.shape)
