"""IST's pivot methods, as variations on the primal simplex method of `jaxcl.lp`.

The *dual* method is how the published IST adds a row to an optimal tableau, keeping it optimal.
Each basic residual is assigned a side of zero, and the new row starts on the satisfied side. Each
pivot picks a variable that lies on the wrong side. That variable leaves the basis or, if it is a
residual and that costs less, is assigned the other side.
"""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core import loops
from jaxcl._core.checks import NONE, whole
from jaxcl._core.containers import container, static
from jaxcl._core.loops import nearly_largest, take, when
from jaxcl._core.operations import matmul
from jaxcl.lp.primal import Plan, optimize, steps_to_kinks
from jaxcl.lp.tableau import Tableau, Variables, tolerances

METHODS = ("primal", "primal-greatest", "dual", "published")

DualWalk = tuple[Tableau, Array, Array]  # the tableau, each row's assigned side, the pivots made


@container
class Method(Plan):
    """The simplex method's plan, with one of the `METHODS`."""

    dual: bool = static(default=False)  # whether dual pivots absorb a new row
    greatest: bool = static(default=False)  # whether pivots are chosen by greatest improvement

    @classmethod
    def named(
        cls, name: str, max_pivots: int | None, history: bool = False, every: int | None = None
    ) -> Self:
        """Return a method's plan. Long steps save IST no pivots, and a budget needs no check."""
        (whole(1) | NONE).check("weights_every", every)
        dual, greatest = name in ("dual", "published"), name in ("primal-greatest", "published")
        plan = cls(max_pivots, long_steps=False, checks=max_pivots is None, history=history)
        return replace(plan, snapshots_every=every, dual=dual, greatest=greatest)

    @property
    def whole_rows(self) -> bool:
        """Whether a tick in lock-step does a whole row with all its pivots, and not one pivot."""
        return super().whole_rows and not self.dual

    def merit(self, tableau: Tableau, gain: Array) -> Array:
        """Rate the columns by steepest edge, or by how far the loss falls before the first kink."""
        if not self.greatest:
            return super().merit(tableau, gain)
        motion = -jnp.sign(tableau.reduced)[:, None] * tableau.edges
        merit = gain * loops.minima(steps_to_kinks(tableau.values[None], motion), axis=1)
        return jnp.where(merit < jnp.inf, merit, 0)

    def answer(self, x: Array, last: Array) -> Array:
        """Return valid weights: those near or below zero as zero, and the rest rescaled."""
        x = jnp.where(x > tolerances(x).zero / 2, x, 0)
        whole = loops.total(x, lockstep=self.lockstep)
        return jnp.where((whole > 0) & (whole < jnp.inf), x / whole, last)

    def enter(
        self, tableau: Tableau, wanted: Array, residual: Variables, a: Array, b: Array
    ) -> tuple[Tableau, Any]:
        """Give a basic residual a new row if that is `wanted`. Return also the pivots made."""
        if not self.dual:
            return super().enter(tableau, wanted, residual, a, b)
        slide, start = lambda old: self._slide(old[0], residual, a, b), (tableau, jnp.int32(0))
        return when(wanted, slide, start, lockstep=self.lockstep)

    def _slide(
        self, tableau: Tableau, residual: Variables, a: Array, b: Array
    ) -> tuple[Tableau, Array]:
        """As published, delete the old row by primal pivots, and add the new one by dual pivots."""
        budget, zero, yes = self.budget(tableau), jnp.zeros_like(b), jnp.bool(True)
        empty = Variables(residual.number, zero, zero), jnp.zeros_like(a), zero
        deleted = optimize(tableau.overwrite(yes, *empty, self.lockstep), budget, self)
        tableau = deleted.tableau.overwrite(yes, residual, a, b, self.lockstep)
        # Dual pivots can cycle among ties. After this many, primal ones finish the work.
        most = jnp.minimum(budget, deleted.pivots + tableau.place.size)

        def unfinished(walk: DualWalk) -> Array:
            return ~loops.every(_violation(walk[0], walk[1]) == 0) & (walk[2] < most)

        is_new = tableau.basic.number == residual.number
        sides = jnp.where(is_new, 1, tableau.basic.allowed(tableau.sides()))
        start = tableau, sides, deleted.pivots
        tableau, sides, pivots = loops.repeat(self._dual_pivot, start, unfinished)
        tableau = tableau.break_ties(sides, jnp.abs(tableau.values) < tolerances(b).zero)
        return tableau.refreshed(lockstep=self.lockstep), pivots

    def _dual_pivot(self, walk: DualWalk) -> DualWalk:
        """Repair the violated variable with the most merit, by a pivot or by flipping its side."""
        tableau, sides, pivots = walk
        reduced = matmul(tableau.edges, tableau.basic.slope(sides))
        violation = _violation(tableau, sides)
        flip_price = tableau.basic.right - tableau.basic.left

        def prices(lift: Array) -> Array:
            """Each column's loss for a unit of repair, given how fast it lifts the violation."""
            own = tableau.nonbasic
            cost = jnp.maximum(jnp.where(lift > 0, reduced + own.right, -reduced - own.left), 0)
            cost += tolerances(cost).zero * tableau.gentlest  # Ties then go to large pivots.
            return jnp.where(jnp.abs(lift) > tolerances(cost).pivot, cost / jnp.abs(lift), jnp.inf)

        if self.greatest:
            least = loops.minima(jax.vmap(prices)((sides[None] * tableau.edges).T), axis=1)
            merit = violation * jnp.minimum(least, flip_price)
        else:
            merit = violation**2 / (1 + matmul(jnp.ones_like(reduced), tableau.edges**2))
        row, _ = nearly_largest(jnp.where(violation > 0, merit, 0))

        along_row = take(tableau.edges, row, axis=1)
        lift = take(sides, row) * along_row
        column, price = loops.smallest(prices(lift))
        enters, kink = price < take(flip_price, row), tableau.kink(row, take(along_row, column))
        pivot = tableau.pivot_at(column, kink)
        flipped = kink.variable.allowed(-take(sides, row))
        side = jnp.where(enters, jnp.sign(take(lift, column)), flipped)
        tableau = when(enters, lambda old: old.exchange(pivot), tableau)
        return tableau, loops.put(sides, row, side), pivots + 1


def _violation(tableau: Tableau, sides: Array) -> Array:
    """Return how far each basic variable lies on its wrong side."""
    wrong = -sides * tableau.values
    return jnp.where(wrong > tolerances(wrong).zero, wrong, 0)
