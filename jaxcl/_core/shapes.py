"""Checks of the shapes of array arguments. A wrong shape is a `ValueError` that names it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def check_shape(name: str, array: Any, **axes: int | None) -> None:
    """Refuse an array whose shape is not `axes`, in which None allows any length.

    >>> check_shape("X", jnp.ones((5, 3)), rows=None, features=4)
    Traceback (most recent call last):
    ValueError: X must have shape (rows, features=4), not (5, 3)
    """
    import chex  # It takes a tenth of a second to load, which a saved model need not wait for.

    shape = jnp.shape(array)
    try:
        chex.assert_shape(jax.ShapeDtypeStruct(shape, bool), tuple(axes.values()))
    except AssertionError:
        raise ValueError(f"{name} must have shape {_describe(axes)}, not {shape}") from None


def broadcast(name: str, array: ArrayLike, **axes: int) -> jax.Array:
    """Broadcast the argument called `name` to `axes`, or refuse it."""
    try:
        return jnp.broadcast_to(jnp.asarray(array), tuple(axes.values()))
    except ValueError:
        shape = jnp.shape(array)
        raise ValueError(f"{name} must broadcast to {_describe(axes)}, not {shape}") from None


def _describe(axes: dict[str, Any]) -> str:
    names = (axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    return f"({', '.join(names)})"
