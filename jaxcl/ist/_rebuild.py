"""A tableau from a window and a basis alone, which sheds all the rounding error of the past."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcl._core.loops import first, gather, nearly_largest, repeat, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist import _zoom
from jaxcl.ist._primal import make_feasible
from jaxcl.ist._state import State
from jaxcl.ist._tableau import (
    Tableau,
    break_ties,
    exchange,
    pivot_at,
    remeasure,
    reprice,
    slack_tableau,
    tolerances,
)
from jaxcl.ist.methods import Plan

PIVOTS_PER_VARIABLE = 20  # Far above any honest need: past it, rounding error is steering.


def basis_of(tableau: Tableau) -> Array:
    """For each variable: 0 if it is non-basic, else the side of zero that it lies on, 1 or -1."""
    sides = jnp.where(tableau.values < 0, -1, 1).astype(jnp.int8)
    return tableau.read(sides, tableau.place.size)


def bearing(tableau: Tableau, basis: Array) -> Tableau:
    """A tableau that is fit only to be rebuilt, of which `basis_of` gives this basis."""
    signs = jnp.pad(jnp.array([1, -1], tableau.values.dtype), (0, tableau.values.size - 2))
    place = jnp.where(basis == 0, -1, basis < 0).astype(tableau.place.dtype)
    return replace(tableau, values=signs, place=place)


def empty_tableau(experts: int, window: int, dtype: DTypeLike) -> Tableau:
    """The tableau of an empty window, with all the weight on the first expert."""
    slack = slack_tableau(jnp.zeros((window, experts), dtype), jnp.full(window, -1, dtype))
    slack = replace(slack, norms=slack.norms + 1, zoom=jnp.ones((), dtype))
    return exchange(slack, pivot_at(slack, jnp.int32(0), jnp.int32(0)))


def rebuild(state: State, basis: Array, plan: Plan) -> State:
    """Make a user's tableau anew, at this basis or, if that is singular or infeasible, near it."""
    zoom = None if state.tableau.zoom is None else _zoom.suiting(state.window)
    rows = state.window.agreement, state.prior.margin(state.window)
    agreement, margins = map(replace(state.tableau, zoom=zoom).zoomed, rows)
    tableau = _eliminate(slack_tableau(agreement, margins), basis, plan.lockstep)
    tableau = break_ties(_refine(tableau, agreement, margins), gather(basis, tableau.basic) < 0)
    if not plan.method.dual:  # Primal pivots take feasibility for granted.
        tableau, _, _ = make_feasible(tableau, PIVOTS_PER_VARIABLE * tableau.place.size)
    tableau = reprice(replace(tableau, costs=state.window.costs(), zoom=zoom))
    return replace(state, tableau=remeasure(tableau, lockstep=plan.lockstep))


def most_eliminations(tableau: Tableau) -> int:
    """A bound on a rebuild's pivots: there is one for each basic weight."""
    return min(tableau.experts, tableau.excess - tableau.experts + 1)


def _eliminate(slack: Tableau, basis: Array, lockstep: bool) -> Tableau:
    """Gauss-Jordan elimination with partial pivoting. It stops short of a singular basis."""
    is_real = jnp.arange(slack.values.size) <= slack.excess - slack.experts
    leaves = (gather(basis, slack.basic) == 0) & is_real
    enters = basis[: slack.experts] != 0

    def turn(carry: tuple[Tableau, Array]) -> tuple[Tableau, Array]:
        tableau = carry[0]
        must_leave = leaves & (tableau.basic >= tableau.experts)
        may_enter = enters & (tableau.nonbasic < tableau.experts)
        row = first(must_leave)
        sizes = jnp.where(may_enter, jnp.abs(take(tableau.edges, row, axis=1)), 0)
        column, size = nearly_largest(sizes)
        found = take(must_leave, row) & (size > tolerances(size).pivot / 10)
        pivot = pivot_at(tableau, column, row)
        return when(
            found, lambda old: exchange(old, pivot, lockstep=lockstep), tableau, lockstep=lockstep
        ), found

    start, turns = (slack, jnp.bool(True)), most_eliminations(slack)
    return repeat(turn, start, lambda carry: carry[1], lockstep=lockstep, at_most=turns)[0]


def _refine(tableau: Tableau, agreement: Array, margins: Array) -> Tableau:
    """One step of iterative refinement: move back whatever should be zero and is not."""
    weights = tableau.read(tableau.values, tableau.experts)
    residuals = matmul(agreement, weights) - margins
    actual = jnp.concatenate([weights, residuals, weights.sum(keepdims=True) - 1])
    values = gather(actual, tableau.basic) - matmul(gather(actual, tableau.nonbasic), tableau.edges)
    return replace(tableau, values=jnp.where(tableau.basic == tableau.excess, 1, values))
