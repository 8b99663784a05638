"""One stream's work as a state machine, so that the streams of a batch need not be at the same row.

A row first waits, and is scored. It then replaces the window's oldest row; if that row is tight, a
forced pivot comes first. Pivots lead to the optimum, and the answer is reported and checked. One
call of `tick` takes a row as far as it can, which on a CPU is nearly always to its end.

An answer that fails its check is not believed, and nor is a verdict of infeasible or unbounded. The
tableau is marked `stale`, and the pivots go on after it has been rebuilt. A program that is
`unsolved` is solved in the same way, as if it were the row before the stream's first.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import every, put_if, take, when
from jaxcl._core.operations import matmul
from jaxcl.lp._program import Rows, Status, flag
from jaxcl.lp._rebuild import is_accurate
from jaxcl.lp._scaling import scaled
from jaxcl.lp.primal import ENDLESS, NO_COLUMN, Plan, optimize, pivot_on
from jaxcl.lp.state import State
from jaxcl.lp.tableau import Variables, tolerances

ROWS_BETWEEN_REBUILDS = 256  # A rebuild costs about as much as five rows' pivots.
FIRST_REBUILD = 4  # So many rows show which columns need centring.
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
    progress = replace(progress, score=score, pivots=jnp.where(new, 0, progress.pivots))
    if progress.state.window:
        progress = _enter(progress, row, new & valid, plan)

    pivoting, forcing = active & ~progress.waiting, new & valid & progress.waiting
    budget = plan.budget(progress.state.tableau, 1 + progress.retries if plan.checks else 1)
    progress, column = _pivot(progress, forcing, pivoting * (budget - progress.pivots), plan)
    ends = pivoting & (plan.whole_rows or (column < 0) | (progress.pivots >= budget))
    progress = when(ends, lambda old: _finish(old, column, plan), progress, lockstep=plan.lockstep)
    return progress, ends & progress.waiting | new & ~valid


def _oldest_slot(state: State) -> Array:
    return state.fixed + state.entered % max(state.window, 1)


def _enter(progress: Progress, row: Rows, wanted: Array, plan: Plan) -> Progress:
    """Replace the window's oldest row with the waiting one, unless a forced pivot is needed."""
    state, tableau, slot = progress.state, progress.state.tableau, _oldest_slot(progress.state)
    place = take(tableau.place, tableau.columns + slot)
    enters = wanted & (place >= tableau.columns)
    if plan.whole_rows:  # The forced pivot comes first, so that the row can enter in this tick.
        tableau, _ = pivot_on(tableau, place, wanted & ~enters, jnp.bool(True), 0, plan)
        enters = wanted
    new, size = scaled(row, state.units)
    residual = Variables(tableau.columns + slot, -new.below, new.above)
    tableau, pivots = plan.enter(tableau, enters, residual, new.a, new.b)

    write = functools.partial(put_if, enters, slot, lockstep=plan.lockstep)
    rows, sizes = jax.tree.map(write, (state.rows, state.sizes), (row, size))
    state = replace(state, tableau=tableau, rows=rows, sizes=sizes, entered=state.entered + enters)
    progress = replace(progress, state=state, waiting=progress.waiting & ~enters)
    return _counted(progress, pivots, pivots, plan)


def _pivot(progress: Progress, forcing: Array, budget: Array, plan: Plan) -> tuple[Progress, Array]:
    """Make the oldest row's residual basic if `forcing`, or else pivot downhill within a budget.

    Returns:
        The progress, and the column that would enter next.
    """
    state, tableau = progress.state, progress.state.tableau
    flat: Any = tolerances(state.x).gain
    if plan.checks:
        fresh = (progress.retries > 0) | (progress.position < 0)
        flat = jnp.where(fresh, flat / KEENER, flat).astype(state.x.dtype)
    if plan.whole_rows:
        walk = optimize(tableau, budget, plan, unrolled=plan.max_pivots, flat=flat)
        downhill = walk.pivots
    else:
        oldest = take(tableau.place, tableau.columns + _oldest_slot(state))
        forced = jnp.where(forcing, oldest, NO_COLUMN)
        walk = optimize(tableau, budget + forcing, plan, forced, unrolled=1, flat=flat)
        downhill = ~forcing * walk.pivots
    progress = replace(progress, state=replace(state, tableau=walk.tableau))
    return _counted(progress, downhill, walk.pivots, plan), walk.column


def _counted(progress: Progress, downhill: Any, pivots: Any, plan: Plan) -> Progress:
    """Note some pivots. Only those that led `downhill` count against a budget."""
    moved = progress.moved | (pivots > 0) if plan.checks else progress.moved
    return replace(progress, pivots=progress.pivots + downhill, moved=moved)


def _finish(progress: Progress, column: Array, plan: Plan) -> Progress:
    """Report the answer and its status, or ask for a rebuild if there is reason to doubt it."""
    state = progress.state
    due = (state.entered % ROWS_BETWEEN_REBUILDS == 0) & (progress.position >= 0)
    if state.units is not None:  # The first units were chosen without any of the window's rows.
        due |= (state.entered == FIRST_REBUILD) & (progress.position >= 0)
    state = replace(state, x=plan.answer(state.vertex(), state.x), stale=due)
    progress = replace(progress, state=state, waiting=jnp.bool(True))
    if not plan.checks:
        return progress

    status, rebuilt = _verdict(progress, column, plan), progress.retries > 0
    confirmed = ~progress.moved & (rebuilt | (status == state.status & VERDICTS))
    doubtful = (status != 0) & (status != Status.PIVOT_LIMIT) & ~confirmed
    again = doubtful & (progress.retries < RETRIES)
    status = jnp.where(again, state.status, state.status & ~VERDICTS | status)
    state = replace(state, status=status, stale=again | due)
    retries = again * (progress.retries + 1)
    return replace(progress, state=state, waiting=~again, retries=retries, moved=jnp.bool(False))


def _verdict(progress: Progress, column: Array, plan: Plan) -> Array:
    """Return the status of the present vertex, given the column that would enter next."""
    state, rebuilt = progress.state, progress.retries > 0
    infeasible, endless = state.tableau.infeasible(), column == ENDLESS
    limited = progress.pivots >= plan.most_pivots
    status = flag((column >= 0) & limited, Status.PIVOT_LIMIT)
    status |= flag((column >= 0) & ~limited, Status.STALLED)
    status |= flag((column == NO_COLUMN) & infeasible, Status.INFEASIBLE)
    status |= flag(endless & ~infeasible, Status.UNBOUNDED)

    # Stale units can hide the gain of an unused variable, and then nothing moves.
    unused = state.units is not None and ~every(state.x != 0)
    unproved = (status == 0) & (progress.moved | rebuilt | unused)
    prove, yes = lambda _: is_accurate(state, rebuilt), jnp.bool(True)
    fine = when(unproved, prove, yes, lockstep=plan.lockstep)
    return status | flag(~fine | endless & infeasible, Status.INACCURATE)
