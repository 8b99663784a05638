"""One user's work, cut into turns, so that the users of a batch need not be at the same row.

A row of the stream passes through these phases, as many in one turn as it can:

    OFFER  It is scored, screened and put to the gate.
    ENTER  It takes the oldest row's place, after a forced pivot if that row is tight.
    PIVOT  Pivots lead towards the optimum. Then the weights are reported, and checked for drift.
    DONE   The next row's turn has come.

A user whose tableau is `stale` waits for `mend`.
"""

import enum
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import take, total, when
from jaxcl._core.operations import matmul
from jaxcl.ist import _dual, _offer, _primal, _zoom
from jaxcl.ist._primal import NO_COLUMN
from jaxcl.ist._rebuild import PIVOTS_PER_VARIABLE, basis_of, rebuild
from jaxcl.ist._state import Rows, State
from jaxcl.ist._status import Status
from jaxcl.ist._tableau import overwrite, tolerances
from jaxcl.ist.methods import METHODS, Plan

ROWS_BETWEEN_REBUILDS = 256  # A rebuild costs about five rows' pivots.
RETRIES = 2  # An exact step that has drifted is rebuilt and solved again, this often.
FLAGGED_DRIFT = 5  # In units of the drift that sets off a rebuild.


class Phase(enum.IntEnum):
    """How far the row in hand has come."""

    OFFER = 0
    ENTER = 1
    PIVOT = 2
    DONE = 3


@container
class Progress:
    """A user in mid-stream."""

    state: State
    position: Array  # of the row in hand
    phase: Array
    score: Array  # that row's
    pivots: Array  # made for it, less forced ones
    spent: Array  # of the budget of the row that last entered
    dequeued: Array  # rows of the gate's queue that have entered
    retries: Array
    moved: Array  # whether the vertex has, since it was checked for drift
    due: Array  # whether the row that last entered calls for a rebuild
    stale: Array

    @staticmethod
    def start(state: State, phase: Phase) -> "Progress":
        """A user at the first row of a call."""
        zero, no = jnp.int32(0), jnp.bool(False)
        score, moved = jnp.zeros((), state.weights.dtype), jnp.bool(phase == Phase.PIVOT)
        stale, state = jnp.bool(state.rested), replace(state, rested=False)
        begun = jnp.int32(phase)
        return Progress(state, zero, begun, score, zero, zero, zero, zero, moved, no, stale)


def _phase(condition: Array, yes: Phase, no: Phase | Array) -> Array:
    return jnp.where(condition, jnp.int32(yes), jnp.int32(no))


def _allowance(state: State, plan: Plan) -> int:
    if plan.max_pivots is None:
        return PIVOTS_PER_VARIABLE * state.tableau.place.size
    return plan.max_pivots


def _outgoing(state: State) -> Array:
    """The oldest row's residual."""
    return state.tableau.experts + state.entered % state.size


def _offered(progress: Progress, row: Rows, valid: Array, fresh: Array, plan: Plan) -> Progress:
    """Score and screen a row that is `fresh`, and decide whether anything enters the window."""
    state, sound = _offer.screen(progress.state, row, valid & fresh)
    score, enters = jnp.where(sound, matmul(row.agreement, state.weights), 0), sound
    if state.queue is not None:
        state, enters = _offer.gate(state, state.queue, row, sound, lockstep=plan.lockstep)
    return replace(
        progress,
        state=state,
        phase=jnp.where(fresh, _phase(enters, Phase.ENTER, Phase.DONE), progress.phase),
        score=jnp.where(fresh, score, progress.score),
        pivots=jnp.where(fresh, 0, progress.pivots),
    )


def _entered(progress: Progress, row: Rows, awake: Array, plan: Plan) -> Progress:
    """Put a waiting row in the oldest one's place, if that can be replaced."""
    state, lockstep = progress.state, plan.lockstep
    residual = _outgoing(state)
    enters = awake & (progress.phase == Phase.ENTER)
    if not plan.method.dual:
        enters &= take(state.tableau.place, residual) >= 0
    if state.queue is not None:
        row = state.queue.rows.at(progress.dequeued)
    window = state.window.set(enters, state.entered % state.size, row, lockstep=lockstep)

    def enter(progress: Progress) -> Progress:
        state = progress.state
        tableau = replace(state.tableau, costs=window.costs())
        new = residual, tableau.zoomed(row.agreement), tableau.zoomed(state.prior.margin(row))
        if plan.method.dual:
            tableau, spent = _dual.slide(tableau, *new, _allowance(state, plan), plan)
        else:
            tableau, spent = overwrite(tableau, *new, lockstep=lockstep), jnp.int32(0)
        return replace(
            progress,
            state=replace(state, tableau=tableau, entered=state.entered + 1),
            phase=jnp.int32(Phase.PIVOT),
            pivots=progress.pivots + spent,
            spent=spent,
            dequeued=progress.dequeued + 1,
            retries=jnp.int32(0),
            moved=progress.moved | plan.method.dual,
            due=((state.entered + 1) % ROWS_BETWEEN_REBUILDS == 0)
            | _zoom.is_outgrown(tableau, window, row, lockstep=lockstep),
        )

    progress = when(enters, enter, progress, lockstep=lockstep)
    return replace(progress, state=replace(progress.state, window=window))


def _pivoted(
    progress: Progress, forcing: Array | bool, pivoting: Array | bool, turns: int, plan: Plan
) -> tuple[Progress, Array]:
    """Force the oldest row to be basic, or pivot downhill. Returns whether the way still falls."""
    state = progress.state
    budget = jnp.where(pivoting, _allowance(state, plan) - progress.spent, 0)
    if plan.method.dual:
        walk = _dual.optimize(state.tableau, budget, plan)
    else:
        column = -1 - take(state.tableau.place, _outgoing(state))
        forced = jnp.where(forcing & (column >= 0), column, NO_COLUMN)
        budget = jnp.where(forced != NO_COLUMN, 1, budget)
        walk = _primal.optimize(state.tableau, budget, plan, forced=forced, turns=turns)
    counted = jnp.where(pivoting, walk.pivots, 0)
    return replace(
        progress,
        state=replace(state, tableau=walk.tableau),
        pivots=progress.pivots + counted,
        spent=progress.spent + counted,
        moved=progress.moved | (walk.pivots > 0),
    ), walk.column != NO_COLUMN


def _published(state: State, lockstep: bool) -> State:
    """Report the tableau's weights: negative ones as zero, and the rest rescaled."""
    tableau = state.tableau
    free = tableau.read(tableau.values, tableau.experts)
    free = jnp.where(free > tolerances(free).zero / 2, free, 0)
    whole = total(free, lockstep=lockstep)
    usable = (whole > 0) & (whole < jnp.inf) & (state.entered > 0)
    return replace(state, weights=jnp.where(usable, state.prior.blend(free / whole), state.weights))


def _drift(state: State, lockstep: bool) -> Array:
    """How far the tableau's loss is from the window's, in units of the tolerance."""
    loss = total(jnp.maximum(state.window.shortfall(state.weights), 0), lockstep=lockstep)
    loss = state.tableau.zoomed(loss)
    believed = total(jnp.maximum(-state.tableau.values, 0), lockstep=lockstep)
    gap = loss - (1 - state.prior.share) * believed
    allowed = tolerances(loss)
    return jnp.abs(gap) / jnp.maximum(allowed.drift, allowed.relative_drift * loss)


def _concluded(progress: Progress, downhill: Array, plan: Plan) -> Progress:
    """Report the weights. An exact step that has drifted or stalled is rebuilt, and goes on."""
    state, again = _published(progress.state, plan.lockstep), jnp.bool(False)
    if plan.max_pivots is None:
        none = jnp.zeros_like(progress.score)
        drift = when(
            progress.moved, lambda _: _drift(state, plan.lockstep), none, lockstep=plan.lockstep
        )
        last = progress.retries == RETRIES
        state = state.flag(last & downhill, Status.STALLED)
        state = state.flag(last & ~(drift < FLAGGED_DRIFT), Status.INACCURATE)
        again = progress.due | (~last & (downhill | ~(drift < 1)))

    more = jnp.bool(False)
    if state.queue is not None:
        more = (progress.dequeued > 0) & (progress.dequeued < state.queue.length)
        emptied = (progress.dequeued > 0) & ~more & ~again
        length = jnp.where(emptied, 0, state.queue.length)
        state = replace(
            state, queue=replace(state.queue, length=length, mean_loss=state.mean_loss())
        )
    return replace(
        progress,
        state=state,
        phase=_phase(again, Phase.PIVOT, _phase(more, Phase.ENTER, Phase.DONE)),
        spent=jnp.int32(0),
        dequeued=jnp.where(again | more, progress.dequeued, 0),
        retries=progress.retries + ~progress.due,
        moved=again,
        due=jnp.bool(False),
        stale=again | progress.due,
    )


def _worked(progress: Progress, row: Rows, awake: Array, plan: Plan) -> Progress:
    """Every phase between `OFFER` and `DONE`."""
    if plan.whole_rows:
        progress, _ = _pivoted(progress, awake & (progress.phase == Phase.ENTER), False, 1, plan)
    progress = _entered(progress, row, awake, plan)

    pivoting = awake & (progress.phase == Phase.PIVOT)
    if plan.whole_rows:
        progress, _ = _pivoted(progress, False, pivoting, plan.max_pivots or 0, plan)
        downhill, ends = jnp.bool(False), pivoting  # No budget asks whether the way still falls.
    else:
        forcing = awake & (progress.phase == Phase.ENTER)
        progress, downhill = _pivoted(progress, forcing, pivoting, 1, plan)
        ends = pivoting & (~downhill | (progress.spent >= _allowance(progress.state, plan)))
    return when(ends, lambda old: _concluded(old, downhill, plan), progress, lockstep=plan.lockstep)


def turn(progress: Progress, row: Rows, valid: Array, awake: Array, plan: Plan) -> Progress:
    """Take the row in hand as far as one turn can. A user who is not `awake` does nothing."""
    row = replace(row, agreement=row.agreement.astype(progress.score.dtype))
    progress = _offered(progress, row, valid, awake & (progress.phase == Phase.OFFER), plan)
    # A branch pays where the gate drops most rows, or where even an idle turn's pricing is dear.
    if plan.lockstep or (progress.state.queue is None and plan.method == METHODS["primal"]):
        return _worked(progress, row, awake, plan)
    return when(progress.phase != Phase.DONE, lambda old: _worked(old, row, awake, plan), progress)


def advanced(progress: Progress) -> Progress:
    """Go on to the next row, if this one is done."""
    done = progress.phase == Phase.DONE
    phase = _phase(done, Phase.OFFER, progress.phase)
    return replace(progress, position=progress.position + done, phase=phase)


def mend(progress: Progress, plan: Plan) -> Progress:
    """Rebuild a stale tableau."""
    state = rebuild(progress.state, basis_of(progress.state.tableau), plan)
    return replace(progress, state=state, stale=jnp.bool(False))
