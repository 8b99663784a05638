"""One user's way through a stream: the check of each row, the gate, and the linear program."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import lp
from jaxcl._core.batching import fused
from jaxcl._core.containers import container
from jaxcl._core.loops import maximum, scan_in_pieces
from jaxcl._core.operations import matmul
from jaxcl._core.streams import flags_of
from jaxcl.ist._state import GateQueue, State, Status
from jaxcl.ist.methods import Method
from jaxcl.lp import gradient
from jaxcl.lp.tableau import tolerances

LARGEST_AGREEMENT = 1 + 1e-5  # A difference of probabilities may round to just over 1.
# The weights always have an optimum, so only rounding error can make the solver think otherwise.
GAVE_UP = int(lp.Status.STALLED | lp.Status.INFEASIBLE | lp.Status.UNBOUNDED)


@container
class StepRecord:
    """What one step did or, with a leading axis, each step of a stream.

    A field that was not asked for is None.
    """

    score: Any  # agreement . weights before the row was learned; 0 for padding or a bad row
    pivots: Any
    weights: Any  # after the row


def follow(
    plan: Method, state: State, agreement: Array, margin: Array, weight: Array | None, valid: Array
) -> tuple[State, StepRecord]:
    """Take one user through a stream, differentiably."""
    weight = jnp.ones_like(margin) if weight is None else weight
    if jnp.issubdtype(agreement.dtype, jnp.floating):  # Integers stay small until they are used.
        agreement = agreement.astype(margin.dtype)
    size = jnp.abs(lax.stop_gradient(agreement).astype(margin.dtype))
    finite = jnp.isfinite(size).all(1) & jnp.isfinite(margin)
    in_range, weighs = (size <= LARGEST_AGREEMENT).all(1), jnp.isfinite(weight) & (weight >= 0)
    faults = {
        Status.NOT_FINITE: ~finite,
        Status.OUT_OF_RANGE: finite & ~in_range,
        Status.BAD_WEIGHT: ~weighs,
    }
    flags = flags_of({flag: valid & rows for flag, rows in faults.items()})
    usable = valid & finite & in_range & weighs

    # A skipped row's NaN must not reach the derivatives.
    agreement = jnp.where(usable[:, None], agreement, jnp.zeros((), agreement.dtype))
    rows = state.prior.hinges(agreement, jnp.where(usable, margin, 0), jnp.where(usable, weight, 0))
    if state.queue is None or usable.size == 0:
        after, (scores, pivots, free) = _ungated(plan, state, rows, usable)
    else:
        longest = state.weights.size + state.program.rows.b.size + state.queue.rows.b.size
        gated = functools.partial(_gated, plan)
        after, (scores, pivots, free) = fused(gated, longest, state, rows, usable)
    if plan.history:
        scores = state.prior.score(agreement) + (1 - state.prior.share) * scores
    weights = None if free is None else jax.vmap(state.prior.blend)(free)
    after = replace(after, status=state.status | flags)
    return _with_answer(after, after.entered > state.entered), StepRecord(scores, pivots, weights)


def settle(plan: Method, state: State) -> State:
    """Pivot one user's weights towards the optimum. An empty window leaves them at the prior."""
    program, _ = gradient.settle(plan, state.program)
    x = jnp.where(state.entered > 0, program.x, state.program.x)
    return _with_answer(replace(state, program=replace(program, x=x)), state.entered > 0)


def _with_answer(state: State, is_new: Array) -> State:
    """Copy the program's answer, if it `is_new`, and its status."""
    weights = jnp.where(is_new, state.prior.blend(state.program.x), state.weights)
    state = replace(state, weights=weights).flag(state.program.status & GAVE_UP, Status.STALLED)
    return state.flag(state.program.status & lp.Status.INACCURATE, Status.INACCURATE)


def _ungated(plan: Method, state: State, rows: lp.Rows, usable: Array) -> tuple[State, Any]:
    """Learn every row. Return the state, and the free weights' scores, pivots and snapshots."""
    program, records = gradient.follow(plan, state.program, rows, usable)
    state = replace(state, program=program, seen=state.seen + usable.sum(dtype=jnp.int32))
    return state, jax.tree.map(lambda leaf: leaf[1:], (records.score, records.pivots, records.x))


def _gated(plan: Method, state: State, rows: lp.Rows, usable: Array) -> tuple[State, Any]:
    """Do as `_ungated`, but learn only the unfitted rows of batches that have enough of them."""
    assert state.queue is not None
    batch, every = state.queue.rows.b.size, plan.snapshots_every
    without_snapshots = replace(plan, snapshots_every=None)

    def piece(state: State, stream: tuple[lp.Rows, Array]) -> tuple[State, Any]:
        """Take as many rows as a batch has. So at most one batch ends among them."""
        (rows, usable), before = stream, state.program
        ends = usable & ((state.seen + jnp.cumsum(usable)) % batch == 0)
        ended = jnp.cumsum(ends) > 0
        late = ended & ~ends
        queue = _queued(state.queue, before, rows, usable & ~late)
        enough = ends.any() & (queue.length >= queue.threshold)
        learned = enough & (jnp.arange(batch) < queue.length)
        after, records = gradient.follow(without_snapshots, before, queue.rows, learned)
        queue = replace(queue, length=jnp.where(ends.any(), 0, queue.length))
        queue = _queued(queue, after, rows, usable & late)

        free = jnp.where(ended[:, None], after.x[None], before.x[None])
        scores = jnp.where(late, matmul(rows.a, after.x), matmul(rows.a, before.x))
        pivots = ends * records.pivots.sum(dtype=jnp.int32) if plan.history else None
        seen = state.seen + usable.sum(dtype=jnp.int32)
        state = replace(state, program=after, queue=queue, seen=seen)
        return state, (scores if plan.history else None, pivots, free if every else None)

    state = replace(state, program=state.program.expanded())
    state, (scores, pivots, free) = scan_in_pieces(piece, state, (rows, usable), batch)
    return state, (scores, pivots, free[every - 1 :: every] if every else None)


def _queued(queue: Any, program: lp.State, rows: lp.Rows, usable: Array) -> GateQueue:
    """Add to the queue the usable rows whose loss exceeds the window's mean loss."""
    program, a = lax.stop_gradient((program, rows.a.astype(program.x.dtype)))
    losses = program.rows.below[1:] * jnp.maximum(-program.residuals()[1:], 0)
    mean_loss = losses.sum() / jnp.clip(program.entered, 1, program.window).astype(a.dtype)
    rounding = tolerances(a).gain * maximum(jnp.abs(a).T)
    unfitted = usable & (rows.below * (rows.b - matmul(a, program.x) - rounding) > mean_loss)
    # A kernel cannot scatter, so each slot looks for the row that goes there.
    places = jnp.where(unfitted, queue.length + jnp.cumsum(unfitted) - 1, -1)
    goes = jnp.arange(queue.rows.b.size)[:, None] == places[None]

    def write(kept: Array, new: Array) -> Array:
        chosen = jnp.take(new, goes.argmax(1), axis=0, mode="clip").astype(kept.dtype)
        return jnp.where(jnp.expand_dims(goes.any(1), range(1, kept.ndim)), chosen, kept)

    length = queue.length + unfitted.sum(dtype=jnp.int32)
    return replace(queue, rows=jax.tree.map(write, queue.rows, rows), length=length)
