"""The dual simplex method: absorb a violated row into an optimal tableau, keeping it optimal.

This is how the published IST adds a row. Each basic residual is assigned a side of zero, and the
new row starts on the satisfied side. Each pivot picks a variable that lies on the wrong side. That
variable leaves the basis or, if it is a residual and that costs less, is assigned the other side.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import minima, nearly_largest, put, repeat, smallest, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist import _primal
from jaxcl.ist._tableau import SimplexTableau, tolerances
from jaxcl.ist.methods import Plan


@container
class _DualWalk:
    """A tableau after some dual pivots."""

    tableau: SimplexTableau
    below: Array  # (rows,) whether each basic variable is assigned the side below zero
    pivots: Array

    def violation(self) -> Array:
        """Return how far each basic variable lies on its wrong side."""
        values = self.tableau.values
        wrong = jnp.where(self.below, values, -values)
        return jnp.where(wrong > tolerances(values).zero, wrong, 0)


def _prices(tableau: SimplexTableau, reduced: Array, lift: Array) -> Array:
    """Return the ratios of the dual ratio test: each column's loss for a unit of repair.

    `lift` (columns,) is how fast each column moves the violated variable towards its right side.
    """
    tolerance = tolerances(reduced)
    is_residual = tableau.nonbasic >= tableau.experts
    may_move = (tableau.nonbasic != tableau.excess) & ((lift > 0) | is_residual)
    cost = jnp.where(lift > 0, reduced, tableau.cost(tableau.nonbasic) - reduced)
    cost = jnp.maximum(cost, 0) + tolerance.zero  # This breaks ties in favour of large pivots.
    return jnp.where(may_move & (jnp.abs(lift) > tolerance.pivot), cost / jnp.abs(lift), jnp.inf)


def _one_pivot(walk: _DualWalk, greatest: bool) -> _DualWalk:
    """Repair the violated variable with the most merit, by a pivot or by flipping its side."""
    tableau, below = walk.tableau, walk.below
    reduced, violation = tableau.slopes(below), walk.violation()
    side = jnp.where(below, -1, 1).astype(reduced.dtype)
    flip_price = jnp.where(tableau.basic < tableau.experts, jnp.inf, tableau.cost(tableau.basic))
    if greatest:
        lifts = (side[None] * tableau.edges).T
        prices = minima(jax.vmap(lambda lift: _prices(tableau, reduced, lift))(lifts), axis=1)
        merit = violation * (jnp.minimum(prices, flip_price) + jnp.finfo(prices.dtype).eps)
    else:
        merit = violation**2 / (1 + matmul(jnp.ones_like(reduced), tableau.edges**2))
    row, _ = nearly_largest(jnp.where(violation > 0, merit, 0))

    lift = take(side, row) * take(tableau.edges, row, axis=1)
    column, price = smallest(_prices(tableau, reduced, lift))
    enters = price < take(flip_price, row)
    pivot = tableau.pivot_at(column, row)
    flipped = ~take(below, row) & (pivot.leaving >= tableau.experts)
    tableau = when(enters, lambda old: old.exchange(pivot), tableau)
    below = put(below, row, jnp.where(enters, take(lift, column) < 0, flipped))
    return _DualWalk(tableau, below, walk.pivots + 1)


def _absorb(tableau: SimplexTableau, residual: Array, budget: Array, plan: Plan) -> _DualWalk:
    """Repair a tableau that was optimal until this residual's row was added."""
    below = tableau.violated() & (tableau.basic != residual)
    # Dual pivots can cycle among ties. After this many, primal ones finish the work.
    budget = jnp.minimum(budget, tableau.place.size)
    return repeat(
        lambda walk: _one_pivot(walk, plan.greatest),
        _DualWalk(tableau, below, jnp.int32(0)),
        lambda walk: (walk.violation() > 0).any() & (walk.pivots < budget),
    )


def _make_basic(tableau: SimplexTableau, residual: Array) -> SimplexTableau:
    """Make a residual basic, by a forced pivot if it is not, so that its row can be replaced."""
    column = -1 - take(tableau.place, residual)
    row, blocked = _primal.ratio_test(tableau, column, tableau.reduced, tableau.values)
    # A dual phase that was cut off can leave negative weights, and then no row may block the way.
    row = jnp.where(blocked, row, nearly_largest(jnp.abs(take(tableau.edges, column)))[0])
    pivot = tableau.pivot_at(column, row)
    return when(column >= 0, lambda old: old.exchange(pivot).break_ties(old.values < 0), tableau)


def optimize(tableau: SimplexTableau, budget: Array | int, plan: Plan) -> _primal.Walk:
    """Finish the work that earlier rows left, by primal pivots. The tableau may be infeasible."""
    tableau, spent, infeasible = _primal.make_feasible(tableau, budget)
    tableau = tableau.reprice().refresh_norms(lockstep=plan.lockstep)
    walk = _primal.optimize(tableau, budget - spent, plan)
    # Any column but `NO_COLUMN` tells the caller that work remains.
    return replace(walk, column=jnp.where(infeasible, 0, walk.column), pivots=spent + walk.pivots)


def slide(
    tableau: SimplexTableau, residual: Array, agreement: Array, margin: Array, plan: Plan
) -> tuple[SimplexTableau, Array]:
    """Delete a residual's row by primal pivots, and add a new one by dual pivots, as published.

    Returns:
        The tableau, and the number of pivots that were made.
    """
    budget = plan.budget(tableau.place.size)
    empty_row = jnp.zeros_like(agreement), -jnp.ones_like(margin)
    tableau = _make_basic(tableau, residual).overwrite(residual, *empty_row, plan.lockstep)
    deleted = optimize(tableau, budget, plan)
    tableau = deleted.tableau.overwrite(residual, agreement, margin, plan.lockstep)
    added = _absorb(tableau, residual, budget - deleted.pivots, plan)
    return added.tableau.break_ties(added.below), deleted.pivots + added.pivots
