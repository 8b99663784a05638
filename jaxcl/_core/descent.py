"""The one loop that runs an optax optimiser. Importing this module loads optax."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array, lax

from jaxcl._core.operations import varying_like


def descend(
    cost: Callable, start: Array, optimizer: Any, steps: int, notes: Any = None, steepest: float = 0
) -> tuple[Array, Array, Any]:
    """Take steps of any optax optimiser, and return every point at which the cost was taken.

    The last point need not be the best, so the caller chooses among them, for example with
    `points[jnp.argsort(values)[0]]`, which passes over NaN.

    Args:
        cost: A function `(point, notes) -> (value, notes)`. Each step is given the notes that the
            step before it returned, so notes can both report a result and remember one.
        start: The first point.
        optimizer: An optax optimiser. One that searches along a line is given the cost too.
        steps: The number of steps.
        notes: The first step's notes: a pytree of the shapes and dtypes that `cost` returns.
        steepest: If positive, each gradient is scaled down until no entry is larger than this.

    Returns:
        The points, their values and their notes, each with a first axis of length `steps`.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry: Any, _: None) -> tuple[Any, Any]:
        point, state, notes = carry
        (value, notes), slope = jax.value_and_grad(cost, has_aux=True)(point, notes)
        slope /= (abs(slope).max() / steepest).clip(min=1) if steepest else 1
        extras = {"value": value, "grad": slope, "value_fn": lambda x: cost(x, notes)[0]}
        updates, state = optimizer.update(slope, state, point, **extras)
        return (optax.apply_updates(point, updates), state, notes), (point, value, notes)

    first = varying_like((start, optimizer.init(start), notes), start)
    return lax.scan(step, first, length=steps)[1]
