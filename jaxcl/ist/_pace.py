"""Whose turn it is: each user's until the stream ends, or every user's at once."""

import functools
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.batching import batched
from jaxcl._core.containers import container
from jaxcl._core.loops import put, repeat, take, when
from jaxcl._core.operations import varying_like
from jaxcl.ist._notes import Notes, Wanted
from jaxcl.ist._state import Rows, State
from jaxcl.ist._turn import ROWS_BETWEEN_REBUILDS, Phase, Progress, advanced, mend, turn
from jaxcl.ist.methods import METHODS, Plan

T = TypeVar("T")
Carry = tuple[Progress, Notes]

TURNS_PER_BLOCK = 64  # It divides the rows between rebuilds, so a user waits for one only once.
TYPICAL_TURNS_PER_ROW = 4
# The slowest user takes about half as many turns again as the average one. So if this share of the
# users, those furthest behind, take part in each block, then all finish together, and no later.
SHARE_AT_WORK = 2 / 3


def advance(
    state: State,
    rows: Rows,
    valid: Array,
    max_pivots: int | None,
    wanted: Wanted,
    phase: Phase = Phase.OFFER,
) -> tuple[State, Notes]:
    """Take one user through a stream of rows. Under `vmap` it suits the platform."""
    progress, steps, method = Progress.start(state, phase), valid.size, METHODS[state.method]
    carry = progress, wanted.blank(progress, steps)
    if steps > 0:
        in_turn = functools.partial(alone, Plan(method, max_pivots, False), wanted)
        at_once = functools.partial(together, Plan(method, max_pivots, True), wanted)
        size = state.tableau.place.size
        carry = batched(
            in_turn, lambda *batch: at_once(*batch)[0], size, carry, rows, valid, whole_batch=True
        )
    return carry[0].state, wanted.map(lambda stride, leaf: leaf[: steps // stride], carry[1])


def alone(plan: Plan, wanted: Wanted, carry: Carry, rows: Rows, valid: Array) -> Carry:
    """One user's whole stream."""

    def one_turn(carry: Carry) -> Carry:
        progress, notes = carry
        at = progress.position
        progress = turn(progress, rows.at(at), take(valid, at), ~progress.stale, plan)
        notes = wanted.map(
            lambda stride, kept, new: put(kept, lax.div(at, jnp.int32(stride)), new),
            notes,
            wanted.of(progress),
        )
        return when(progress.stale, lambda old: mend(old, plan), advanced(progress)), notes

    return repeat(one_turn, carry, lambda carry: carry[0].position < valid.size)


@container
class Tally:
    """How much masked work a batch took."""

    turns: Array  # that each lane took
    rebuilds: Array  # that each of the lanes for rebuilding made


def block_shape(plan: Plan, users: int, steps: int) -> tuple[int, int, int]:
    """The turns in a block, the users who take them, and the users who are rebuilt at a time."""
    expected = steps if plan.whole_rows else TYPICAL_TURNS_PER_ROW * steps
    turns = TURNS_PER_BLOCK
    if expected < ROWS_BETWEEN_REBUILDS:  # Equal blocks waste fewer of a short call's turns.
        turns = math.ceil(expected / math.ceil(expected / TURNS_PER_BLOCK))
    lanes = users if plan.whole_rows else math.ceil(SHARE_AT_WORK * users)
    rows = turns if plan.whole_rows else turns / 2
    return turns, lanes, math.ceil(users * rows / ROWS_BETWEEN_REBUILDS)


def _some(batch: T, lanes: Array) -> T:
    return jax.tree.map(lambda leaf: leaf[lanes], batch)


def _returned(batch: T, lanes: Array, some: T) -> T:
    return jax.tree.map(
        lambda leaf, new: leaf.at[lanes].set(new, mode="drop", unique_indices=True), batch, some
    )


def together(
    plan: Plan, wanted: Wanted, carry: Carry, rows: Rows, valid: Array
) -> tuple[Carry, Tally]:
    """A batch of users in blocks of masked turns, each user at their own row.

    The host is asked only between blocks, and only there are stale users gathered and rebuilt. No
    user's result depends on who else is in the batch.
    """
    users, steps = valid.shape
    turns, at_work, at_rebuild = block_shape(plan, users, steps)

    def one_turn(lanes: Array, carry: Carry) -> Carry:
        progress, notes = carry
        at = progress.position
        offered = jax.tree.map(lambda leaf: leaf.at[lanes, at].get(mode="clip"), (rows, valid))
        row, real = lax.optimization_barrier(offered)  # Or each reader would gather it again.
        awake = (at < steps) & ~progress.stale
        progress = jax.vmap(functools.partial(turn, plan=plan))(progress, row, real, awake)
        notes = wanted.map(
            lambda stride, kept, new: kept.at[lanes, lax.div(at, jnp.int32(stride))].set(
                new, mode="drop", unique_indices=True, wrap_negative_indices=False
            ),
            notes,
            jax.vmap(wanted.of)(progress),
        )
        return advanced(progress), notes

    def take_turns(lanes: Array, carry: Carry) -> Carry:
        return lax.fori_loop(0, turns, lambda _, carry: one_turn(lanes, carry), carry)

    def rebuild_some(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, rebuilds = carry
        stale, lanes = lax.top_k(progress.stale.astype(jnp.int32), at_rebuild)
        mended = jax.vmap(functools.partial(mend, plan=plan))(_some(progress, lanes))
        return _returned(progress, jnp.where(stale, lanes, users + lanes), mended), rebuilds + 1

    def block(whole: tuple[Carry, Tally]) -> Any:
        (progress, notes), tally = whole
        if at_work == users:
            progress, notes = take_turns(jnp.arange(users), (progress, notes))
        else:
            _, lanes = lax.top_k(-progress.position, at_work)
            some, notes = take_turns(lanes, (_some(progress, lanes), notes))
            progress = _returned(progress, lanes, some)
        progress, rebuilds = repeat(
            rebuild_some, (progress, tally.rebuilds), lambda carry: carry[0].stale.any()
        )
        return (progress, notes), Tally(tally.turns + turns, rebuilds)

    start = varying_like((carry, Tally(jnp.int32(0), jnp.int32(0))), carry)
    return repeat(block, start, lambda whole: (whole[0][0].position < steps).any())
