"""What every pure-JAX layer shares: one container, one product, one way to check arguments."""

import dataclasses
import enum
import functools
import warnings
from numbers import Integral
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

T = TypeVar("T")

# Without this an H100 multiplies float32 in TF32, and a TPU in bfloat16.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def static(**options: Any) -> Any:
    """Mark a container's field as a shape or a choice of algorithm."""
    return dataclasses.field(metadata={"static": True}, **options)


CONTAINERS: dict[str, type] = {}  # by the names that they have in saved files


def container_name(cls: type) -> str:
    """Its package and its own name, such as `"stats.Cells"`, so that moving it breaks no file."""
    package = cls.__module__.removeprefix("jaxcl.").partition(".")[0]
    return f"{package}.{cls.__name__}"


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def container(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can trace through."""
    CONTAINERS[container_name(cls)] = cls
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


class Flags(enum.IntFlag):
    """Status bits, each declared with a message that says what to do."""

    _advice: str

    def __new__(cls, value: int, advice: str = "") -> Self:
        flag = int.__new__(cls, value)
        flag._value_, flag._advice = value, advice
        return flag

    @property
    def message(self) -> str:
        """What happened and what to do, a line for each flag."""
        return "\n".join(flag._advice for flag in self) or "All is well."


def select(condition: ArrayLike, yes: T, no: T) -> T:
    """Choose between two containers without a branch."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def varying_like(tree: T, *others: Any) -> T:
    """Return `tree` unchanged, but typed as varying over every mesh axis that `others` do.

    Under `shard_map` a loop's carry must start with the type that it ends with.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    anchor = jnp.zeros((), bool)
    for leaf in jax.tree.leaves(others):
        anchor |= jnp.any(jnp.ravel(leaf)[:0])
    return select(anchor, tree, tree)


def as_float(values: ArrayLike) -> Array:
    """Convert to float32, or to float64 where the input is that and JAX allows it."""
    array = jnp.asarray(values)
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse a size that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse an option that is not among `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_shape(name: str, array: Any, **axes: int | None) -> None:
    """Refuse an array whose shape is not `axes`, where `None` allows any length."""
    shape = jnp.shape(array)
    sizes = zip(shape, axes.values(), strict=False)
    if len(shape) != len(axes) or any(want not in (None, got) for got, want in sizes):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must have shape ({wanted}), not {shape}")


def broadcast(name: str, array: ArrayLike, **axes: int) -> Array:
    """Broadcast an argument to `axes`, naming it if it does not fit."""
    try:
        return jnp.broadcast_to(jnp.asarray(array), tuple(axes.values()))
    except ValueError:
        wanted = ", ".join(f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must broadcast to ({wanted}), not {jnp.shape(array)}") from None


def by_user_and_step(name: str, array: Array, users: int, steps: int) -> Array:
    """`broadcast` to (users, steps). A vector is one for each step, which is easily overlooked."""
    if array.shape == (users,) and users > 1:
        advice = f"For one a user pass {name}[:, None], and for one a step {name}[None]."
        if users != steps:
            raise ValueError(f"{name} of shape ({users},) does not fit {steps} steps. {advice}")
        warnings.warn(f"{name} is read as one for each step. {advice}", stacklevel=4)
    return broadcast(name, array, users=users, steps=steps)
