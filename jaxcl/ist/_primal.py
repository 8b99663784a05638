"""Primal pivots: walk downhill from vertex to vertex, with valid weights at every stop.

A residual's loss has slope -1 below zero and 0 above, so it may lie on either side, and a
non-basic one may move either way.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core import container
from jaxcl._kernel import largest, minima, repeat, smallest, take, when
from jaxcl.ist._methods import Plan
from jaxcl.ist._tableau import (
    Pivot,
    Tableau,
    break_ties,
    exchange,
    pivot_at,
    reprice,
    slopes,
    tolerances,
)


@container
class _Walk:
    tableau: Tableau
    pivot: Pivot  # the next one
    downhill: Array  # whether it is worth making
    pivots: Array


def _steps(values: Array, motion: Array) -> Array:
    """How far to go until each value reaches zero; infinitely far if it never does."""
    steps = -values / motion
    return jnp.where((steps > 0) & (jnp.abs(motion) > tolerances(values).pivot), steps, jnp.inf)


def _choose(
    tableau: Tableau, reduced: Array, values: Array, *, hinge: float, greatest: bool
) -> tuple[Pivot, Array]:
    """Pick a column, then the first of `values` to reach zero along it.

    `hinge` is what a non-basic residual pays for each unit that it falls.
    """
    gain = jnp.where(
        tableau.nonbasic < tableau.experts, -reduced, jnp.maximum(-reduced, reduced - hinge)
    )
    useful = (gain > tolerances(gain).gain) & (tableau.nonbasic != tableau.excess)
    sense = -jnp.sign(reduced)
    if greatest:
        merit = gain * minima(_steps(values, sense[:, None] * tableau.edges), axis=1)
    else:
        merit = gain**2 / tableau.norms
    merit = jnp.where(useful & (merit < jnp.inf), merit, 0)
    column = largest(merit)
    steps = _steps(values, take(sense, column) * take(tableau.edges, column))
    row = smallest(steps)
    found = (take(merit, column) > 0) & (take(steps, row) < jnp.inf)
    return pivot_at(tableau, column, row), found


def _descend(tableau: Tableau, pivot: Pivot) -> Tableau:
    """Make a pivot in which no basic variable changes side, so that reduced costs follow it."""
    entry = take(pivot.down_column, pivot.row)
    enters_below = (pivot.value > 0) == (entry > 0)
    in_column = jnp.arange(tableau.experts) == pivot.column
    in_row = jnp.arange(tableau.values.size) == pivot.row

    others = tableau.reduced + jnp.where(pivot.value < 0, pivot.along_row, 0)
    slope = (take(others, pivot.column) - enters_below) / entry
    reduced = jnp.where(in_column, slope, others - slope * pivot.along_row)
    below = jnp.where(in_row, enters_below, tableau.values < 0)
    return break_ties(replace(exchange(tableau, pivot), reduced=reduced), below, hold=True)


def _wander(tableau: Tableau, pivot: Pivot) -> Tableau:
    """Make a pivot after which any variable may be on either side."""
    moved = exchange(tableau, pivot)
    return break_ties(moved, moved.values < 0)


def optimize(tableau: Tableau, budget: Array | int, plan: Plan) -> tuple[Tableau, Array, Array]:
    """Pivot a feasible tableau towards the optimum: the result, the pivots, and if more remain."""

    def look(tableau: Tableau, pivots: Array) -> _Walk:
        choice = _choose(
            tableau, tableau.reduced, tableau.values, hinge=1, greatest=plan.method.greatest
        )
        return _Walk(tableau, *choice, pivots)

    walk = repeat(
        lambda walk: look(_descend(walk.tableau, walk.pivot), walk.pivots + 1),
        look(reprice(tableau), jnp.int32(0)),
        lambda walk: walk.downhill & (walk.pivots < budget),
        lockstep=plan.lockstep,
        at_most=plan.max_pivots,
    )
    return walk.tableau, walk.pivots, walk.downhill


def make_feasible(tableau: Tableau, budget: Array | int) -> tuple[Tableau, Array, Array]:
    """Raise negative weights to zero, whatever the loss. It returns what `optimize` does."""

    def look(tableau: Tableau, pivots: Array) -> _Walk:
        weights = jnp.where(tableau.basic < tableau.experts, tableau.values, 0)
        choice = _choose(tableau, slopes(tableau, weights < 0), weights, hinge=0, greatest=False)
        return _Walk(tableau, *choice, pivots)

    walk = repeat(
        lambda walk: look(_wander(walk.tableau, walk.pivot), walk.pivots + 1),
        look(tableau, jnp.int32(0)),
        lambda walk: walk.downhill & (walk.pivots < budget),
    )
    return walk.tableau, walk.pivots, walk.downhill


def release(tableau: Tableau, residual: Array, plan: Plan) -> Tableau:
    """Make a residual basic if it is not, by one forced pivot, so that its row can be replaced."""
    column = -1 - take(tableau.place, residual)

    def force(tableau: Tableau) -> Tableau:
        motion = jnp.where(take(tableau.reduced, column) > 0, -1, 1) * take(tableau.edges, column)
        steps = _steps(tableau.values, motion)
        row = smallest(steps)
        if not plan.method.dual:
            return _descend(tableau, pivot_at(tableau, column, row))
        # A cut-off dual phase can leave negative weights, and then nothing need block the way.
        row = jnp.where(take(steps, row) < jnp.inf, row, largest(jnp.abs(motion)))
        moved = exchange(tableau, pivot_at(tableau, column, row))
        return break_ties(moved, tableau.values < 0)

    return when(column >= 0, force, tableau, lockstep=plan.lockstep)
