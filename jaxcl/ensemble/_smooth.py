"""Learners that take one small step for each row."""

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
from jaxcl.ensemble._learner import SHARPNESS, Info, Learner, Row, numbers


def _level(kept: Array, point: Array, add: Callable[[Array], Array] = jnp.sum) -> Array:
    """What must be taken from each of the kept entries, for them to sum to one."""
    return (add(jnp.where(kept, point, 0)) - 1) / add(kept.astype(point.dtype))


def _level_by_dropping(point: Array) -> Array:
    """Michelot's method: drop the entries below the level, until it rises no more."""

    def turn(levels: tuple[Array, Array]) -> tuple[Array, Array]:
        return levels[1], _level(point > levels[1], point, total)

    start = jnp.full((), -2, point.dtype), jnp.full((), -1, point.dtype)
    return repeat(turn, varying_like(start, point), lambda levels: levels[1] > levels[0])[0]


def _level_by_ranks(point: Array) -> Array:
    """The highest of the levels that keep an entry and all above it. It needs no loop."""
    return jax.vmap(_level, (0, None))(point >= point[:, None], point).max()


@functools.partial(jnp.vectorize, signature="(n)->(n)")
def project(point: Array) -> Array:
    """The nearest weights (..., experts) that are not negative and sum to one."""
    point -= lax.stop_gradient(point.max())
    kept = point > by_platform(_level_by_dropping, _level_by_ranks, lax.stop_gradient(point))
    return jnp.where(kept, jnp.maximum(point - _level(kept, point), 0), 0)


@container
class Hedge(Learner):
    """Multiplies a wrong expert's weight by `beta` (Freund and Schapire, 1997)."""

    beta: ArrayLike | tuple[float, ...] = 0.9
    fuses = True

    def init(self, prior: Array) -> tuple[Array, Array]:
        """The prior, and each expert's mistakes beyond the best one's."""
        return prior, jnp.zeros_like(prior)

    def weights(self, state: tuple[Array, Array]) -> Array:
        """The prior times `beta` to the power of the mistakes, rescaled."""
        prior, mistakes = state
        tiny = jnp.finfo(prior.dtype).tiny
        logs, fall = (jnp.log(jnp.maximum(x, tiny)) for x in (prior, numbers(self.beta, prior)))
        return jax.nn.softmax(logs + fall[..., None] * mistakes)

    def step(self, state: tuple[Array, Array], row: Row) -> tuple[tuple[Array, Array], Info]:
        """An abstention is half a mistake."""
        mistakes = state[1] + row.weighted(1 - row.agreement) / 2
        return (state[0], mistakes - mistakes.min()), Info(
            matmul(self.weights(state), row.agreement)
        )


@container
class Gradients:
    """What a `Logistic` learner has summed."""

    prior: Array
    pull: Array  # (experts,) the loss's gradients, downhill
    squares: Array  # of the loss's slopes


@container
class Logistic(Learner):
    """Descends the logistic loss, with weights that are not negative and sum to one.

    It is dual averaging (Nesterov, 2009) with AdaGrad's rate (Duchi, Hazan and Singer, 2011):

        weights = project(prior + rate * pull / sqrt(1 + squares)).

    That spreads weight over more experts than a vertex can. Members with several rates share one
    gradient, which is taken at their mean.

    Args:
        rate: The step size.
        slope: The loss is `softplus(-slope * score)`.
        memory: What each row leaves of the sums.
    """

    rate: ArrayLike | tuple[float, ...] = 0.04
    slope: ArrayLike = 4.0
    memory: ArrayLike = 0.998
    fuses = True

    def init(self, prior: Array) -> Gradients:
        """No gradients."""
        return Gradients(prior, jnp.zeros_like(prior), jnp.zeros((), prior.dtype))

    def weights(self, state: Gradients) -> Array:
        """The step from the prior, projected."""
        rate = numbers(self.rate, state.prior)[..., None] * lax.rsqrt(1 + state.squares)
        return project(state.prior + rate * state.pull)

    def step(self, state: Gradients, row: Row) -> tuple[Gradients, Info]:
        """Add one gradient."""
        scores, memory = (
            matmul(self.weights(state), row.agreement),
            numbers(self.memory, state.pull),
        )
        slope = row.weighted(jax.nn.sigmoid(-numbers(self.slope, scores) * scores.mean()))
        pull = memory * state.pull + slope * row.agreement
        return Gradients(state.prior, pull, memory * state.squares + slope**2), Info(scores)


@container
class Coefficients:
    """A `Regression` learner's weights."""

    coefficients: Array
    surprise: Array  # the sum of the loss's squared slopes


@container
class Regression(Learner):
    """Online logistic regression, whose weights may have any sign and any sum.

    The log-odds are `sharpness * score`. The steps shrink as AdaGrad's do, until old rows fade.

    Args:
        rate: About how far a first row that is quite wrong moves its own log-odds.
        prior_share: The weights start at this share of the prior. A confident start is slow to
            unlearn, for a user whom it does not suit.
        memory: What each row leaves of the sum that shrinks the steps.
        sharpness: As in `Committee`.
    """

    rate: ArrayLike | tuple[float, ...] = 8.0
    prior_share: ArrayLike | tuple[float, ...] = 1.0
    memory: ArrayLike = 0.998
    sharpness: ArrayLike = SHARPNESS
    fuses = True

    def init(self, prior: Array) -> Coefficients:
        """Each member's share of the prior."""
        _, share = jnp.broadcast_arrays(numbers(self.rate, prior), numbers(self.prior_share, prior))
        return Coefficients(share[..., None] * prior, jnp.zeros_like(share))

    def weights(self, state: Coefficients) -> Array:
        """The coefficients."""
        return state.coefficients

    def step(self, state: Coefficients, row: Row) -> tuple[Coefficients, Info]:
        """One step down this row's gradient."""
        scores = matmul(state.coefficients, row.agreement)
        sharpness = numbers(self.sharpness, scores)
        slope = row.weighted(jax.nn.sigmoid(-sharpness * scores))
        surprise = numbers(self.memory, scores) * state.surprise + slope**2
        rate = (
            numbers(self.rate, scores) * lax.rsqrt(1 + surprise) / (sharpness * row.agreement.size)
        )
        coefficients = state.coefficients + (rate * slope)[..., None] * row.agreement
        return Coefficients(coefficients, surprise), Info(scores)
