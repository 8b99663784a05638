"""What is kept for one user: a window of rows, its tableau, the prior, the gate and a status."""

import functools
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.containers import Flags, container, static
from jaxcl._core.loops import maximum, put, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist._tableau import SimplexTableau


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
        "The prior was ignored. Give finite weights >= 0, not all zero, and a share in [0, 1).",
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
class HingeRows:
    """Rows in fixed slots, each with the loss `weight * max(0, margin - agreement . weights)`."""

    agreement: Array  # (slots, experts)
    margin: Array  # (slots,)
    weight: Array | None = None  # (slots,), or None until some row has had a weight
    origin: Any = None  # (slots,) each row's number within the current call, set by `_gradient`

    @classmethod
    def empty(cls, slots: int, experts: int, dtype: DTypeLike) -> Self:
        """Make empty slots. Their margin is -1, so that no weights give them a loss."""
        agreement, margin = jnp.zeros((slots, experts), dtype), jnp.full(slots, -1, dtype)
        return cls(agreement, margin, origin=jnp.zeros(slots, jnp.int32))

    def at(self, slot: Array) -> Self:
        """Return the row in one slot."""
        return jax.tree.map(lambda leaf: take(leaf, slot), self)

    def write_if(self, condition: Array, slot: Array, row: Self, *, lockstep: bool) -> Self:
        """Overwrite one slot with a row, if `condition` holds."""

        def write(leaf: Array, new: Array) -> Array:
            return put(leaf, slot, new, lockstep=lockstep)

        rows = when(condition, lambda old: jax.tree.map(write, old, row), self, lockstep=lockstep)
        if not lockstep:
            return rows
        # The agreements are scattered, since a mask would move all of them through memory.
        target = jnp.where(condition, slot, self.margin.size)
        return replace(rows, agreement=self.agreement.at[target].set(row.agreement, mode="drop"))

    def weighted(self, losses: Array) -> Array:
        """Multiply each row's loss by its weight."""
        return losses if self.weight is None else self.weight * losses

    def costs(self) -> Array | None:
        """Return the tableau's `costs`. The largest is 1, so the weights' scale changes nothing."""
        if self.weight is None:
            return None
        weight = jnp.abs(self.weight)  # `maximum` would misread -0.0.
        heaviest = maximum(weight)
        costs = weight / jnp.where(heaviest > 0, heaviest, 1)
        return jnp.pad(costs, (self.agreement.shape[-1], 1))

    def shortfall(self, weights: Array) -> Array:
        """Return how far each row's score is below its margin."""
        return self.margin - matmul(self.agreement, weights)


@container
class Prior:
    """Weights that always keep a fixed share: `weights = share * prior + (1 - share) * free`.

    The tableau solves for the *free* weights. That is the same program with other margins.
    """

    weights: Array
    share: Array

    def margin(self, rows: HingeRows) -> Array:
        """Return the rows' margins in the program for the free weights."""
        return rows.shortfall(self.share * self.weights) / (1 - self.share)

    def blend(self, free: Array) -> Array:
        """Return the user's weights, given the free ones."""
        return self.share * self.weights + (1 - self.share) * free


@container
class GateQueue:
    """The gate's state: the unfitted rows of the current batch."""

    rows: HingeRows
    length: Array  # how many slots are in use
    threshold: Array
    mean_loss: Array  # the window's, when the batch began


@container
class State:
    """One user's window and tableau or, with a leading axis, many users'.

    `init` and `simulate` make one, and `jaxcl.save` can store it. Its fields are private: read it
    with `weights`, `objective` and `status`.
    """

    tableau: SimplexTableau
    window: HingeRows  # a ring buffer
    entered: Array  # how many rows have entered the window
    seen: Array  # how many usable rows have come, including those that the gate dropped
    weights: Array  # the last valid ones
    prior: Prior
    queue: GateQueue | None
    status: Array
    method: str = static()
    needs_rebuild: bool = static(default=False)  # If so, the tableau holds only a basis.

    @property
    def size(self) -> int:
        """The number of slots in the window."""
        return self.window.margin.shape[-1]

    def mean_loss(self) -> Array:
        """Return the mean loss of the window's rows, at the current weights."""
        losses = self.window.weighted(jnp.maximum(self.window.shortfall(self.weights), 0))
        return losses.sum() / jnp.clip(self.entered, 1, self.size).astype(self.weights.dtype)

    def stored_rows(self) -> list[HingeRows]:
        """Return the window and, if there is a gate, its queue's rows."""
        return [self.window] if self.queue is None else [self.window, self.queue.rows]

    def with_stored_rows(self, rows: list[HingeRows]) -> Self:
        """Replace what `stored_rows` returns."""
        return replace(self, window=rows[0], queue=self.queue and replace(self.queue, rows=rows[1]))

    def flag(self, condition: Array, flag: int) -> Self:
        """Raise a status flag if `condition` holds."""
        return replace(self, status=self.status | jnp.where(condition, jnp.int32(flag), 0))


@functools.partial(jax.jit, static_argnames=("window", "method"))
def new_state(prior: Array, share: ArrayLike, gate: Gate | None, window: int, method: str) -> State:
    """Make a user with an empty window, in the prior's precision."""
    experts, dtype, zero = prior.size, prior.dtype, jnp.int32(0)
    share, total = jnp.asarray(share, dtype), prior.sum()
    usable = (prior >= 0).all() & (total > 0) & (total < jnp.inf) & (share >= 0) & (share < 1)
    start = jnp.where(usable, prior, 1) / jnp.where(usable, total, experts)
    fixed = Prior(jnp.copy(start), jnp.where(usable, share, 0))  # Donation needs two arrays.
    queue = None
    if gate is not None:
        queued = HingeRows.empty(gate.batch, experts, dtype)
        queue = GateQueue(queued, zero, jnp.asarray(gate.threshold, dtype), jnp.zeros((), dtype))
    # One pivot puts all the weight on the first expert, which makes the tableau feasible.
    rows = HingeRows.empty(window, experts, dtype)
    slack = SimplexTableau.all_slack(rows.agreement, rows.margin, jnp.ones((), dtype))
    tableau = replace(slack, norms=slack.norms + 1).exchange(slack.pivot_at(zero, zero))
    state = State(tableau, rows, zero, zero, start, fixed, queue, zero, method)
    return state.flag(~usable, Status.BAD_PRIOR)


def align_row_weights(state: State, rows: HingeRows) -> tuple[State, HingeRows]:
    """If the state's rows or the new ones have weights, give the others weights of 1."""
    if rows.weight is not None and state.window.weight is None:
        filled = jnp.arange(state.size) < state.entered
        window = replace(state.window, weight=filled.astype(rows.margin.dtype))
        queued = state.stored_rows()[1:]
        queued = [replace(some, weight=jnp.ones_like(some.margin)) for some in queued]
        state = state.with_stored_rows([window, *queued])
    elif rows.weight is None and state.window.weight is not None:
        rows = replace(rows, weight=jnp.ones_like(rows.margin))
    return replace(state, tableau=replace(state.tableau, costs=state.window.costs())), rows
