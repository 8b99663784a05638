"""Differentiate the weights from the final basis, and never through the pivots.

At a vertex the weights solve a square linear system: each tight row's score equals its margin, and
the weights sum to one. The tableau holds that system's inverse. So a change in a tight row, or in
its margin, moves the weights along that row's column.

Each row is numbered by its `origin` before the pivots, so that a vertex can say afterwards which
of the inputs its tight rows were. The `_linearised` functions here exist only for their
derivatives, which `follow` gives to its own results.
"""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl.ist._schedule import NO_ROW, StepRecord, Stream, Vertex, run_stream
from jaxcl.ist._state import HingeRows, State, align_row_weights
from jaxcl.ist.methods import Plan

SHORTEST_PIECE = 64
EXACT_ORDERS = 3  # Each Newton step back onto the tight rows makes one more derivative exact.


def follow(plan: Plan, state: State, rows: HingeRows, valid: Array) -> tuple[State, StepRecord]:
    """Take one user through a stream, differentiably. The rows need no origins."""
    state, rows = align_row_weights(state, rows)
    inputs = state, rows, valid
    return _follow(plan, *varying_like(inputs, inputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _follow(plan: Plan, state: State, rows: HingeRows, valid: Array) -> tuple[State, StepRecord]:
    state, rows = _numbered(state, rows)
    return run_stream(plan, state, (rows, valid))


@_follow.defjvp
def _follow_jvp(plan: Plan, primals: Any, tangents: Any) -> Any:
    # The result must come from `_follow` itself: `vmap` expects its batch axes where they were.
    after, records = _follow(plan, *primals)

    def linearised(state: State, rows: HingeRows, valid: Array) -> tuple[State, StepRecord]:
        moved = records
        if (plan.history or plan.weights_every) and valid.size > 0:
            moved = _linearised_records(plan, records, state, (rows, valid))
        return _linearised_state(after, state, rows), moved

    return (after, records), jax.jvp(linearised, primals, tangents)[1]


def _numbered(state: State, rows: HingeRows) -> tuple[State, HingeRows]:
    """Set every row's `origin`: the stored rows come first, and then the new ones."""
    numbered, start = [], 0
    for some in [*state.stored_rows(), rows]:
        stop = start + some.margin.size
        numbered.append(replace(some, origin=jnp.arange(start, stop, dtype=jnp.int32)))
        start = stop
    return state.with_stored_rows(numbered), numbered[-1]


def _all_rows(state: State, rows: HingeRows) -> HingeRows:
    """Join the stored rows and the new ones, in the order of their origins."""
    rows = replace(rows, agreement=rows.agreement.astype(rows.margin.dtype))
    state, rows = _numbered(state, rows)
    # A skipped row's NaN must not reach the derivatives.
    rows = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), rows)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *state.stored_rows(), rows)


def _linearised_weights(vertices: Vertex, rows: HingeRows, before: State) -> Array:
    """Return the weights (vertices, experts), as a function of `_all_rows` and of the prior."""
    free, margins = vertices.free, before.prior.margin(rows)
    for _ in range(EXACT_ORDERS):
        residuals = matmul(free, rows.agreement.T) - margins[None]
        tight = jnp.take_along_axis(residuals, vertices.tight, 1, mode="clip")
        moved = jnp.where(vertices.tight == NO_ROW, 0, tight - lax.stop_gradient(tight))
        change = einsum("vc,vcr->vr", moved, vertices.edges)
        change = jnp.take_along_axis(change, vertices.place, 1, mode="clip")
        free = jnp.where(vertices.free > 0, free - change, 0)
    weights = jax.vmap(before.prior.blend)(free / free.sum(1, keepdims=True))
    return jnp.where(vertices.entered[:, None] > 0, weights, before.weights[None])


def _linearised_state(after: State, before: State, new: HingeRows) -> State:
    """Return `after`, as a function of the state and the rows that it was computed from."""
    rows, vertex = _all_rows(before, new), jax.tree.map(lambda leaf: leaf[None], Vertex.of(after))
    origins = [some.origin for some in after.stored_rows()]
    stored = [jax.tree.map(operator.itemgetter(each), rows) for each in origins]
    weights = _linearised_weights(vertex, rows, before)[0]
    return replace(after.with_stored_rows(stored), weights=weights, prior=before.prior)


def _linearised_records(plan: Plan, records: StepRecord, state: State, stream: Stream) -> Any:
    """Return the records, with the scores and the weights as functions of the state and the rows.

    They need every row's vertex. To save memory, the backward pass solves each piece of the stream
    again from its first state. So only those states and one piece's vertices are ever held.
    """
    every, for_vertices = plan.weights_every, Plan(plan.method, plan.max_pivots, vertices=True)

    def piece(before: State, stream: Stream) -> tuple[State, Any]:
        rows, valid = stream
        start, fixed = lax.stop_gradient(_numbered(before, rows))
        after, path = run_stream(for_vertices, start, (fixed, valid))
        weights = _linearised_weights(path.vertex, _all_rows(before, rows), before)
        usable = jnp.diff(path.vertex.seen, prepend=before.seen) > 0
        earlier = jnp.concatenate([before.weights[None], weights[:-1]])
        scores = (jnp.where(usable[:, None], rows.agreement, 0) * earlier).sum(1)
        results = scores if plan.history else None, weights if every else None
        return _linearised_state(after, before, rows), results

    # At this length, the pieces' first states take as much memory as one piece's vertices.
    vertices_per_state = 2 * state.size // min(state.size, state.weights.size)
    length = max(SHORTEST_PIECE, math.isqrt(stream[1].size * vertices_per_state))
    _, (scores, weights) = scan_in_pieces(piece, state, stream, length)
    return replace(records, score=scores, weights=weights[every - 1 :: every] if every else None)
