"""Dual pivots: absorb a violated row into an optimal tableau without ever leaving optimality.

Each basic residual is assigned a side, and the new row starts on the satisfied one. A variable
that lies on the wrong side of zero either leaves the basis or, if it is a residual and that is
cheaper, is assigned the other side.
"""

import jax.numpy as jnp
from jax import Array

from jaxcl._core import container, matmul
from jaxcl._kernel import largest, minima, put, repeat, smallest, take, when
from jaxcl.ist._methods import Plan
from jaxcl.ist._tableau import Tableau, break_ties, exchange, pivot_at, slopes, tolerances


@container
class _Repair:
    tableau: Tableau
    below: Array  # (rows,) the side that each basic variable is assigned
    pivots: Array


def _violation(repair: _Repair) -> Array:
    values = repair.tableau.values
    wrong = jnp.where(repair.below, values, -values)
    return jnp.where(wrong > tolerances(values).zero, wrong, 0)


def _prices(tableau: Tableau, reduced: Array, lift: Array) -> Array:
    """The loss paid for each unit of repair, for columns (the last axis) that give `lift`."""
    tolerance = tolerances(reduced)
    may_move = (tableau.nonbasic != tableau.excess) & (
        (lift > 0) | (tableau.nonbasic >= tableau.experts)
    )
    # The added constant breaks ties in favour of large pivots.
    cost = jnp.maximum(jnp.where(lift > 0, reduced, 1 - reduced), 0) + tolerance.zero
    return jnp.where(may_move & (jnp.abs(lift) > tolerance.pivot), cost / jnp.abs(lift), jnp.inf)


def _turn(repair: _Repair, greatest: bool) -> _Repair:
    tableau, below = repair.tableau, repair.below
    reduced, violation = slopes(tableau, below), _violation(repair)
    sense = jnp.where(below, -1, 1).astype(reduced.dtype)
    flip_price = jnp.where(tableau.basic < tableau.experts, jnp.inf, 1).astype(reduced.dtype)
    if greatest:
        prices = minima(_prices(tableau, reduced, (sense * tableau.edges).T), axis=1)
        merit = violation * jnp.minimum(prices, flip_price)
    else:
        merit = violation**2 / (1 + matmul(jnp.ones_like(reduced), tableau.edges**2))
    row = largest(jnp.where(violation > 0, merit, 0))

    lift = take(sense, row) * take(tableau.edges, row, axis=1)
    prices = _prices(tableau, reduced, lift)
    column = smallest(prices)
    enters = take(prices, column) < take(flip_price, row)
    pivot = pivot_at(tableau, column, row)
    flipped = ~take(below, row) & (pivot.leaving >= tableau.experts)
    return _Repair(
        tableau=when(enters, lambda tableau: exchange(tableau, pivot), tableau),
        below=put(below, row, jnp.where(enters, take(lift, column) < 0, flipped)),
        pivots=repair.pivots + 1,
    )


def absorb(tableau: Tableau, residual: Array, budget: Array, plan: Plan) -> tuple[Tableau, Array]:
    """Repair a tableau that was optimal before this residual's row came: the result, the pivots."""
    below = (tableau.values < 0) & (tableau.basic >= tableau.experts) & (tableau.basic != residual)
    # Dual pivots can circle among ties. Past this many, primal ones finish the work.
    budget = jnp.minimum(budget, tableau.place.size)
    repair = repeat(
        lambda repair: _turn(repair, plan.method.greatest),
        _Repair(tableau, below, jnp.int32(0)),
        lambda repair: (_violation(repair) > 0).any() & (repair.pivots < budget),
    )
    return break_ties(repair.tableau, repair.below), repair.pivots
