"""One stream's work as a state machine, so that the streams of a batch need not be at the same row.

A row first waits, and is scored. It then replaces the window's oldest row; if that row is tight, a
forced pivot comes first. Pivots lead to the optimum, and the answer is reported and checked. One
call of `tick` takes a row as far as it can, which on a CPU is nearly always to its end.

An answer that fails its check is not believed, and nor is a verdict of infeasible or unbounded. The
tableau is marked `stale`, and the pivots go on after it has been rebuilt. A program that is
`unsolved` is solved in the same way, as if it were the row before the stream's first.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import every, put, take, when
from jaxcl._core.operations import matmul
from jaxcl.lp._program import Rows, Status, flag
from jaxcl.lp._rebuild import is_accurate
from jaxcl.lp._scaling import scaled
from jaxcl.lp.primal import ENDLESS, NO_COLUMN, Plan, optimize, pivot_on
from jaxcl.lp.state import State
from jaxcl.lp.tableau import Variables, tolerances

ROWS_BETWEEN_REBUILDS = 256  # A rebuild costs about as much as five rows' pivots.
RETRIES = 5  # A row's tableau is rebuilt at most this often.
KEENER = 8  # A rebuilt tableau has less rounding error, and heeds gains this much smaller.
VERDICTS = int(Status.INFEASIBLE | Status.UNBOUNDED | Status.PIVOT_LIMIT)


@container
class Progress:
    """A state part of the way through a stream."""

    state: State
    position: Array  # the current row's index in the stream
    waiting: Array  # whether it has yet to enter the window
    score: Array  # the current row's
    pivots: Array  # made for the current row, not counting forced ones
    retries: Array  # how often the tableau has been rebuilt for the current row
    moved: Array  # whether the vertex has moved since the row came, or since that rebuild

    @staticmethod
    def start(state: State) -> "Progress":
        """Put a state at the start of a stream."""
        zero, score, unsolved = jnp.int32(0), jnp.zeros((), state.x.dtype), state.unsolved
        state = replace(state, unsolved=jnp.bool(False))
        return Progress(state, zero - unsolved, ~unsolved, score, zero, zero, unsolved)


def tick(
    progress: Progress, row: Rows, valid: Array, active: Array, plan: Plan
) -> tuple[Progress, Array]:
    """Take the current row as far as one tick can. Return the progress, and if the row is done."""
    row = replace(row, a=row.a.astype(progress.score.dtype))
    new = active & progress.waiting
    score = jnp.where(new, jnp.where(valid, matmul(row.a, progress.state.x), 0), progress.score)
    pivots, retries = (jnp.where(new, 0, each) for each in (progress.pivots, progress.retries))
    progress = replace(progress, score=score, pivots=pivots, retries=retries)

    if progress.state.window:
        progress = _enter(progress, row, new & valid, plan)
    pivoting = active & ~progress.waiting
    forcing = new & valid & progress.waiting
    progress, column = _pivot(progress, forcing, pivoting, plan)
    spent = progress.pivots >= plan.budget(progress.state.tableau, 1 + progress.retries)
    ends = pivoting if plan.whole_rows else pivoting & ((column < 0) | spent)
    progress = when(ends, lambda old: _finish(old, column, plan), progress, lockstep=plan.lockstep)
    return progress, ends & progress.waiting | new & ~valid


def _oldest_slot(state: State) -> Array:
    return state.fixed + state.entered % max(state.window, 1)


def _enter(progress: Progress, row: Rows, wanted: Array, plan: Plan) -> Progress:
    """Replace the window's oldest row with the waiting one, unless a forced pivot is needed."""
    state, lockstep, slot = progress.state, plan.lockstep, _oldest_slot(progress.state)
    number = state.x.size + slot
    place = take(state.tableau.place, number)
    enters = wanted & (place >= state.x.size)
    if plan.whole_rows:  # The forced pivot comes first, so that the row can enter in this tick.
        tableau, _ = pivot_on(state.tableau, place, wanted & ~enters, jnp.bool(True), 0, plan)
        state, enters = replace(state, tableau=tableau), wanted

    new, size = scaled(row, state.units)

    residual = Variables(number, -new.below, new.above)
    tableau, pivots = plan.enter(state.tableau, enters, residual, new.a, new.b)

    def write(leaf: Array, one: Array) -> Array:
        axis = leaf.ndim - 1
        if not lockstep:
            return put(leaf, slot, jnp.where(enters, one, take(leaf, slot, axis)), axis)
        target = jnp.where(enters, slot, leaf.shape[axis])
        # The coefficients are scattered, since a mask would move all of them through memory.
        return (
            leaf.at[:, target].set(one, mode="drop")
            if axis
            else put(leaf, target, one, lockstep=True)
        )

    rows, sizes = jax.tree.map(write, (state.rows, state.sizes), (row, size))
    state = replace(state, tableau=tableau, rows=rows, sizes=sizes, entered=state.entered + enters)
    moved, pivots = progress.moved | (pivots > 0), progress.pivots + pivots
    return replace(
        progress, state=state, waiting=progress.waiting & ~enters, pivots=pivots, moved=moved
    )


def _pivot(
    progress: Progress, forcing: Array, pivoting: Array, plan: Plan
) -> tuple[Progress, Array]:
    """Make the oldest row's residual basic if `forcing`, or pivot downhill if `pivoting`.

    Returns:
        The progress, and the column that would enter next.
    """
    state, tableau = progress.state, progress.state.tableau
    flat: Any = tolerances(state.x).gain
    if plan.checks:
        flat = jnp.where(progress.retries > 0, flat / KEENER, flat).astype(state.x.dtype)
    left = pivoting * (plan.budget(tableau, 1 + progress.retries) - progress.pivots)
    if plan.whole_rows:
        walk = optimize(tableau, left, plan, NO_COLUMN, plan.max_pivots, flat)
    else:
        forced = jnp.where(
            forcing, take(tableau.place, tableau.columns + _oldest_slot(state)), NO_COLUMN
        )
        walk = optimize(tableau, left + forcing, plan, forced, 1, flat)
    pivots, moved = progress.pivots + pivoting * walk.pivots, progress.moved | (walk.pivots > 0)
    state = replace(state, tableau=walk.tableau)
    return replace(progress, state=state, pivots=pivots, moved=moved), walk.column


def _finish(progress: Progress, column: Array, plan: Plan) -> Progress:
    """Report the answer and its status, or ask for a rebuild if there is reason to doubt it."""
    state, again = progress.state, jnp.bool(False)
    state = replace(state, x=plan.answer(state.vertex(), state.x))
    if plan.checks:
        infeasible, rebuilt = state.tableau.infeasible(), progress.retries > 0
        limited = plan.max_pivots is not None and progress.pivots >= min(plan.max_pivots, 2**30)
        status = jnp.where(column == ENDLESS, Status.UNBOUNDED, 0)
        status = jnp.where(
            infeasible, jnp.where(column == ENDLESS, Status.INACCURATE, Status.INFEASIBLE), status
        )
        status = jnp.where(
            column >= 0, jnp.where(limited, Status.PIVOT_LIMIT, Status.STALLED), status
        ).astype(jnp.int32)
        # Stale units can hide the gain of an unused variable, and then nothing moves.
        unused = state.units is not None and ~every(state.x != 0)
        unproved = (status == 0) & (progress.moved | rebuilt | unused)
        accurate = when(
            unproved, lambda _: is_accurate(state, rebuilt), jnp.bool(True), lockstep=plan.lockstep
        )
        status |= flag(~accurate, Status.INACCURATE)
        confirmed = ~progress.moved & (rebuilt | (status == state.status & VERDICTS))
        again = (
            (status != 0)
            & (status != Status.PIVOT_LIMIT)
            & ~confirmed
            & (progress.retries < RETRIES)
        )
        state = replace(
            state, status=jnp.where(again, state.status, state.status & ~VERDICTS | status)
        )
    due = (state.entered % ROWS_BETWEEN_REBUILDS == 0) & (progress.position >= 0)
    progress = replace(progress, state=replace(state, stale=again | due), waiting=~again)
    return replace(progress, retries=progress.retries + 1, moved=jnp.bool(False))
