"""Check a tableau against the original rows, and make it afresh from them.

A rebuild sheds all past rounding error, and chooses the program's units again.
"""

import functools
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import loops
from jaxcl._core.loops import gather, maximum, take, total, when
from jaxcl._core.operations import matmul, varying_like
from jaxcl.lp._program import Rows
from jaxcl.lp._scaling import Units, reciprocal, scaled
from jaxcl.lp.state import State
from jaxcl.lp.tableau import Tableau, penalty, tolerances

FLOOR = 1 / 8  # In a check a tight row's slope counts as at least this share of the steepest.
SMALLEST_TERM = 1e-8  # The tolerance of a row with no terms must still cover a perturbation.
LEVERAGE = 16  # In a check, what counts as much more or much less.
LENIENCE = 5  # A rebuilt tableau is flagged only if it is off by this many times the tolerance.


def is_accurate(state: State, rebuilt: Array) -> Array:
    """Return whether the original rows bear out a tableau that says it is optimal.

    Two things prove an optimum: each row's residual at `x` is what the tableau believes, and the
    rows' slopes at those residuals balance the cost. Each sum may be off by a small share of the
    size of its terms, so the test does not rest on the units that the tableau was built with.
    """
    rows, tableau, x = state.rows, state.tableau, state.x
    residuals, slopes = state.belief()
    pull = state.cost + matmul(rows.a, slopes)
    # A bound of zero holds its variable against any pull.
    held = (x == 0) & jnp.where(pull > 0, state.lower == 0, state.upper == 0)
    weights = rows.below + rows.above
    noise = jnp.where(residuals == 0, FLOOR * tableau.steepest * reciprocal(state.sizes), 0)
    slope_sizes = jnp.abs(slopes) + jnp.where(noise < weights, noise, weights)
    share = tolerances(x).drift * jnp.where(rebuilt, LENIENCE, 1)
    misfit = jnp.abs(state.residuals() - residuals)
    if state.units is None:  # Then `x` and the scaled rows are of size 1.
        fits = loops.every(misfit <= share * (state.sizes + jnp.abs(rows.b)))
        terms = total(slope_sizes * state.sizes)
    else:
        unit = state.units.value * state.sizes
        terms = matmul(jnp.abs(x), jnp.abs(rows.a)) + jnp.abs(rows.b) + SMALLEST_TERM * unit
        # A tie may be off by a share of the unit. Only a fresh unit is trusted, since `x` may have
        # shrunk since the last rebuild.
        trust = jnp.where(rebuilt, 1, jnp.minimum(maximum(jnp.abs(tableau.x())), 1))
        fits = misfit <= share * (terms + trust * unit)
        # Huge terms that cancel can make an infeasible program look feasible, so excuse nothing.
        own_size, soft = jnp.abs(rows.b) + jnp.abs(residuals) + unit, weights < jnp.inf
        fits = loops.every(fits & (soft | (misfit <= own_size / LEVERAGE)))
        # All misfits together may move the objective only a little, or by the rounding of `x`.
        excess = misfit - share * (LEVERAGE * jnp.abs(residuals) + terms / LEVERAGE)
        fits &= total(jnp.where(soft, weights, 0) * excess) <= 0
        terms = matmul(jnp.abs(rows.a), slope_sizes)
    return fits & loops.every(held | (jnp.abs(pull) <= share * (terms + jnp.abs(state.cost))))


def rebuild(state: State, lockstep: bool) -> State:
    """Build the tableau afresh at its basis, or near it if that is singular."""
    sides, no_left, no_right = state.basis().sides, state.lower == 0, state.upper == 0
    units = state.units and Units.suiting(state.rows, ~no_left & ~no_right, state.bounds)
    rows, sizes = scaled(state.rows, units)
    cost = units.cost(state.cost) if units else state.cost
    left = jnp.concatenate([jnp.where(no_left, -jnp.inf, cost), -rows.below])
    right = jnp.concatenate([jnp.where(no_right, jnp.inf, cost), rows.above])
    tableau = _eliminate(Tableau.all_slack(rows.a, rows.b, left, right), sides, lockstep)
    tableau = _refine(tableau, rows, sides).refreshed(lockstep=lockstep)
    return replace(state, tableau=tableau, units=units, sizes=sizes, stale=jnp.bool(False))


def _eliminate(slack: Tableau, sides: Array, lockstep: bool) -> Tableau:
    """Reach a basis by Gauss-Jordan elimination with partial pivoting, skipping dependent rows."""
    enters, tight = sides[: slack.columns] != 0, sides[slack.columns :] == 0
    columns = slack.nonbasic.number

    def one_pivot(tableau: Tableau, row: Array) -> Tableau:
        may_enter = enters & (tableau.nonbasic.number < tableau.columns)
        entries = jnp.where(may_enter & (row < tight.size), take(tableau.edges, row, axis=1), 0)
        ranks, table = loops.ranks(jnp.abs(entries), falling=True), (columns, entries)
        _, (column, entry) = loops.lowest(ranks, table, lockstep=lockstep)
        pivot = tableau.pivot_at(column, tableau.kink(row, entry))
        exchange = functools.partial(Tableau.exchange, pivot=pivot, lockstep=lockstep)
        found = jnp.abs(entry) > tolerances(entry).pivot / 10
        return when(found, exchange, tableau, lockstep=lockstep)

    if lockstep:  # There is at most one pivot for each column, so the host need not be asked.
        rows = jnp.flatnonzero(tight, size=min(slack.edges.shape), fill_value=tight.size)
        return lax.scan(lambda old, row: (one_pivot(old, row), None), slack, jnp.int32(rows))[0]

    def if_tight(row: Array, tableau: Tableau) -> Tableau:
        return when(take(tight, row), lambda old: one_pivot(old, row), tableau)

    start = varying_like(slack, slack, sides)
    return lax.fori_loop(jnp.int32(0), jnp.int32(tight.size), if_tight, start)


def _refine(tableau: Tableau, rows: Rows, sides: Array) -> Tableau:
    """Take one step of iterative refinement, and break the ties as the basis had them."""
    x, basic, nonbasic = tableau.x(), tableau.basic.number, tableau.nonbasic.number
    actual = jnp.concatenate([x, matmul(x, rows.a) - rows.b])
    values = gather(actual, basic) - matmul(gather(actual, nonbasic), tableau.edges)

    # A constraint counts as met if rounding error could explain its violation.
    terms = jnp.pad(matmul(jnp.abs(x), jnp.abs(rows.a)) + jnp.abs(rows.b), (x.size, 0))
    terms = gather(terms, basic) + matmul(gather(terms, nonbasic), jnp.abs(tableau.edges))
    violated = jnp.abs(tableau.basic.slope(values)) >= penalty(x)
    error = tolerances(x).zero * jnp.where(violated, 1 + terms, 1)
    sides = jnp.where(gather(sides, basic) < 0, -1, 1).astype(x.dtype)
    return replace(tableau, values=values).break_ties(sides, jnp.abs(values) < error)
