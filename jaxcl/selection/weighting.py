"""Task weights for a goal: proposed by gradient on a proxy, and accepted by measuring the rule.

The rule's settings are chosen again for each set of weights, and its error is a count, so neither
has a gradient. A proxy has one. Each round scales the proxy's errors to agree with the last ones
measured, descends from there, and measures again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.operations import select
from jaxcl.selection.choice import Choice

GOALS = ("worst", "mean")
ROUNDS, ROUNDS_FOR_CAPS, STEPS = 3, 6, 40
WORTH_A_ROUND = 0.98  # of the goal before it
SHARPNESS = 30  # The smooth maximum heeds tasks whose errors are within about 3% of the worst.
PENALTY = 10  # Exceeding a cap by 1% costs as much as 10% more of the goal.
UNDER_CAP = 0.96  # What to aim for, so that the measured error lands below the cap.
# Weights below these shares of a typical one are also tried at zero. A tie goes to the first.
NEGLIGIBLE = (0.5, 0.75, 0.2)
LEAST_START = 0.01  # A weight of zero has no logarithm to descend from.
# Free weights would overfit few rows. So the goal is taken to have a few more mistakes than were
# seen, and to move a weight from one to zero must cut it by a share of `PULL / rows`.
MORE_MISTAKES, PULL = 2.0, 3.0


class Proxy(Protocol):
    """A container with smooth errors."""

    def errors(self, task_weights: Array) -> Array:
        """(judged tasks,), for weights (tasks,) whose mean is one."""


@dataclass(frozen=True)
class Measured:
    """Task weights, and each judged task's error with them; NaN where there is no telling."""

    weights: np.ndarray
    errors: np.ndarray
    rows: float  # the real rows behind all those
    choices: Sequence[Choice]  # the rule for each judged task
    proxy: Callable[[], Proxy]  # of that rule


@dataclass(frozen=True)
class Goal:
    """What to minimise, within caps (judged tasks,) that are infinite where there is none."""

    name: str
    caps: np.ndarray

    def cost(self, measured: Measured) -> tuple[float, float]:
        """By how much the caps are exceeded, and then the goal itself."""
        over = np.nansum(np.maximum(measured.errors - self.caps, 0))
        summary = np.nanmax if self.name == "worst" else np.nanmean
        return float(over), float(summary(measured.errors))

    def best(self, candidates: Sequence[Measured], *, strictly: bool = True) -> Measured:
        """The first that is within one mistake of the least cost, or else a standard error."""
        (over, value), rows = min(map(self.cost, candidates)), candidates[0].rows
        enough = over, value + (1 if strictly else max(value * rows, 1) ** 0.5) / rows
        return next(each for each in candidates if self.cost(each) <= enough)


def tune(
    measure: Callable[..., Measured],
    start: Measured,
    goal: Goal,
    others: Sequence[Proxy],
    viable: Callable[[np.ndarray], bool],
) -> Measured:
    """The best weights measured. They are no worse than the `start`'s, to within one mistake.

    `measure(weights)` chooses the rule again, and `measure(weights, like)` keeps that one's choice.
    The first round also tries what some `others` propose, beside the rule's own proxy. Weights
    that are not `viable` are never tried.
    """
    tried: list[Measured] = []
    best = latest = start
    for number in range(ROUNDS_FOR_CAPS):
        proxies = [*(others if number == 0 else ()), latest.proxy()]
        variants = [each for proxy in proxies for each in _variants(_propose(proxy, latest, goal))]
        variants = list(filter(viable, variants))
        if len(variants) > 1:
            screened = [measure(each, latest) for each in variants]
            variants = [goal.best(screened, strictly=False).weights]
        latest, before = measure(variants[0]), goal.cost(best)
        tried.append(latest)
        # A few rows may not show harm that the proxies see, so a tie goes to the first proposal.
        best = goal.best([*tried, start])
        over, value = goal.cost(best)
        gained = over < before[0] or value < WORTH_A_ROUND * before[1]
        overshot = number == 0 and best is start
        more_to_gain = (gained or overshot) and value * start.rows > MORE_MISTAKES
        if over == 0 and (number + 1 >= ROUNDS or not more_to_gain):
            break
    nearer = _nearer_the_caps(best, tried, goal)
    return best if nearer is None else goal.best([best, measure(nearer)])


def _nearer_the_caps(best: Measured, tried: list[Measured], goal: Goal) -> np.ndarray | None:
    """Weights on the way from those that meet the caps to better ones that do not, if any."""
    over, value = goal.cost(best)
    beyond = [each for each in tried if goal.cost(each)[0] > 0 and goal.cost(each)[1] < value]
    if over > 0 or not beyond:
        return None
    other = min(beyond, key=goal.cost)
    missed = other.errors > goal.caps
    room, rise = (x[missed] - best.errors[missed] for x in (UNDER_CAP * goal.caps, other.errors))
    share = (room / rise).min()
    return best.weights + share * (other.weights - best.weights) if share > 0 else None


def _variants(weights: np.ndarray) -> Iterator[np.ndarray]:
    """A task that does harm has to go altogether: its cells' Gaussians hardly heed a prior."""
    typical = np.average(weights, weights=weights)
    cuts = [weights[weights >= share * typical].min() for share in (*NEGLIGIBLE, 0)]
    for least in dict.fromkeys(cuts):
        kept = np.where(weights >= least, weights, 0)
        yield kept / kept.mean()


@container
class _Objective:
    """The goal in a proxy's terms, as a function of the weights' logarithms."""

    proxy: Proxy
    measured: Array  # (judged tasks,) the errors at the start
    judged: Array  # (judged tasks,) whether there is one
    caps: Array
    sharpness: Array
    rows: Array

    def __call__(self, logits: Array, ratios: Array, at_start: Array) -> tuple[Array, Array]:
        """The cost; and the `ratios` of measured errors to the proxy's, which the start sets."""
        weights, floor = len(logits) * jax.nn.softmax(logits), MORE_MISTAKES / self.rows
        errors = self.proxy.errors(weights) + floor
        ratios = jnp.where(at_start, (self.measured + floor) / lax.stop_gradient(errors), ratios)
        logs = jnp.log(ratios * errors)
        over = jax.nn.relu(logs - jnp.log(UNDER_CAP * self.caps + floor)).sum(where=self.judged)
        smooth = jax.nn.logsumexp(self.sharpness * logs, where=self.judged) / self.sharpness
        return smooth + PENALTY * over + PULL / self.rows * ((weights - 1) ** 2).sum(), ratios


def _propose(proxy: Proxy, latest: Measured, goal: Goal) -> np.ndarray:
    sharpness = SHARPNESS if goal.name == "worst" else 1
    numbers = np.nan_to_num(latest.errors), goal.caps, sharpness, latest.rows
    errors, *rest = (jnp.asarray(each, jnp.float32) for each in numbers)
    objective = _Objective(proxy, errors, jnp.asarray(~np.isnan(latest.errors)), *rest)
    start = np.log(np.maximum(latest.weights, LEAST_START)).astype(np.float32)
    weights = np.exp(np.asarray(_descend(objective, start), float))
    return weights / weights.mean()


@jax.jit
def _descend(objective: _Objective, start: Array) -> Array:
    """The best logarithms of weights that Adam meets."""
    adam = optax.chain(
        optax.clip_by_global_norm(0.5),  # Across a cap the gradient jumps.
        optax.adam(optax.cosine_decay_schedule(0.4, STEPS), b1=0.7),
    )

    def step(number: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        logits, state, ratios, best = carry
        (cost, ratios), slope = jax.value_and_grad(objective, has_aux=True)(
            logits, ratios, number == 0
        )
        best = select(cost < best[1], (logits, cost), best)
        updates, state = adam.update(jnp.nan_to_num(slope), state)
        after = logits + updates, state, ratios, best
        return jax.tree.map(lambda new, old: new.astype(old.dtype), after, carry)

    nothing = start, jnp.array(jnp.inf, start.dtype)
    first = start, adam.init(start), jnp.ones_like(objective.measured), nothing
    return lax.fori_loop(0, STEPS, step, first)[3][0]
