"""What is kept for one user."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.containers import container, static
from jaxcl._core.loops import maximum, put, take, when
from jaxcl._core.operations import matmul
from jaxcl.ist._tableau import Tableau


@container
class Gate:
    """Fast-IST's gate, which learns only from batches that the weights fit badly.

    A row is *unfitted* when its loss exceeds the window's mean loss. At the end of each `batch`
    rows (l) the unfitted ones enter the window if there are at least `threshold` (T) of them, and
    the rest are dropped. `threshold` is traced, and may differ between users.
    """

    batch: int = static(default=10)
    threshold: ArrayLike = 2


@container
class Rows:
    """Labelled rows in fixed slots. An empty slot holds a row that every weighting satisfies."""

    agreement: Array  # (slots, experts)
    margin: Array  # (slots,)
    origin: Array  # (slots,) where in the current call each row came from, for gradients
    weight: Array | None = None  # (slots,) once any row has had one

    @staticmethod
    def empty(slots: int, experts: int, dtype: DTypeLike) -> "Rows":
        """Slots that hold nothing."""
        agreement = jnp.zeros((slots, experts), dtype)
        return Rows(agreement, jnp.full(slots, -1, dtype), jnp.zeros(slots, jnp.int32))

    def at(self, slot: Array) -> "Rows":
        """The row in one slot."""
        return jax.tree.map(lambda leaf: take(leaf, slot), self)

    def set(self, condition: Array, slot: Array, row: "Rows", *, lockstep: bool) -> "Rows":
        """These rows with one slot overwritten, if `condition` holds."""

        def write(rows: Rows) -> Rows:
            return jax.tree.map(
                lambda leaf, new: put(leaf, slot, new, lockstep=lockstep), rows, row
            )

        rows = when(condition, write, self, lockstep=lockstep)
        if not lockstep:
            return rows
        # A mask would move every row's agreements through memory.
        target = jnp.where(condition, slot, self.margin.size)
        return replace(rows, agreement=self.agreement.at[target].set(row.agreement, mode="drop"))

    def weighted(self, losses: Array) -> Array:
        """Each row's loss times its weight."""
        return losses if self.weight is None else self.weight * losses

    def costs(self) -> Array | None:
        """The tableau's. They are at most one, so that the weights' scale changes nothing."""
        if self.weight is None:
            return None
        weight = jnp.abs(self.weight)  # -0.0 is a weight too.
        heaviest = maximum(weight)
        costs = weight / jnp.where(heaviest > 0, heaviest, 1)
        return jnp.pad(costs, (self.agreement.shape[-1], 1))

    def shortfall(self, weights: Array) -> Array:
        """How far below its margin each row's score is."""
        return self.margin - matmul(self.agreement, weights)


@container
class Prior:
    """Weights that keep a fixed share: `weights = share * prior + (1 - share) * free`."""

    weights: Array
    share: Array

    def margin(self, rows: Rows) -> Array:
        """The margins that make the program in the free weights one without a prior."""
        return rows.shortfall(self.share * self.weights) / (1 - self.share)

    def blend(self, free: Array) -> Array:
        """The user's weights."""
        return self.share * self.weights + (1 - self.share) * free


@container
class Queue:
    """The gate, with the unfitted rows of the batch in progress."""

    rows: Rows
    length: Array
    threshold: Array
    mean_loss: Array  # of the window, as the batch began


@container
class State:
    """One user's window and tableau, or with a leading axis many users'. The fields are private."""

    tableau: Tableau
    window: Rows  # a ring
    entered: Array  # rows that have entered the window
    seen: Array  # rows that were offered and were sound
    weights: Array  # the last good ones
    prior: Prior
    queue: Queue | None
    status: Array
    method: str = static()
    rested: bool = static(default=False)  # If so the tableau holds only a basis: see `resting`.

    @property
    def size(self) -> int:
        """The number of slots in the window."""
        return self.window.margin.shape[-1]

    def loss(self) -> Array:
        """The objective at the reported weights."""
        return self.window.weighted(jnp.maximum(self.window.shortfall(self.weights), 0)).sum()

    def mean_loss(self) -> Array:
        """The loss for each row in the window."""
        return self.loss() / jnp.clip(self.entered, 1, self.size).astype(self.weights.dtype)

    def held(self) -> list[Rows]:
        """The window, and the gate's rows if there is a gate."""
        return [self.window] if self.queue is None else [self.window, self.queue.rows]

    def holding(self, held: list[Rows]) -> "State":
        """This state with those replaced."""
        return replace(self, window=held[0], queue=self.queue and replace(self.queue, rows=held[1]))

    def flag(self, condition: Array, flag: int) -> "State":
        """Raise a status flag where `condition` holds."""
        return replace(self, status=self.status | jnp.where(condition, jnp.int32(flag), 0))
