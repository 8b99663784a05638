"""Primal pivots: walk downhill from vertex to vertex, with valid weights at every stop.

A residual's loss has slope -1 below zero and 0 above, so it may lie on either side, and a
non-basic one may move either way.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import maximum, minima, nearly_largest, repeat, smallest, take, total, when
from jaxcl._core.operations import matmul
from jaxcl.ist._tableau import (
    Pivot,
    Tableau,
    break_ties,
    exchange,
    pivot_at,
    remeasure,
    reprice,
    tolerances,
)
from jaxcl.ist.methods import Plan

NO_COLUMN = -1


@container
class Walk:
    """Some pivots, and where they led."""

    tableau: Tableau
    column: Array  # the next to enter, or `NO_COLUMN` if none leads downhill
    pivots: Array


def _steps(values: Array, motion: Array) -> Array:
    """How far to go until each value reaches zero; infinitely far if it never does."""
    steps = -values / motion
    return jnp.where((steps > 0) & (jnp.abs(motion) > tolerances(values).pivot), steps, jnp.inf)


def _gains(tableau: Tableau, reduced: Array, hinge: Array | float) -> Array:
    """How fast the loss falls along each column, in its better direction; zero if it does not.

    `hinge` is what a non-basic residual pays for each unit that it falls.
    """
    gain = jnp.where(
        tableau.nonbasic < tableau.experts, -reduced, jnp.maximum(-reduced, reduced - hinge)
    )
    useful = (gain > tolerances(gain).gain) & (tableau.nonbasic != tableau.excess)
    return jnp.where(useful, gain, 0)


def _choose(tableau: Tableau, plan: Plan) -> Array:
    """The column to enter."""
    reduced, hinge = tableau.reduced, tableau.cost(tableau.nonbasic)
    if tableau.costs is not None:
        # Slopes are judged beside the costs that make them up, which may all be small ones.
        scale = maximum(jnp.where(tableau.violated(), tableau.cost(tableau.basic), 0))
        reduced, hinge = (each / jnp.where(scale > 0, scale, 1) for each in (reduced, hinge))
    gain = _gains(tableau, reduced, hinge)
    if plan.method.greatest:
        motion = -jnp.sign(tableau.reduced)[:, None] * tableau.edges
        merit = gain * minima(_steps(tableau.values, motion), axis=1)
    else:
        merit = gain**2 / tableau.norms
    column, best = nearly_largest(jnp.where(merit < jnp.inf, merit, 0))
    return jnp.where(best > 0, column, NO_COLUMN)


def ratio_test(
    tableau: Tableau, column: Array, reduced: Array, values: Array, *, lockstep: bool = False
) -> tuple[Array, Array]:
    """The first of `values` to reach zero downhill along a column, and whether any does."""
    motion = jnp.where(take(reduced, column) > 0, -1, 1) * take(tableau.edges, column)
    row, step = smallest(_steps(values, motion), lockstep=lockstep)
    return row, step < jnp.inf


def _descend(tableau: Tableau, pivot: Pivot, lockstep: bool) -> Tableau:
    """Make a pivot in which no basic variable changes side, so that reduced costs follow it."""
    enters_below = (pivot.value > 0) == (pivot.entry > 0)
    in_column = jnp.arange(tableau.experts) == pivot.column
    in_row = jnp.arange(tableau.values.size) == pivot.row

    shed = jnp.where(pivot.value < 0, tableau.cost(pivot.leaving), 0)
    taken_on = jnp.where(enters_below, tableau.cost(pivot.entering), 0)
    slope = take(tableau.reduced, pivot.column) - taken_on
    reduced = jnp.where(in_column, shed, tableau.reduced) - slope * pivot.ratios
    moved = replace(exchange(tableau, pivot, lockstep=lockstep), reduced=reduced)
    moved = break_ties(moved, jnp.where(in_row, enters_below, tableau.values < 0), hold=True)
    # A heavy row that is satisfied at last would leave rounding error above the light ones' slopes.
    return moved if tableau.costs is None else reprice(moved)


def _norms_after(tableau: Tableau, pivot: Pivot) -> Array:
    """Goldfarb and Reid's recurrence. It only steers, so may be rough."""
    overlap = matmul(tableau.edges, pivot.down_column)
    along = (1 + take(overlap, pivot.column)) * pivot.ratios**2
    others = jnp.maximum(tableau.norms - 2 * pivot.ratios * overlap + along, 1 + pivot.ratios**2)
    return jnp.where(jnp.arange(tableau.experts) == pivot.column, along, others)


def _pivot_if(condition: Array, tableau: Tableau, pivot: Pivot, lockstep: bool) -> Tableau:
    if lockstep:  # Measuring the new edges shares the kernel that writes them.
        moved = when(condition, lambda old: _descend(old, pivot, True), tableau, lockstep=True)
        norms = remeasure(moved, lockstep=True).norms
        return replace(moved, norms=jnp.where(condition, norms, tableau.norms))
    norms = _norms_after(tableau, pivot)
    return when(condition, lambda old: replace(_descend(old, pivot, False), norms=norms), tableau)


def optimize(
    tableau: Tableau,
    budget: Array | int,
    plan: Plan,
    *,
    forced: Array | int = NO_COLUMN,
    turns: int | None = None,
) -> Walk:
    """Pivot a feasible tableau towards the optimum.

    A `forced` column enters first, whatever that does to the loss. In lock-step there are just
    `turns` masked pivots, if that is given.
    """

    def unfinished(walk: Walk) -> Array:
        return (walk.column != NO_COLUMN) & (walk.pivots < budget)

    def turn(walk: Walk) -> Walk:
        old, column = walk.tableau, walk.column
        row, blocked = ratio_test(old, column, old.reduced, old.values, lockstep=plan.lockstep)
        goes = unfinished(walk) & (blocked | (forced != NO_COLUMN))
        new = _pivot_if(goes, old, pivot_at(old, column, row), plan.lockstep)
        stuck = unfinished(walk) & ~goes | (column == NO_COLUMN)
        return Walk(new, jnp.where(stuck, NO_COLUMN, _choose(new, plan)), walk.pivots + goes)

    column = jnp.where(forced != NO_COLUMN, forced, _choose(tableau, plan))
    walk = Walk(tableau, column, jnp.int32(0))
    if not plan.lockstep or turns is None:
        return repeat(turn, walk, unfinished, lockstep=plan.lockstep)
    for _ in range(turns):
        walk = turn(walk)
    return walk


def make_feasible(tableau: Tableau, budget: Array | int) -> tuple[Tableau, Array, Array]:
    """Raise negative weights to zero, whatever the loss.

    It returns the tableau, the pivots, and whether more may remain. `reduced` and `norms` are left
    to the caller.
    """

    def negative(tableau: Tableau) -> Array:
        return (tableau.basic < tableau.experts) & (tableau.values < 0)

    def wander(tableau: Tableau, pivot: Pivot) -> Tableau:
        moved = exchange(tableau, pivot)
        return break_ties(moved, moved.values < 0)

    def turn(carry: tuple[Tableau, Array, Array]) -> tuple[Tableau, Array, Array]:
        tableau, pivots, _ = carry
        reduced = matmul(tableau.edges, -negative(tableau).astype(tableau.edges.dtype))
        column, gain = nearly_largest(_gains(tableau, reduced, 0))
        weights = jnp.where(tableau.basic < tableau.experts, tableau.values, 0)
        row, blocked = ratio_test(tableau, column, reduced, weights)
        pivot, goes = pivot_at(tableau, column, row), blocked & (gain > 0)
        return when(goes, lambda old: wander(old, pivot), tableau), pivots + goes, goes

    start = tableau, jnp.int32(0), total(negative(tableau).astype(tableau.values.dtype)) > 0
    return repeat(turn, start, lambda carry: carry[2] & (carry[1] < budget))
