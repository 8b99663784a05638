"""Build a tableau afresh from a window and a basis, which sheds all past rounding error.

A rebuild also chooses the tableau's *scale*. The tolerances suit agreements near 1, so a window
that holds only tiny agreements is magnified. Multiplying all agreements and margins alike does not
move the optimum, and multiplying by a power of two rounds nothing.
"""

import functools
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.loops import first, gather, maximum, minima, nearly_largest, repeat, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist._primal import make_feasible
from jaxcl.ist._state import HingeRows, State
from jaxcl.ist._tableau import SimplexTableau, tolerances
from jaxcl.ist.methods import PIVOTS_PER_VARIABLE, Plan

SCALE_LEEWAY = 16  # The largest scaled agreement stays within this factor of 1.
LARGEST_SCALE = 2.0**100  # Margins are multiplied too, and must stay finite.


def rebuild(state: State, plan: Plan) -> State:
    """Rebuild a user's tableau at its basis, or near it if that is singular or infeasible."""
    basis, scale = state.tableau.basis(), _scale_for(_largest_agreement(state.window))
    margins = state.prior.margin(state.window)
    agreement, margins = scale * state.window.agreement, scale * margins
    tableau = _eliminate(SimplexTableau.all_slack(agreement, margins, scale), basis, plan.lockstep)
    tableau = _refine(tableau, agreement, margins).break_ties(gather(basis, tableau.basic) < 0)
    if not plan.dual:  # Primal pivots assume that the tableau is feasible.
        tableau, _, _ = make_feasible(tableau, PIVOTS_PER_VARIABLE * tableau.place.size)
    tableau = replace(tableau, costs=state.window.costs()).reprice()
    return replace(state, tableau=tableau.refresh_norms(lockstep=plan.lockstep))


def _eliminate(slack: SimplexTableau, basis: Array, lockstep: bool) -> SimplexTableau:
    """Reach a basis by Gauss-Jordan elimination with partial pivoting. Stop if it is singular."""
    window = slack.excess - slack.experts
    leaves = (gather(basis, slack.basic) == 0) & (jnp.arange(slack.values.size) <= window)
    enters = basis[: slack.experts] != 0

    def one_pivot(carry: tuple[SimplexTableau, Array]) -> tuple[SimplexTableau, Array]:
        tableau = carry[0]
        must_leave = leaves & (tableau.basic >= tableau.experts)
        may_enter = enters & (tableau.nonbasic < tableau.experts)
        row = first(must_leave)
        sizes = jnp.where(may_enter, jnp.abs(take(tableau.edges, row, axis=1)), 0)
        column, size = nearly_largest(sizes)
        found = take(must_leave, row) & (size > tolerances(size).pivot / 10)
        pivot = tableau.pivot_at(column, row)
        exchange = functools.partial(SimplexTableau.exchange, pivot=pivot, lockstep=lockstep)
        return when(found, exchange, tableau, lockstep=lockstep), found

    # There is one pivot for each basic weight.
    start, most = (slack, jnp.bool(True)), min(slack.experts, window + 1)
    return repeat(one_pivot, start, lambda carry: carry[1], lockstep=lockstep, at_most=most)[0]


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


def needs_rescaling(scale: Array, window: HingeRows, newest: HingeRows, lockstep: bool) -> Array:
    """Return whether a window that has just taken a row needs another scale."""

    def out_of_range(largest: Array) -> Array:
        return (scale * largest < 1 / SCALE_LEEWAY) | (scale * largest > SCALE_LEEWAY)

    def check_window(_: Array) -> Array:
        largest = _largest_agreement(window)
        return out_of_range(largest) & (_scale_for(largest) != scale)

    # The whole window is read only if the newest row is out of range.
    doubtful = out_of_range(maximum(jnp.abs(newest.agreement)))
    return when(doubtful, check_window, jnp.bool(False), lockstep=lockstep)
