"""The pivot methods, and the `Plan` that chooses among them.

The *primal* method walks downhill from vertex to vertex, with valid weights at each. A residual's
loss has slope -1 below zero and 0 above it. So a residual may lie on either side of zero, a new row
never makes the tableau infeasible, and a non-basic residual may move either way. Each pivot chooses
a column to enter (*pricing*), and moves along it until a basic variable reaches zero (the *ratio
test*).

The *dual* method is how the published IST adds a row to an optimal tableau, keeping it optimal.
Each basic residual is assigned a side of zero, and the new row starts on the satisfied side. Each
pivot picks a variable that lies on the wrong side. That variable leaves the basis or, if it is a
residual and that costs less, is assigned the other side.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core import loops
from jaxcl._core.checks import NONE, whole
from jaxcl._core.containers import container, static
from jaxcl._core.loops import nearly_largest, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist._tableau import Pivot, SimplexTableau, tolerances

METHODS = ("primal", "primal-greatest", "dual", "published")
LARGEST_UNROLLED_BUDGET = 8  # Few rows need more pivots, so more masked ones would be wasted.
PIVOTS_PER_VARIABLE = 20  # No solve needs this many, unless rounding error is steering it.
NO_COLUMN = -1


@container
class Plan:
    """The choices of algorithm. They are static: each combination compiles its own program."""

    method: str = static()
    max_pivots: int | None = static()
    history: bool = static(default=False)  # whether to record each row's score and pivots
    weights_every: int | None = static(default=None)  # how often to record the weights
    vertices: bool = static(default=False)  # whether to record each row's vertex, for a gradient
    settling: bool = static(default=False)  # whether to start by finishing the last row's pivots
    lockstep: bool = static(default=False)  # whether this is the accelerators' program

    def __post_init__(self) -> None:
        (whole(0) | NONE).check("max_pivots", self.max_pivots)
        (whole(1) | NONE).check("weights_every", self.weights_every)

    @property
    def dual(self) -> bool:
        """Whether dual pivots absorb a new row. Otherwise all pivots are primal."""
        return self.method in ("dual", "published")

    @property
    def greatest(self) -> bool:
        """Whether pivots are chosen by greatest improvement. Otherwise it is by steepest edge."""
        return self.method in ("primal-greatest", "published")

    @property
    def whole_rows(self) -> bool:
        """Whether a tick in lock-step does a whole row with all its pivots, and not one pivot."""
        small = self.max_pivots is not None and self.max_pivots <= LARGEST_UNROLLED_BUDGET
        return self.lockstep and small and not self.dual

    def budget(self, variables: int) -> int:
        """Return the most pivots that one row may take, in a tableau of so many variables."""
        return PIVOTS_PER_VARIABLE * variables if self.max_pivots is None else self.max_pivots


@container
class Walk:
    """A tableau after some pivots."""

    tableau: SimplexTableau
    pivots: Array  # how many were made
    column: Any = None  # in a primal walk, the next to enter, or `NO_COLUMN` if none leads downhill
    below: Any = None  # in a dual walk, whether each row is assigned the side below zero


# The primal method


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
        scale = loops.maximum(jnp.where(tableau.violated(), tableau.cost(tableau.basic), 0))
        reduced, hinge = (each / jnp.where(scale > 0, scale, 1) for each in (reduced, hinge))
    gain = _gains(tableau, reduced, hinge)
    if plan.greatest:
        motion = -jnp.sign(tableau.reduced)[:, None] * tableau.edges
        merit = gain * loops.minima(_step_lengths(tableau.values[None], motion), axis=1)
    else:
        merit = gain**2 / tableau.norms
    column, best = nearly_largest(jnp.where(merit < jnp.inf, merit, 0))
    return jnp.where(best > 0, column, NO_COLUMN)


def _ratio_test(
    tableau: SimplexTableau, column: Array, reduced: Array, values: Array, lockstep: bool = False
) -> tuple[Array, Array]:
    """Return the row whose value reaches zero first downhill along a column, and if any does."""
    motion = jnp.where(take(reduced, column) > 0, -1, 1) * take(tableau.edges, column)
    row, step = loops.smallest(_step_lengths(values, motion), lockstep=lockstep)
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
    tableau: SimplexTableau, budget: Array, plan: Plan, forced: Array | int, unrolled: int | None
) -> Walk:
    """Pivot a feasible tableau towards the optimum.

    Args:
        tableau: Where to start. Its reduced costs and norms must be up to date.
        budget: The most pivots to make.
        plan: The pricing rule, and the platform's form of the program.
        forced: A column that enters first, whatever that does to the loss; or `NO_COLUMN`.
        unrolled: In lock-step, a number of masked pivots to make with no loop; or None.
    """

    def unfinished(walk: Walk) -> Array:
        return (walk.column != NO_COLUMN) & (walk.pivots < budget)

    def one_pivot(walk: Walk) -> Walk:
        old, column = walk.tableau, walk.column
        row, blocked = _ratio_test(old, column, old.reduced, old.values, plan.lockstep)
        goes = unfinished(walk) & (blocked | (forced != NO_COLUMN))
        new = _pivot_if(goes, old, old.pivot_at(column, row), plan.lockstep)
        stuck = unfinished(walk) & ~goes | (column == NO_COLUMN)
        column = jnp.where(stuck, NO_COLUMN, _entering_column(new, plan))
        return Walk(new, walk.pivots + goes, column)

    column = jnp.where(forced != NO_COLUMN, forced, _entering_column(tableau, plan))
    walk = Walk(tableau, jnp.int32(0), column)
    if not plan.lockstep or unrolled is None:
        return loops.repeat(one_pivot, walk, unfinished, lockstep=plan.lockstep)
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
        row, blocked = _ratio_test(tableau, column, reduced, weights)
        pivot, goes = tableau.pivot_at(column, row), blocked & (gain > 0)
        return when(goes, lambda old: move(old, pivot), tableau), pivots + goes, goes

    start = tableau, jnp.int32(0), loops.total(negative(tableau).astype(tableau.values.dtype)) > 0
    return loops.repeat(one_pivot, start, lambda search: search[2] & (search[1] < budget))


# The dual method


def _violation(walk: Walk) -> Array:
    """Return how far each basic variable lies on its wrong side."""
    wrong = jnp.where(walk.below, walk.tableau.values, -walk.tableau.values)
    return jnp.where(wrong > tolerances(wrong).zero, wrong, 0)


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


def _dual_pivot(walk: Walk, greatest: bool) -> Walk:
    """Repair the violated variable with the most merit, by a pivot or by flipping its side."""
    tableau, below = walk.tableau, walk.below
    reduced, violation = tableau.slopes(below), _violation(walk)
    side = jnp.where(below, -1, 1).astype(reduced.dtype)
    flip_price = jnp.where(tableau.basic < tableau.experts, jnp.inf, tableau.cost(tableau.basic))
    if greatest:
        lifts = (side[None] * tableau.edges).T
        prices = loops.minima(jax.vmap(lambda lift: _prices(tableau, reduced, lift))(lifts), axis=1)
        merit = violation * (jnp.minimum(prices, flip_price) + jnp.finfo(prices.dtype).eps)
    else:
        merit = violation**2 / (1 + matmul(jnp.ones_like(reduced), tableau.edges**2))
    row, _ = nearly_largest(jnp.where(violation > 0, merit, 0))

    lift = take(side, row) * take(tableau.edges, row, axis=1)
    column, price = loops.smallest(_prices(tableau, reduced, lift))
    enters = price < take(flip_price, row)
    pivot = tableau.pivot_at(column, row)
    flipped = ~take(below, row) & (pivot.leaving >= tableau.experts)
    tableau = when(enters, lambda old: old.exchange(pivot), tableau)
    below = loops.put(below, row, jnp.where(enters, take(lift, column) < 0, flipped))
    return Walk(tableau, walk.pivots + 1, below=below)


def _make_basic(tableau: SimplexTableau, residual: Array) -> SimplexTableau:
    """Make a residual basic, by a forced pivot if it is not, so that its row can be replaced."""
    column = -1 - take(tableau.place, residual)
    row, blocked = _ratio_test(tableau, column, tableau.reduced, tableau.values)
    # A dual phase that was cut off can leave negative weights, and then no row may block the way.
    row = jnp.where(blocked, row, nearly_largest(jnp.abs(take(tableau.edges, column)))[0])
    pivot = tableau.pivot_at(column, row)
    return when(column >= 0, lambda old: old.exchange(pivot).break_ties(old.values < 0), tableau)


def recover(tableau: SimplexTableau, budget: Array | int, plan: Plan) -> Walk:
    """Optimise by primal pivots a tableau that dual ones may have left infeasible."""
    tableau, spent, infeasible = make_feasible(tableau, budget)
    tableau = tableau.reprice().refresh_norms(lockstep=plan.lockstep)
    walk = optimize(tableau, budget - spent, plan, forced=NO_COLUMN, unrolled=None)
    # Any column but `NO_COLUMN` tells the caller that work remains.
    return Walk(walk.tableau, spent + walk.pivots, jnp.where(infeasible, 0, walk.column))


def slide(
    tableau: SimplexTableau, residual: Array, agreement: Array, margin: Array, plan: Plan
) -> tuple[SimplexTableau, Array]:
    """Delete a residual's row by primal pivots, and add a new one by dual pivots, as published.

    Returns:
        The tableau, and the number of pivots that were made.
    """
    budget = plan.budget(tableau.place.size)
    zeros, satisfied = jnp.zeros_like(agreement), -jnp.ones_like(margin)  # as in an empty slot
    tableau = _make_basic(tableau, residual).overwrite(residual, zeros, satisfied, plan.lockstep)
    deleted = recover(tableau, budget, plan)

    tableau = deleted.tableau.overwrite(residual, agreement, margin, plan.lockstep)
    start = Walk(tableau, jnp.int32(0), below=tableau.violated() & (tableau.basic != residual))
    # Dual pivots can cycle among ties. After this many, primal ones finish the work.
    most = jnp.minimum(budget - deleted.pivots, tableau.place.size)

    def unfinished(walk: Walk) -> Array:
        return (_violation(walk) > 0).any() & (walk.pivots < most)

    added = loops.repeat(lambda walk: _dual_pivot(walk, plan.greatest), start, unfinished)
    return added.tableau.break_ties(added.below), deleted.pivots + added.pivots
