"""Small operations on JAX arrays that every solver needs."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

T = TypeVar("T")

# Every product goes through these two. Without the precision, an H100 would multiply float32 in
# TF32, and a TPU in bfloat16.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def select(condition: ArrayLike, yes: T, no: T) -> T:
    """Return `yes` where `condition` holds and `no` elsewhere, leaf by leaf, without a branch."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def varying_like(tree: T, *others: Any) -> T:
    """Return `tree` unchanged, but typed as varying over every mesh axis that `others` do.

    Under `shard_map`, an array's type says which mesh axes it varies over, and a loop's carry must
    start with the type that it ends with. Outside `shard_map` this does nothing.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    # This flag reads no element of `others`, so it costs nothing, but it has their type.
    anchor = jnp.zeros((), bool)
    for leaf in jax.tree.leaves(others):
        anchor |= jnp.any(jnp.ravel(leaf)[:0])
    return select(anchor, tree, tree)


def as_float(values: ArrayLike) -> Array:
    """Convert to float32, but keep float64 if JAX's x64 mode is on."""
    array = jnp.asarray(values)
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def float_type(dtype: DTypeLike | None) -> DTypeLike:
    """Return the type to which `as_float` converts this one. None stands for JAX's default."""
    return as_float(jnp.zeros(0, dtype or float)).dtype


def pad_to_multiple(tree: T, multiple: int, mode: str) -> T:
    """Pad the first axis of every leaf to a multiple of `multiple`. `mode` is `jnp.pad`'s."""

    def pad(leaf: Array) -> Array:
        extra = -len(leaf) % multiple
        return jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode) if extra else leaf

    return jax.tree.map(pad, tree)
