"""Derivatives from the basis, with no differentiation through pivots.

At a vertex the weights solve a square linear system: the tight rows meet their margins and the
weights sum to one. The tableau holds that system's inverse, so a change in a tight row or its
margin moves the weights along that row's column.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl.ist._notes import NO_ROW, Notes, Vertex, Wanted
from jaxcl.ist._pace import advance
from jaxcl.ist._state import Prior, Rows, State

SHORTEST_PIECE = 64
EXACT_ORDERS = 3  # Each step back to the tight rows makes one more order of derivative exact.


def _numbered(state: State, rows: Rows) -> tuple[State, Rows]:
    """Number the rows that the state holds, then the new ones."""
    held, start = [], 0
    for some in [*state.held(), rows]:
        stop = start + some.margin.size
        held.append(replace(some, origin=jnp.arange(start, stop, dtype=jnp.int32)))
        start = stop
    return state.holding(held), held[-1]


def _pool(state: State, rows: Rows) -> Rows:
    """All those rows, in the order of their numbers. A skipped row's NaN must not spread."""
    state, rows = _numbered(
        state, replace(rows, agreement=rows.agreement.astype(rows.margin.dtype))
    )
    rows = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), rows)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *state.held(), rows)


def _weights(vertices: Vertex, pool: Rows, prior: Prior, otherwise: Array) -> Array:
    """The weights (vertices, experts), following the rows and the prior."""
    free, margins = vertices.free, prior.margin(pool)
    for _ in range(EXACT_ORDERS):
        residuals = matmul(free, pool.agreement.T) - margins
        tight = jnp.take_along_axis(residuals, vertices.tight, 1, mode="clip")
        moved = jnp.where(vertices.tight == NO_ROW, 0, tight - lax.stop_gradient(tight))
        change = einsum("vc,vcr->vr", moved, vertices.edges)
        change = jnp.take_along_axis(change, vertices.place, 1, mode="clip")
        free = jnp.where(vertices.free > 0, free - change, 0)
    weights = prior.blend(free / free.sum(1, keepdims=True))
    return jnp.where(vertices.entered[:, None] > 0, weights, otherwise)


def _linearised(after: State, before: State, rows: Rows) -> State:
    """A function whose derivative is that of `after` with respect to what it was computed from."""
    pool, vertex = _pool(before, rows), jax.tree.map(lambda leaf: leaf[None], Vertex.of(after))
    held = [jax.tree.map(lambda leaf, at=some.origin: leaf[at], pool) for some in after.held()]
    weights = _weights(vertex, pool, before.prior, before.weights)[0]
    return replace(after.holding(held), weights=weights, prior=before.prior)


def linearised_at(after: State, before: State) -> State:
    """Give a state that was pivoted out of sight of differentiation its derivative back."""
    nothing = jax.tree.map(lambda leaf: leaf[:0], before.window)
    moved = _linearised(_numbered(after, nothing)[0], before, nothing).weights
    weights = after.weights + (moved - lax.stop_gradient(moved))
    return replace(after.holding(before.held()), prior=before.prior, weights=weights)


def follow(
    max_pivots: int | None, wanted: Wanted, state: State, rows: Rows, valid: Array
) -> tuple[State, Notes]:
    """Take one user through a stream, differentiably. The rows' origins are ignored."""
    return _follow(max_pivots, wanted, *varying_like((state, rows, valid), state, rows, valid))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _follow(
    max_pivots: int | None, wanted: Wanted, state: State, rows: Rows, valid: Array
) -> tuple[State, Notes]:
    return advance(*_numbered(state, rows), valid, max_pivots, wanted)


def _piece(
    max_pivots: int | None, before: State, offered: tuple[Rows, Array]
) -> tuple[State, tuple[Array, Array]]:
    """The state, and each row's score and the weights after it, with their derivatives."""
    rows, valid = offered
    fixed = lax.stop_gradient(_numbered(before, rows))
    after, notes = advance(*fixed, valid, max_pivots, Wanted(vertices=True))
    weights = _weights(notes.vertex, _pool(before, rows), before.prior, before.weights)
    sound = jnp.diff(notes.vertex.seen, prepend=before.seen) > 0
    earlier = jnp.concatenate([before.weights[None], weights[:-1]])
    scores = (jnp.where(sound[:, None], rows.agreement, 0) * earlier).sum(1)
    return _linearised(after, before, rows), (scores, weights)


def _by_pieces(
    max_pivots: int | None, wanted: Wanted, notes: Notes, state: State, rows: Rows, valid: Array
) -> Notes:
    """A function whose derivative is that of the notes.

    Going backwards, each piece of the stream is solved again from its first state, so only those
    states and one piece's vertices are ever held.
    """
    every = wanted.weights_every

    def piece(state: State, offered: tuple[Rows, Array]) -> tuple[State, Any]:
        state, (scores, weights) = _piece(max_pivots, state, offered)
        return state, (scores if wanted.history else None, weights if every else None)

    vertices_per_state = 2 * state.size // min(state.size, state.weights.size)
    length = max(SHORTEST_PIECE, math.isqrt(valid.size * vertices_per_state))
    _, (scores, weights) = scan_in_pieces(piece, state, (rows, valid), length)
    return replace(notes, score=scores, weights=weights[every - 1 :: every] if every else None)


@_follow.defjvp
def _follow_jvp(max_pivots: int | None, wanted: Wanted, primals: Any, tangents: Any) -> Any:
    # The result must come from `_follow` itself: `vmap` expects its batch axes where they were.
    after, notes = _follow(max_pivots, wanted, *primals)

    def linearised(state: State, rows: Rows, valid: Array) -> tuple[State, Notes]:
        noted = wanted != Wanted() and valid.size > 0
        moved = _by_pieces(max_pivots, wanted, notes, state, rows, valid) if noted else notes
        return _linearised(after, state, rows), moved

    return (after, notes), jax.jvp(linearised, primals, tangents)[1]
