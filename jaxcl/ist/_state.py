"""What is kept for one user: a linear program over a window, the prior, the gate and a status.

The program's variables are the *free* weights. A share of the user's weights stays on the prior:

    weights = share * prior + (1 - share) * free.

Its one fixed row makes the free weights sum to one, and each row of the window is a hinge.
"""

import functools
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcl import lp
from jaxcl._core.containers import Flags, container, static
from jaxcl._core.loops import total


class Status(Flags):
    """The bit flags in a user's `status`, for both `ist` and `ensemble`.

    Zero means that all is well. Running out of `max_pivots` is not a fault. `message` says what
    happened and what to do, with one line for each flag.

    Example:
        >>> print(Status(2).message)
        A row with an agreement outside [-1, 1] was skipped. Rescale the outputs.
    """

    OK = 0
    NOT_FINITE = 1, "A row or margin with NaN or infinity was skipped. Use 0 for a missing vote."
    OUT_OF_RANGE = 2, "A row with an agreement outside [-1, 1] was skipped. Rescale the outputs."
    BAD_PRIOR = (
        4,
        "The prior was ignored. Start with finite weights >= 0, not all 0, and a share in [0, 1).",
    )
    STALLED = 8, "A step gave up short of the optimum, with valid weights. Use float64."
    INACCURATE = (
        16,
        "Rounding error outlasted a rebuild, so a step's weights were valid but maybe not "
        "optimal. Use float64, or round soft outputs that are nearly equal.",
    )
    EMPTY = 32, "No row has been seen, so the weights are the starting ones. Check `valid`."
    BAD_WEIGHT = 64, "A row was skipped for its weight. Give finite row weights >= 0."
    BAD_CLASS = (
        128,
        "An ensemble skipped a row for its label or a vote. Number the classes from 0, use -1 only "
        "to abstain, and give probabilities >= 0 that sum to at most 1.",
    )
    DIVERGED = 256, "An ensemble's weights are not finite. Check its settings and row weights."


@container
class Gate:
    """Fast-IST's gate, which saves work by learning only from batches that the weights fit badly.

    A row is *unfitted* when its loss exceeds the window's mean loss. At the end of each batch, its
    unfitted rows enter the window if there are enough of them. All other rows are dropped.

    Args:
        batch: The number of rows in a batch (the paper's l); 10 by default.
        threshold: The least number of unfitted rows for which a batch is learned (T); 2 by
            default. It is traced, and in `simulate` it may have shape (users,).
    """

    batch: int = static(default=10)
    threshold: ArrayLike = 2


@container
class Prior:
    """Weights that always keep a fixed share."""

    weights: Array
    share: Array

    def blend(self, free: Array) -> Array:
        """Return the user's weights, given the free ones."""
        return self.share * self.weights + (1 - self.share) * free

    def score(self, agreement: Array, in_kernel: bool = False) -> Array:
        """Return the prior's part of each row's score. A CPU's kernel cannot sum a large matrix."""
        terms = agreement * jnp.broadcast_to(self.share * self.weights, agreement.shape)
        return total(terms) if in_kernel else terms.sum(-1)

    def hinges(
        self, agreement: Array, margin: Array, weight: Array, in_kernel: bool = False
    ) -> lp.Rows:
        """Return rows as the program for the free weights has them."""
        margin = (margin - self.score(agreement, in_kernel)) / (1 - self.share)
        return lp.Rows(agreement, margin, weight.astype(margin.dtype), jnp.zeros_like(margin))


@container
class GateQueue:
    """The gate's state: the unfitted rows of the current batch."""

    rows: lp.Rows
    length: Array  # how many of them are in use
    threshold: Array


@container
class State:
    """One user's window and tableau or, with a leading axis, many users'.

    `init` and `simulate` make one, and `jaxcl.save` can store it. Its fields are private: read it
    with `weights`, `objective` and `status`.
    """

    program: lp.State
    seen: Array  # how many usable rows have come, including those that the gate dropped
    weights: Array
    prior: Prior
    queue: GateQueue | None
    status: Array
    method: str = static()

    @property
    def size(self) -> int:
        """The number of slots in the window."""
        return self.program.window

    @property
    def entered(self) -> Array:
        """How many rows have entered the window."""
        return self.program.entered

    def window(self) -> Array:
        """Return the agreements (..., slots, experts) in the window, which is a ring buffer."""
        return self.program.rows.a[..., 1 : 1 + self.size].mT

    def basis(self) -> Array:
        """Return the side of each weight, of each slot and of the weights' sum; 0 if non-basic."""
        return self.program.basis().sides[self._order()]

    def with_window(self, window: lp.Rows, entered: Array, basis: Array, weights: Array) -> Self:
        """Return a compact state with this window of `hinges`, this `basis()` and these weights."""
        filled = jnp.arange(self.size) < entered

        def write(stored: Array, new: Array) -> Array:
            new = jnp.where(jnp.broadcast_to(filled, new.T.shape), new.T, 0)
            return stored.at[..., 1 : 1 + self.size].set(new)

        # This runs inside one kernel, which cannot hold a scatter to many places.
        sides, order = self.program.basis().sides, np.argsort(self._order())
        padding = jnp.ones(sides.size - basis.size, sides.dtype)
        program = replace(
            self.program.compact(),
            rows=jax.tree.map(write, self.program.rows, window),
            tableau=lp.Basis(jnp.append(basis[order].astype(sides.dtype), padding)),
            x=(weights - self.prior.blend(0 * weights)) / (1 - self.prior.share),
            entered=entered,
        )
        return replace(self, program=program, weights=weights)

    def _order(self) -> np.ndarray:
        """Return the program's number for each entry of `basis()`."""
        experts = self.weights.size
        return np.r_[:experts, experts + 1 : experts + 1 + self.size, experts]

    def flag(self, condition: Array, flag: int) -> Self:
        """Raise a status flag if `condition` holds."""
        return replace(self, status=self.status | jnp.where(condition, jnp.int32(flag), 0))


@functools.partial(jax.jit, static_argnames=("window", "method"))
def new_state(prior: Array, share: ArrayLike, gate: Gate | None, window: int, method: str) -> State:
    """Make a user with an empty window, in the prior's precision."""
    experts, dtype, zero = prior.size, prior.dtype, jnp.int32(0)
    share, mass = jnp.asarray(share, dtype), prior.sum()
    usable = (prior >= 0).all() & (mass > 0) & (mass < jnp.inf) & (share >= 0) & (share < 1)
    start = jnp.where(usable, prior, 1) / jnp.where(usable, mass, experts)
    fixed = Prior(jnp.copy(start), jnp.where(usable, share, 0))  # Donation needs two arrays.
    queue = None
    if gate is not None:
        a, numbers = jnp.zeros((gate.batch, experts), dtype), jnp.zeros((3, gate.batch), dtype)
        queue = GateQueue(lp.Rows(a, *numbers), zero, jnp.asarray(gate.threshold, dtype))

    zeros, one = jnp.zeros_like(start), jnp.ones(1, dtype)
    sum_is_one = lp.Rows(zeros[None] + 1, one, jnp.inf * one, jnp.inf * one)
    program = lp.State.of(lp.Program(zeros, sum_is_one, zeros), window, bounds_are_signs=True)
    # The weights need no scaling. The first vertex has all the weight on the first expert.
    first = lp.Basis(program.tableau.sides.at[0].set(1).at[experts].set(0))
    program = replace(program, tableau=first, units=None)
    program = replace(program, x=jnp.copy(start), unsolved=jnp.bool(False))
    state = State(program.expanded(), zero, start, fixed, queue, zero, method)
    return state.flag(~usable, Status.BAD_PRIOR)
