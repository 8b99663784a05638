"""What a learner is: a pytree of numbers, with pure functions of one user's state."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.batching import fused
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul, select, varying_like

T = TypeVar("T")
Numbers = ArrayLike | tuple[float, ...]  # one number, or one for each member of a learner

SHARPNESS = 8.0  # By default, a score times this is a log-odds.


@container
class Row:
    """One labelled row, as the learner of one contrast sees it.

    Attributes:
        agreement: (experts,) the label's side, 1 or -1, times each expert's output. It is positive
            for an expert who was right.
        weight: What the row's loss is multiplied by. None, the default, means 1.
    """

    agreement: Array
    weight: Array | None = None

    def weighted(self, values: Array) -> Array:
        """Multiply some losses or slopes of this row by its weight."""
        return values if self.weight is None else self.weight * values


@container
class LearnerInfo:
    """What one step of a built-in learner did."""

    score: Array  # agreement . weights, before the row was learned


class Learner:
    """The base class of whatever learns one user's weights over the experts, for one contrast.

    To write your own, subclass this as a registered dataclass, and define `init`, `step` and
    `weights`. A learner whose numbers have an axis stands for several members of a `Committee`,
    and its weights have that axis too.

    Example:
        >>> import dataclasses
        >>> @jax.tree_util.register_dataclass
        ... @dataclasses.dataclass(frozen=True)
        ... class Leader(Learner):  # It follows the expert who has been right most often.
        ...     def init(self, prior):
        ...         return jnp.zeros_like(prior)
        ...
        ...     def step(self, state, row):
        ...         return state + row.agreement, None
        ...
        ...     def weights(self, state):
        ...         return jax.nn.one_hot(state.argmax(), state.size)
        >>> state, _ = Leader().step(Leader().init(jnp.ones(2) / 2), Row(jnp.array([-1.0, 1.0])))
        >>> Leader().weights(state).tolist()
        [0.0, 1.0]
    """

    fuses: ClassVar[bool] = False  # Whether `step` keeps the rules of one kernel on a CPU.

    def init(self, prior: Array) -> Any:
        """Make the state of a user who has had no rows.

        Args:
            prior: (experts,) the weights to start from.

        Returns:
            Any pytree of arrays.
        """
        raise NotImplementedError

    def step(self, state: Any, row: Row) -> tuple[Any, LearnerInfo]:
        """Learn one row.

        Args:
            state: What `init` or the last step returned.
            row: The `Row` to learn.

        Returns:
            The next state, and any information. The built-in learners' information has a `score`:
            `agreement . weights`, from before the row was learned.
        """
        raise NotImplementedError

    def weights(self, state: Any) -> Array:
        """Read the experts' weights.

        Args:
            state: What `init` or `step` returned.

        Returns:
            (experts,) weights, or (members, experts) for a learner of several members.
        """
        raise NotImplementedError

    def follow(self, state: Any, rows: Row, valid: Array) -> tuple[Any, Array]:
        """Learn the valid rows of a stream. The ensemble calls this, and by default it steps.

        Returns:
            The last state, and the *path*: the weights before each row, and after the last one.
        """
        size = jax.eval_shape(self.weights, state).size if self.fuses else None
        state, earlier = scan_rows(Learner._step_if_valid, self, state, (rows, valid), size)
        return state, jnp.append(earlier, self.weights(state)[None], 0)

    def _step_if_valid(self, state: Any, inputs: tuple[Row, Array]) -> tuple[Any, Array]:
        row, valid = inputs
        return select(valid, self.step(state, row)[0], state), self.weights(state)


class StreamLearner(Learner):
    """A learner that is fastest on a whole stream. It defines `follow`, and gets `step` from it."""

    def step(self, state: Any, row: Row) -> tuple[Any, LearnerInfo]:
        """Learn one row, as a stream of length one. See `Learner.step`."""
        row = replace(row, agreement=cast_like(row.agreement, self.weights(state)))
        rows = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)
        state, path = self.follow(state, rows, jnp.ones(1, bool))
        return state, LearnerInfo(matmul(path[0], row.agreement))


def scan_rows(
    body: Callable[..., tuple[T, Any]], learner: Learner, state: T, rows: Any, size: int | None
) -> tuple[T, Any]:
    """Scan `body(learner, state, row)` over some rows. It may not close over a traced value.

    Given the `size` of its largest array, the scan is one kernel on a CPU: see `_core.batching`.
    """

    def scan(learner: Learner, state: T, rows: Any) -> tuple[T, Any]:
        start = varying_like(state, learner, state, rows)
        return lax.scan(functools.partial(body, learner), start, rows)

    return scan(learner, state, rows) if size is None else fused(scan, size, learner, state, rows)


def cast_like(values: Any, like: Array) -> Array:
    """Convert a learner's numbers, which may be Python's, to the precision of an array."""
    return jnp.asarray(values, like.dtype)
