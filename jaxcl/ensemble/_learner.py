"""What a learner is, and the learners that work alone.

A learner is a pytree of numbers, with pure functions of one user's state. `Tableau` is IST. The
other three take one small step for each row.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import ist
from jaxcl._core.batching import by_platform, fused
from jaxcl._core.containers import container, static
from jaxcl._core.loops import repeat, total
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

    fuses: ClassVar[bool] = False  # Whether `step` can be one kernel: see `_core.batching`.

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


def parts_of(tree: Any, kind: type[T]) -> list[T]:
    """Return the parts of one class that are nested in a learner, or in its state."""
    leaves = jax.tree.leaves(tree, lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]


@container
class Tableau(StreamLearner):
    """A learner whose weights have the least hinge loss on a window of the latest rows: IST.

    `ist.simulate` describes the loss. The state is an `ist.State`, with an axis of members.

    Args:
        margin: The score below which a row has a loss, or one for each member; 0.3 by default.
        prior_share: The share of the weight, in [0, 1), that always stays on the prior, or one
            for each member; 0 by default.
        gate: An `ist.Gate`. By default there is none, and every row is learned.
        window: How many of the latest rows are kept; 100 by default.
        max_pivots: The most pivots for each row. By default there is no limit.
        method: How the tableau pivots; `"primal"` by default. `ist.init` lists the methods.
    """

    margin: Numbers = 0.3
    prior_share: Numbers = 0.0
    gate: ist.Gate | None = None
    window: int = static(default=100)
    max_pivots: int | None = static(default=None)
    method: str = static(default="primal")

    def members(self, like: Array) -> list[Array]:
        """Return the members' margins and prior shares, as two arrays of one shape."""
        return jnp.broadcast_arrays(cast_like(self.margin, like), cast_like(self.prior_share, like))

    def init(self, prior: Array) -> ist.State:
        """Give each member an empty window."""
        options: dict[str, Any] = {"method": self.method, "gate": self.gate, "dtype": prior.dtype}

        def member(share: Array) -> ist.State:
            return ist.init(prior.size, self.window, prior=prior, prior_share=share, **options)

        return jax.vmap(member)(self.members(prior)[1].ravel())

    def weights(self, state: ist.State) -> Array:
        """Return each member's current weights."""
        weights = ist.weights(state)
        return weights.reshape(*self.members(weights)[0].shape, -1)

    def follow(self, state: ist.State, rows: Row, valid: Array) -> tuple[ist.State, Array]:
        """Run each member as one of the users of `ist.simulate`."""
        first = self.weights(state)
        margins = self.members(first)[0].reshape(-1, 1)
        agreement = jnp.broadcast_to(rows.agreement, (len(margins), *rows.agreement.shape))
        options: dict[str, Any] = {"history": False, "weights_every": 1, "row_weights": rows.weight}
        run = ist.simulate(agreement, None, margins, self.max_pivots, valid, state, **options)
        assert run.snapshots is not None
        later = run.snapshots.swapaxes(0, 1).reshape(valid.size, *first.shape)
        return run.state, jnp.concatenate([first[None], later])


HedgeState = tuple[Array, Array]  # the prior, and each expert's mistakes beyond the best expert's


@container
class Hedge(Learner):
    """A learner that multiplies each wrong expert's weight by `beta` (Freund and Schapire, 1997).

    An abstention counts as half a mistake.

    Args:
        beta: A number in (0, 1], or one for each member; 0.9 by default. Smaller ones learn faster.

    Example:
        >>> hedge = Hedge(beta=0.25)
        >>> state, _ = hedge.step(hedge.init(jnp.ones(2) / 2), Row(jnp.array([1.0, -1.0])))
        >>> [round(weight, 2) for weight in hedge.weights(state).tolist()]
        [0.8, 0.2]
    """

    beta: Numbers = 0.9
    fuses = True

    def init(self, prior: Array) -> HedgeState:
        """Start with no mistakes."""
        return prior, jnp.zeros_like(prior)

    def weights(self, state: HedgeState) -> Array:
        """Return `prior * beta ** mistakes`, rescaled to sum to one."""
        prior, mistakes = state
        tiny = jnp.finfo(prior.dtype).tiny
        log_prior = jnp.log(jnp.maximum(prior, tiny))
        log_beta = jnp.log(jnp.maximum(cast_like(self.beta, prior), tiny))
        return jax.nn.softmax(_move(log_prior, log_beta, mistakes))

    def step(self, state: HedgeState, row: Row) -> tuple[HedgeState, LearnerInfo]:
        """Count the row's mistakes. See `Learner.step`."""
        mistakes = state[1] + row.weighted(1 - row.agreement) / 2
        info = LearnerInfo(matmul(self.weights(state), row.agreement))
        return (state[0], mistakes - mistakes.min()), info


@container
class LogisticState:
    """The state of a `Logistic` learner."""

    prior: Array
    pull: Array  # (experts,) minus the decayed sum of the loss's gradients
    squares: Array  # the decayed sum of the loss's squared slopes


@container
class Logistic(Learner):
    """A learner that descends the logistic loss, with non-negative weights that sum to one.

    It is dual averaging (Nesterov, 2009) with AdaGrad's rate (Duchi, Hazan and Singer, 2011):

        weights = project(prior - rate * sum of gradients / sqrt(1 + sum of squared slopes)),

    where `project` finds the nearest allowed weights. It spreads the weight over more experts than
    a `Tableau` does. Members with different rates share one gradient, taken at their mean score.

    Args:
        rate: The step size, or one for each member; 0.04 by default.
        slope: The loss of a row is `softplus(-slope * score)`; 4 by default.
        memory: The share of the sums that is left after each row; 0.998 by default.
    """

    rate: Numbers = 0.04
    slope: ArrayLike = 4.0
    memory: ArrayLike = 0.998
    fuses = True

    def init(self, prior: Array) -> LogisticState:
        """Start with no gradients."""
        return LogisticState(prior, jnp.zeros_like(prior), jnp.zeros((), prior.dtype))

    def weights(self, state: LogisticState) -> Array:
        """Step from the prior down the summed gradients, and project the result."""
        rate = cast_like(self.rate, state.prior) * lax.rsqrt(1 + state.squares)
        return project(_move(state.prior, rate, state.pull))

    def step(self, state: LogisticState, row: Row) -> tuple[LogisticState, LearnerInfo]:
        """Add the row's gradient to the sums. See `Learner.step`."""
        scores = matmul(self.weights(state), row.agreement)
        memory = cast_like(self.memory, scores)
        slope = row.weighted(jax.nn.sigmoid(-cast_like(self.slope, scores) * scores.mean()))
        pull = memory * state.pull + slope * row.agreement
        squares = memory * state.squares + slope**2
        return LogisticState(state.prior, pull, squares), LearnerInfo(scores)


@container
class RegressionState:
    """The state of a `Regression` learner."""

    coefficients: Array  # (experts,) or (members, experts)
    surprise: Array  # each member's decayed sum of the loss's squared slopes


@container
class Regression(Learner):
    """Online logistic regression: a learner whose weights may have any sign and any sum.

    Its steps shrink as AdaGrad's do, but old rows fade, so that they never shrink to nothing.

    Args:
        rate: Roughly how far a first row that is quite wrong moves its own log-odds; 8 by default.
            Give several for several members.
        prior_share: The weights start at this share of the prior; 1 by default. A confident start
            is slow to unlearn, for a user whom it does not suit.
        memory: The share of the summed squared slopes that is left after each row; 0.998 by
            default.
        sharpness: The factor that turns a score into a log-odds; 8 by default.
    """

    rate: Numbers = 8.0
    prior_share: Numbers = 1.0
    memory: ArrayLike = 0.998
    sharpness: ArrayLike = SHARPNESS
    fuses = True

    def init(self, prior: Array) -> RegressionState:
        """Start each member at its share of the prior."""
        rate, share = cast_like(self.rate, prior), cast_like(self.prior_share, prior)
        _, share = jnp.broadcast_arrays(rate, share)
        return RegressionState(_outer(share, prior), jnp.zeros_like(share))

    def weights(self, state: RegressionState) -> Array:
        """Return the coefficients."""
        return state.coefficients

    def step(self, state: RegressionState, row: Row) -> tuple[RegressionState, LearnerInfo]:
        """Take one step down the row's gradient. See `Learner.step`."""
        scores = matmul(state.coefficients, row.agreement)
        sharpness = cast_like(self.sharpness, scores)
        slope = row.weighted(jax.nn.sigmoid(-sharpness * scores))
        surprise = cast_like(self.memory, scores) * state.surprise + slope**2
        rate = cast_like(self.rate, scores) * lax.rsqrt(1 + surprise)
        rate /= sharpness * row.agreement.size
        coefficients = state.coefficients + _outer(rate * slope, row.agreement)
        return RegressionState(coefficients, surprise), LearnerInfo(scores)


def _outer(by_member: Array, by_expert: Array) -> Array:
    """Multiply a vector (experts,) by one number, or by one number for each member."""
    return by_member[..., None] * lax.broadcast_to_rank(by_expert, by_member.ndim + 1)


def _move(start: Array, rate: Array, direction: Array) -> Array:
    """Return `start + rate * direction`, with an axis of members if `rate` has one."""
    return lax.broadcast_to_rank(start, rate.ndim + 1) + _outer(rate, direction)


@functools.partial(jnp.vectorize, signature="(n)->(n)")
def project(point: Array) -> Array:
    """Return the nearest weights (..., experts) that are non-negative and sum to one.

    They are `max(point - level, 0)`, for the one *level* that makes them sum to one.
    """
    point -= lax.stop_gradient(point.max())
    kept = point > by_platform(_level_by_dropping, _level_by_ranks, lax.stop_gradient(point))
    return jnp.where(kept, jnp.maximum(point - _level(kept, point), 0), 0)


def _level(kept: Array, point: Array, add: Callable[[Array], Array] = jnp.sum) -> Array:
    """Return what must be subtracted from each kept entry, for those entries to sum to one."""
    return (add(jnp.where(kept, point, 0)) - 1) / add(kept.astype(point.dtype))


def _level_by_dropping(point: Array) -> Array:
    """Michelot's method, for a CPU: drop the entries below the level until it stops rising."""

    def rise(levels: tuple[Array, Array]) -> tuple[Array, Array]:
        return levels[1], _level(point > levels[1], point, total)

    start = jnp.full((), -2, point.dtype), jnp.full((), -1, point.dtype)
    return repeat(rise, varying_like(start, point), lambda levels: levels[1] > levels[0])[0]


def _level_by_ranks(point: Array) -> Array:
    """For an accelerator, with no loop: try each entry as the least kept, and take the highest."""
    return jax.vmap(_level, (0, None))(point[None] >= point[:, None], point).max()
