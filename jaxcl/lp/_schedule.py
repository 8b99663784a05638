"""Run streams one at a time on a CPU, or together in masked ticks on an accelerator.

Either way, a `Record` is kept of what each row did.

On an accelerator the ticks come in *blocks*, and each stream is at its own row. The device waits
for the host only between blocks. That is also when the streams with stale tableaus are gathered and
rebuilt. No stream's result depends on which others are in the batch.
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
from jaxcl.lp._phases import ROWS_BETWEEN_REBUILDS, Progress, tick
from jaxcl.lp._program import Rows
from jaxcl.lp._rebuild import rebuild
from jaxcl.lp.primal import Plan
from jaxcl.lp.state import State

Carry = tuple[Progress, "Record"]
Stream = tuple[Rows, Array]  # the rows, and which of them are valid

TICKS_PER_BLOCK = 64  # It divides the rows between rebuilds, so a stream waits for each only once.
# The slowest stream takes about one and a half times the average stream's ticks. So only this share
# of them, those furthest behind, take part in each block, and the batch still ends no later.
ACTIVE_SHARE = 2 / 3


@container
class Vertex:
    """The part of a state that `gradient` needs to differentiate `x`."""

    x: Array
    tight: Array  # (columns,) the number of each non-basic variable
    inverse: Array  # (columns, variables) how `x` moves with each of those, in the rows' own units
    entered: Array

    @staticmethod
    def of(state: State) -> "Vertex":
        """Read a state's vertex."""
        tight, inverse, units = state.tableau.nonbasic.number, state.tableau.inverse(), state.units
        own = units.columns if units else jnp.ones_like(state.x)
        sizes = gather(jnp.concatenate([own, state.sizes]), tight)
        inverse = (jax.vmap(units.direction)(inverse) if units else inverse) / sizes[:, None]
        return Vertex(state.x, tight, inverse, state.entered)


@container
class Record:
    """What each step of a stream did. A field that was not asked for is None.

    Each array has an extra first entry, for the solving of a program that came `unsolved`.
    """

    score: Any  # `a @ x` before the row entered; 0 for a row that is not valid
    pivots: Any
    status: Any
    x: Any  # after the row
    vertex: Any  # after the row

    @staticmethod
    def of(progress: Progress, plan: Plan) -> "Record":
        """Return the current row's record, as it now stands."""
        state = progress.state
        score, pivots = (progress.score, progress.pivots) if plan.history else (None, None)
        status = state.status if plan.history and plan.checks else None
        x = state.x if plan.snapshots_every else None
        return Record(score, pivots, status, x, Vertex.of(state) if plan.vertices else None)


def _by_stride(function: Callable[..., Array], plan: Plan, *records: Record) -> Record:
    """Call `function(stride, *leaves)` for each array. It has one entry for `stride` rows."""
    strides = jax.tree.broadcast(Record(1, 1, 1, plan.snapshots_every or 1, 1), records[0])
    return jax.tree.map(function, strides, *records)


def _entry(position: Array, stride: int) -> Array:
    return lax.div(position + stride, jnp.int32(stride))


def start(plan: Plan, state: State, steps: int) -> Carry:
    """Make room for a stream's records. Every tick overwrites the entry of its current row."""

    def zeros(stride: int, leaf: Array) -> Array:
        return jnp.zeros((1 - (-steps // stride), *leaf.shape), leaf.dtype)

    progress = Progress.start(state)
    return progress, _by_stride(zeros, plan, jax.eval_shape(Record.of, progress, plan))


def run_stream(plan: Plan, state: State, stream: Stream) -> tuple[State, Record]:
    """Take one state through a stream. Under `vmap`, this suits itself to the platform."""
    if (steps := stream[1].size) == 0:  # A kernel cannot take empty arrays.
        stream = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[1:]), leaf.dtype), stream)
    cpu = functools.partial(_run_alone, plan)
    accelerator = functools.partial(_run_together, replace(plan, lockstep=True))
    carry, size = start(plan, state, stream[1].size), state.tableau.place.size
    progress, records = batched(cpu, accelerator, size, carry, stream, whole_batch=True)
    # A last entry that spans fewer rows than its stride is dropped.
    records = _by_stride(lambda stride, leaf: leaf[: 1 + steps // stride], plan, records)
    return progress.state, records


def _next_row(progress: Progress, done: Array) -> Progress:
    return replace(progress, position=progress.position + done)


def _rebuilt(progress: Progress, lockstep: bool) -> Progress:
    return replace(progress, state=rebuild(progress.state, lockstep))


def _run_alone(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """The CPU's program: tick one stream until it ends."""
    # Integers are converted at once here, and not one by one wherever they are read.
    stream = replace(stream[0], a=stream[0].a.astype(stream[0].b.dtype)), stream[1]

    def one_tick(carry: Carry) -> Carry:
        progress, records = carry
        at = progress.position

        def write(stride: int, kept: Array, new: Array) -> Array:
            return put(kept, _entry(at, stride), new)

        progress = when(progress.state.stale, lambda old: _rebuilt(old, False), progress)
        row, valid = jax.tree.map(lambda leaf: take(leaf, at), stream)
        progress, done = tick(progress, row, valid, jnp.bool(True), plan)
        records = _by_stride(write, plan, records, Record.of(progress, plan))
        return _next_row(progress, done), records

    return repeat(one_tick, carry, lambda carry: carry[0].position < stream[1].size)


def _run_together(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """The accelerator's program: run blocks until every stream ends."""
    streams, steps = stream[1].shape
    rebuild_some = functools.partial(rebuild_round, block_shape(plan, streams, steps)[2], steps)

    def rebuilds_and_block(carry: Carry) -> Carry:
        progress = repeat(rebuild_some, carry[0], lambda progress: held_up(progress, steps).any())
        return run_block(plan, (progress, carry[1]), stream)

    return repeat(rebuilds_and_block, carry, lambda carry: (carry[0].position < steps).any())


def held_up(progress: Progress, steps: int) -> Array:
    """Return which streams are waiting for a rebuild."""
    return progress.state.stale & (progress.position < steps)


def block_shape(plan: Plan, streams: int, steps: int) -> tuple[int, int, int]:
    """Return the ticks in a block, how many streams take them, and how many are rebuilt at once."""
    expected = steps if plan.whole_rows else plan.typical_pivots * steps
    ticks = TICKS_PER_BLOCK
    if expected < ROWS_BETWEEN_REBUILDS:  # In a short call, equal blocks waste fewer ticks.
        ticks = math.ceil(expected / math.ceil(expected / TICKS_PER_BLOCK))
    active = streams if plan.whole_rows or steps == 1 else math.ceil(ACTIVE_SHARE * streams)
    rows = ticks if plan.whole_rows else ticks / 2  # for a stream, in one block
    rebuilt = streams if plan.cold else math.ceil(streams * rows / ROWS_BETWEEN_REBUILDS)
    return ticks, active, rebuilt


def run_block(plan: Plan, carry: Carry, stream: Stream) -> Carry:
    """Give one block of masked ticks to the streams that are furthest behind."""
    (progress, records), (streams, steps) = carry, stream[1].shape
    ticks, count, _ = block_shape(plan, streams, steps)
    chosen = jnp.arange(streams) if count == streams else lax.top_k(-progress.position, count)[1]
    rows = stream[0]
    numbers = jnp.stack([rows.b, rows.below, rows.above, stream[1]], -1)  # One kernel gathers them.

    def one_tick(_: Array, carry: Carry) -> Carry:
        progress, records = carry
        at = progress.position

        def write(stride: int, kept: Array, new: Array) -> Array:
            entries = kept.at[chosen, jnp.where(at < steps, _entry(at, stride), kept.shape[1])]
            return entries.set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

        current = tuple(leaf.at[chosen, at].get(mode="clip") for leaf in (rows.a, numbers))
        a, own = lax.optimization_barrier(current)  # Or each reader would gather them again.
        row, valid = Rows(a, *own.T[:3]), own[:, 3] > 0
        active = (at < steps) & ~progress.state.stale
        progress, done = jax.vmap(functools.partial(tick, plan=plan))(progress, row, valid, active)
        new = jax.vmap(Record.of, (0, None))(progress, plan)
        return _next_row(progress, done), _by_stride(write, plan, records, new)

    if count == streams:
        return lax.fori_loop(0, ticks, one_tick, carry)
    some, records = lax.fori_loop(0, ticks, one_tick, (_gathered(progress, chosen), records))
    return _scattered(progress, chosen, some), records


def rebuild_round(count: int, steps: int, progress: Progress) -> Progress:
    """Rebuild the tableaus of up to `count` streams that are held up."""
    stale, chosen = lax.top_k(held_up(progress, steps).astype(jnp.int32), count)
    rebuilt = jax.vmap(functools.partial(_rebuilt, lockstep=True))(_gathered(progress, chosen))
    # Streams that were not held up are written out of range, which drops them.
    return _scattered(progress, jnp.where(stale, chosen, progress.position.size + chosen), rebuilt)


def _gathered(batch: Progress, chosen: Array) -> Progress:
    return jax.tree.map(lambda leaf: leaf[chosen], batch)


def _scattered(batch: Progress, chosen: Array, some: Progress) -> Progress:
    def write(leaf: Array, new: Array) -> Array:
        return leaf.at[chosen].set(new, mode="drop", unique_indices=True)

    return jax.tree.map(write, batch, some)
