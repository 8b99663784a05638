"""How one user's program runs for many users: in turn on a CPU, in lock-step elsewhere.

On a CPU, XLA normally launches every operation of a loop separately, which costs several times
more than a pivot's arithmetic. `for_each_user` asks it to compile a user's whole stream into one
function, with real branches and the tableau in cache. Code inside must keep to what that emitter
knows: slices, gathers, matrix-vector products and reductions of vectors. It has no scatter, sort
or matrix-matrix product, and of whole-matrix reductions only `argmin` and `argmax`.
"""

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


def for_each_user(program: Callable[..., T], size: int, *arguments: Any) -> T:
    """Run `program(*arguments, lockstep=...)` so that `vmap` over it suits the platform."""

    @sequential_vmap
    def in_turn(*arguments: Any) -> T:
        result = jax.jit(lambda *a: program(*a, lockstep=False))(*arguments)
        if size > LONGEST_FUSED_VECTOR:
            return result
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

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

    Unlike `lax.cond`, this updates in place, and under `vmap` skips work that no user needs.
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
