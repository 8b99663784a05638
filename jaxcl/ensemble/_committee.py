"""Learners that are made of other learners, the default committee, and its offline start.

No member depends on another. So each first follows the whole stream in its own fastest way, and
only the cheap work of combining their weights is done row by row.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core import empirical
from jaxcl._core.checks import NONE, number, several
from jaxcl._core.containers import container, setting
from jaxcl._core.operations import matmul
from jaxcl.ensemble import _learner
from jaxcl.ensemble._learner import Learner, Numbers, Row, StreamLearner, cast_like, scan_rows

OFFLINE_STEPS = 300  # of gradient descent


@container
class CommitteeState:
    """The state of a `Committee`."""

    members: tuple[Any, ...]  # the members' states
    losses: Array  # (members,) each member's recent log loss


@container
class Committee(StreamLearner):
    """A learner that mixes its members' weights by how well each has predicted this user.

    After each row,

        losses = memory * losses + softplus(-sharpness * the members' scores)
        weights = softmax(-trust * losses) . the members' weights

    With `trust` and `memory` at 1, that is Bayes' rule over the members.

    Args:
        members: A tuple of learners, which may be committees too.
        trust: How fast the mixture moves to the members with less log loss; 0.3 by default.
        memory: The share of the losses that is left after each row; 0.998 by default.
        sharpness: The factor that turns a score into a log-odds; 8 by default.

    Example:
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
    sharpness: ArrayLike = _learner.SHARPNESS

    def init(self, prior: Array) -> CommitteeState:
        """Start every member from the prior, and trust them all alike."""
        states = tuple(member.init(prior) for member in self.members)
        return CommitteeState(states, jnp.zeros(len(self._member_weights(states)), prior.dtype))

    def weights(self, state: CommitteeState) -> Array:
        """Return the mixture of the members' weights."""
        return self._mix(state.losses, self._member_weights(state.members))

    def follow(self, state: CommitteeState, rows: Row, valid: Array) -> tuple[Any, Array]:
        """Let each member follow the stream, and then score and mix their paths."""
        pairs = zip(self.members, state.members, strict=True)
        results = [member.follow(own, rows, valid) for member, own in pairs]
        states, paths = zip(*results, strict=True)
        inputs = [path[:-1] for path in paths], rows, valid
        last = jnp.vstack([path[-1] for path in paths])
        losses, earlier = scan_rows(Committee._score_row, self, state.losses, inputs, last.size)
        return CommitteeState(states, losses), jnp.append(earlier, self._mix(losses, last)[None], 0)

    def _member_weights(self, states: tuple[Any, ...]) -> Array:
        pairs = zip(self.members, states, strict=True)
        return jnp.vstack([member.weights(own) for member, own in pairs])

    def _mix(self, losses: Array, member_weights: Array) -> Array:
        return matmul(jax.nn.softmax(-cast_like(self.trust, losses) * losses), member_weights)

    def _score_row(self, losses: Array, inputs: tuple[Any, Row, Array]) -> tuple[Array, Array]:
        """Return the losses after a row, and the mixed weights from before it."""
        each, row, valid = inputs
        member_weights = jnp.vstack(each)
        odds = cast_like(self.sharpness, losses) * matmul(member_weights, row.agreement)
        updated = cast_like(self.memory, losses) * losses + row.weighted(jax.nn.softplus(-odds))
        return jnp.where(valid, updated, losses), self._mix(losses, member_weights)


@container
class AveragedState:
    """The state of an `Averaged` learner."""

    inner: Any | None  # the inner learner's state
    averages: Array  # the running mean of its weights
    entered: Array  # how many rows have been learned


@container
class Averaged(StreamLearner):
    """A learner whose weights are the running mean of another's, and so jump about less.

    After n rows the mean moves toward the latest weights by `max(2 / (n + 2), least_rate)`. Later
    weights, which have seen more rows, thus count for more.

    Args:
        learner: The learner whose weights are averaged.
        least_rate: The least that the mean moves, so that it can follow a user who changes; 0.01
            by default.
    """

    learner: Learner
    least_rate: ArrayLike = 0.01

    def init(self, prior: Array) -> AveragedState:
        """Start the mean at the inner learner's first weights."""
        inner = self.learner.init(prior)
        return AveragedState(inner, self.learner.weights(inner), jnp.int32(0))

    def weights(self, state: AveragedState) -> Array:
        """Return the running mean."""
        return state.averages

    def follow(self, state: AveragedState, rows: Row, valid: Array) -> tuple[AveragedState, Array]:
        """Let the inner learner follow the stream, and then average its path."""
        inner, path = self.learner.follow(state.inner, rows, valid)
        start = replace(state, inner=None)
        state, earlier = scan_rows(Averaged._add, self, start, (path[1:], valid), path[0].size)
        return replace(state, inner=inner), jnp.append(earlier, state.averages[None], 0)

    def _add(self, state: AveragedState, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
        latest, valid = inputs
        entered = state.entered + valid
        rate = jnp.maximum(2 / cast_like(entered + 2, latest), cast_like(self.least_rate, latest))
        averages = state.averages + jnp.where(valid, rate, 0) * (latest - state.averages)
        return AveragedState(None, averages, entered), state.averages


@container
class Unsigned(StreamLearner):
    """Lets a signed ensemble use a learner whose weights are non-negative and sum to one.

    A signed ensemble adds one last expert, the bias, which always votes for the first side. This
    wrapper hides that expert from the learner, and gives it a weight of zero.

    Args:
        learner: A learner such as `Tableau`, `Logistic` or `Hedge`.
    """

    learner: Learner

    def init(self, prior: Array) -> Any:
        """Start from the prior's positive part, or from equal weights if it has none."""
        positive = jnp.maximum(prior[:-1], 0)
        positive = jnp.where(positive.any(), positive, 1)
        return self.learner.init(positive / positive.sum())

    def weights(self, state: Any) -> Array:
        """Return the learner's weights, followed by a bias of zero."""
        return _with_zero_bias(self.learner.weights(state))

    def follow(self, state: Any, rows: Row, valid: Array) -> tuple[Any, Array]:
        """Let the learner follow the stream, without the bias."""
        rows = replace(rows, agreement=rows.agreement[:, :-1])
        state, path = self.learner.follow(state, rows, valid)
        return state, _with_zero_bias(path)


def _with_zero_bias(weights: Array) -> Array:
    return jnp.concatenate([weights, jnp.zeros_like(weights[..., :1])], -1)


@container
class RehearsedState:
    """The state of a `Rehearsed` learner. Each array has an axis for the two sides."""

    inner: Any  # the inner learner's state
    means: Array  # (2, experts) each side's mean agreement
    counts: Array  # (2,) each side's rows, of which old ones count less


@container
class Rehearsed(Learner):
    """Reminds a signed ensemble's learner, after each row, of the contrast's other side.

    Left alone, a learner with a bias answers whichever side it saw last: one correction, or a run
    of one label, changes its answer to every row. So after each row it also learns the other
    side's mean row, with the weight

        min(1, the other side's rows / this side's rows) / sqrt(experts).

    The first factor lets a common class stay more likely than a rare one. The second is there
    because the more experts a row has, the less a step on it moves other rows. For a side's k-th
    row, that factor is at least 1 / k. Rehearsal may undo a bias toward the row's side, but it
    never adds to a bias against it: a label must not make its own class less likely.

    Args:
        learner: A `Regression`, for rows whose last expert is the bias.
        prior_rows: Each side starts with this many imagined rows, on which every expert does as
            the sign of its prior weight expects; 5 by default.
        memory: The share of a side's rows that is left after each new one; 0.998 by default.
    """

    learner: _learner.Regression
    prior_rows: ArrayLike = 5.0
    memory: ArrayLike = 0.998
    fuses = True

    def init(self, prior: Array) -> RehearsedState:
        """Start each side with its imagined rows."""
        means = jnp.stack([jnp.sign(prior).at[-1].set(side) for side in (1, -1)])
        return RehearsedState(self.learner.init(prior), means, jnp.zeros(2, prior.dtype))

    def weights(self, state: RehearsedState) -> Array:
        """Return the inner learner's weights."""
        return self.learner.weights(state.inner)

    def step(self, state: RehearsedState, row: Row) -> tuple[RehearsedState, Any]:
        """Learn the row, and then the other side's mean row. See `Learner.step`."""
        side = row.agreement[-1]  # 1 or -1, since the bias always votes for the first side
        prior_rows = cast_like(self.prior_rows, state.means)
        own, other = jnp.where(side > 0, state.counts, state.counts[::-1])
        spill = jnp.maximum((row.agreement.size - 1) ** -0.5, 1 / (own + 1))
        weight = row.weighted(spill * jnp.minimum(1, (other + prior_rows) / (own + prior_rows)))
        other_mean = jnp.where(side > 0, state.means[1], state.means[0])
        inner, info = self.learner.step(state.inner, row)
        inner, _ = self.learner.step(inner, Row(other_mean, weight))
        before, after = (side * each.coefficients[..., -1:] for each in (state.inner, inner))
        bias = side * jnp.maximum(after, jnp.minimum(before, 0))
        inner = replace(inner, coefficients=jnp.append(inner.coefficients[..., :-1], bias, -1))

        is_own = jnp.stack([side, -side]) > 0
        added = row.weighted(is_own.astype(own.dtype))
        counts = jnp.where(is_own, cast_like(self.memory, own), 1) * state.counts + added
        rates = (added / (counts + prior_rows))[:, None]
        means = state.means + rates * (row.agreement[None] - state.means)
        return RehearsedState(inner, means, counts), info


@container
class Settings:
    """The numbers of the default committee. All are traced, so they can be swept and learned.

    The committee's members are `Averaged` `Tableau`s and `Logistic` learners. With `signed=True`
    it also has `Rehearsed` `Regression` members.

    Args:
        margins: The margin of each `Tableau`; (0.5, 0.3) by default.
        prior_shares: The share of each `Tableau`'s weight, in [0, 1), that stays on the prior;
            (0.5, 0) by default.
        least_averaging_rate: The `least_rate` at which the tableaus are averaged; 0.01 by default.
        rates: The step size of each `Logistic` member; (0.04, 0.01) by default.
        slope: The slope of the loss that those members descend; 4 by default.
        signed_rates: The step size of each `Regression` member. The default ones range from too
            slow to too fast, so that one of them is nearly the best for any user.
        signed_prior_shares: The share of the prior at which each `Regression` member starts. By
            default the slowest and the two fastest start at the prior, and the others at zero.
        trust: How fast the committee moves to the members with less log loss; 0.3 by default.
        memory: The share of the past that is left after each row. The default, 0.998, remembers
            about 500 rows.
        sharpness: The factor that turns a score into a log-odds; 8 by default.
        rehearsal: The `prior_rows` with which the `Regression` members are `Rehearsed`; 5 by
            default. With None they are not rehearsed.

    Example:
        >>> committee = Settings(trust=1.0).committee()
        >>> [type(member).__name__ for member in committee.members]
        ['Averaged', 'Logistic']
    """

    margins: Numbers = setting((0.5, 0.3), several(number("[0, 1]")))
    prior_shares: Numbers = setting((0.5, 0.0), several(number("[0, 1)")))
    least_averaging_rate: ArrayLike = setting(0.01, number("[0, 1]"))
    rates: Numbers = setting((0.04, 0.01), several(number("(0, inf)")))
    slope: ArrayLike = setting(4.0, number("(0, inf)"))
    signed_rates: Numbers = setting((2.0, 2.0, 8.0, 32.0, 128.0), several(number("(0, inf)")))
    signed_prior_shares: Numbers = setting((1.0, 0.0, 0.0, 1.0, 1.0), several(number("[0, 1]")))
    trust: ArrayLike = setting(0.3, number("[0, inf)"))
    memory: ArrayLike = setting(0.998, number("[0, 1]"))
    sharpness: ArrayLike = setting(_learner.SHARPNESS, number("(0, inf)"))
    rehearsal: ArrayLike | None = setting(5.0, number("(0, inf)") | NONE)

    def committee(self, signed: bool = False, **options: Any) -> Committee:
        """Build the committee that has these numbers.

        Args:
            signed: Whether it is for a signed ensemble.
            **options: The `window`, `max_pivots` and `method` of its `Tableau`.
        """
        for first, second in [("margins", "prior_shares"), ("signed_rates", "signed_prior_shares")]:
            if _count(getattr(self, first)) != _count(getattr(self, second)):
                raise ValueError(f"the settings must have as many {second} as {first}")
        tableaus = _learner.Tableau(self.margins, self.prior_shares, **options)
        logistic = _learner.Logistic(self.rates, self.slope, self.memory)
        members: tuple[Learner, ...] = (Averaged(tableaus, self.least_averaging_rate), logistic)
        if signed:
            rates, shares = self.signed_rates, self.signed_prior_shares
            free: Any = _learner.Regression(rates, shares, self.memory, self.sharpness)
            if self.rehearsal is not None:
                free = Rehearsed(free, self.rehearsal, self.memory)
            members = (*map(Unsigned, members), free)
        return Committee(members, self.trust, self.memory, self.sharpness)


def _count(numbers: Numbers) -> int:
    return len(numbers) if isinstance(numbers, tuple | list) else jnp.size(numbers)


def offline_start(learner: Learner, agreement: Array, settings: Settings, signed: bool) -> Any:
    """Return a new user's state for one contrast, given offline agreements (rows, experts).

    Rows of zeros are padding. With `signed`, the last expert is the bias, and the prior may have
    negative weights. Not every member can start there, so a committee begins by trusting the
    members that fit the offline rows best.
    """
    rows = jnp.maximum((agreement != 0).any(1).sum(), 1).astype(agreement.dtype)
    state = learner.init(_fit_prior(agreement, rows, settings, signed))
    if not (signed and isinstance(learner, Committee)):
        return state
    scores = matmul(agreement, learner._member_weights(state.members).T)
    losses = jax.nn.softplus(-cast_like(learner.sharpness, scores) * scores).sum(0)
    return replace(state, losses=empirical.OFFLINE_HEAD_START * (losses - losses.min()) / rows)


def _fit_prior(agreement: Array, rows: Array, settings: Settings, signed: bool) -> Array:
    """Minimise the mean logistic loss, plus a penalty on the distance from equal weights.

    The penalty fades as the rows grow in number. The method is Nesterov's accelerated gradient.
    Unless `signed`, the weights are kept non-negative and summing to one.
    """
    dtype, experts = agreement.dtype, agreement.shape[1] - signed
    slope, rate = jnp.asarray(settings.slope, dtype), jnp.asarray(settings.rates, dtype).max()
    equal = (jnp.arange(agreement.shape[1]) < experts).astype(dtype) / experts
    # While the weights must sum to one, only moves that keep their sum matter.
    centred = agreement if signed else agreement - agreement.mean(1, keepdims=True)
    penalty = lax.rsqrt(rows) / (4 * rate)
    largest = jnp.linalg.eigvalsh(lax.stop_gradient(matmul(centred.T, centred)))[-1]
    curvature = slope / 4 * largest / rows + penalty

    def step(count: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = points[0] + (count / (count + 3)).astype(dtype) * (points[0] - points[1])
        descent = matmul(jax.nn.sigmoid(-slope * matmul(agreement, ahead)), centred) / rows
        moved = ahead + (descent - penalty * (ahead - equal)) / curvature
        return moved if signed else _learner.project(moved), points[0]

    return lax.fori_loop(0, OFFLINE_STEPS, step, (equal, equal))[0]
