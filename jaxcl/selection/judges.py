"""Judges of task weights: they measure each task's error, on a model's folds or on other rows.

This module loads optax.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl import oscl
from jaxcl._core.containers import container, static
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import choose, proxies, search_for, weighting
from jaxcl.selection.choice import Choice, Extent, Request, Selection, Settings, relative
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.search import Search
from jaxcl.selection.vote_search import VoteSearch
from jaxcl.selection.weighting import Attempt
from jaxcl.stats.statistics import Statistics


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
        best, aim = self.attempt(np.ones(self.statistics.tasks)), weighting.Goal(goal, caps)
        unjudged = np.isnan(best.errors)
        if unjudged.all() or (unjudged & (caps < np.inf)).any():
            return best.weights, best.errors, False
        best = weighting.tune(self, best, aim) if self.statistics.tasks > 1 else best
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
            if trial := search.trial_of(choice, splits, self.known):
                errors[served] = trial.task_errors(choice)[served]
        worst = choices[int(np.nan_to_num(errors).argmax())].settings
        proxy = functools.partial(search.proxy, worst, splits, self.known)
        return Attempt(weights, errors, float(splits.judged.natural.counts.sum()), choices, proxy)

    def first_proxies(self) -> list[Callable]:
        """List the proxies that the first round tries beside the rule's own."""
        if self.held_out is None:
            return []
        return [proxies.least_squares(self._splits(self._search(np.ones(self.statistics.tasks))))]

    def keeps_all_classes(self, weights: np.ndarray) -> bool:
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
        selection = choose(search, earlier if holds else None, known=self.known)
        choices = [selection.choice] * len(self.told)
        for number in np.flatnonzero(self.known & (self.told >= 0)):
            own = ours.task == self.told[number]
            choices[number] = selection.for_task(np.bincount(ours.label[own], ours.rows[own]))
        return choices

    def _splits(self, search: Search) -> Splits:
        """Give every judged task the same total weight, and so as many surrogates as any other."""
        apart = self.held_out is not None
        judged = Folds.of(self.held_out.beside(search.view)) if self.held_out else search.folds
        totals = np.bincount(judged.natural.task, judged.natural.weights)
        judged = judged.emphasised((totals.min() / totals)[judged.natural.task])
        return Splits(search.folds, judged, self.told, apart, thorough=True)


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
        search = VoteSearch(self.statistics, replace(self.request, task_weights=None))
        other = self.held_out and self.held_out.beside(search.view).moments
        cells = other and search.grid.cells(other, tasks=self.told)
        threshold = "task" if self.known else "shared"
        return search.whole.problem, {"held_out": cells, "threshold": threshold}
