"""The primal simplex method, and the `Plan` that holds a compiled program's choices.

The method walks downhill from vertex to vertex. Each pivot chooses a column to enter (*pricing*),
and moves along it until a basic variable reaches its kink (the *ratio test*). A *long step* goes on
across kinks for as long as the objective still falls.

No pivot moves a variable onto a hard side. While some lie there, their huge penalty drowns every
finite slope, and the pivots lower only the sum of their violations. That is the simplex's phase 1.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import loops
from jaxcl._core.checks import NONE, whole
from jaxcl._core.containers import container, static
from jaxcl._core.loops import larger, nearly_largest, take, when
from jaxcl._core.operations import matmul, select
from jaxcl.lp.tableau import Kink, Pivot, Tableau, Variables, tolerances

LARGEST_UNROLLED_BUDGET = 8  # Few rows need more pivots, so more masked ones would be wasted.
PIVOTS_PER_VARIABLE = 5  # After this many, rounding error may be steering, so a rebuild follows.
MASKED_CROSSINGS = 3  # In lock-step a long step crosses at most this many kinks.
SHORTEST_DISTANCE = 1e-34  # Among equalities that are met, the largest pivot then blocks first.
BACKWARDS = 2.0**40  # A forced pivot counts a step uphill as this much longer.
NO_COLUMN, ENDLESS = -1, -2  # Nothing leads downhill; or something does, and never ends.


@container
class Plan:
    """The choices of algorithm. They are static: each combination compiles its own program.

    A subclass may replace the methods, as `jaxcl.ist.methods` does.
    """

    max_pivots: int | None = static(default=None)
    long_steps: bool = static(default=True)
    checks: bool = static(default=True)  # whether answers are checked against the original rows
    history: bool = static(default=False)  # whether to record each row's score, pivots and status
    snapshots_every: int | None = static(default=None)  # how often to record `x`
    vertices: bool = static(default=False)  # whether to record each row's vertex, for a gradient
    cold: bool = static(default=False)  # whether every tableau starts with a rebuild
    typical_pivots: int = static(default=4)  # for each row; it sizes an accelerator's blocks
    lockstep: bool = static(default=False)  # whether this is the accelerators' program

    def __post_init__(self) -> None:
        (whole(0) | NONE).check("max_pivots", self.max_pivots)
        (whole(1) | NONE).check("snapshots_every", self.snapshots_every)

    @property
    def whole_rows(self) -> bool:
        """Whether a tick in lock-step does a whole row with all its pivots, and not one pivot."""
        small = self.max_pivots is not None and self.max_pivots <= LARGEST_UNROLLED_BUDGET
        return self.lockstep and small

    @property
    def most_pivots(self) -> int:
        """`max_pivots`, as a number that fits 32 bits."""
        return 2**30 if self.max_pivots is None else min(self.max_pivots, 2**30)

    def budget(self, tableau: Tableau, tries: Array | int = 1) -> Array:
        """Return the most pivots that one row may take, in so many tries."""
        return jnp.minimum(tries * PIVOTS_PER_VARIABLE * tableau.place.size, self.most_pivots)

    def merit(self, tableau: Tableau, gain: Array) -> Array:
        """Rate the columns, given how fast the objective falls along each: by steepest edge."""
        return gain * lax.rsqrt(tableau.norms)

    def enter(
        self, tableau: Tableau, wanted: Array, residual: Variables, a: Array, b: Array
    ) -> tuple[Tableau, Any]:
        """Give a basic residual a new row if that is `wanted`. Return also the pivots made."""
        return tableau.overwrite(wanted, residual, a, b, self.lockstep), 0

    def answer(self, x: Array, last: Array) -> Array:
        """Return what to report, given the vertex and the last answer."""
        return x


@container
class Walk:
    """A tableau after some pivots."""

    tableau: Tableau
    pivots: Array  # how many were made
    column: Array  # the next to enter, `NO_COLUMN` or `ENDLESS`


def steps_to_kinks(values: Array, motion: Array, backwards: Array | float = jnp.inf) -> Array:
    """Return how far to move until each value reaches its kink, or infinity if it never does."""
    steps = larger(jnp.abs(values), SHORTEST_DISTANCE) / jnp.abs(motion)
    away = jnp.where(motion > 0, values, -values) > 0
    steps *= jnp.where(away, backwards, 1)
    return jnp.where(jnp.abs(motion) > tolerances(values).pivot, steps, jnp.inf)


def _gains(reduced: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Return how fast the objective falls as non-basic variables rise, and as they fall."""
    return -reduced - right, reduced + left


def _priced(tableau: Tableau, flat: Array | float, plan: Plan) -> tuple[Tableau, Array]:
    """Return the tableau with its prices up to date, and the column that has the most merit."""
    if plan.lockstep:  # Fresh prices take fewer kernels than updated ones.
        tableau = tableau.reprice(lockstep=True)
    gain = larger(*_gains(tableau.reduced, tableau.nonbasic.left, tableau.nonbasic.right))
    merit = jnp.where(gain > flat * tableau.steepest, plan.merit(tableau, gain), 0)
    column, best = nearly_largest(merit)
    return tableau, jnp.where(best > 0, column, NO_COLUMN)


@container
class Step:
    """How far a pivot moves along its column."""

    rank: Array  # of the kink at which it stops, among the `loops.ranks` of all the kinks
    kink: Kink
    gain: Array  # how fast the objective still falls, just before the kink
    reduced: Array  # the reduced costs, once the earlier kinks have been crossed
    steepest: Array  # the steepest slope that has gone into them


def _long_step(
    tableau: Tableau, ranks: Array, kinks: Kink, step: Step, direction: Array, plan: Plan
) -> Step:
    """Go on across kinks until the objective stops falling, or there are no more."""

    def bend(step: Step) -> Array:
        """Return how much the slope of the kink's variable rises there."""
        return step.kink.variable.right - step.kink.variable.left

    def gain_beyond(step: Step) -> Array:
        return step.gain - bend(step) * jnp.abs(step.kink.entry)

    def cross(step: Step) -> Step:
        later = jnp.where(ranks > step.rank, ranks, jnp.iinfo(ranks.dtype).max)
        rank, kink = loops.lowest(later, kinks, lockstep=plan.lockstep)
        change = jnp.where(direction * step.kink.entry > 0, bend(step), -bend(step))
        reduced = step.reduced + change * take(tableau.edges, step.kink.row, 1)
        further = Step(rank, kink, gain_beyond(step), reduced, larger(step.steepest, bend(step)))
        return select(loops.is_finite(rank), further, replace(step, gain=0 * step.gain))

    if not plan.lockstep:
        return loops.repeat(cross, step, lambda step: gain_beyond(step) > 0)
    for _ in range(MASKED_CROSSINGS):
        step = when(gain_beyond(step) > 0, cross, step, lockstep=True)
    return step


def _norms_after(tableau: Tableau, pivot: Pivot) -> Array:
    """Update the norms by Goldfarb and Reid's recurrence. They only steer, so may be rough."""
    overlap = matmul(tableau.edges, pivot.edge)
    along = (1 + take(overlap, pivot.column)) * pivot.ratios**2
    others = larger(tableau.norms - 2 * pivot.ratios * overlap + along, 1 + pivot.ratios**2)
    return jnp.where(jnp.arange(tableau.columns) == pivot.column, along, others)


def pivot_on(
    tableau: Tableau, column: Array, wanted: Array, forced: Array, flat: Any, plan: Plan
) -> tuple[Tableau, Array]:
    """Pivot on a column if that is `wanted`. Return the tableau, and whether a pivot was made."""
    entering = tableau.nonbasic.at(column)
    # A forced column's row is about to be deleted, so its own finite slopes do not count.
    own = jnp.where(forced, jnp.finfo(entering.left.dtype).tiny, 1)
    up, down = _gains(take(tableau.reduced, column), own * entering.left, own * entering.right)
    # On level ground it rises, whatever rounding error the updates have left in the prices.
    falls = down > (up if plan.lockstep else up + flat * tableau.steepest)
    direction = jnp.where(falls, -1, 1).astype(up.dtype)
    edge, backwards = take(tableau.edges, column), jnp.where(forced, BACKWARDS, jnp.inf)
    ranks = loops.ranks(steps_to_kinks(tableau.values, direction * edge, backwards))
    kinks = Kink(jnp.arange(edge.size, dtype=jnp.int32), tableau.basic, tableau.values, edge)
    gain = jnp.where(forced, 0, larger(up, down) - flat * tableau.steepest)
    rank, kink = loops.lowest(ranks, kinks, lockstep=plan.lockstep)
    goes = wanted & (loops.is_finite(rank) | forced)
    step = Step(rank, kink, gain, tableau.reduced, tableau.steepest)
    if plan.long_steps:
        step = _long_step(tableau, ranks, kinks, step, direction, plan)
    pivot = tableau.pivot_at(column, step.kink)

    def move(old: Tableau) -> Tableau:
        sides = old.sides()
        if plan.long_steps:
            sides = jnp.where(ranks < step.rank, -sides, sides)
        sides = jnp.where(jnp.arange(sides.size) == pivot.kink.row, direction, sides)
        return old.exchange(pivot, lockstep=plan.lockstep).keep_sides(sides)

    if plan.lockstep:
        return when(goes, move, tableau, lockstep=True), goes

    slope, in_column = entering.slope(direction), jnp.arange(tableau.columns) == column
    reduced = jnp.where(in_column, -pivot.kink.variable.slope(pivot.kink.value), step.reduced)
    reduced -= (take(step.reduced, column) + slope) * pivot.ratios
    steepest = larger(step.steepest, jnp.abs(slope))
    norms = _norms_after(tableau, pivot)
    prices: dict[str, Any] = {"reduced": reduced, "steepest": steepest, "norms": norms}
    return when(goes, lambda old: replace(move(old), **prices).reprice_if_uneven(), tableau), goes


def optimize(
    tableau: Tableau,
    budget: Array,
    plan: Plan,
    forced: Array | int = NO_COLUMN,
    unrolled: int | None = None,
    flat: Array | float | None = None,
) -> Walk:
    """Pivot a tableau towards the optimum.

    Args:
        tableau: Where to start. Its reduced costs and norms must be up to date.
        budget: The most pivots to make.
        plan: The pricing rule, and the platform's form of the program.
        forced: A column that enters whatever that does to the objective, with a budget of 1.
        unrolled: In lock-step, a number of masked pivots to make with no loop; or None.
        flat: The tolerance for a gain, if it is not the usual one.
    """
    flat = tolerances(tableau.values).gain if flat is None else flat
    forcing = jnp.asarray(forced) >= 0

    def unfinished(walk: Walk) -> Array:
        return (walk.column >= 0) & (walk.pivots < budget)

    def one_pivot(walk: Walk) -> Walk:
        new, made = pivot_on(walk.tableau, walk.column, unfinished(walk), forcing, flat, plan)
        new, column = _priced(new, flat, plan)
        column = jnp.where(made, column, jnp.where(unfinished(walk), ENDLESS, walk.column))
        return Walk(new, walk.pivots + made, column)

    tableau, column = _priced(tableau, flat, plan)
    walk = Walk(tableau, jnp.int32(0), jnp.where(forcing, forced, column))
    if not plan.lockstep or unrolled is None:
        return loops.repeat(one_pivot, walk, unfinished, lockstep=plan.lockstep)
    for _ in range(unrolled):
        walk = one_pivot(walk)
    return walk
