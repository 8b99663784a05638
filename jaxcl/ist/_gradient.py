"""Derivatives from the basis, with no differentiation through pivots.

At a vertex the weights solve a square linear system: the tight rows meet their margins and the
weights sum to one. The tableau holds that system's inverse, so a change in a tight row or its
margin moves the weights along that row's column.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import matmul, varying_like
from jaxcl._kernel import gather
from jaxcl.ist._state import Rows, State
from jaxcl.ist._stream import Info, advance


def _held(state: State) -> list[Rows]:
    return [state.window] if state.queue is None else [state.window, state.queue.rows]


def _with_held(state: State, held: list[Rows]) -> State:
    queue = state.queue and replace(state.queue, rows=held[1])
    return replace(state, window=held[0], queue=queue)


def _number(state: State, agreement: Array, margin: Array) -> tuple[State, Rows]:
    """Number the rows that the state holds, then the new ones."""
    held, start = [], 0
    for rows in [*_held(state), Rows(agreement, margin, margin)]:
        stop = start + rows.margin.size
        held.append(replace(rows, origin=jnp.arange(start, stop, dtype=jnp.int32)))
        start = stop
    return _with_held(state, held), held[-1]


def _linearised(after: State, before: State, agreement: Array, margin: Array) -> State:
    """A function whose derivative is that of `after` with respect to what it was computed from."""
    before, new = _number(before, agreement.astype(margin.dtype), margin)
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts), *_held(before), new)
    held = [Rows(pool.agreement[r.origin], pool.margin[r.origin], r.origin) for r in _held(after)]
    return _moved(_with_held(after, held), before)


def _moved(after: State, before: State) -> State:
    """`after`, with weights that follow its window and the prior to first order."""
    window, tableau, prior = after.window, after.tableau, before.prior
    free = tableau.read(tableau.values, tableau.experts)
    residuals = matmul(window.agreement, free) - prior.margin(window)
    moved = gather(jnp.pad(residuals, (tableau.experts, 1)), tableau.nonbasic)
    change = matmul(moved - lax.stop_gradient(moved), tableau.edges)
    free = jnp.where(free > 0, free - tableau.read(change, tableau.experts), 0)
    weights = jnp.where(after.entered > 0, prior.blend(free / free.sum()), before.weights)
    return replace(after, weights=weights, prior=prior)


def linearised_at(after: State, before: State) -> State:
    """Give a state that was pivoted out of sight of differentiation its derivative back."""
    after = _with_held(after, _held(before))
    moved = _moved(after, before).weights
    return replace(
        after, prior=before.prior, weights=after.weights + (moved - lax.stop_gradient(moved))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def follow(
    max_pivots: int | None,
    history: bool,
    state: State,
    agreement: Array,
    margin: Array,
    valid: Array,
) -> tuple[State, Info | None]:
    """Take one user through a stream, differentiably."""
    return advance(max_pivots, history, *_number(state, agreement, margin), valid)


def _follow_by_steps(
    max_pivots: int | None, state: State, agreement: Array, margin: Array, valid: Array
) -> tuple[State, Info]:
    """`follow`, keeping every step's basis for the scores' derivatives. It counts no pivots."""

    def step(state: State, offered: tuple[Array, ...]) -> tuple[State, Info]:
        row = offered[0]
        inputs = [part[None] for part in offered]
        after, _ = follow(max_pivots, False, state, *inputs)
        score = matmul(jnp.where(after.seen > state.seen, row, 0), state.weights)
        return after, Info(score, jnp.int32(0))

    offered = (agreement, margin, valid)
    return lax.scan(step, varying_like(state, state, offered), offered)


@follow.defjvp
def _follow_jvp(max_pivots: int | None, history: bool, primals: Any, tangents: Any) -> Any:
    # The result must come from `follow` itself: `vmap` expects its batch axes where they were.
    after, info = follow(max_pivots, history, *primals)
    if history:
        by_steps = functools.partial(_follow_by_steps, max_pivots)
        return (after, info), jax.jvp(by_steps, primals, tangents)[1]
    _, tangent = jax.jvp(functools.partial(_linearised, after), primals[:3], tangents[:3])
    return (after, None), (tangent, None)
