"""Run users one at a time on a CPU, or together in masked ticks on an accelerator.

Either way, a `StepRecord` is kept of what each row did.

On an accelerator the ticks come in *blocks*, and each user is at their own row. The device waits
for the host only between blocks. That is also when the users with stale tableaus are gathered and
rebuilt. No user's result depends on who else is in the batch.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.batching import batched
from jaxcl._core.containers import container
from jaxcl._core.loops import gather, put, repeat, take, when
from jaxcl.ist._phases import ROWS_BETWEEN_REBUILDS, Progress, next_row, rebuild, tick
from jaxcl.ist._state import HingeRows, State
from jaxcl.ist.methods import Plan

Carry = tuple[Progress, "StepRecord"]
Stream = tuple[HingeRows, Array]  # the rows, and which of them are valid

NO_ROW = -1
TICKS_PER_BLOCK = 64  # It divides the rows between rebuilds, so a user waits for each only once.
TYPICAL_TICKS_PER_ROW = 4
# The slowest user takes about one and a half times the average user's ticks. So only this share of
# the users, those furthest behind, take part in each block, and the batch still ends no later.
ACTIVE_SHARE = 2 / 3


@container
class Vertex:
    """The part of a state that `_gradient` needs to differentiate the weights."""

    free: Array  # (experts,) the weights, without the prior
    tight: Array  # (columns,) the `origin` of each column's tight row, or `NO_ROW` for a weight
    edges: Array  # (columns, experts), or (columns, rows) if that is smaller; in the rows' units
    place: Array  # (experts,) each weight's position along an edge; negative if it is non-basic
    entered: Array
    seen: Array

    @staticmethod
    def of(state: State) -> "Vertex":
        """Read a user's current vertex."""
        tableau, experts = state.tableau, state.tableau.experts
        edges, place = tableau.edges, tableau.place[:experts]
        if experts < tableau.values.size:
            edges = jnp.take(edges, place, axis=1, mode="clip")
            place = jnp.where(place >= 0, jnp.arange(experts, dtype=place.dtype), -1)
        origins = jnp.pad(state.window.origin, (experts, 1), constant_values=NO_ROW)
        free, tight = tableau.weights(), gather(origins, tableau.nonbasic)
        return Vertex(free, tight, tableau.scale * edges, place, state.entered, state.seen)


@container
class StepRecord:
    """What one step did or, with a leading axis, each step of a stream.

    A field that was not asked for is None.
    """

    score: Any  # agreement . weights before the row was learned; 0 for padding or a bad row
    pivots: Any
    weights: Any  # after the row
    vertex: Any  # after the row

    @staticmethod
    def of(progress: Progress, plan: Plan) -> "StepRecord":
        """Return the current row's record, as it now stands."""
        score, pivots = (progress.score, progress.pivots) if plan.history else (None, None)
        weights = progress.state.weights if plan.weights_every else None
        vertex = Vertex.of(progress.state) if plan.vertices else None
        return StepRecord(score, pivots, weights, vertex)


def _by_stride(function: Callable[..., Array], plan: Plan, *records: StepRecord) -> StepRecord:
    """Call `function(stride, *leaves)` for each array. It has one entry for `stride` rows."""
    strides = jax.tree.broadcast(StepRecord(1, 1, plan.weights_every or 1, 1), records[0])
    return jax.tree.map(function, strides, *records)


def blank_records(progress: Progress, plan: Plan, steps: int) -> StepRecord:
    """Make room for a stream's records. Every tick overwrites the entry of its current row."""

    def zeros(stride: int, leaf: Array) -> Array:
        return jnp.zeros((-(-steps // stride), *leaf.shape), leaf.dtype)

    return _by_stride(zeros, plan, jax.eval_shape(StepRecord.of, progress, plan))


def run_stream(plan: Plan, state: State, stream: Stream) -> tuple[State, StepRecord]:
    """Take one user through a stream. Under `vmap`, this suits itself to the platform."""
    progress, steps = Progress.start(state, plan), stream[1].size
    carry = progress, blank_records(progress, plan, steps)
    if steps > 0:
        cpu = functools.partial(_run_alone, plan)
        accelerator = functools.partial(_run_together, replace(plan, lockstep=True))
        carry = batched(cpu, accelerator, state.tableau.place.size, carry, stream, whole_batch=True)
    # A last entry that spans fewer rows than its stride is dropped.
    return carry[0].state, _by_stride(lambda stride, leaf: leaf[: steps // stride], plan, carry[1])


def _run_alone(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """The CPU's program: tick one user until the stream ends."""
    rows, valid = stream

    def one_tick(carry: Carry) -> Carry:
        progress, records = carry
        at = progress.position

        def write(stride: int, kept: Array, new: Array) -> Array:
            return put(kept, lax.div(at, jnp.int32(stride)), new)

        progress = tick(progress, rows.at(at), take(valid, at), ~progress.stale, plan)
        records = _by_stride(write, plan, records, StepRecord.of(progress, plan))
        progress = next_row(progress)
        return when(progress.stale, lambda old: rebuild(old, plan), progress), records

    return repeat(one_tick, carry, lambda carry: carry[0].position < valid.size)


def _run_together(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """The accelerator's program: run blocks until every user's stream ends."""
    users, steps = stream[1].shape
    rebuild_some = functools.partial(rebuild_round, plan, block_shape(plan, users, steps)[2])

    def block_and_rebuilds(carry: Carry) -> Carry:
        progress, records = run_block(plan, carry, stream)
        return repeat(rebuild_some, progress, lambda progress: progress.stale.any()), records

    return repeat(block_and_rebuilds, carry, lambda carry: (carry[0].position < steps).any())


def block_shape(plan: Plan, users: int, steps: int) -> tuple[int, int, int]:
    """Return the ticks in a block, how many users take them, and how many are rebuilt at a time."""
    expected = steps if plan.whole_rows else TYPICAL_TICKS_PER_ROW * steps
    ticks = TICKS_PER_BLOCK
    if expected < ROWS_BETWEEN_REBUILDS:  # In a short call, equal blocks waste fewer ticks.
        ticks = math.ceil(expected / math.ceil(expected / TICKS_PER_BLOCK))
    active = users if plan.whole_rows else math.ceil(ACTIVE_SHARE * users)
    rows = ticks if plan.whole_rows else ticks / 2
    return ticks, active, math.ceil(users * rows / ROWS_BETWEEN_REBUILDS)


def run_block(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """Give one block of masked ticks to the users who are furthest behind."""
    (progress, records), (users, steps) = carry, stream[1].shape
    ticks, count, _ = block_shape(plan, users, steps)
    chosen = jnp.arange(users) if count == users else lax.top_k(-progress.position, count)[1]

    def one_tick(_: Array, carry: Carry) -> Carry:
        progress, records = carry
        at = progress.position

        def write(stride: int, kept: Array, new: Array) -> Array:
            entries = kept.at[chosen, lax.div(at, jnp.int32(stride))]
            return entries.set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

        current = jax.tree.map(lambda leaf: leaf.at[chosen, at].get(mode="clip"), stream)
        row, valid = lax.optimization_barrier(current)  # Or each reader would gather it again.
        active = (at < steps) & ~progress.stale
        progress = jax.vmap(functools.partial(tick, plan=plan))(progress, row, valid, active)
        new = jax.vmap(StepRecord.of, (0, None))(progress, plan)
        return next_row(progress), _by_stride(write, plan, records, new)

    if count == users:
        return lax.fori_loop(0, ticks, one_tick, carry)
    some, records = lax.fori_loop(0, ticks, one_tick, (_gather_users(progress, chosen), records))
    return _scatter_users(progress, chosen, some), records


def rebuild_round(plan: Plan, count: int, progress: Progress) -> Progress:
    """Rebuild the tableaus of up to `count` stale users."""
    stale, chosen = lax.top_k(progress.stale.astype(jnp.int32), count)
    rebuilt = jax.vmap(functools.partial(rebuild, plan=plan))(_gather_users(progress, chosen))
    # Users who were not stale are written out of range, which drops them.
    return _scatter_users(progress, jnp.where(stale, chosen, progress.stale.size + chosen), rebuilt)


def _gather_users(batch: Progress, chosen: Array) -> Progress:
    return jax.tree.map(lambda leaf: leaf[chosen], batch)


def _scatter_users(batch: Progress, chosen: Array, some: Progress) -> Progress:
    def write(leaf: Array, new: Array) -> Array:
        return leaf.at[chosen].set(new, mode="drop", unique_indices=True)

    return jax.tree.map(write, batch, some)
