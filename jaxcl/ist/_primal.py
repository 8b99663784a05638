"""The primal simplex method: walk downhill from vertex to vertex, with valid weights at each.

A residual's loss has slope -1 below zero and 0 above it. So a residual may lie on either side of
zero, a new row never makes the tableau infeasible, and a non-basic residual may move either way.

Each pivot chooses a column to enter (*pricing*), and moves along it until a basic variable reaches
zero (the *ratio test*).
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import maximum, minima, nearly_largest, repeat, smallest, take, total, when
from jaxcl._core.operations import matmul
from jaxcl.ist._tableau import Pivot, SimplexTableau, tolerances
from jaxcl.ist.methods import Plan

NO_COLUMN = -1


@container
class Walk:
    """A tableau after some pivots."""

    tableau: SimplexTableau
    column: Array  # the next to enter, or `NO_COLUMN` if none leads downhill
    pivots: Array  # how many were made


def _step_lengths(values: Array, motion: Array) -> Array:
    """Return how far to move until each value reaches zero, or infinity if it never does."""
    steps = -values / motion
    return jnp.where((steps > 0) & (jnp.abs(motion) > tolerances(values).pivot), steps, jnp.inf)


def _gains(tableau: SimplexTableau, reduced: Array, hinge: Array | float) -> Array:
    """Return how fast the loss falls along each column, in its better direction, or else zero.

    `hinge` is the loss that a non-basic residual causes for each unit that it falls.
    """
    is_weight = tableau.nonbasic < tableau.experts
    gain = jnp.where(is_weight, -reduced, jnp.maximum(-reduced, reduced - hinge))
    useful = (gain > tolerances(gain).gain) & (tableau.nonbasic != tableau.excess)
    return jnp.where(useful, gain, 0)


def _entering_column(tableau: SimplexTableau, plan: Plan) -> Array:
    """Choose the column with the most merit under the plan's pricing rule."""
    reduced, hinge = tableau.reduced, tableau.cost(tableau.nonbasic)
    if tableau.costs is not None:
        # The violated rows may all be light, so slopes are measured against the heaviest of them.
        scale = maximum(jnp.where(tableau.violated(), tableau.cost(tableau.basic), 0))
        reduced, hinge = (each / jnp.where(scale > 0, scale, 1) for each in (reduced, hinge))
    gain = _gains(tableau, reduced, hinge)
    if plan.greatest:
        motion = -jnp.sign(tableau.reduced)[:, None] * tableau.edges
        merit = gain * minima(_step_lengths(tableau.values[None], motion), axis=1)
    else:
        merit = gain**2 / tableau.norms
    column, best = nearly_largest(jnp.where(merit < jnp.inf, merit, 0))
    return jnp.where(best > 0, column, NO_COLUMN)


def ratio_test(
    tableau: SimplexTableau, column: Array, reduced: Array, values: Array, lockstep: bool = False
) -> tuple[Array, Array]:
    """Return the row whose value reaches zero first downhill along a column, and if any does."""
    motion = jnp.where(take(reduced, column) > 0, -1, 1) * take(tableau.edges, column)
    row, step = smallest(_step_lengths(values, motion), lockstep=lockstep)
    return row, step < jnp.inf


def _descend(tableau: SimplexTableau, pivot: Pivot, lockstep: bool) -> SimplexTableau:
    """Make a pivot, and update the reduced costs. No other basic variable changes side."""
    enters_below = (pivot.value > 0) == (pivot.entry > 0)
    in_column = jnp.arange(tableau.experts) == pivot.column
    in_row = jnp.arange(tableau.values.size) == pivot.row

    leaving_cost = jnp.where(pivot.value < 0, tableau.cost(pivot.leaving), 0)
    entering_cost = jnp.where(enters_below, tableau.cost(pivot.entering), 0)
    slope = take(tableau.reduced, pivot.column) - entering_cost
    reduced = jnp.where(in_column, leaving_cost, tableau.reduced) - slope * pivot.ratios
    moved = replace(tableau.exchange(pivot, lockstep=lockstep), reduced=reduced)
    moved = moved.break_ties(jnp.where(in_row, enters_below, tableau.values < 0), keep_sides=True)
    # Once a heavy row is satisfied, its rounding error would swamp the light rows' slopes.
    return moved if tableau.costs is None else moved.reprice()


def _norms_after(tableau: SimplexTableau, pivot: Pivot) -> Array:
    """Update the norms by Goldfarb and Reid's recurrence. They only steer, so may be rough."""
    overlap = matmul(tableau.edges, pivot.edge)
    along = (1 + take(overlap, pivot.column)) * pivot.ratios**2
    others = jnp.maximum(tableau.norms - 2 * pivot.ratios * overlap + along, 1 + pivot.ratios**2)
    return jnp.where(jnp.arange(tableau.experts) == pivot.column, along, others)


def _pivot_if(goes: Array, tableau: SimplexTableau, pivot: Pivot, lockstep: bool) -> SimplexTableau:
    if lockstep:  # The kernel that writes the new edges can measure them at no cost.
        moved = when(goes, lambda old: _descend(old, pivot, True), tableau, lockstep=True)
        norms = moved.refresh_norms(lockstep=True).norms
        return replace(moved, norms=jnp.where(goes, norms, tableau.norms))
    norms = _norms_after(tableau, pivot)
    return when(goes, lambda old: replace(_descend(old, pivot, False), norms=norms), tableau)


def optimize(
    tableau: SimplexTableau,
    budget: Array | int,
    plan: Plan,
    forced: Array | int = NO_COLUMN,
    unrolled: int | None = None,
) -> Walk:
    """Pivot a feasible tableau towards the optimum.

    Args:
        tableau: Where to start. Its reduced costs and norms must be up to date.
        budget: The most pivots to make.
        plan: The pricing rule, and the platform's form of the program.
        forced: A column that enters first, whatever that does to the loss.
        unrolled: In lock-step, make exactly this many masked pivots, with no loop.
    """

    def unfinished(walk: Walk) -> Array:
        return (walk.column != NO_COLUMN) & (walk.pivots < budget)

    def one_pivot(walk: Walk) -> Walk:
        old, column = walk.tableau, walk.column
        row, blocked = ratio_test(old, column, old.reduced, old.values, plan.lockstep)
        goes = unfinished(walk) & (blocked | (forced != NO_COLUMN))
        new = _pivot_if(goes, old, old.pivot_at(column, row), plan.lockstep)
        stuck = unfinished(walk) & ~goes | (column == NO_COLUMN)
        column = jnp.where(stuck, NO_COLUMN, _entering_column(new, plan))
        return Walk(new, column, walk.pivots + goes)

    column = jnp.where(forced != NO_COLUMN, forced, _entering_column(tableau, plan))
    walk = Walk(tableau, column, jnp.int32(0))
    if not plan.lockstep or unrolled is None:
        return repeat(one_pivot, walk, unfinished, lockstep=plan.lockstep)
    for _ in range(unrolled):
        walk = one_pivot(walk)
    return walk


Search = tuple[SimplexTableau, Array, Array]  # the tableau, the pivots made, and whether to go on


def make_feasible(tableau: SimplexTableau, budget: Array | int) -> Search:
    """Raise negative weights to zero, whatever that does to the loss: the simplex's phase 1.

    The caller must bring `reduced` and `norms` up to date.
    """

    def negative(tableau: SimplexTableau) -> Array:
        return (tableau.basic < tableau.experts) & (tableau.values < 0)

    def move(tableau: SimplexTableau, pivot: Pivot) -> SimplexTableau:
        moved = tableau.exchange(pivot)
        return moved.break_ties(moved.values < 0)

    def one_pivot(search: Search) -> Search:
        tableau, pivots, _ = search
        reduced = matmul(tableau.edges, -negative(tableau).astype(tableau.edges.dtype))
        column, gain = nearly_largest(_gains(tableau, reduced, 0))
        weights = jnp.where(tableau.basic < tableau.experts, tableau.values, 0)
        row, blocked = ratio_test(tableau, column, reduced, weights)
        pivot, goes = tableau.pivot_at(column, row), blocked & (gain > 0)
        return when(goes, lambda old: move(old, pivot), tableau), pivots + goes, goes

    start = tableau, jnp.int32(0), total(negative(tableau).astype(tableau.values.dtype)) > 0
    return repeat(one_pivot, start, lambda search: search[2] & (search[1] < budget))
