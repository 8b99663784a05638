"""What a learner is: a pytree of numbers, with pure functions over one user's state."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select, varying_like

T = TypeVar("T")

SHARPNESS = 8.0  # By default, a score times this is a log-odds.


@container
class Row:
    """One labelled row of a contrast or, with a leading axis, a stream of them."""

    agreement: Array  # (experts,) the label's side, 1 or -1, times each expert's output
    weight: Array | None = None  # None is 1

    def weighted(self, values: Array) -> Array:
        """Some losses or slopes of this row, times its weight."""
        return values if self.weight is None else self.weight * values


@container
class Info:
    """What one step did."""

    score: Array  # agreement . weights, before the row was learned


def scan_rows(
    turn: Callable[..., tuple[T, Any]], learner: "Learner", state: T, rows: Any, size: int | None
) -> tuple[T, Any]:
    """`lax.scan` of `turn(learner, state, row)`, which may not close over a traced value.

    With the `size` of its largest array it is one kernel on a CPU, as `_batching` describes.
    """

    def scan(learner: Learner, state: T, rows: Any) -> tuple[T, Any]:
        start = varying_like(state, learner, state, rows)
        return lax.scan(functools.partial(turn, learner), start, rows)

    return scan(learner, state, rows) if size is None else fused(scan, size, learner, state, rows)


def joined(earlier: Array, last: Array) -> Array:
    """A path of weights, from those before each row and those after the last."""
    return jnp.concatenate([earlier, last[None]])


class Learner:
    """Learns one user's weights over the experts, for one contrast.

    A learner of your own is a pytree with `init`, `step` and `weights`. If its numbers have an
    axis, it stands for several members of a `Committee`, and its weights have that axis too.
    """

    fuses: ClassVar[bool] = False  # Whether `step` keeps to what one kernel on a CPU can hold.

    def init(self, prior: Array) -> Any:
        """The state of a user with no rows, whose weights are the prior (experts,)."""
        raise NotImplementedError

    def step(self, state: Any, row: Row) -> tuple[Any, Info]:
        """Score a row, then learn it."""
        raise NotImplementedError

    def weights(self, state: Any) -> Array:
        """The experts' weights: (experts,), or (members, experts)."""
        raise NotImplementedError

    def follow(self, state: Any, rows: Row, valid: Array) -> tuple[Any, Array]:
        """Learn a stream's valid rows. Returns the weights before each row, and after the last."""
        size = jax.eval_shape(self.weights, state).size if self.fuses else None
        state, earlier = scan_rows(Learner._turn, self, state, (rows, valid), size)
        return state, joined(earlier, self.weights(state))

    def _turn(self, state: Any, offered: tuple[Row, Array]) -> tuple[Any, Array]:
        row, valid = offered
        return select(valid, self.step(state, row)[0], state), self.weights(state)


class StreamLearner(Learner):
    """A learner that is quickest on a whole stream, and so defines `follow` in place of `step`."""

    def step(self, state: Any, row: Row) -> tuple[Any, Info]:
        """Score a row, then learn it."""
        row = replace(row, agreement=jnp.asarray(row.agreement, self.weights(state).dtype))
        rows = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)
        state, path = self.follow(state, rows, jnp.ones(1, bool))
        return state, Info(matmul(path[0], row.agreement))


def numbers(values: Any, like: Array) -> Array:
    """One of a learner's numbers, or one for each of its members, in the state's precision."""
    return jnp.asarray(values, like.dtype)
