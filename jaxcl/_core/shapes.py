"""Checks of the shapes of array arguments."""

import warnings
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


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
