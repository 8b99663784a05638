"""One user's stream: score each row, screen it, pass it through the gate, and learn it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import container, matmul
from jaxcl._kernel import one_at_a_time, ordinal, repeat, when
from jaxcl.ist._learn import learn
from jaxcl.ist._methods import METHODS, Plan
from jaxcl.ist._state import Queue, Rows, State
from jaxcl.ist._status import Status
from jaxcl.ist._tableau import tolerances

LARGEST_AGREEMENT = 1 + 1e-5  # Differences of probabilities may round to just over 1.


@container
class Info:
    """What one step did."""

    score: Array  # agreement . weights before the row was learned; 0 for padding or a bad row
    pivots: Array


def _screen(state: State, row: Rows, valid: Array) -> tuple[State, Array]:
    """Flag a row that cannot be learned. Returns whether it can."""
    size = lax.bitcast_convert_type(ordinal(jnp.abs(row.agreement)).max(), row.margin.dtype)
    finite = jnp.isfinite(size) & jnp.isfinite(row.margin)
    state = state.flag(valid & ~finite, Status.NOT_FINITE)
    state = state.flag(valid & finite & (size > LARGEST_AGREEMENT), Status.OUT_OF_RANGE)
    sound = valid & finite & (size <= LARGEST_AGREEMENT)
    return replace(state, seen=state.seen + sound), sound


def _gate(state: State, queue: Queue, row: Rows, sound: Array, plan: Plan) -> tuple[State, Array]:
    """Queue an unfitted row, and at the end of a batch learn the queue or drop it."""
    unfitted = row.shortfall(state.weights) > queue.mean_loss + tolerances(row.margin).gain
    rows = when(
        sound & unfitted,
        lambda rows: rows.set(queue.length, row),
        queue.rows,
        lockstep=plan.lockstep,
    )
    length = queue.length + (sound & unfitted)
    ends = sound & (state.seen % rows.margin.size == 0)
    due = jnp.where(ends & (length >= queue.threshold), length, 0)

    def learn_next(turn: tuple[State, Array, Array, Array]) -> tuple[State, Array, Array, Array]:
        state, done, spent, _ = turn
        state, pivots = learn(state, rows.at(done), plan)
        return state, done + 1, spent + pivots, mean_loss(state)

    start = (state, jnp.int32(0), jnp.int32(0), queue.mean_loss)
    state, _, spent, loss = repeat(learn_next, start, lambda turn: turn[1] < due)
    queue = Queue(rows, jnp.where(ends, 0, length), queue.threshold, loss)
    return replace(state, queue=queue), spent


def mean_loss(state: State) -> Array:
    """The loss for each row in the window."""
    return state.loss() / jnp.clip(state.entered, 1, state.size).astype(state.weights.dtype)


def step(state: State, row: Rows, valid: Array, plan: Plan) -> tuple[State, Info]:
    """Score one row, then learn it or queue it."""
    state, sound = _screen(state, row, valid)
    score = jnp.where(sound, matmul(row.agreement, state.weights), 0)
    if state.queue is None:
        state, pivots = when(
            sound,
            lambda turn: learn(turn[0], row, plan),
            (state, jnp.int32(0)),
            lockstep=plan.lockstep,
        )
    else:
        state, pivots = _gate(state, state.queue, row, sound, plan)
    return state, Info(score, pivots)


def advance(
    max_pivots: int | None, history: bool, state: State, rows: Rows, valid: Array
) -> tuple[State, Info | None]:
    """Take one user through a stream of rows."""

    def program(
        state: State, rows: Rows, valid: Array, *, lockstep: bool
    ) -> tuple[State, Info | None]:
        plan = Plan(METHODS[state.method], max_pivots, lockstep)

        def turn(state: State, offered: tuple[Rows, Array]) -> tuple[State, Info | None]:
            row, valid = offered
            row = replace(row, agreement=row.agreement.astype(state.weights.dtype))
            state, info = step(state, row, valid, plan)
            return state, info if history else None

        return lax.scan(turn, state, (rows, valid))

    return one_at_a_time(program, state.tableau.place.size, state, rows, valid)
