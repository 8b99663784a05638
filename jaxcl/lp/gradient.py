"""Differentiate `x` from the final basis, and never through the pivots.

At a vertex `x` solves a square linear system: each tight row's `a @ x` equals its `b`. The tableau
holds that system's inverse. So a change in a tight row moves `x` along that row's column.

The `_linearised` functions here exist only for their derivatives, which `follow` gives to its own
results.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.loops import gather, scan_in_pieces
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl.lp._program import Rows
from jaxcl.lp._schedule import Record, Stream, Vertex, run_stream
from jaxcl.lp.primal import Plan
from jaxcl.lp.state import State, soft_slopes

SHORTEST_PIECE = 64
EXACT_ORDERS = 3  # Each Newton step back onto the tight rows makes one more derivative exact.


def follow(plan: Plan, state: State, rows: Rows, valid: Array) -> tuple[State, Record]:
    """Take one state through a stream of rows that have been screened, differentiably."""
    inputs = state.expanded(), (rows, valid)
    return _follow(replace(plan, cold=state.is_compact), *varying_like(inputs, inputs))


def settle(plan: Plan, state: State) -> tuple[State, Record]:
    """Pivot towards the optimum of a state's present rows, differentiably."""
    no_rows = jax.tree.map(lambda leaf: leaf.T[:0], state.rows)
    return follow(plan, replace(state, unsolved=jnp.bool(True)), no_rows, jnp.zeros(0, bool))


@jax.custom_jvp
def slopes(state: State) -> Array:
    """Return the slope of each slot's cost at the optimum, differentiably."""
    return state.belief()[1]


@slopes.defjvp
def _slopes_jvp(primals: Any, tangents: Any) -> Any:
    def linearised(state: State) -> Array:
        fixed, columns = lax.stop_gradient(state), state.tableau.place[state.x.size :]
        inverse, sides = Vertex.of(fixed).inverse, state.basis().sides[state.x.size :]
        own = jnp.where(sides == 0, fixed.belief()[1], soft_slopes(state.rows, sides))
        for _ in range(EXACT_ORDERS):  # The tight rows' slopes must go on balancing the others.
            change = matmul(inverse, _change(state.cost + matmul(state.rows.a, own)))
            own -= jnp.where(sides == 0, gather(change, columns), 0)
        return own

    return slopes(*primals), jax.jvp(linearised, primals, tangents)[1]


_follow = jax.custom_jvp(run_stream, nondiff_argnums=(0,))


@_follow.defjvp
def _follow_jvp(plan: Plan, primals: Any, tangents: Any) -> Any:
    # The result must come from `_follow` itself: `vmap` expects its batch axes where they were.
    after, records = _follow(plan, *primals)

    def linearised(state: State, stream: Stream) -> tuple[State, Record]:
        moved = records
        if (plan.history or plan.snapshots_every) and stream[1].size > 0:
            moved = _linearised_records(plan, records, state, stream)
        return _linearised_state(after, state, stream), moved

    return (after, records), jax.jvp(linearised, primals, tangents)[1]


def _change(values: Array) -> Array:
    """Return zeros that have the derivatives of these values."""
    return values - lax.stop_gradient(values)


def _all_rows(before: State, stream: Stream) -> Rows:
    """Join the stored rows and the new ones, along the last axis."""

    def join(stored: Array, new: Array) -> Array:
        # A skipped row's NaN must not reach the derivatives.
        return jnp.concatenate([stored, jnp.where(stream[1], new.T.astype(stored.dtype), 0)], -1)

    return jax.tree.map(join, before.rows, stream[0])


def _origins(slots: Array, entered: Array, before: State, valid: Array) -> Array:
    """Return which of `_all_rows` these slots held, once so many rows had entered the window."""
    if valid.size == 0:
        return slots
    age = (entered - 1 - (slots - before.fixed)) % before.window
    new = entered - 1 - age - before.entered  # its place among the stream's valid rows
    step = gather(jnp.flatnonzero(valid, size=valid.size), new)
    stays = (slots < before.fixed) | (slots >= before.fixed + before.window) | (new < 0)
    return jnp.where(stays, slots, before.rows.b.size + step)


def _linearised_x(vertices: Vertex, before: State, stream: Stream) -> Array:
    """Return `x` at each vertex (vertices, variables), as a function of the rows and bounds."""
    x, rows, entered = vertices.x, _all_rows(before, stream), vertices.entered[:, None]
    variables, at_lower, at_upper = x.shape[1], before.lower == 0, before.upper == 0
    tight = variables + _origins(vertices.tight - variables, entered, before, stream[1])
    kinks = jnp.where(at_lower, before.lower, jnp.where(at_upper, before.upper, 0))
    for _ in range(EXACT_ORDERS):
        own = jnp.where((at_lower | at_upper)[None], x - kinks[None], 0)
        residuals = jnp.hstack([own, matmul(x, rows.a) - rows.b[None]])
        moved = _change(jnp.take_along_axis(residuals, tight, 1, mode="clip"))
        x -= einsum("vc,vcx->vx", moved, vertices.inverse)
    return jnp.where(before.unsolved | (entered > before.entered), x, before.x[None])


def _linearised_state(after: State, before: State, stream: Stream) -> State:
    """Return `after`, as a function of the state and the rows that it was computed from."""
    origins = _origins(jnp.arange(after.rows.b.size), after.entered, before, stream[1])
    rows = jax.tree.map(lambda leaf: leaf[..., origins], _all_rows(before, stream))
    vertex = jax.tree.map(lambda leaf: leaf[None], Vertex.of(lax.stop_gradient(after)))
    x = _linearised_x(vertex, before, stream)[0]
    return replace(after, x=x, rows=rows, cost=before.cost, lower=before.lower, upper=before.upper)


def _linearised_records(plan: Plan, records: Record, state: State, stream: Stream) -> Record:
    """Return the records, with the scores and snapshots as functions of the state and the rows.

    They need every row's vertex. To save memory, the backward pass solves each piece of the stream
    again from its first state. So only those states and one piece's vertices are ever held.
    """
    every = plan.snapshots_every
    for_vertices = replace(plan, history=False, snapshots_every=None, vertices=True)

    def piece(before: State, stream: Stream) -> tuple[State, Any]:
        after, path = run_stream(for_vertices, *lax.stop_gradient((before, stream)))
        x = _linearised_x(path.vertex, before, stream)
        scores = (jnp.where(stream[1][:, None], stream[0].a, 0) * x[:-1]).sum(1)
        results = scores if plan.history else None, x[1:] if every else None
        return _linearised_state(after, before, stream), results

    # At this length, the pieces' first states take as much memory as one piece's vertices.
    vertices_per_state = 2 * state.rows.b.size // state.x.size
    length = max(SHORTEST_PIECE, math.isqrt(stream[1].size * vertices_per_state))
    _, (scores, x) = scan_in_pieces(piece, state, stream, length)
    scores = jnp.concatenate([records.score[:1], scores]) if plan.history else None
    x = jnp.concatenate([records.x[:1], x[every - 1 :: every]]) if every else None
    return replace(records, score=scores, x=x)
