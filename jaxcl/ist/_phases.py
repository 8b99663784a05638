"""One user's work as a state machine, so that the users of a batch need not be at the same row.

Each row of a stream goes through four phases. One call of `tick` takes it through as many as it
can, which on a CPU is nearly always all of them.

    SCREEN  The row is scored and checked, and the gate decides whether it is learned.
    ENTER   It replaces the window's oldest row. If that row is tight, a forced pivot comes first.
    PIVOT   Pivots lead to the optimum. Then the weights are reported, and checked for drift.
    DONE    The user can move to the next row.

A user whose tableau is `stale` does nothing until `rebuild` has made it afresh from the window,
which sheds all past rounding error. A rebuild also chooses the tableau's *scale*. The tolerances
suit agreements near 1, so a window that holds only tiny agreements is magnified. Multiplying all
agreements and margins alike does not move the optimum, and a power of two rounds nothing.
"""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core import loops
from jaxcl._core.containers import container
from jaxcl._core.loops import gather, maximum, minima, repeat, take, total, when
from jaxcl._core.operations import matmul
from jaxcl.ist import methods
from jaxcl.ist._state import GateQueue, HingeRows, State, Status
from jaxcl.ist._tableau import SimplexTableau, tolerances
from jaxcl.ist.methods import NO_COLUMN, PIVOTS_PER_VARIABLE, Plan, make_feasible

SCREEN, ENTER, PIVOT, DONE = np.arange(4, dtype=np.int32)

LARGEST_AGREEMENT = 1 + 1e-5  # A difference of probabilities may round to just over 1.
ROWS_BETWEEN_REBUILDS = 256  # A rebuild costs about as much as five rows' pivots.
RETRIES = 2  # An exact step that has drifted is rebuilt and solved again, at most this often.
FLAGGED_DRIFT = 5  # Drift is flagged if it stays at this many times its tolerance.
SCALE_LEEWAY = 16  # The largest scaled agreement stays within this factor of 1.
LARGEST_SCALE = 2.0**100  # Margins are multiplied too, and must stay finite.


@container
class Progress:
    """A user part of the way through a stream."""

    state: State
    position: Array  # the current row's index in the stream
    phase: Array
    score: Array  # the current row's
    pivots: Array  # made for the current row, not counting forced ones
    spent: Array  # pivots made for the row that last entered the window, out of its budget
    dequeued: Array  # how many rows of the gate's queue have entered the window
    retries: Array
    moved: Array  # whether the vertex has moved since it was last checked for drift
    rebuild_due: Array  # whether the row that last entered calls for a rebuild
    stale: Array  # whether the user is waiting for a rebuild

    @staticmethod
    def start(state: State, plan: Plan) -> "Progress":
        """Put a user at the first row of a stream."""
        zero, no = jnp.int32(0), jnp.bool(False)
        phase = jnp.int32(PIVOT if plan.settling else SCREEN)
        score, moved = jnp.zeros((), state.weights.dtype), jnp.bool(plan.settling)
        stale, state = jnp.bool(state.needs_rebuild), replace(state, needs_rebuild=False)
        return Progress(state, zero, phase, score, zero, zero, zero, zero, moved, no, stale)


def tick(progress: Progress, row: HingeRows, valid: Array, active: Array, plan: Plan) -> Progress:
    """Take the current row as far as one tick can. A user who is not `active` does nothing."""
    row = replace(row, agreement=row.agreement.astype(progress.score.dtype))
    progress = _screen(progress, row, valid, active & (progress.phase == SCREEN), plan)
    # A branch pays only if the gate drops most rows, or if even an idle tick's pricing is costly.
    if plan.lockstep or (progress.state.queue is None and plan.method == "primal"):
        return _learn(progress, row, active, plan)
    return when(progress.phase != DONE, lambda old: _learn(old, row, active, plan), progress)


def next_row(progress: Progress) -> Progress:
    """Move to the next row, if the current one is done."""
    done = progress.phase == DONE
    phase = jnp.where(done, SCREEN, progress.phase)
    return replace(progress, position=progress.position + done, phase=phase)


def _oldest_residual(state: State) -> Array:
    return state.tableau.experts + state.entered % state.size


def _screen(progress: Progress, row: HingeRows, valid: Array, new: Array, plan: Plan) -> Progress:
    """If the row is `new`, check it, score it, and decide whether anything enters the window."""
    state, usable = _check_row(progress.state, row, valid & new)
    score, enters = jnp.where(usable, matmul(row.agreement, state.weights), 0), usable
    if state.queue is not None:
        state, enters = _gate(state, state.queue, row, usable, plan.lockstep)
    phase = jnp.where(new, jnp.where(enters, ENTER, DONE), progress.phase)
    score, pivots = jnp.where(new, score, progress.score), jnp.where(new, 0, progress.pivots)
    return replace(progress, state=state, phase=phase, score=score, pivots=pivots)


def _check_row(state: State, row: HingeRows, valid: Array) -> tuple[State, Array]:
    """Flag a row that cannot be learned. Return the state, and whether the row is usable."""
    size = maximum(jnp.abs(row.agreement))
    finite, in_range = jnp.isfinite(size) & jnp.isfinite(row.margin), size <= LARGEST_AGREEMENT
    weighs = jnp.bool(True) if row.weight is None else jnp.isfinite(row.weight) & (row.weight >= 0)
    state = state.flag(valid & ~finite, Status.NOT_FINITE)
    state = state.flag(valid & finite & ~in_range, Status.OUT_OF_RANGE)
    state = state.flag(valid & ~weighs, Status.BAD_WEIGHT)
    usable = valid & finite & in_range & weighs
    return replace(state, seen=state.seen + usable), usable


def _gate(
    state: State, queue: GateQueue, row: HingeRows, usable: Array, lockstep: bool
) -> tuple[State, Array]:
    """Queue a row if it is unfitted. Return the state, and whether the queue now enters the window.

    A queue that is too short at the end of its batch is dropped.
    """
    rounding = tolerances(row.margin).gain / state.tableau.scale
    loss = row.weighted(row.shortfall(state.weights) - rounding)
    unfitted = usable & (loss > queue.mean_loss)
    rows = queue.rows.write_if(unfitted, queue.length, row, lockstep=lockstep)
    length = queue.length + unfitted
    ends = usable & (state.seen % rows.margin.size == 0)
    enters = ends & (length >= queue.threshold) & (length > 0)
    queue = replace(queue, rows=rows, length=jnp.where(ends & ~enters, 0, length))
    return replace(state, queue=queue), enters


def _learn(progress: Progress, row: HingeRows, active: Array, plan: Plan) -> Progress:
    """Go through the phases `ENTER` and `PIVOT`."""
    if plan.whole_rows:  # The forced pivot comes first, so that the row can enter in this tick.
        progress, _ = _pivot(progress, active & (progress.phase == ENTER), False, 1, plan)
    progress = _enter(progress, row, active, plan)

    pivoting = active & (progress.phase == PIVOT)
    if plan.whole_rows:
        progress, _ = _pivot(progress, False, pivoting, plan.max_pivots or 0, plan)
        downhill, ends = jnp.bool(False), pivoting  # Only an exact step reads `downhill`.
    else:
        forcing = active & (progress.phase == ENTER)
        progress, downhill = _pivot(progress, forcing, pivoting, 1, plan)
        budget = plan.budget(progress.state.tableau.place.size)
        ends = pivoting & (~downhill | (progress.spent >= budget))
    return when(ends, lambda old: _finish(old, downhill, plan), progress, lockstep=plan.lockstep)


def _enter(progress: Progress, row: HingeRows, active: Array, plan: Plan) -> Progress:
    """Replace the window's oldest row with the waiting one, unless a forced pivot is needed."""
    state, lockstep = progress.state, plan.lockstep
    residual = _oldest_residual(state)
    enters = active & (progress.phase == ENTER)
    if not plan.dual:  # The dual method makes its own forced pivot.
        enters &= take(state.tableau.place, residual) >= 0
    if state.queue is not None:
        row = state.queue.rows.at(progress.dequeued)
    window = state.window.write_if(enters, state.entered % state.size, row, lockstep=lockstep)

    def update_tableau(progress: Progress) -> Progress:
        state = progress.state
        tableau = replace(state.tableau, costs=window.costs())
        agreement, margin = tableau.scale * row.agreement, tableau.scale * state.prior.margin(row)
        if plan.dual:
            tableau, spent = methods.slide(tableau, residual, agreement, margin, plan)
        else:
            tableau, spent = tableau.overwrite(residual, agreement, margin, lockstep), jnp.int32(0)
        state = replace(state, tableau=tableau, entered=state.entered + 1)
        due = state.entered % ROWS_BETWEEN_REBUILDS == 0
        due |= _needs_rescaling(tableau.scale, window, row, lockstep)
        progress = replace(progress, state=state, phase=jnp.int32(PIVOT), retries=jnp.int32(0))
        progress = replace(progress, pivots=progress.pivots + spent, spent=spent, rebuild_due=due)
        return replace(progress, dequeued=progress.dequeued + 1, moved=progress.moved | plan.dual)

    progress = when(enters, update_tableau, progress, lockstep=lockstep)
    return replace(progress, state=replace(progress.state, window=window))


def _pivot(
    progress: Progress, forcing: Array | bool, pivoting: Array | bool, unrolled: int, plan: Plan
) -> tuple[Progress, Array]:
    """Make the oldest row's residual basic if `forcing`, or pivot downhill if `pivoting`.

    Returns:
        The progress, and whether some column still leads downhill.
    """
    state = progress.state
    budget = jnp.where(pivoting, plan.budget(state.tableau.place.size) - progress.spent, 0)
    if plan.dual:
        walk = methods.recover(state.tableau, budget, plan)
    else:
        column = -1 - take(state.tableau.place, _oldest_residual(state))
        forced = jnp.where(forcing & (column >= 0), column, NO_COLUMN)
        budget = jnp.where(forced != NO_COLUMN, 1, budget)
        walk = methods.optimize(state.tableau, budget, plan, forced, unrolled)
    counted = jnp.where(pivoting, walk.pivots, 0)
    pivots, spent = progress.pivots + counted, progress.spent + counted
    state, moved = replace(state, tableau=walk.tableau), progress.moved | (walk.pivots > 0)
    progress = replace(progress, state=state, pivots=pivots, spent=spent, moved=moved)
    return progress, walk.column != NO_COLUMN


def _finish(progress: Progress, downhill: Array, plan: Plan) -> Progress:
    """Report the weights. An exact step that has drifted or stalled is rebuilt and solved again."""
    lockstep = plan.lockstep
    state, again = _report_weights(progress.state, lockstep), jnp.bool(False)
    if plan.max_pivots is None:
        no_drift = jnp.zeros_like(progress.score)
        drift = when(progress.moved, lambda _: _drift(state, lockstep), no_drift, lockstep=lockstep)
        last_try = progress.retries == RETRIES
        # The comparisons are negated so that NaN counts as drift.
        state = state.flag(last_try & downhill, Status.STALLED)
        state = state.flag(last_try & ~(drift < FLAGGED_DRIFT), Status.INACCURATE)
        again = progress.rebuild_due | (~last_try & (downhill | ~(drift < 1)))

    more_queued = jnp.bool(False)
    if state.queue is not None:
        more_queued = (progress.dequeued > 0) & (progress.dequeued < state.queue.length)
        emptied = (progress.dequeued > 0) & ~more_queued & ~again
        length = jnp.where(emptied, 0, state.queue.length)
        queue = replace(state.queue, length=length, mean_loss=state.mean_loss())
        state = replace(state, queue=queue)

    phase = jnp.where(again, PIVOT, jnp.where(more_queued, ENTER, DONE))
    dequeued = jnp.where(again | more_queued, progress.dequeued, 0)
    retries, stale = progress.retries + ~progress.rebuild_due, again | progress.rebuild_due
    progress = replace(progress, retries=retries, stale=stale, rebuild_due=jnp.bool(False))
    progress = replace(progress, spent=jnp.int32(0), moved=again)
    return replace(progress, state=state, phase=phase, dequeued=dequeued)


def _report_weights(state: State, lockstep: bool) -> State:
    """Copy the tableau's weights to the state: negative ones as zero, and the rest rescaled."""
    free = state.tableau.weights()
    free = jnp.where(free > tolerances(free).zero / 2, free, 0)
    whole = total(free, lockstep=lockstep)
    usable = (whole > 0) & (whole < jnp.inf) & (state.entered > 0)
    return replace(state, weights=jnp.where(usable, state.prior.blend(free / whole), state.weights))


def _drift(state: State, lockstep: bool) -> Array:
    """Return how far the tableau's loss is from the window's true loss, over the tolerance."""
    loss = total(jnp.maximum(state.window.shortfall(state.weights), 0), lockstep=lockstep)
    loss = state.tableau.scale * loss
    in_tableau = total(jnp.maximum(-state.tableau.values, 0), lockstep=lockstep)
    gap = loss - (1 - state.prior.share) * in_tableau
    allowed = tolerances(loss)
    return jnp.abs(gap) / jnp.maximum(allowed.drift, allowed.relative_drift * loss)


def rebuild(progress: Progress, plan: Plan) -> Progress:
    """Build a stale tableau afresh at its basis, or near it if that is singular or infeasible."""
    state = progress.state
    basis, scale = state.tableau.basis(), _scale_for(_largest_agreement(state.window))
    margins = state.prior.margin(state.window)
    agreement, margins = scale * state.window.agreement, scale * margins
    tableau = _eliminate(SimplexTableau.all_slack(agreement, margins, scale), basis, plan.lockstep)
    tableau = _refine(tableau, agreement, margins).break_ties(gather(basis, tableau.basic) < 0)
    if not plan.dual:  # Primal pivots assume that the tableau is feasible.
        tableau, _, _ = make_feasible(tableau, PIVOTS_PER_VARIABLE * basis.size)
    tableau = replace(tableau, costs=state.window.costs()).reprice()
    state = replace(state, tableau=tableau.refresh_norms(lockstep=plan.lockstep))
    return replace(progress, state=state, stale=jnp.bool(False))


def _eliminate(slack: SimplexTableau, basis: Array, lockstep: bool) -> SimplexTableau:
    """Reach a basis by Gauss-Jordan elimination with partial pivoting. Stop if it is singular."""
    window = slack.excess - slack.experts
    leaves = (gather(basis, slack.basic) == 0) & (jnp.arange(slack.values.size) <= window)
    enters = basis[: slack.experts] != 0

    def one_pivot(carry: tuple[SimplexTableau, Array]) -> tuple[SimplexTableau, Array]:
        tableau = carry[0]
        must_leave = leaves & (tableau.basic >= tableau.experts)
        may_enter = enters & (tableau.nonbasic < tableau.experts)
        row = loops.first(must_leave)
        sizes = jnp.where(may_enter, jnp.abs(take(tableau.edges, row, axis=1)), 0)
        column, size = loops.nearly_largest(sizes)
        found = take(must_leave, row) & (size > tolerances(size).pivot / 10)
        pivot = tableau.pivot_at(column, row)
        exchange = functools.partial(SimplexTableau.exchange, pivot=pivot, lockstep=lockstep)
        return when(found, exchange, tableau, lockstep=lockstep), found

    start, most = (slack, jnp.bool(True)), min(slack.experts, window + 1)
    if lockstep:  # There is one pivot for each basic weight, so the host need not be asked.
        return lax.fori_loop(0, most, lambda _, carry: one_pivot(carry), start)[0]
    return repeat(one_pivot, start, lambda carry: carry[1])[0]


def _refine(tableau: SimplexTableau, agreement: Array, margins: Array) -> SimplexTableau:
    """Take one step of iterative refinement, which moves the non-basic variables back to zero."""
    weights = tableau.weights()
    residuals = matmul(agreement, weights) - margins
    actual = jnp.concatenate([weights, residuals, weights.sum(keepdims=True) - 1])
    values = gather(actual, tableau.basic) - matmul(gather(actual, tableau.nonbasic), tableau.edges)
    return replace(tableau, values=jnp.where(tableau.basic == tableau.excess, 1, values))


def _largest_agreement(window: HingeRows) -> Array:
    return maximum(jnp.abs(minima(-jnp.abs(window.agreement), axis=1)))


def _scale_for(largest: Array) -> Array:
    scale = jnp.minimum(2 ** -jnp.ceil(jnp.log2(largest)), LARGEST_SCALE)
    return jnp.where((largest > 0) & (largest < 1 / SCALE_LEEWAY), scale, 1)


def _needs_rescaling(scale: Array, window: HingeRows, newest: HingeRows, lockstep: bool) -> Array:
    """Return whether a window that has just taken a row needs another scale."""

    def out_of_range(largest: Array) -> Array:
        return (scale * largest < 1 / SCALE_LEEWAY) | (scale * largest > SCALE_LEEWAY)

    def check_window(_: Array) -> Array:
        largest = _largest_agreement(window)
        return out_of_range(largest) & (_scale_for(largest) != scale)

    # The whole window is read only if the newest row is out of range.
    doubtful = out_of_range(maximum(jnp.abs(newest.agreement)))
    return when(doubtful, check_window, jnp.bool(False), lockstep=lockstep)
