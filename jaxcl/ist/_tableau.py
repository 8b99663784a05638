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

from jaxcl._core import container, matmul
from jaxcl._kernel import gather, put, take, when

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

    @property
    def experts(self) -> int:
        """The number of weights, which is also the number of the first residual."""
        return self.nonbasic.shape[-1]

    @property
    def excess(self) -> int:
        """The number of the last variable. Padding rows bear it too."""
        return self.place.shape[-1] - 1

    def read(self, values: Array, count: int) -> Array:
        """Rearrange one number a row into one for each of the first `count` variables."""
        place = self.place[:count]
        return jnp.where(place >= 0, gather(values, place), 0)


@container
class Pivot:
    """All that a pivot reads from the tableau.

    Loops carry it from one turn to the next, so that `exchange` can overwrite the edges in place.
    """

    column: Array
    row: Array
    entering: Array
    leaving: Array
    down_column: Array  # (rows,)
    along_row: Array  # (columns,)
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
    return Pivot(
        column=column,
        row=row,
        entering=take(tableau.nonbasic, column),
        leaving=take(tableau.basic, row),
        down_column=take(tableau.edges, column),
        along_row=take(tableau.edges, row, axis=1),
        value=take(tableau.values, row),
    )


def exchange(tableau: Tableau, pivot: Pivot) -> Tableau:
    """Pivot: one masked rank-one update. `reduced` is left for the caller to bring up to date."""
    in_column = jnp.arange(tableau.experts) == pivot.column
    in_row = jnp.arange(tableau.values.size) == pivot.row
    entry = take(pivot.down_column, pivot.row)
    ratios = jnp.where(in_column, -1, pivot.along_row) / entry
    direction = jnp.where(in_row, 1, pivot.down_column)
    edges = jnp.where(in_column[:, None] | in_row, 0, tableau.edges) - ratios[:, None] * direction

    # Goldfarb and Reid's recurrence, in terms of the new edges. It only steers, so may be rough.
    overlap = matmul(edges, direction)
    norm = entry * (take(overlap, pivot.column) + entry)
    norms = tableau.norms - ratios * (2 * overlap + ratios * norm)
    return Tableau(
        edges=edges,
        values=jnp.where(in_row, 0, tableau.values) - pivot.value / entry * direction,
        reduced=tableau.reduced,
        norms=jnp.where(in_column, norm * ratios**2, jnp.maximum(norms, 1 + ratios**2)),
        basic=put(tableau.basic, pivot.row, pivot.entering),
        nonbasic=put(tableau.nonbasic, pivot.column, pivot.leaving),
        place=put(put(tableau.place, pivot.entering, pivot.row), pivot.leaving, -1 - pivot.column),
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
    """The slope along each column of a loss that falls as the rows marked `below` rise."""
    return matmul(tableau.edges, -below.astype(tableau.edges.dtype))


def reprice(tableau: Tableau) -> Tableau:
    """Compute the reduced costs afresh."""
    violated = (tableau.values < 0) & (tableau.basic >= tableau.experts)
    return replace(tableau, reduced=slopes(tableau, violated))


def overwrite(
    tableau: Tableau, residual: Array, agreement: Array, margin: Array, *, lockstep: bool
) -> Tableau:
    """Express a new row of the window in the non-basic variables, over a basic residual's row."""
    row = take(tableau.place, residual)
    by_variable = jnp.pad(agreement, (0, 1))  # Every variable that is no weight reads the zero.
    by_row = gather(by_variable, tableau.basic)
    new = matmul(tableau.edges, by_row) + gather(by_variable, tableau.nonbasic)
    value = matmul(tableau.read(tableau.values, tableau.experts), agreement) - margin
    norms = jnp.maximum(tableau.norms + new**2 - take(tableau.edges, row, axis=1) ** 2, 1)

    def write(old: Tableau) -> Tableau:
        edges, values = put(old.edges, row, new, axis=1), put(old.values, row, value)
        return replace(old, edges=edges, values=values, norms=norms)

    # The branch is always taken. It orders the reads above before the write, which saves a copy.
    tableau = when(row >= 0, write, tableau, lockstep=lockstep)
    return break_ties(tableau, (tableau.values < 0) & (jnp.arange(tableau.values.size) != row))
