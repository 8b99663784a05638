"""How a small iterative program runs for a batch: in turn on a CPU, in lock-step elsewhere.

On a CPU, XLA normally launches every operation of a loop separately, which costs several times
more than a pivot's arithmetic, and `vmap` makes every item wait for the slowest. `one_at_a_time`
asks XLA to compile the whole program into one function, with real branches and its data in cache.
Code inside must keep to what that emitter knows: slices, gathers, matrix-vector products and
reductions of vectors. It has no general scatter, sort or matrix-matrix product, and of
whole-matrix reductions only `argmin` and `argmax`. An XLA that ignores the request is only slower,
and `JAXCL_FUSE=0` in the environment withdraws it.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata

from jaxcl._core import select, varying_like

T = TypeVar("T")

# Longer vectors are reduced by library calls, which a single function cannot hold. At such sizes
# launching operations one by one costs little.
LONGEST_FUSED_VECTOR = 2048
# An accelerator waits for the host at each test of a loop, so it tests once in this many turns.
TURNS_BETWEEN_TESTS = 4


def one_at_a_time(program: Callable[..., T], size: int, *arguments: Any) -> T:
    """Run `program(*arguments, lockstep=...)` so that `vmap` over it suits the platform.

    `size` is the length of its longest vector.
    """

    @jax.jit
    def witnessed(*arguments: Any) -> tuple[T, Array]:
        # XLA aborts if such a function ignores an argument, so one result reads them all.
        corners = [leaf.ravel()[:1].astype(jnp.float32) for leaf in jax.tree.leaves(arguments)]
        return program(*arguments, lockstep=False), jnp.concatenate(corners)

    @sequential_vmap
    def in_turn(*arguments: Any) -> T:
        empty = any(leaf.size == 0 for leaf in jax.tree.leaves(arguments))
        if empty or size > LONGEST_FUSED_VECTOR or os.environ.get("JAXCL_FUSE") == "0":
            return program(*arguments, lockstep=False)
        result, witness = witnessed(*arguments)
        witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier((result, witness))[0]

    def in_lockstep(*arguments: Any) -> T:
        return program(*arguments, lockstep=True)

    arguments = varying_like(arguments, arguments)
    return lax.platform_dependent(*arguments, cpu=in_turn, default=in_lockstep)


def repeat(
    turn: Callable[[T], T],
    carry: T,
    unfinished: Callable[[T], Array],
    *,
    lockstep: bool = False,
    at_most: int | None = None,
) -> T:
    """Apply `turn` while `unfinished`, which is known to end within `at_most` turns if given."""
    carry = varying_like(carry, carry)
    if not lockstep:
        return lax.while_loop(unfinished, turn, carry)

    def block(carry: T) -> T:
        turns = TURNS_BETWEEN_TESTS if at_most is None else at_most
        return lax.fori_loop(0, turns, lambda _, c: select(unfinished(c), turn(c), c), carry)

    return lax.while_loop(unfinished, block, carry) if at_most is None else block(carry)


def when(condition: Array, action: Callable[[T], T], carry: T, *, lockstep: bool = False) -> T:
    """Apply `action` if `condition` holds; with `lockstep`, always, under a mask.

    Unlike `lax.cond`, this updates in place, and under `vmap` skips work that no item needs.
    """
    if lockstep:
        return select(condition, action(carry), carry)

    def once(pair: tuple[Array, T]) -> tuple[Array, T]:
        return varying_like((jnp.zeros((), bool), action(pair[1])), pair)

    return repeat(once, (condition, carry), lambda pair: pair[0])[1]


def take(array: Array, index: Array, axis: int = 0) -> Array:
    """Read one position along an axis."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def put(array: Array, index: Array, values: Any, axis: int = 0) -> Array:
    """Overwrite one position along an axis, without a scatter."""
    values = jnp.asarray(values, array.dtype)
    return lax.dynamic_update_index_in_dim(array, values, index, axis, allow_negative_indices=False)


def gather(vector: Array, indices: Array) -> Array:
    """Read many positions of a vector; those out of range read its nearest end."""
    return jnp.take(vector, indices, mode="clip")


def ordinal(values: Array) -> Array:
    """Integers in the order of these non-negative floats. Their reductions vectorise."""
    return lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")


def first(mask: Array) -> Array:
    """The first true position, or the last position if there is none."""
    return jnp.where(mask, lax.iota(jnp.int32, mask.size), mask.size - 1).min()


def smallest(values: Array) -> Array:
    """`argmin` of non-negative floats, three times as fast."""
    keys = ordinal(values)
    return first(keys == keys.min())


def largest(values: Array) -> Array:
    """`argmax` of non-negative floats, three times as fast."""
    keys = ordinal(values)
    return first(keys == keys.max())


def minima(matrix: Array, axis: int) -> Array:
    """`min` along an axis, by way of `argmin`, which a single function can hold."""
    where = jnp.argmin(matrix, axis, keepdims=True)
    return jnp.take_along_axis(matrix, where, axis, mode="clip").squeeze(axis)
