"""Finds task weights for a goal: a gradient proposes them, and a measurement accepts them.

A rule's settings are chosen again for each set of weights, and its error is a count, so neither has
a gradient. A proxy has one. Each round scales the proxy's errors to agree with the last ones that
were measured, descends from there, and measures again. This module loads optax.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.containers import container, static
from jaxcl._core.descent import descend
from jaxcl.selection.choice import Choice

GOALS = ("worst", "mean")
ROUNDS, ROUNDS_FOR_CAPS, STEPS = 3, 6, 40
LEAST_START = 0.01  # A weight of zero has no logarithm to descend from.


@container
class Attempt:
    """Some task weights, and each judged task's error with them: NaN if it cannot be judged."""

    weights: np.ndarray
    errors: np.ndarray
    rows: float  # the number of real rows that were judged
    choices: Sequence[Choice]  # each judged task's rule
    proxy: Callable[[], Callable] = static()  # makes a proxy of the worst task's rule


@container
class Goal:
    """What to minimise, and the caps (judged tasks,) to keep to: infinite where there is none."""

    name: str = static()
    caps: np.ndarray

    def cost(self, attempt: Attempt) -> tuple[float, float]:
        """Return by how much the caps are exceeded, and then the goal's value."""
        over = np.nansum(np.maximum(attempt.errors - self.caps, 0))
        summary = np.nanmax if self.name == "worst" else np.nanmean
        return float(over), float(summary(attempt.errors))

    def best(self, attempts: Sequence[Attempt], *, strictly: bool = True) -> Attempt:
        """Return the first attempt within one mistake of the best, or within a standard error."""
        (over, value), rows = min(map(self.cost, attempts)), attempts[0].rows
        enough = over, value + (1 if strictly else max(value * rows, 1) ** 0.5) / rows
        return next(each for each in attempts if self.cost(each) <= enough)


def tune(judge: Any, start: Attempt, goal: Goal) -> Attempt:
    """Return a `Judge`'s best attempt. It is no worse than the `start`, to within one mistake."""
    tried: list[Attempt] = []
    best = latest = start
    for number in range(ROUNDS_FOR_CAPS):
        proxies = [*(judge.first_proxies() if number == 0 else ()), latest.proxy()]
        variants = [each for proxy in proxies for each in _variants(_propose(proxy, latest, goal))]
        variants = list(filter(judge.keeps_all_classes, variants))
        if len(variants) > 1:
            screened = [judge.attempt(each, like=latest) for each in variants]
            variants = [goal.best(screened, strictly=False).weights]
        latest, before = judge.attempt(variants[0]), goal.cost(best)
        tried.append(latest)
        # A few rows may not show harm that the proxies see, so a tie goes to the first proposal.
        best = goal.best([*tried, start])
        over, value = goal.cost(best)
        gained = over < before[0] or value < empirical.WORTH_A_ROUND * before[1]
        overshot = number == 0 and best is start
        more_to_gain = (gained or overshot) and value * start.rows > empirical.EXTRA_MISTAKES
        if over == 0 and (number + 1 >= ROUNDS or not more_to_gain):
            break
    nearer = _nearer_the_caps(best, tried, goal)
    return best if nearer is None else goal.best([best, judge.attempt(nearer)])


def _nearer_the_caps(best: Attempt, tried: list[Attempt], goal: Goal) -> np.ndarray | None:
    """Move weights that meet the caps toward better ones that miss them, as far as caps allow."""
    over, value = goal.cost(best)
    beyond = [each for each in tried if goal.cost(each)[0] > 0 and goal.cost(each)[1] < value]
    if over > 0 or not beyond:
        return None
    other = min(beyond, key=goal.cost)
    missed = other.errors > goal.caps
    room = empirical.CAP_MARGIN * goal.caps - best.errors
    share = (room[missed] / (other.errors - best.errors)[missed]).min()
    return best.weights + share * (other.weights - best.weights) if share > 0 else None


def _variants(weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the weights with the smallest set to zero, at a few cut-offs, and then as they are.

    A harmful task has to go altogether, since a small prior hardly weakens its cells' Gaussians.
    """
    typical = np.average(weights, weights=weights)
    shares = (*empirical.NEGLIGIBLE_WEIGHTS, 0)
    for least in dict.fromkeys(weights[weights >= share * typical].min() for share in shares):
        kept = np.where(weights >= least, weights, 0)
        yield kept / kept.mean()


def _propose(proxy: Callable, latest: Attempt, goal: Goal) -> np.ndarray:
    sharpness = empirical.WORST_SHARPNESS if goal.name == "worst" else 1
    start = np.log(np.maximum(latest.weights, LEAST_START))
    numbers = start, latest.errors, goal.caps, sharpness, latest.rows
    logits = _best_logits(proxy, *(jnp.asarray(each, jnp.float32) for each in numbers))
    weights = np.exp(np.asarray(logits, float))
    return weights / weights.mean()


@jax.jit
def _best_logits(
    proxy: Any, start: Array, measured: Array, caps: Array, sharpness: Array, rows: Array
) -> Array:
    """Descend on the weights' logarithms from `start`, where the errors were `measured`."""
    judged, floor = ~jnp.isnan(measured), empirical.EXTRA_MISTAKES / rows

    def cost(logits: Array, ratios: Array) -> tuple[Array, Array]:
        weights = len(logits) * jax.nn.softmax(logits)
        errors = proxy(weights).astype(logits.dtype) + floor
        # The first step sets the ratios of the measured errors to the proxy's.
        first = (jnp.nan_to_num(measured) + floor) / lax.stop_gradient(errors)
        ratios = jnp.where(jnp.isnan(ratios), first, ratios)
        logs = jnp.log(ratios * errors)
        over = jax.nn.relu(logs - jnp.log(empirical.CAP_MARGIN * caps + floor)).sum(where=judged)
        smooth = jax.nn.logsumexp(sharpness * logs, where=judged) / sharpness
        pull = empirical.WEIGHT_PULL / rows * ((weights - 1) ** 2).sum()
        return smooth + empirical.CAP_PENALTY * over + pull, ratios

    adam = optax.chain(
        optax.zero_nans(),
        optax.clip_by_global_norm(0.5),  # Across a cap the gradient jumps.
        optax.adam(optax.cosine_decay_schedule(0.4, STEPS), b1=0.7),
    )
    points, values, _ = descend(cost, start, adam, STEPS, jnp.full_like(measured, jnp.nan))
    return points[jnp.argsort(values)[0]]
