"""Finds task weights for a goal: a gradient proposes them, and a measurement accepts them.

A rule's settings are chosen again for each set of weights, and its error is a count, so neither has
a gradient. A proxy has one. Each round scales the proxy's errors to agree with the last ones that
were measured, descends from there, and measures again. This module loads optax.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcl import oscl
from jaxcl._core import empirical
from jaxcl._core.containers import container, static
from jaxcl._core.descent import descend
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import proxies, search_for, vote_search
from jaxcl.selection.choice import Choice, Extent, Request, Selection, Settings, relative
from jaxcl.selection.held_out import Folds, Splits
from jaxcl.selection.search import Search
from jaxcl.stats.summary import Statistics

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


@container
class Judge:
    """A model, and the rows to judge it on."""

    statistics: Statistics
    request: Request
    earlier: Selection | None  # what was chosen for this request, if anything
    held_out: Statistics | None  # another model's rows; None to judge on the model's own folds
    told: np.ndarray  # each judged task's number in the model, or -1
    known: bool = static()  # whether the rule is told each row's task

    def tune(self, goal: str, caps: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the best weights, the judged tasks' errors with them, and whether caps are met."""
        best, aim = self.attempt(np.ones(self.statistics.tasks)), Goal(goal, caps)
        unjudged = np.isnan(best.errors)
        if unjudged.all() or (unjudged & (caps < np.inf)).any():
            return best.weights, best.errors, False
        best = self._improved(best, aim) if self.statistics.tasks > 1 else best
        return best.weights, best.errors, aim.cost(best)[0] == 0

    def trade_off(self, first: int, second: int, shares: np.ndarray) -> np.ndarray:
        """Return the errors (shares, judged tasks) as two tasks share all the weight."""
        weights = np.zeros((len(shares), self.statistics.tasks))
        weights[:, first], weights[:, second] = shares, 1 - shares
        return np.reshape([self.attempt(each).errors for each in weights], (-1, len(self.told)))

    def attempt(self, weights: np.ndarray, like: Attempt | None = None) -> Attempt:
        """Count the mistakes of the rule that `predict` would choose with these weights.

        It is quicker to reuse the choices of another attempt, `like`.
        """
        search = self._search(weights)
        splits, choices = self._splits(search), like.choices if like else self._choices(search)
        errors = np.full(len(choices), np.nan)
        for settings, choice in {each.settings: each for each in choices}.items():
            served = [each.settings == settings for each in choices]
            choice = replace(choice, spread=1.0) if splits.apart else choice
            if trial := search.trial_of(choice, splits):
                errors[served] = trial.task_errors(choice)[served]
        worst = choices[int(np.nan_to_num(errors).argmax())].settings
        proxy = functools.partial(search.proxy, worst, splits)
        return Attempt(weights, errors, float(splits.judged.natural.counts.sum()), choices, proxy)

    def _improved(self, start: Attempt, goal: Goal) -> Attempt:
        """Return the best attempt of a few rounds. It is at most one mistake behind the `start`."""
        tried: list[Attempt] = []
        best = latest = start
        for number in range(ROUNDS_FOR_CAPS):
            guides = [latest.proxy()]
            if number == 0 and self.held_out:
                guides.insert(0, proxies.least_squares(self._splits(self._search(start.weights))))
            variants = [each for proxy in guides for each in _proposals(proxy, latest, goal)]
            variants = list(filter(self._keeps_all_classes, variants))
            if len(variants) > 1:
                screened = [self.attempt(each, like=latest) for each in variants]
                variants = [goal.best(screened, strictly=False).weights]
            latest, before = self.attempt(variants[0]), goal.cost(best)
            tried.append(latest)
            # A few rows may not show harm that the proxies see, so a tie goes to a proposal.
            best = goal.best([*tried, start])
            over, value = goal.cost(best)
            gained = over < before[0] or value < empirical.WORTH_A_ROUND * before[1]
            overshot = number == 0 and best is start
            more_to_gain = (gained or overshot) and value * start.rows > empirical.EXTRA_MISTAKES
            if over == 0 and (number + 1 >= ROUNDS or not more_to_gain):
                break
        nearer = _nearer_the_caps(best, tried, goal)
        return best if nearer is None else goal.best([best, self.attempt(nearer)])

    def _keeps_all_classes(self, weights: np.ndarray) -> bool:
        """A class that the judged rows lack only costs them mistakes, but it must not be lost."""
        label, task = self.statistics.label, self.statistics.task
        return len(np.unique(label[weights[task] > 0])) == len(np.unique(label))

    def _search(self, weights: np.ndarray) -> Search:
        # Equal weights are as none, except for votes: with none, each task has its own labels.
        same_as_none = not FAMILIES[self.request.rule].votes and (weights == weights[0]).all()
        task_weights = None if same_as_none else relative(weights)
        return search_for(self.statistics, replace(self.request, task_weights=task_weights))

    def _choices(self, search: Search) -> list[Choice]:
        if search.family.votes:
            return [Choice(Settings(self.request.rule))] * len(self.told)
        earlier, ours = self.earlier, self.statistics
        holds = earlier and search.request == self.request and earlier.extent == Extent.of(ours)
        selection = search.select(earlier if holds else None, known=self.known)
        choices = [selection.choice] * len(self.told)
        for number in np.flatnonzero(self.known & (self.told >= 0)):
            own = ours.task == self.told[number]
            choices[number] = selection.for_task(np.bincount(ours.label[own], ours.rows[own]))
        return choices

    def _splits(self, search: Search) -> Splits:
        """Give every judged task the same total weight, and so as many surrogates as any other."""
        judged = Folds.of(self.held_out.beside(search.view)) if self.held_out else search.folds
        totals = np.bincount(judged.natural.task, judged.natural.weights)
        judged = replace(judged, emphasis=(totals.min() / totals)[judged.natural.task])
        splits = search.splits(judged, known=self.known)
        return replace(splits, told=self.told, apart=self.held_out is not None, thorough=True)


class PairJudge(Judge):
    """Judges by OSCL's own errors, which are means over pairs of classes.

    Without held-out rows, errors are predicted from all of the model's statistics. One of its folds
    would have so few rows of a small task that the weights would chase their noise.
    """

    def tune(self, goal: str, caps: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Tune by `oscl.tune_weights`."""
        problem, how = self._problem()
        limits = np.pad(caps, (0, problem.tasks - len(caps)), constant_values=np.inf)
        result = oscl.tune_weights(problem, goal, caps=limits.astype(np.float32), **how)
        if oscl.Status.NOT_FINITE in (status := oscl.Status(int(result.status))):
            raise ValueError(status.message)
        weights, errors = np.array([result.task_weights, result.errors], float)[:, : len(caps)]
        return weights, errors, oscl.Status.CAPS_UNMET not in status

    def trade_off(self, first: int, second: int, shares: np.ndarray) -> np.ndarray:
        """Trace the curve by `oscl.trade_off`."""
        problem, how = self._problem()
        return np.asarray(oscl.trade_off(problem, shares, first, second, **how).errors)

    def _problem(self) -> tuple[oscl.Problem, dict[str, Any]]:
        search = vote_search.VoteSearch(self.statistics, replace(self.request, task_weights=None))
        other = self.held_out and self.held_out.beside(search.view).moments
        cells = other and search.grid.cells(other, tasks=self.told)
        threshold = "task" if self.known else "shared"
        return search.whole, {"held_out": cells, "threshold": threshold}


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


def _proposals(proxy: Callable, latest: Attempt, goal: Goal) -> Iterator[np.ndarray]:
    """Yield a proxy's best weights with the smallest set to zero, at a few cut-offs, then whole.

    A harmful task has to go altogether, since a small prior hardly weakens its cells' Gaussians.
    """
    sharpness = empirical.WORST_SHARPNESS if goal.name == "worst" else 1
    start = np.log(np.maximum(latest.weights, LEAST_START))
    numbers = start, latest.errors, goal.caps, sharpness, latest.rows
    logits = _best_logits(proxy, *(jnp.asarray(each, jnp.float32) for each in numbers))
    weights = np.exp(np.asarray(logits, float))
    cut_offs = np.average(weights, weights=weights) * np.array([*empirical.NEGLIGIBLE_WEIGHTS, 0])
    for least in dict.fromkeys(weights[weights >= cut_off].min() for cut_off in cut_offs):
        kept = np.where(weights >= least, weights, 0)
        yield kept / kept.mean()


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
