"""Loops, branches, indexing and reductions for the programs that `batching` runs.

A function that takes `lockstep` has two forms, which give the same result. Without `lockstep` it
is written for one item in one kernel on a CPU. With it, it is written for a batch on an
accelerator: masks replace branches, and as few kernels as possible are launched.

The reductions look odd because XLA's plain ones are either slow in a CPU's kernel or not allowed
there.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.operations import matmul, pad_to_multiple, select, varying_like

T = TypeVar("T")

# An accelerator waits for the host whenever a loop tests its condition, so it tests seldom.
ITERATIONS_PER_TEST = 4
# A long vector is reduced as a matrix of this width, whose rows a CPU handles with SIMD.
FOLD = 16


def repeat(
    body: Callable[[T], T], carry: T, unfinished: Callable[[T], Array], *, lockstep: bool = False
) -> T:
    """Apply `body` to `carry` while `unfinished(carry)` holds."""
    carry = varying_like(carry, carry)
    if not lockstep:
        return lax.while_loop(unfinished, body, carry)

    def masked(_: Array, carry: T) -> T:
        return when(unfinished(carry), body, carry, lockstep=True)

    several = functools.partial(lax.fori_loop, 0, ITERATIONS_PER_TEST, masked)
    return lax.while_loop(unfinished, several, carry)


def when(condition: Array, action: Callable[[T], T], carry: T, *, lockstep: bool = False) -> T:
    """Apply `action` to `carry` if `condition` holds.

    On a CPU this is a loop that runs once or not at all. Unlike `lax.cond`, that updates the carry
    in place, and under `vmap` it skips work that no item needs. In lock-step the action always
    runs, and a mask chooses the result.
    """

    def masked(new: Array, old: Array) -> Array:
        return old if new is old else jnp.where(condition, new, old)

    def once(pair: tuple[Array, T]) -> tuple[Array, T]:
        return varying_like((jnp.zeros((), bool), action(pair[1])), pair)

    if lockstep:
        return jax.tree.map(masked, action(carry), carry)
    return repeat(once, (condition, carry), lambda pair: pair[0])[1]


def scan_in_pieces(
    function: Callable[..., Any], carry: T, stream: Any, longest: int, mode: str = "constant"
) -> tuple[T, Any]:
    """Scan a stream in equal pieces of at most `longest` rows, padding the last one.

    `function(carry, piece)` returns the next carry and one result for each row of the piece. A
    gradient stores only the carry at the start of each piece, and computes the rest again.
    `mode` is `jnp.pad`'s: by default the padding is zeros.
    """
    steps = len(jax.tree.leaves(stream)[0])
    count = -(-steps // longest)
    if count <= 1:
        return function(carry, stream)
    padded = pad_to_multiple(stream, count, mode)
    pieces = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), padded)
    carry = varying_like(carry, carry, stream)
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


def put_if(condition: Array, index: Array, array: Array, values: Array, *, lockstep: bool) -> Array:
    """Overwrite one position along the last axis, if `condition` holds."""
    axis = array.ndim - 1
    if not lockstep:
        return put(array, index, jnp.where(condition, values, take(array, index, axis)), axis)
    index = jnp.where(condition, index, array.shape[axis])
    if axis:  # A matrix is scattered into, since a mask would move all of it through memory.
        return array.at[..., index].set(values, mode="drop")
    return put(array, index, values, lockstep=True)


def gather(vector: Array, indices: Array) -> Array:
    """Read many positions of a vector. An index out of range reads the nearest end."""
    return jnp.take(vector, indices, mode="clip")


def total(array: Array, *, lockstep: bool = False) -> Array:
    """Sum along the last axis. On a CPU that is faster as a product with ones."""
    if lockstep:
        return array.sum(-1)
    if array.ndim == 1 and array.size > 2 * FOLD:
        # XLA would cut a long axis into windows, which are slow.
        folded = jnp.pad(array, (0, -array.size % FOLD)).reshape(-1, FOLD)
        array = matmul(jnp.ones_like(folded[:, 0]), folded)
    return matmul(array, jnp.ones(array.shape[-1], array.dtype))


def smallest(values: Array) -> tuple[Array, Array]:
    """Return the `argmin` and the `min` of non-negative floats, ignoring their last few bits."""
    index = position(least(ranks(values)), values)
    return index, take(values, index)


def maximum(values: Array, *, lockstep: bool = False) -> Array:
    """Return the `max` of non-negative floats, along the first axis."""
    if lockstep:
        return values.max(0)
    keys = _as_integers(values)
    return lax.bitcast_convert_type(keys.max(0) if keys.ndim > 1 else ~least(~keys), values.dtype)


def minimum(values: Array) -> Array:
    """Return the `min` of a vector of non-negative floats."""
    return lax.bitcast_convert_type(least(_as_integers(values)), values.dtype)


def larger(a: Array, b: Array | float) -> Array:
    """Return `jnp.maximum(a, b)` in one instruction, where that takes three to pass NaN on."""
    return jnp.where(a > b, a, b)


def every(mask: Array) -> Array:
    """Return whether a whole vector is true."""
    return least(mask.astype(jnp.int32)) > 0


def ranks(values: Array, *, falling: bool = False) -> Array:
    """Return distinct integers that sort as these non-negative floats do, but for their last bits.

    Each value's position is written over those bits, so that one reduction finds both the least
    value and its `position`.
    """
    keys = ~_as_integers(values) if falling else _as_integers(values)
    return keys & ~_position_bits(values) | lax.iota(keys.dtype, keys.size)


def lowest(ranks: Array, table: T, *, lockstep: bool) -> tuple[Array, T]:
    """Return the least of some `ranks`, and the entry at its position in each vector of a table."""
    if not lockstep:
        rank = least(ranks)
        return rank, jax.tree.map(lambda leaf: take(leaf, position(rank, ranks)), table)

    def lesser(a: Any, b: Any) -> Any:  # One reduction carries the entries along.
        return select(a[0] < b[0], a, b)

    blank = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), table)
    worst = jnp.array(jnp.iinfo(ranks.dtype).max, ranks.dtype)
    return lax.reduce((ranks, table), (worst, blank), lesser, (0,))


def position(rank: Array, among: Array) -> Array:
    """Return the position of one of the `ranks`."""
    return (rank & _position_bits(among)).astype(jnp.int32)


def is_finite(rank: Array) -> Array:
    """Return whether one of the `ranks` is that of a finite value."""
    return rank < _as_integers(jnp.array(jnp.inf, f"float{8 * rank.dtype.itemsize}"))


def _position_bits(vector: Array) -> int:
    return (1 << (vector.size - 1).bit_length()) - 1


def nearly_largest(values: Array) -> tuple[Array, Array]:
    """Return the `argmax` and the `max` of non-negative floats, ignoring their last few bits."""
    rank = least(ranks(values, falling=True))
    return position(rank, values), lax.bitcast_convert_type(
        ~(rank | _position_bits(values)), values.dtype
    )


def minima(matrix: Array, axis: int) -> Array:
    """Return the `min` along an axis. It is found by `argmin`, which a CPU's kernel allows."""
    where = jnp.argmin(matrix, axis, keepdims=True)
    return jnp.take_along_axis(matrix, where, axis, mode="clip").squeeze(axis)


def _as_integers(values: Array) -> Array:
    """Read non-negative floats as integers, which sort alike and whose reductions vectorise."""
    return lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")


def least(integers: Array) -> Array:
    """Return the `min` of a vector of integers."""
    if integers.size <= 2 * FOLD:
        return integers.min()
    if integers.size <= 8 * FOLD and integers.size % FOLD == 0:
        # The complements keep XLA from merging the two reductions into one loop over scalars.
        return ~(~integers.reshape(-1, FOLD).min(0)).max()

    def both(a: Any, b: Any) -> Any:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1])

    # XLA leaves a reduction of pairs as one plain loop, which LLVM then vectorises.
    limits = jnp.iinfo(integers.dtype)
    start = tuple(jnp.array(limit, integers.dtype) for limit in (limits.max, limits.min))
    return lax.min(*lax.reduce((integers, integers), start, both, (0,)))
