"""What meets a row before the tableau does: a check that it is sound, and Fast-IST's gate."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.loops import maximum
from jaxcl.ist._state import Queue, Rows, State
from jaxcl.ist._status import Status
from jaxcl.ist._tableau import tolerances

LARGEST_AGREEMENT = 1 + 1e-5  # Differences of probabilities may round to just over 1.


def screen(state: State, row: Rows, valid: Array) -> tuple[State, Array]:
    """Flag a row that cannot be learned. Returns whether it can."""
    size = maximum(jnp.abs(row.agreement))
    finite, in_range = jnp.isfinite(size) & jnp.isfinite(row.margin), size <= LARGEST_AGREEMENT
    usable = jnp.bool(True) if row.weight is None else jnp.isfinite(row.weight) & (row.weight >= 0)
    state = state.flag(valid & ~finite, Status.NOT_FINITE)
    state = state.flag(valid & finite & ~in_range, Status.OUT_OF_RANGE)
    state = state.flag(valid & ~usable, Status.BAD_WEIGHT)
    sound = valid & finite & in_range & usable
    return replace(state, seen=state.seen + sound), sound


def gate(
    state: State, queue: Queue, row: Rows, sound: Array, *, lockstep: bool
) -> tuple[State, Array]:
    """Queue an unfitted row, and at the end of a batch drop the queue, or say that it enters."""
    rounding = tolerances(row.margin).gain / state.tableau.zoomed(jnp.ones_like(row.margin))
    loss = row.weighted(row.shortfall(state.weights) - rounding)
    unfitted = sound & (loss > queue.mean_loss)
    rows = queue.rows.set(unfitted, queue.length, row, lockstep=lockstep)
    length = queue.length + unfitted
    ends = sound & (state.seen % rows.margin.size == 0)
    enters = ends & (length >= queue.threshold) & (length > 0)
    queue = replace(queue, rows=rows, length=jnp.where(ends & ~enters, 0, length))
    return replace(state, queue=queue), enters
