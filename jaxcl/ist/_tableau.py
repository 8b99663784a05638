"""The condensed simplex tableau, and the two changes made to it: a pivot, and a new row.

The program's variables are numbered in this order:

- the experts' *weights*;
- a *residual*, `agreement . weights - margin`, for each slot of the window;
- the *excess*, `sum(weights) - 1`.

As many variables as there are experts are non-basic. They are zero, and each has a column. The
others are basic, and each has a row:

    basic[r] = values[r] + sum over c of edges[c, r] * nonbasic[c].

The excess is non-basic from the first pivot on, and never moves. A residual that is non-basic
belongs to a *tight* row of the window, whose score is exactly its margin.

Ties are the rule, since most agreements are 1 or -1, and they are broken lexicographically. A basic
variable that should be zero holds a *perturbation* of about 1e-25, whose sign says which side of
zero it counts as lying on. Degenerate pivots move the perturbations, which are too small to change
any other value. So no basis repeats, and yet the program that is solved is the unperturbed one.
"""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import gather, put, take, total, when
from jaxcl._core.operations import matmul

PERTURBATION = 1e-25
PERTURBATION_RANGE = (1e-33, 1e-18)  # A smaller one could underflow, and a larger pass for a value.
VECTOR_WIDTH = 8  # The rows are padded to a multiple of this, for SIMD.


@container
class Tolerances:
    """Thresholds that lie just above the rounding error left by a few hundred pivots."""

    zero: float  # A value this small is a tie.
    pivot: float  # A smaller entry may be rounding error, and is never pivoted on.
    gain: float  # A smaller slope of the loss counts as flat.
    drift: float  # The tableau's loss may differ from the window's true loss by this much,
    relative_drift: float  # or by this share of it.


def tolerances(array: Array) -> Tolerances:
    """Return the tolerances for an array's precision."""
    if array.dtype == jnp.float64:
        return Tolerances(zero=1e-13, pivot=1e-8, gain=1e-10, drift=1e-9, relative_drift=1e-12)
    return Tolerances(zero=1e-6, pivot=1e-4, gain=1e-4, drift=2e-4, relative_drift=2e-4)


@container
class Pivot:
    """Everything that one pivot reads from the tableau.

    It is read before a branch and used inside it. Nothing in the branch then needs the old edges,
    so XLA can update them in place.
    """

    column: Array
    row: Array
    entering: Array  # the column's variable, which becomes basic
    leaving: Array  # the row's variable, which becomes non-basic
    edge: Array  # (rows,) the pivot's column
    entry: Array  # the pivot element
    ratios: Array  # (columns,) the pivot's row, with -1 in the element's place, over the element
    value: Array  # the leaving variable's value


@container
class SimplexTableau:
    """One user's linear program at a basis. Columns come first, so that each is contiguous."""

    edges: Array  # (columns, rows)
    values: Array  # (rows,)
    reduced: Array  # (columns,) reduced costs: the slope of the basic variables' loss
    norms: Array  # (columns,) the squared length of each edge, for the steepest-edge rule
    basic: Array  # (rows,) the variable in each row
    nonbasic: Array  # (columns,) the variable in each column
    place: Array  # (variables,) a basic variable's row, or -1 minus a non-basic one's column
    costs: Array | None  # (variables,) with row weights, each residual's weight, scaled to <= 1
    scale: Array  # what the window's rows were multiplied by: see `_phases`

    @classmethod
    def all_slack(cls, agreement: Array, margins: Array, scale: Array) -> Self:
        """Make the tableau in which every weight is non-basic, from rows that are already scaled.

        It is not feasible, since the weights sum to zero. Its first row holds the excess.
        """
        window, experts = agreement.shape
        excess, padding = experts + window, -(window + 1) % VECTOR_WIDTH
        edges = jnp.pad(agreement.T, ((0, 0), (1, 0)), constant_values=1)
        values = jnp.pad(-margins, (1, 0), constant_values=-1)
        return cls(
            edges=jnp.pad(edges, ((0, 0), (0, padding))),
            values=jnp.pad(values, (0, padding), constant_values=1),
            reduced=jnp.zeros(experts, edges.dtype),
            norms=jnp.ones(experts, edges.dtype),
            basic=jnp.asarray(np.r_[excess, experts:excess, [excess] * padding], jnp.int32),
            nonbasic=jnp.arange(experts, dtype=jnp.int32),
            place=jnp.asarray(np.r_[-1 - np.arange(experts), 1 : window + 1, 0], jnp.int32),
            costs=None,
            scale=scale,
        )

    @property
    def experts(self) -> int:
        """The number of weights, which is also the number of the first residual."""
        return self.nonbasic.shape[-1]

    @property
    def excess(self) -> int:
        """The number of the last variable. The padding rows are given this number too."""
        return self.place.shape[-1] - 1

    def cost(self, variables: Array) -> Array:
        """Return the loss that these residuals cause for each unit that they lie below zero."""
        if self.costs is None:
            return jnp.ones(variables.shape, self.values.dtype)
        return gather(self.costs, variables)

    def violated(self) -> Array:
        """Return which rows hold a residual that is below zero."""
        return (self.values < 0) & (self.basic >= self.experts)

    def by_variable(self, by_row: Array, count: int) -> Array:
        """Reorder a number for each row into one for each of the first `count` variables.

        Non-basic variables get zero.
        """
        place = self.place[:count]
        return jnp.where(place >= 0, gather(by_row, place), 0)

    def weights(self) -> Array:
        """Return the experts' weights at this vertex, without the prior."""
        return self.by_variable(self.values, self.experts)

    def basis(self) -> Array:
        """Return 0 for each non-basic variable, and for each basic one its sign, 1 or -1."""
        return self.by_variable(jnp.where(self.values < 0, -1, 1).astype(jnp.int8), self.place.size)

    def with_basis(self, basis: Array) -> Self:
        """Return a placeholder whose `basis()` is this one. It must be rebuilt before any use."""
        signs = jnp.pad(jnp.array([1, -1], self.values.dtype), (0, self.values.size - 2))
        place = jnp.where(basis == 0, -1, basis < 0).astype(self.place.dtype)
        return replace(self, values=signs, place=place)

    def pivot_at(self, column: Array, row: Array) -> Pivot:
        """Read the pivot that makes a column's variable basic, and a row's variable non-basic."""
        edge, along_row = take(self.edges, column), take(self.edges, row, axis=1)
        entry = take(edge, row)
        entering, leaving = take(self.nonbasic, column), take(self.basic, row)
        ratios = jnp.where(jnp.arange(self.experts) == column, -1, along_row) / entry
        return Pivot(column, row, entering, leaving, edge, entry, ratios, take(self.values, row))

    def exchange(self, pivot: Pivot, *, lockstep: bool = False) -> Self:
        """Make a pivot. The caller must bring `reduced` and `norms` up to date.

        It is a rank-one update of the edges, after which the pivot's own row and column are set.
        """
        in_row = jnp.arange(self.values.size) == pivot.row
        direction = jnp.where(in_row, 1, pivot.edge)
        edges = self.edges - pivot.ratios[:, None] * pivot.edge[None]
        edges = put(edges, pivot.column, direction * (1 / pivot.entry), lockstep=lockstep)
        place = put(self.place, pivot.entering, pivot.row, lockstep=lockstep)
        return replace(
            self,
            edges=put(edges, pivot.row, -pivot.ratios, axis=1, lockstep=lockstep),
            values=jnp.where(in_row, 0, self.values) - pivot.value / pivot.entry * direction,
            basic=put(self.basic, pivot.row, pivot.entering, lockstep=lockstep),
            nonbasic=put(self.nonbasic, pivot.column, pivot.leaving, lockstep=lockstep),
            place=put(place, pivot.leaving, -1 - pivot.column, lockstep=lockstep),
        )

    def break_ties(self, below: Array, *, keep_sides: bool = False) -> Self:
        """Replace every value that is zero, to rounding, by a perturbation.

        The perturbation is negative for a residual whose row is marked `below`. With `keep_sides`,
        a value on the wrong side of zero is replaced too, however large it is.
        """
        values = self.values
        side = jnp.where(below & (self.basic >= self.experts), -1, 1).astype(values.dtype)
        distance = side * values
        perturbed = (distance > PERTURBATION_RANGE[0]) & (distance < PERTURBATION_RANGE[1])
        tied = (distance if keep_sides else jnp.abs(distance)) < tolerances(values).zero
        sizes = PERTURBATION * np.random.default_rng(0).uniform(1, 2, values.size)
        values = jnp.where(tied & ~perturbed, side * jnp.asarray(sizes, values.dtype), values)
        return replace(self, values=values)

    def slopes(self, below: Array) -> Array:
        """Return the slope along each column of the loss of the rows that are marked `below`."""
        return matmul(self.edges, jnp.where(below, -self.cost(self.basic), 0))

    def reprice(self) -> Self:
        """Compute the reduced costs afresh."""
        return replace(self, reduced=self.slopes(self.violated()))

    def refresh_norms(self, *, lockstep: bool) -> Self:
        """Compute the edges' squared lengths afresh."""
        return replace(self, norms=1 + total(self.edges**2, lockstep=lockstep))

    def overwrite(self, residual: Array, agreement: Array, margin: Array, lockstep: bool) -> Self:
        """Give a basic residual a new row of the window, expressed in the non-basic variables."""
        row = take(self.place, residual)
        by_variable = jnp.pad(agreement, (0, 1))  # Variables that are not weights read this zero.
        by_row = gather(by_variable, self.basic)
        new = matmul(self.edges, by_row) + gather(by_variable, self.nonbasic)
        value = total(self.values * by_row, lockstep=lockstep) - margin
        # If the old and the new row are both satisfied, only row weights can move a reduced cost.
        costs_move = (take(self.values, row) < 0) | (value < 0) | (self.costs is not None)
        in_row = jnp.arange(self.values.size) == row
        values = jnp.where(in_row, value, self.values)
        tableau = replace(self, values=values).break_ties((values < 0) & ~in_row)

        def write(old: Self) -> Self:
            return replace(old, edges=put(old.edges, row, new, axis=1, lockstep=lockstep))

        if lockstep:
            return write(tableau).reprice().refresh_norms(lockstep=True)
        norms = jnp.maximum(tableau.norms + new**2 - take(tableau.edges, row, axis=1) ** 2, 1)
        # This branch is always taken. It puts the reads before the write, which saves a copy.
        tableau = when(row >= 0, lambda old: replace(write(old), norms=norms), tableau)
        return when(costs_move, lambda old: old.reprice(), tableau)
