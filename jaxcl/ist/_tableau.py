"""The condensed simplex tableau, and the two things done to it: a pivot, and a new row.

The variables are numbered: the experts' weights, then a residual `agreement . weights - margin`
for each slot of the window, then the excess `sum(weights) - 1`. As many variables as there are
experts are non-basic, and zero: one to a column. The others are basic, one to a row:

    basic[r] = values[r] + sum over c of edges[c, r] * nonbasic[c].

The excess is non-basic from the first pivot on, and never moves.

Ties are broken lexicographically, with float's exponent as the second right-hand side: a basic
variable at zero holds a speck, about 1e-25, on the side where it counts as lying. Degenerate
pivots move the specks and leave all other values as they are, so no basis repeats and the
program that is solved is the unperturbed one.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import gather, put, take, total, when
from jaxcl._core.operations import matmul

SPECK = 1e-25
SPECK_RANGE = (1e-33, 1e-18)  # Outside it a speck could underflow, or be mistaken for a value.
VECTOR_WIDTH = 8  # Rows are padded to a multiple of this.


@dataclass(frozen=True)
class Tolerances:
    """Each lies above the rounding error that a few hundred pivots leave."""

    zero: float  # A value this small is a tie.
    pivot: float  # A smaller entry may be rounding error, and is no pivot.
    gain: float  # A smaller slope of the loss is flat.
    drift: float  # The loss in the tableau may be this far from the window's,
    relative_drift: float  # or this share of it.


def tolerances(array: Array) -> Tolerances:
    """The tolerances for this array's precision."""
    if array.dtype == jnp.float64:
        return Tolerances(zero=1e-13, pivot=1e-8, gain=1e-10, drift=1e-9, relative_drift=1e-12)
    return Tolerances(zero=1e-6, pivot=1e-4, gain=1e-4, drift=2e-4, relative_drift=2e-4)


@container
class Tableau:
    """One user's linear program at a basis. Columns come first, so that each is contiguous."""

    edges: Array  # (columns, rows)
    values: Array  # (rows,)
    reduced: Array  # (columns,) the slope of the basic variables' loss along each column
    norms: Array  # (columns,) each edge's squared length, kept up by a recurrence
    basic: Array  # (rows,) the variable in each row
    nonbasic: Array  # (columns,) the variable in each column
    place: Array  # (variables,) each variable's row, or -1 - its column
    costs: Array | None = None  # (variables,) with row weights: each residual's, at most one
    zoom: Array | None = None  # what its rows are multiplied by; None in a state from before that

    @property
    def experts(self) -> int:
        """The number of weights, which is also the number of the first residual."""
        return self.nonbasic.shape[-1]

    @property
    def excess(self) -> int:
        """The number of the last variable. Padding rows bear it too."""
        return self.place.shape[-1] - 1

    def cost(self, variables: Array) -> Array:
        """What these residuals pay for each unit that they lie below zero."""
        if self.costs is None:
            return jnp.ones(variables.shape, self.values.dtype)
        return gather(self.costs, variables)

    def zoomed(self, values: Array) -> Array:
        """Agreements, margins or losses in the tableau's own units."""
        return values if self.zoom is None else self.zoom * values

    def violated(self) -> Array:
        """Which rows hold a residual below zero."""
        return (self.values < 0) & (self.basic >= self.experts)

    def read(self, values: Array, count: int) -> Array:
        """Rearrange one number a row into one for each of the first `count` variables."""
        place = self.place[:count]
        return jnp.where(place >= 0, gather(values, place), 0)


@container
class Pivot:
    """All that a pivot reads from the tableau.

    It is read before a branch and used inside it, so that `exchange` can work in place.
    """

    column: Array
    row: Array
    entering: Array
    leaving: Array
    down_column: Array  # (rows,)
    entry: Array  # of that column, in the row
    ratios: Array  # (columns,) the row, with -1 in the entry's place, over the entry
    value: Array  # the leaving variable's


def slack_tableau(agreement: Array, margins: Array) -> Tableau:
    """The tableau in which every weight is non-basic. It is not feasible: they sum to zero."""
    window, experts = agreement.shape
    padding = -(window + 1) % VECTOR_WIDTH
    edges = jnp.pad(
        jnp.pad(agreement.T, ((0, 0), (1, 0)), constant_values=1), ((0, 0), (0, padding))
    )
    values = jnp.pad(jnp.pad(-margins, (1, 0), constant_values=-1), (0, padding), constant_values=1)
    excess = experts + window
    return Tableau(
        edges=edges,
        values=values,
        reduced=jnp.zeros(experts, edges.dtype),
        norms=jnp.ones(experts, edges.dtype),
        basic=jnp.asarray(np.r_[excess, experts:excess, [excess] * padding], jnp.int32),
        nonbasic=jnp.arange(experts, dtype=jnp.int32),
        place=jnp.asarray(np.r_[-1 - np.arange(experts), 1 : window + 1, 0], jnp.int32),
    )


def pivot_at(tableau: Tableau, column: Array, row: Array) -> Pivot:
    """Read the pivot that makes a column's variable basic, and a row's non-basic."""
    down_column, along_row = take(tableau.edges, column), take(tableau.edges, row, axis=1)
    entry = take(down_column, row)
    return Pivot(
        column=column,
        row=row,
        entering=take(tableau.nonbasic, column),
        leaving=take(tableau.basic, row),
        down_column=down_column,
        entry=entry,
        ratios=jnp.where(jnp.arange(tableau.experts) == column, -1, along_row) / entry,
        value=take(tableau.values, row),
    )


def exchange(tableau: Tableau, pivot: Pivot, *, lockstep: bool = False) -> Tableau:
    """Pivot: a rank-one update, but for its own row and column.

    `reduced` and `norms` are left to the caller.
    """
    in_row = jnp.arange(tableau.values.size) == pivot.row
    direction = jnp.where(in_row, 1, pivot.down_column)
    edges = tableau.edges - pivot.ratios[:, None] * pivot.down_column
    edges = put(edges, pivot.column, direction * (1 / pivot.entry), lockstep=lockstep)
    place = put(tableau.place, pivot.entering, pivot.row, lockstep=lockstep)
    return replace(
        tableau,
        edges=put(edges, pivot.row, -pivot.ratios, axis=1, lockstep=lockstep),
        values=jnp.where(in_row, 0, tableau.values) - pivot.value / pivot.entry * direction,
        basic=put(tableau.basic, pivot.row, pivot.entering, lockstep=lockstep),
        nonbasic=put(tableau.nonbasic, pivot.column, pivot.leaving, lockstep=lockstep),
        place=put(place, pivot.leaving, -1 - pivot.column, lockstep=lockstep),
    )


def break_ties(tableau: Tableau, below: Array, *, hold: bool = False) -> Tableau:
    """Put a speck in every value that is zero but for rounding: negative where `below`.

    With `hold`, a value that has strayed from that side is one of them, however far it went.
    """
    values = tableau.values
    below &= tableau.basic >= tableau.experts
    side = jnp.where(below, -1, 1).astype(values.dtype)
    distance = side * values
    is_speck = (distance > SPECK_RANGE[0]) & (distance < SPECK_RANGE[1])
    tied = (distance if hold else jnp.abs(distance)) < tolerances(values).zero
    specks = jnp.asarray(SPECK * np.random.default_rng(0).uniform(1, 2, values.size), values.dtype)
    return replace(tableau, values=jnp.where(tied & ~is_speck, side * specks, values))


def slopes(tableau: Tableau, below: Array) -> Array:
    """The slope along each column of the loss of the residuals whose rows are marked `below`."""
    return matmul(tableau.edges, jnp.where(below, -tableau.cost(tableau.basic), 0))


def reprice(tableau: Tableau) -> Tableau:
    """Compute the reduced costs afresh."""
    return replace(tableau, reduced=slopes(tableau, tableau.violated()))


def remeasure(tableau: Tableau, *, lockstep: bool) -> Tableau:
    """Compute the edges' squared lengths afresh."""
    return replace(tableau, norms=1 + total(tableau.edges**2, lockstep=lockstep))


def overwrite(
    tableau: Tableau, residual: Array, agreement: Array, margin: Array, *, lockstep: bool
) -> Tableau:
    """Express a new row of the window in the non-basic variables, over a basic residual's row."""
    row = take(tableau.place, residual)
    by_variable = jnp.pad(agreement, (0, 1))  # Every variable that is no weight reads the zero.
    by_row = gather(by_variable, tableau.basic)
    new = matmul(tableau.edges, by_row) + gather(by_variable, tableau.nonbasic)
    value = total(tableau.values * by_row, lockstep=lockstep) - margin
    # A satisfied row in place of a satisfied one moves no reduced cost, unless it rescales them.
    repriced = (take(tableau.values, row) < 0) | (value < 0) | (tableau.costs is not None)
    in_row = jnp.arange(tableau.values.size) == row
    values = jnp.where(in_row, value, tableau.values)
    tableau = break_ties(replace(tableau, values=values), (values < 0) & ~in_row)

    def write(old: Tableau) -> Tableau:
        return replace(old, edges=put(old.edges, row, new, axis=1, lockstep=lockstep))

    if lockstep:
        return remeasure(reprice(write(tableau)), lockstep=True)
    norms = jnp.maximum(tableau.norms + new**2 - take(tableau.edges, row, axis=1) ** 2, 1)
    # The first branch is always taken. It puts the reads before the write, which saves a copy.
    tableau = when(row >= 0, lambda old: replace(write(old), norms=norms), tableau)
    return when(repriced, reprice, tableau)
