"""Learners that take one small step for each row: Hedge, and two kinds of gradient descent."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.batching import by_platform
from jaxcl._core.containers import container
from jaxcl._core.loops import repeat, total
from jaxcl._core.operations import matmul, varying_like
from jaxcl.ensemble._learner import SHARPNESS, Learner, LearnerInfo, Numbers, Row, cast_like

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
