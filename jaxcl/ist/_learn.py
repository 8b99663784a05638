"""Slide one user's window by a row, and get back to the optimum."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._kernel import repeat, when
from jaxcl.ist import _dual, _primal
from jaxcl.ist._methods import Plan
from jaxcl.ist._rebuild import basis_of, rebuild
from jaxcl.ist._state import Rows, State
from jaxcl.ist._status import Status
from jaxcl.ist._tableau import Tableau, overwrite, tolerances

ROWS_BETWEEN_REBUILDS = 256  # A rebuild costs about five rows' pivots.
PIVOTS_PER_VARIABLE = 20  # Far above any honest need: past it, rounding error is steering.
ATTEMPTS = 3  # An exact step that has drifted is rebuilt and solved again, this often in all.
FLAGGED_DRIFT = 5  # In units of the drift that sets off a rebuild.


def _allowance(state: State, plan: Plan) -> int:
    if plan.max_pivots is None:
        return PIVOTS_PER_VARIABLE * state.tableau.place.size
    return plan.max_pivots


def _solve(tableau: Tableau, budget: Array | int, plan: Plan) -> tuple[Tableau, Array, Array]:
    """Take up whatever work is left: the result, the pivots, and whether some still is."""
    if not plan.method.dual:
        return _primal.optimize(tableau, budget, plan)
    tableau, first, infeasible = _primal.make_feasible(tableau, budget)
    tableau, second, downhill = _primal.optimize(tableau, budget - first, plan)
    return tableau, first + second, infeasible | downhill


def refresh(state: State, basis: Array, plan: Plan) -> State:
    """Rebuild the tableau from the window, at this basis."""
    tableau = rebuild(state.window.agreement, state.prior.margin(state.window), basis)
    if not plan.method.dual:  # Primal pivots take feasibility for granted.
        tableau = _primal.make_feasible(tableau, PIVOTS_PER_VARIABLE * tableau.place.size)[0]
    return replace(state, tableau=tableau)


def _publish(state: State) -> State:
    """Report the tableau's weights: negative ones as zero, and the rest rescaled."""
    tableau = state.tableau
    free = tableau.read(tableau.values, tableau.experts)
    free = jnp.where(free > tolerances(free).zero / 2, free, 0)
    total = free.sum()
    usable = (total > 0) & (total < jnp.inf) & (state.entered > 0)
    return replace(state, weights=jnp.where(usable, state.prior.blend(free / total), state.weights))


def _drift(state: State) -> Array:
    """How far the tableau's loss is from the window's, in units of the tolerance."""
    loss = state.loss()
    believed = (1 - state.prior.share) * jnp.maximum(-state.tableau.values, 0).sum()
    allowed = tolerances(loss)
    return jnp.abs(loss - believed) / jnp.maximum(allowed.drift, allowed.relative_drift * loss)


def settle(state: State, spent: Array, stale: Array, plan: Plan) -> tuple[State, Array]:
    """Spend the rest of a row's pivots, after a rebuild if `stale`. Returns all pivots spent."""

    def attempt(state: State, spent: Array, stale: Array) -> tuple[State, Array, Array]:
        state = when(stale, lambda state: refresh(state, basis_of(state.tableau), plan), state)
        budget = _allowance(state, plan) - (0 if plan.max_pivots is None else spent)
        tableau, pivots, unfinished = _solve(state.tableau, budget, plan)
        return _publish(replace(state, tableau=tableau)), spent + pivots, unfinished

    if plan.max_pivots is not None:
        return attempt(state, spent, stale)[:2]

    def checked(turn: tuple[State, Array, Array, Array]) -> tuple[State, Array, Array, Array]:
        state, spent, attempts, _ = turn
        state, spent, unfinished = attempt(state, spent, stale | (attempts > 0))
        drift, last = _drift(state), attempts + 1 == ATTEMPTS
        state = state.flag(last & unfinished, Status.STALLED)
        state = state.flag(last & ~(drift < FLAGGED_DRIFT), Status.INACCURATE)
        return state, spent, attempts + 1, ~last & (unfinished | ~(drift < 1))

    return repeat(checked, (state, spent, jnp.int32(0), jnp.bool(True)), lambda turn: turn[3])[:2]


def learn(state: State, row: Rows, plan: Plan) -> tuple[State, Array]:
    """Put a row in the oldest one's place. Returns the pivots made, less the forced one."""
    slot = state.entered % state.size
    residual = state.tableau.experts + slot
    margin = state.prior.margin(row)
    tableau = _primal.release(state.tableau, residual, plan)
    spent = jnp.int32(0)

    def write(tableau: Tableau, agreement: Array, margin: Array) -> Tableau:
        return overwrite(tableau, residual, agreement, margin, lockstep=plan.lockstep)

    if plan.method.dual:
        allowance = _allowance(state, plan)
        tableau = write(tableau, jnp.zeros_like(row.agreement), -jnp.ones_like(margin))
        tableau, spent, _ = _solve(tableau, allowance, plan)
        tableau = write(tableau, row.agreement, margin)
        tableau, pivots = _dual.absorb(tableau, residual, allowance - spent, plan)
        spent += pivots
    else:
        tableau = write(tableau, row.agreement, margin)

    entered = state.entered + 1
    state = replace(state, tableau=tableau, window=state.window.set(slot, row), entered=entered)
    return settle(state, spent, entered % ROWS_BETWEEN_REBUILDS == 0, plan)
