"""Learners that are made of other learners.

No member depends on another, so each follows the whole stream first, at its own best pace. What is
left to do row by row is small.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.ensemble._learner import (
    SHARPNESS,
    Learner,
    Row,
    StreamLearner,
    joined,
    numbers,
    scan_rows,
)


@container
class Standing:
    """A committee's members' states, and how well each has predicted."""

    members: tuple[Any, ...]
    losses: Array


@container
class Committee(StreamLearner):
    """Mixes its members' weights by how well each has predicted this user.

    After each row,

        losses = memory * losses + softplus(-sharpness * scores)
        weights = softmax(-trust * losses) . the members' weights

    With `trust` and `memory` at one, that is Bayes' rule over the members.

    Args:
        members: Any learners, committees too.
        trust: How fast the mixture moves to the members with less log loss.
        memory: What each row leaves of the losses.
        sharpness: A score times this is a log-odds.

    >>> from jaxcl.ensemble import Hedge, Logistic
    >>> committee = Committee((Hedge(beta=(0.5, 0.9)), Logistic()))
    >>> state = committee.init(jnp.ones(2) / 2)
    >>> state, info = committee.step(state, Row(jnp.array([1.0, -1.0])))
    >>> [round(weight, 2) for weight in committee.weights(state).tolist()]
    [0.57, 0.43]
    """

    members: tuple[Learner, ...]
    trust: ArrayLike = 0.3
    memory: ArrayLike = 0.998
    sharpness: ArrayLike = SHARPNESS

    def _proposals(self, states: tuple[Any, ...]) -> Array:
        each = [member.weights(own) for member, own in zip(self.members, states, strict=True)]
        return jnp.vstack(each)

    def _mixed(self, losses: Array, proposals: Array) -> Array:
        return matmul(jax.nn.softmax(-numbers(self.trust, losses) * losses), proposals)

    def _judge(self, losses: Array, offered: tuple[Any, Row, Array]) -> tuple[Array, Array]:
        each, row, valid = offered
        proposals = jnp.vstack(each)
        odds = numbers(self.sharpness, losses) * matmul(proposals, row.agreement)
        judged = numbers(self.memory, losses) * losses + row.weighted(jax.nn.softplus(-odds))
        return jnp.where(valid, judged, losses), self._mixed(losses, proposals)

    def init(self, prior: Array) -> Standing:
        """All members are trusted alike."""
        states = tuple(member.init(prior) for member in self.members)
        return Standing(states, jnp.zeros(len(self._proposals(states)), prior.dtype))

    def losses_on(self, state: Standing, agreement: Array) -> Array:
        """Each member's total loss on some rows (rows, experts), with its weights as they are."""
        scores = matmul(agreement, self._proposals(state.members).T)
        return jax.nn.softplus(-numbers(self.sharpness, scores) * scores).sum(0)

    def weights(self, state: Standing) -> Array:
        """The mixture."""
        return self._mixed(state.losses, self._proposals(state.members))

    def follow(self, state: Standing, rows: Row, valid: Array) -> tuple[Standing, Array]:
        """Let each member follow the stream, and then judge them."""
        pairs = zip(self.members, state.members, strict=True)
        states, paths = zip(
            *(member.follow(own, rows, valid) for member, own in pairs), strict=True
        )
        offered = [path[:-1] for path in paths], rows, valid
        last = jnp.vstack([path[-1] for path in paths])
        losses, earlier = scan_rows(Committee._judge, self, state.losses, offered, last.size)
        return Standing(states, losses), joined(earlier, self._mixed(losses, last))


@container
class Average:
    """A learner's state, with the mean of its weights."""

    inner: Any
    averages: Array
    entered: Array  # rows learned


@container
class Averaged(StreamLearner):
    """The mean over time of a learner's weights, which jump less.

    After n rows the mean moves toward the latest weights by `max(2 / (n + 2), least_rate)`, so
    that later weights, which know more, count for more.
    """

    learner: Learner
    least_rate: ArrayLike = 0.01

    def init(self, prior: Array) -> Average:
        """The mean starts at the learner's first weights."""
        inner = self.learner.init(prior)
        return Average(inner, self.learner.weights(inner), jnp.int32(0))

    def weights(self, state: Average) -> Array:
        """The mean."""
        return state.averages

    def follow(self, state: Average, rows: Row, valid: Array) -> tuple[Average, Array]:
        """Let the learner follow the stream, and then average its path."""
        inner, path = self.learner.follow(state.inner, rows, valid)
        start = replace(state, inner=None)
        state, earlier = scan_rows(Averaged._add, self, start, (path[1:], valid), path[0].size)
        return replace(state, inner=inner), joined(earlier, state.averages)

    def _add(self, state: Average, offered: tuple[Array, Array]) -> tuple[Average, Array]:
        weights, valid = offered
        entered = state.entered + valid
        rate = jnp.maximum(2 / numbers(entered + 2, weights), numbers(self.least_rate, weights))
        averages = state.averages + jnp.where(valid, rate, 0) * (weights - state.averages)
        return Average(None, averages, entered), state.averages


@container
class Unsigned(StreamLearner):
    """In a signed ensemble, a learner whose weights are not negative and sum to one.

    There the last expert is the bias: it always votes for the first side. This hides it.
    """

    learner: Learner

    def init(self, prior: Array) -> Any:
        """The learner starts from the prior's positive part, or from equal weights."""
        positive = jnp.maximum(prior[:-1], 0)
        positive = jnp.where(positive.any(), positive, 1)
        return self.learner.init(positive / positive.sum())

    def weights(self, state: Any) -> Array:
        """The learner's, and no bias."""
        return _without_bias(self.learner.weights(state))

    def follow(self, state: Any, rows: Row, valid: Array) -> tuple[Any, Array]:
        """The learner sees the true experts alone."""
        rows = replace(rows, agreement=rows.agreement[:, :-1])
        state, path = self.learner.follow(state, rows, valid)
        return state, _without_bias(path)


def _without_bias(weights: Array) -> Array:
    return jnp.concatenate([weights, jnp.zeros_like(weights[..., :1])], -1)
