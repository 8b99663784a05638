"""Loops, branches and indexing for the programs of `_batching`.

With `lockstep` they are spelt for a batch on an accelerator: masks for branches, and as few
kernels as can be. Without it they are spelt for one item on a CPU.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.operations import matmul, varying_like

T = TypeVar("T")

# An accelerator waits for the host at each test of a loop, so it tests once in this many turns.
TURNS_BETWEEN_TESTS = 4
FOLD = 16


def repeat(
    turn: Callable[[T], T],
    carry: T,
    unfinished: Callable[[T], Array],
    *,
    lockstep: bool = False,
    at_most: int | None = None,
) -> T:
    """Apply `turn` while `unfinished`. In lock-step, `at_most` turns need no test on the host."""
    carry = varying_like(carry, carry)
    if not lockstep:
        return lax.while_loop(unfinished, turn, carry)

    def masked(_: Array, carry: T) -> T:
        return when(unfinished(carry), turn, carry, lockstep=True)

    if at_most is not None:
        return lax.fori_loop(0, at_most, masked, carry)
    return lax.while_loop(
        unfinished, lambda carry: lax.fori_loop(0, TURNS_BETWEEN_TESTS, masked, carry), carry
    )


def when(condition: Array, action: Callable[[T], T], carry: T, *, lockstep: bool = False) -> T:
    """Apply `action` if `condition` holds; with `lockstep`, always, under a mask.

    Unlike `lax.cond`, this updates in place, and under `vmap` skips work that no item needs.
    """
    if lockstep:
        return jax.tree.map(
            lambda new, old: old if new is old else jnp.where(condition, new, old),
            action(carry),
            carry,
        )

    def once(pair: tuple[Array, T]) -> tuple[Array, T]:
        return varying_like((jnp.zeros((), bool), action(pair[1])), pair)

    return repeat(once, (condition, carry), lambda pair: pair[0])[1]


def scan_in_pieces(
    function: Callable[[T, Any], tuple[T, Any]], carry: T, stream: Any, longest: int
) -> tuple[T, Any]:
    """As `lax.scan`, for a function of a piece of the stream, which is padded with zeros.

    A gradient keeps only each piece's first carry, and computes the rest again.
    """
    steps = len(jax.tree.leaves(stream)[0])
    count = -(-steps // longest)
    if count <= 1:
        return function(carry, stream)
    length = -(-steps // count)

    def cut(leaf: Array) -> Array:
        padding = [(0, count * length - steps)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding).reshape(count, length, *leaf.shape[1:])

    carry, pieces = varying_like(carry, carry, stream), jax.tree.map(cut, stream)
    carry, results = lax.scan(jax.checkpoint(function, prevent_cse=False), carry, pieces)
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:steps], results)


def take(array: Array, index: Array, axis: int = 0) -> Array:
    """Read one position along an axis. An index out of range reads the nearest end."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def put(array: Array, index: Array, values: Any, axis: int = 0, *, lockstep: bool = False) -> Array:
    """Overwrite one position along an axis, without a scatter."""
    values = jnp.asarray(values, array.dtype)
    if lockstep:
        here = lax.broadcasted_iota(jnp.int32, array.shape, axis) == index
        return jnp.where(here, jnp.expand_dims(values, axis), array)
    return lax.dynamic_update_index_in_dim(array, values, index, axis, allow_negative_indices=False)


def gather(vector: Array, indices: Array) -> Array:
    """Read many positions of a vector; those out of range read its nearest end."""
    return jnp.take(vector, indices, mode="clip")


def ordinal(values: Array) -> Array:
    """Integers in the order of these non-negative floats. Their reductions vectorise."""
    return lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")


def _folded(vector: Array, neutral: int) -> Array:
    """A vector as a matrix. XLA cuts a long axis into windows, which do not vectorise."""
    return jnp.pad(vector, (0, -vector.size % FOLD), constant_values=neutral).reshape(-1, FOLD)


def total(array: Array, *, lockstep: bool = False) -> Array:
    """The sum along the last axis. A CPU does it sooner as a product."""
    if lockstep:
        return array.sum(-1)
    if array.ndim == 1 and array.size > 2 * FOLD:
        folded = _folded(array, 0)
        array = matmul(jnp.ones_like(folded[:, 0]), folded)
    return matmul(array, jnp.ones(array.shape[-1], array.dtype))


def _least(integers: Array) -> Array:
    if integers.size <= 2 * FOLD:
        return integers.min()
    # The complements keep XLA from merging the two reductions into one loop over scalars.
    return ~(~_folded(integers, jnp.iinfo(integers.dtype).max).min(0)).max()


def first(mask: Array) -> Array:
    """The first true position, or the last position if there is none."""
    return _least(jnp.where(mask, lax.iota(jnp.int32, mask.size), mask.size - 1))


def smallest(values: Array, *, lockstep: bool = False) -> tuple[Array, Array]:
    """The `argmin` and `min` of non-negative floats.

    One reduction of pairs is one kernel, but on a CPU two plain ones are three times as fast.
    """
    keys = ordinal(values)
    if not lockstep:
        least = _least(keys)
        return first(keys == least), lax.bitcast_convert_type(least, values.dtype)

    def earlier(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    worst = jnp.array(jnp.iinfo(keys.dtype).max, keys.dtype), jnp.int32(keys.size)
    least, index = lax.reduce((keys, lax.iota(jnp.int32, keys.size)), worst, earlier, (0,))
    return index, lax.bitcast_convert_type(least, values.dtype)


def maximum(values: Array) -> Array:
    """The `max` of non-negative floats."""
    return lax.bitcast_convert_type(~_least(~ordinal(values)), values.dtype)


def nearly_largest(values: Array) -> tuple[Array, Array]:
    """The `argmax` and `max` of non-negative floats, but for their last few bits.

    The positions take those bits' place, so one reduction finds both.
    """
    keys, low = ordinal(values), (1 << (values.size - 1).bit_length()) - 1
    least = _least(~(keys | low) | lax.iota(keys.dtype, keys.size))
    return (least & low).astype(jnp.int32), lax.bitcast_convert_type(~(least | low), values.dtype)


def minima(matrix: Array, axis: int) -> Array:
    """`min` along an axis, by way of `argmin`, which a single function can hold."""
    where = jnp.argmin(matrix, axis, keepdims=True)
    return jnp.take_along_axis(matrix, where, axis, mode="clip").squeeze(axis)
