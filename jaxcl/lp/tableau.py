"""The condensed simplex tableau, and the two changes made to it: a pivot, and a new row.

The tableau's *variables* are the program's own, `x`, and after them a *residual*, `a @ x - b`, for
each row. Every one has a cost that is linear on each side of a *kink* at zero. An infinite slope
marks a *hard* side, where the variable may not be. So a bound, a constraint and a hinge are alike.

As many variables as `x` has are non-basic. They are held at their kinks, and each has a column. The
others are basic, and each has a row:

    basic[r] = values[r] + sum over c of edges[c, r] * nonbasic[c].

A row of the program whose residual is non-basic is *tight*.

Ties are common, and are broken lexicographically. A basic variable that should be zero holds a
*perturbation* of about 1e-25, whose sign says which side of its kink it counts as lying on.
Degenerate pivots move the perturbations, which are too small to change any other value. So no basis
repeats, and yet the program that is solved is the unperturbed one. An equality that is met has no
side to lie on, and holds exactly zero.
"""

import functools
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.loops import gather, larger, maximum, minimum, put, take, total, when
from jaxcl._core.operations import matmul

PERTURBATION = 1e-25
PERTURBATION_RANGE = (1e-33, 1e-18)  # A smaller one could underflow, and a larger pass for a value.
EVEN_SLOPES = 32  # Among slopes that differ more, one's rounding error could swamp another.
NO_SLOPE = 2.0**30  # stands for the gentlest slope of a program that has none


@container
class Tolerances:
    """Thresholds that lie just above the rounding error left by a few hundred pivots."""

    zero: float  # A value this small is a tie.
    pivot: float  # A smaller entry may be rounding error, and is never pivoted on.
    gain: float  # A slope of the objective is flat below this share of the steepest slope.
    drift: float  # A sum over the original rows may be off by this share of its terms.


def tolerances(array: Array) -> Tolerances:
    """Return the tolerances for an array's precision. They suit a program that has been scaled."""
    if array.dtype == jnp.float64:
        return Tolerances(zero=1e-13, pivot=1e-8, gain=1e-10, drift=1e-10)
    return Tolerances(zero=1e-6, pivot=1e-4, gain=5e-5, drift=2e-5)


def penalty(array: Array) -> float:
    """Return a hard side's slope in the reduced costs. It drowns every finite slope."""
    return 2.0 ** (jnp.finfo(array.dtype).maxexp - 28)


@container
class Basis:
    """A vertex of a program, from which a tableau can be rebuilt. Its field is private."""

    sides: Array  # (variables,) int8: 0 for a non-basic variable, and else its side, 1 or -1


@container
class Variables:
    """Some of the tableau's variables, with the slopes of their costs on each side of the kink."""

    number: Array
    left: Array  # minus infinity for a hard side
    right: Array  # infinity for a hard side

    def at(self, index: Array) -> Self:
        """Return one of the variables."""
        return jax.tree.map(lambda leaf: take(leaf, index), self)

    def put(self, index: Array, new: Self, lockstep: bool) -> Self:
        """Replace one of the variables."""
        return jax.tree.map(lambda leaf, one: put(leaf, index, one, lockstep=lockstep), self, new)

    def slope(self, side: Array) -> Array:
        """Return the slope on the side that has this sign. A hard side's is a huge `penalty`."""
        most = penalty(self.left)
        left, right = larger(self.left, -most), jnp.where(self.right < most, self.right, most)
        return jnp.where(side < 0, left, jnp.where(side > 0, right, 0))

    def allowed(self, side: Array) -> Array:
        """Return this side if it is not hard, else the other one, and 0 if both are hard."""
        no_left, no_right = self.left == -jnp.inf, self.right == jnp.inf
        return jnp.where(no_left, jnp.where(no_right, 0, 1), jnp.where(no_right, -1, side))

    def gentlest(self) -> Array:
        """Return the size of each variable's gentlest slope that is not zero."""
        left, right = (jnp.where(s == 0, NO_SLOPE, jnp.abs(s)) for s in (self.left, self.right))
        return jnp.minimum(jnp.minimum(left, right), NO_SLOPE)


@container
class Kink:
    """A basic variable, as it moves along some column towards its kink."""

    row: Array
    variable: Variables
    value: Array
    entry: Array  # how fast it moves: the pivot element


@container
class Pivot:
    """Everything that one pivot reads from the tableau.

    It is read before a branch and used inside it. Nothing in the branch then needs the old edges,
    so XLA can update them in place.
    """

    column: Array
    entering: Variables  # the column's variable, which becomes basic
    kink: Kink  # of the variable that becomes non-basic
    edge: Array  # (rows,) the pivot's column
    ratios: Array  # (columns,) the pivot's row, with -1 in the element's place, over the element


@container
class Tableau:
    """One scaled program at a basis. Columns come first, so that each is contiguous."""

    edges: Array  # (columns, rows)
    values: Array  # (rows,)
    basic: Variables  # (rows,)
    nonbasic: Variables  # (columns,)
    place: Array  # (variables,) each one's position among the columns and, after them, the rows
    norms: Array  # (columns,) the squared length of each edge, for the steepest-edge rule
    reduced: Array  # (columns,) reduced costs: the slope of the basic variables' cost
    steepest: Array  # the steepest slope that has gone into `reduced`
    gentlest: Array  # the program's gentlest slope that is not zero

    @classmethod
    def all_slack(cls, a: Array, b: Array, left: Array, right: Array) -> Self:
        """Make the tableau in which `x` is non-basic. It must be repriced before any pivot.

        `a` is (columns, rows), and the slopes are those of all the variables.
        """
        columns = len(a)
        variables = Variables(jnp.arange(left.size, dtype=jnp.int32), left, right)
        return cls(
            edges=a,
            values=-b,
            basic=jax.tree.map(lambda leaf: leaf[columns:], variables),
            nonbasic=jax.tree.map(lambda leaf: leaf[:columns], variables),
            place=variables.number,
            norms=jnp.ones(columns, a.dtype),
            reduced=jnp.zeros(columns, a.dtype),
            steepest=jnp.ones((), a.dtype),
            gentlest=minimum(variables.gentlest()),
        )

    @property
    def columns(self) -> int:
        """The length of `x`, which is also the number of the first residual."""
        return self.reduced.shape[-1]

    def x(self) -> Array:
        """Return the program's own variables at this vertex."""
        row = self.place[: self.columns] - self.columns
        return jnp.where(row >= 0, gather(self.values, row), 0)

    def inverse(self) -> Array:
        """Return how `x` moves along each column: the inverse of the basis, (columns, columns)."""
        place = self.place[: self.columns]
        basic = jnp.take(self.edges, place - self.columns, axis=1, mode="clip")
        own = jnp.arange(self.columns)[:, None] == place[None]
        return jnp.where(place[None] >= self.columns, basic, own)

    def basis(self) -> Basis:
        """Return the basis, with the side on which each basic variable lies."""
        sides = gather(self.sides(), self.place - self.columns)
        return Basis(jnp.where(self.place < self.columns, 0, sides).astype(jnp.int8))

    def with_basis(self, basis: Basis) -> Self:
        """Return a placeholder whose `basis()` is this one. It must be rebuilt before any use."""
        signs = jnp.pad(jnp.array([1, -1], self.values.dtype), (0, self.values.size - 2))
        place = jnp.where(basis.sides == 0, 0, self.columns + (basis.sides < 0))
        return replace(self, values=signs, place=place.astype(jnp.int32))

    def kink(self, row: Array, entry: Array) -> Kink:
        """Read a row's kink, given the entry of some column in that row."""
        return Kink(row, self.basic.at(row), take(self.values, row), entry)

    def pivot_at(self, column: Array, kink: Kink) -> Pivot:
        """Read the pivot that makes a column's variable basic, and a kink's variable non-basic."""
        along_row = take(self.edges, kink.row, axis=1)
        ratios = jnp.where(jnp.arange(self.columns) == column, -1, along_row) / kink.entry
        return Pivot(column, self.nonbasic.at(column), kink, take(self.edges, column), ratios)

    def exchange(self, pivot: Pivot, *, lockstep: bool = False) -> Self:
        """Make a pivot. The caller must bring `reduced` and `norms` up to date.

        It is a rank-one update of the edges, after which the pivot's own row and column are set.
        """
        column, kink, write = pivot.column, pivot.kink, functools.partial(put, lockstep=lockstep)
        in_row = jnp.arange(self.values.size) == kink.row
        direction = jnp.where(in_row, 1, pivot.edge)
        edges = self.edges - pivot.ratios[:, None] * pivot.edge[None]
        edges = write(edges, column, direction * (1 / kink.entry))
        place = write(self.place, pivot.entering.number, self.columns + kink.row)
        return replace(
            self,
            edges=write(edges, kink.row, -pivot.ratios, axis=1),
            values=jnp.where(in_row, 0, self.values) - kink.value / kink.entry * direction,
            basic=self.basic.put(kink.row, pivot.entering, lockstep),
            nonbasic=self.nonbasic.put(column, kink.variable, lockstep),
            place=write(place, kink.variable.number, column),
        )

    def break_ties(self, sides: Array, tied: Array) -> Self:
        """Put the `tied` values at their kinks, perturbed to these sides unless those are hard."""
        sides = self.basic.allowed(sides)
        distance = sides * self.values
        perturbed = (distance > PERTURBATION_RANGE[0]) & (distance < PERTURBATION_RANGE[1])
        values = jnp.where(tied & ~perturbed, sides * _perturbations(sides), self.values)
        return replace(self, values=values)

    def keep_sides(self, sides: Array) -> Self:
        """Break the ties of the values that rounding has left at or beyond their kinks."""
        return self.break_ties(sides, sides * self.values < tolerances(sides).zero)

    def sides(self) -> Array:
        """Return the side on which each basic variable lies: 1 or -1."""
        return jnp.where(self.values < 0, -1, 1).astype(self.values.dtype)

    def infeasible(self) -> Array:
        """Return whether some variable lies on a hard side. The prices must be up to date."""
        return self.steepest >= penalty(self.steepest)

    def reprice(self, *, lockstep: bool = False) -> Self:
        """Compute the reduced costs afresh and, in lock-step, the norms too."""
        slopes = self.basic.slope(self.values)
        steepest = larger(maximum(jnp.abs(slopes), lockstep=lockstep), self.gentlest)
        if not lockstep:
            return replace(self, reduced=matmul(self.edges, slopes), steepest=steepest)
        # The kernel that writes the edges can take one sum as it goes, but not two.
        both = lax.complex(self.edges * slopes[None], self.edges**2).sum(1)
        return replace(self, reduced=both.real, norms=1 + both.imag, steepest=steepest)

    def reprice_if_uneven(self) -> Self:
        """Reprice if a steep slope's rounding error may be left in the updated reduced costs."""
        return when(self.steepest > EVEN_SLOPES * self.gentlest, lambda old: old.reprice(), self)

    def refreshed(self, *, lockstep: bool) -> Self:
        """Compute the reduced costs and the norms afresh."""
        tableau = self.reprice(lockstep=lockstep)
        return tableau if lockstep else replace(tableau, norms=1 + total(self.edges**2))

    def overwrite(
        self, wanted: Array, residual: Variables, a: Array, b: Array, lockstep: bool
    ) -> Self:
        """Give a basic residual a new row and new slopes, if that is `wanted`."""
        row = take(self.place, residual.number) - self.columns
        if not lockstep and self.columns**2 < self.values.size:  # This gathers fewer numbers.
            new, value = (self.inverse() * a[None]).sum(1), (self.x() * a).sum() - b
        else:
            by_variable = jnp.pad(a, (0, 1))  # Residuals read this zero.
            by_row = gather(by_variable, self.basic.number)
            new = matmul(self.edges, by_row) + gather(by_variable, self.nonbasic.number)
            value = total(self.values * by_row, lockstep=lockstep) - b
        tie = residual.allowed(jnp.ones_like(value)) * take(_perturbations(self.values), row)
        value = jnp.where(jnp.abs(value) < tolerances(value).zero, tie, value)

        def write(old: Self) -> Self:
            return replace(
                old,
                edges=put(old.edges, row, new, axis=1, lockstep=lockstep),
                values=put(old.values, row, value, lockstep=lockstep),
                basic=old.basic.put(row, residual, lockstep),
                gentlest=jnp.minimum(old.gentlest, residual.gentlest()),
            )

        if lockstep:  # Its prices are computed afresh before each pivot.
            return when(wanted, write, self, lockstep=True)
        old, slope = take(self.edges, row, axis=1), residual.slope(value)
        old_slope = self.basic.at(row).slope(take(self.values, row))
        prices: dict[str, Any] = {
            "norms": larger(self.norms + new**2 - old**2, 1),
            "reduced": self.reduced + slope * new - old_slope * old,
            "steepest": larger(self.steepest, jnp.abs(slope)),
        }
        return when(wanted, lambda old: replace(write(old), **prices).reprice_if_uneven(), self)


def _perturbations(values: Array) -> Array:
    sizes = PERTURBATION * np.random.default_rng(0).uniform(1, 2, values.size)
    return jnp.asarray(sizes, values.dtype)
