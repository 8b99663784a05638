"""Dual pivots: absorb a violated row into an optimal tableau without ever leaving optimality.

Each basic residual is assigned a side, and the new row starts on the satisfied one. A variable
that lies on the wrong side of zero either leaves the basis or, if it is a residual and that is
cheaper, is assigned the other side.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import minima, nearly_largest, put, repeat, smallest, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist import _primal
from jaxcl.ist._tableau import (
    Tableau,
    break_ties,
    exchange,
    overwrite,
    pivot_at,
    remeasure,
    reprice,
    slopes,
    tolerances,
)
from jaxcl.ist.methods import Plan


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
    cost = jnp.where(lift > 0, reduced, tableau.cost(tableau.nonbasic) - reduced)
    cost = jnp.maximum(cost, 0) + tolerance.zero  # That breaks ties in favour of large pivots.
    return jnp.where(may_move & (jnp.abs(lift) > tolerance.pivot), cost / jnp.abs(lift), jnp.inf)


def _turn(repair: _Repair, greatest: bool) -> _Repair:
    tableau, below = repair.tableau, repair.below
    reduced, violation = slopes(tableau, below), _violation(repair)
    sense = jnp.where(below, -1, 1).astype(reduced.dtype)
    flip_price = jnp.where(tableau.basic < tableau.experts, jnp.inf, tableau.cost(tableau.basic))
    if greatest:
        prices = minima(_prices(tableau, reduced, (sense * tableau.edges).T), axis=1)
        merit = violation * (jnp.minimum(prices, flip_price) + jnp.finfo(prices.dtype).eps)
    else:
        merit = violation**2 / (1 + matmul(jnp.ones_like(reduced), tableau.edges**2))
    row, _ = nearly_largest(jnp.where(violation > 0, merit, 0))

    lift = take(sense, row) * take(tableau.edges, row, axis=1)
    column, price = smallest(_prices(tableau, reduced, lift))
    enters = price < take(flip_price, row)
    pivot = pivot_at(tableau, column, row)
    flipped = ~take(below, row) & (pivot.leaving >= tableau.experts)
    return _Repair(
        tableau=when(enters, lambda tableau: exchange(tableau, pivot), tableau),
        below=put(below, row, jnp.where(enters, take(lift, column) < 0, flipped)),
        pivots=repair.pivots + 1,
    )


def _absorb(tableau: Tableau, residual: Array, budget: Array, plan: Plan) -> tuple[Tableau, Array]:
    """Repair a tableau that was optimal before this residual's row came: the result, the pivots."""
    below = tableau.violated() & (tableau.basic != residual)
    # Dual pivots can circle among ties. Past this many, primal ones finish the work.
    budget = jnp.minimum(budget, tableau.place.size)
    repair = repeat(
        lambda repair: _turn(repair, plan.method.greatest),
        _Repair(tableau, below, jnp.int32(0)),
        lambda repair: (_violation(repair) > 0).any() & (repair.pivots < budget),
    )
    return break_ties(repair.tableau, repair.below), repair.pivots


def _release(tableau: Tableau, residual: Array) -> Tableau:
    """Make a residual basic if it is not, by one forced pivot, so that its row can be replaced."""
    column = -1 - take(tableau.place, residual)
    row, blocked = _primal.ratio_test(tableau, column, tableau.reduced, tableau.values)
    # A cut-off dual phase can leave negative weights, and then nothing need block the way.
    row = jnp.where(blocked, row, nearly_largest(jnp.abs(take(tableau.edges, column)))[0])
    pivot = pivot_at(tableau, column, row)
    return when(column >= 0, lambda old: break_ties(exchange(old, pivot), old.values < 0), tableau)


def optimize(tableau: Tableau, budget: Array | int, plan: Plan) -> _primal.Walk:
    """Take up whatever work is left, in a tableau that need not be feasible."""
    tableau, first, infeasible = _primal.make_feasible(tableau, budget)
    tableau = remeasure(reprice(tableau), lockstep=plan.lockstep)
    walk = _primal.optimize(tableau, budget - first, plan)
    column = jnp.where(infeasible, 0, walk.column)
    return replace(walk, column=column, pivots=first + walk.pivots)


def slide(
    tableau: Tableau, residual: Array, agreement: Array, margin: Array, budget: int, plan: Plan
) -> tuple[Tableau, Array]:
    """Delete a residual's row by primal pivots, and add another by dual ones, as published."""
    blank = jnp.zeros_like(agreement), -jnp.ones_like(margin)
    tableau = overwrite(_release(tableau, residual), residual, *blank, lockstep=plan.lockstep)
    walk = optimize(tableau, budget, plan)
    tableau = overwrite(walk.tableau, residual, agreement, margin, lockstep=plan.lockstep)
    tableau, pivots = _absorb(tableau, residual, budget - walk.pivots, plan)
    return tableau, walk.pivots + pivots
