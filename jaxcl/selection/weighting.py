"""Finds task weights for a goal: a gradient proposes them, and unseen rows accept or refuse them.

A rule's error is a count, and has no gradient, so the descent goes through a proxy. Weights fit the
noise of the rows that they descend on, so the judged folds are dealt into *shares*, and there is a
further descent without each share. The real rule, with those weights, is then measured on that
share, beside the rule with the present weights.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor
from jaxcl._core.containers import container, static
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import search_for
from jaxcl.selection.choice import Choice, Extent, Request, Selection, Settings, relative
from jaxcl.selection.comparison import Measurement, is_better
from jaxcl.selection.held_out import Folds, HeldOut, Splits, turns
from jaxcl.selection.proxies import Proxy
from jaxcl.selection.search import Search
from jaxcl.stats.summary import Statistics
from jaxcl.stats.view import View

GOALS: dict[str, Callable] = {"worst": np.max, "mean": np.mean}
SHARES, MOST_ROUNDS = 5, 5
STOPPING = {"maxfun": 25, "ftol": 1e-3}  # of L-BFGS: a step must lower the goal by this share.
LEAST_START = 0.01  # A weight of zero has no logarithm to descend from.
# A descent runs for a moment, and optimising its code would take seconds. XLA refuses an option
# that it does not know, so these are given only to the version that they were measured on.
QUICK_COMPILING = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
QUICK_COMPILING = QUICK_COMPILING if jax.__version__.startswith("0.10.") else {}


@container
class Judge:
    """A model, and the rows to judge it on."""

    statistics: Statistics
    request: Request
    earlier: Selection | None  # what was chosen for this request, if anything
    held_out: Statistics | None  # another model's rows; None to judge on the model's own folds
    told: np.ndarray  # each judged task's number in the model, or -1
    known: bool = static()  # whether the rule is told each row's task
    pairs: str | None = static()  # the priors, if errors are means over pairs of classes

    def tune(self, goal: str, caps: np.ndarray) -> tuple[Any, Measurement, Measurement] | None:
        """Propose weights, and judge them. The caps (judged tasks,) are infinite if there is none.

        Returns:
            The weights, or None if they are refused, and the errors before and after. If there are
            too few rows or folds, just None.
        """
        if self._rows is None:
            return None
        search = search_for(self.statistics, self.request)
        choices = self._choices(search)
        before = after = self._measure([search], choices)
        if self.statistics.tasks == 1 or np.isnan(before.errors()).all():
            return None, before, after
        splits = replace(self._splits(search), trained=self._learned(search), judged=self._judged)
        share = self._share(self._judged.fold)
        proxy = Proxy.of(choices[0].baseline or choices[0].settings, splits, self._rows, share)
        # Each descent leaves out the share that will judge it, unless there is only one share.
        # The last descent sees them all, and its weights are those that are proposed.
        shares = share.max() + 1
        seen = ~np.eye(shares + 1, shares, dtype=bool) if shares > 1 else np.ones((2, 1), bool)
        present = np.array(self.request.task_weights or [1] * self.statistics.tasks)
        weights = np.tile(present / present.mean(), (len(seen), 1))
        steps, pace = np.zeros_like(weights), 1.0
        for number in range(MOST_ROUNDS):
            # Squared errors show harm best, but cannot tell which task is worst or over its cap.
            squared = splits.apart and number == 0 and (goal == "mean" or len(self.told) == 1)
            last_steps, aims = steps.copy(), caps * empirical.CAP_MARGIN ** (number + 1)
            for step, start, own in zip(steps, weights, seen, strict=True):
                errors, rows = after.errors(own[self._share(after.fold)]), after.rows.sum()
                descent = Descent(proxy, own, errors, aims, rows, goal == "worst", squared)
                step[:] = descent.run(start, self._keeps_all_classes) - start
            if np.vdot(steps, last_steps) < 0:  # The rule moves more than its proxy, so slow down.
                pace /= 2
            weights = weights + pace * steps
            choices, earlier = self._choices(self._search(weights[-1])), after
            after = self._measure([self._search(x) for x in weights[:-1]], choices).beside(before)
            # Where the proxy misled, these weights are a new start, from which it errs less.
            met = not (after.errors() > caps).any()
            if met and not (goal == "worst" and after.overshoots(earlier)):
                break
        before, grouped = before.beside(after), (self.held_out or self.statistics).grouped
        wanted = (before.errors() > caps).any() or is_better(after, before, GOALS[goal], grouped)
        return weights[-1] if met and wanted else None, before, after

    def trade_off(self, first: int, second: int, shares: np.ndarray) -> np.ndarray:
        """Return the errors (shares, judged tasks) as two tasks share all the weight."""
        if self.pairs:
            return self._trade_off_by_pairs(first, second, shares)[:, self.told]
        weights = np.zeros((len(shares), self.statistics.tasks))
        weights[:, first], weights[:, second] = shares, 1 - shares
        errors = np.full((len(shares), len(self.told)), np.nan)
        for point, search in zip(errors, map(self._search, weights), strict=True):
            splits = self._splits(search)
            for choice, served in _by_settings(self._choices(search)):
                if trial := search.trial_of(choice, splits):
                    point[served] = trial.task_errors(choice)[0, served]
        return errors

    @functools.cached_property
    def _view(self) -> View:
        return self.statistics.view(kernel=FAMILIES[self.request.rule].learns_from == "fourier")

    @functools.cached_property
    def _judged(self) -> Folds:
        return self._judged_in(self._view)

    @functools.cached_property
    def _rows(self) -> HeldOut | None:
        """The rows that judge all weights. Since they are the same, their luck cancels."""
        splits = Splits(self._judged, self._judged, apart=bool(self.held_out), thorough=True)
        exact = FAMILIES[self.request.rule].quadratic is not None
        made = [rows for _, rows in turns(splits, exact=exact)]
        return jax.tree.map(lambda *each: np.concatenate(each), *made) if made else None

    def _share(self, fold: np.ndarray) -> np.ndarray:
        """Deal the folds that have judged rows into shares, and return these folds' shares."""
        assert self._rows is not None
        folds = np.unique(self._judged.fold[self._rows.part])
        return folds.searchsorted(fold) % min(len(folds), SHARES)

    def _measure(self, searches: Sequence[Search], choices: Sequence[Choice]) -> Measurement:
        """Count the mistakes of one search's rule on all shares, or of each one's on its share."""
        assert self._rows is not None
        turn, tests = self._share(self._judged.fold[self._rows.part]) % len(searches), []
        for number, search in enumerate(searches):
            rows = self._rows.take(turn == number)
            X = search.view.standardised(rows.X * self._view.scale + self._view.centre)
            tests.append((search, replace(self._splits(search), rows=replace(rows, X=X))))
        found = []
        for choice, served in _by_settings(choices):
            first, *others = filter(None, (search.trial_of(choice, x) for search, x in tests))
            found.append((first.joined(others), choice, served))
        return Measurement.of(found, self.pairs)

    def _learned(self, search: Search) -> Folds:
        """Weight the model's rows as the rule does, but for the task weights."""
        # OSCL weights a task's error, however many rows the task has.
        folds = _evened(self._view) if self.request.rule == "oscl" else Folds.of(self._view)
        by_class = 1 if search.class_weights is None else search.class_weights[folds.natural.label]
        return replace(folds, natural=folds.whole, emphasis=by_class * np.ones(len(folds.fold)))

    def _keeps_all_classes(self, weights: np.ndarray) -> bool:
        label, task = self.statistics.label, self.statistics.task
        return len(np.unique(label[weights[task] > 0])) == len(np.unique(label))

    def _search(self, weights: np.ndarray) -> Search:
        # Equal weights are as none, except for votes: with none, each task has its own labels.
        same_as_none = not FAMILIES[self.request.rule].votes and (weights == weights[0]).all()
        task_weights = None if same_as_none else relative(weights)
        return search_for(self.statistics, replace(self.request, task_weights=task_weights))

    def _choices(self, search: Search) -> list[Choice]:
        """Return the rule that `predict` would choose for each judged task."""
        if search.family.votes:
            return [Choice(Settings(self.request.rule))] * len(self.told)
        earlier, ours = self.earlier, self.statistics
        holds = earlier and search.request == self.request and earlier.extent == Extent.of(ours)
        selection = search.select(earlier if holds else None, known=self.known)
        choices = [selection.choice] * len(self.told)
        for number in np.flatnonzero(self.known & (self.told >= 0)):
            own = ours.task == self.told[number]
            choices[number] = selection.for_task(np.bincount(ours.label[own], ours.rows[own]))
        return [replace(each, spread=1.0) for each in choices] if self.held_out else choices

    def _judged_in(self, view: View) -> Folds:
        return _evened(self.held_out.beside(view) if self.held_out else view)

    def _splits(self, search: Search) -> Splits:
        splits = search.splits(self._judged_in(search.view), known=self.known)
        return replace(splits, told=self.told, apart=self.held_out is not None, thorough=True)

    def _trade_off_by_pairs(self, first: int, second: int, shares: np.ndarray) -> np.ndarray:
        from jaxcl import oscl  # These load optax.
        from jaxcl.selection.vote_search import VoteSearch

        search = VoteSearch(self.statistics, replace(self.request, task_weights=None))
        other = self.held_out and self.held_out.beside(search.view).moments
        cells = other and search.grid.cells(other, tasks=self.told)
        how = {"held_out": cells, "threshold": "task" if self.known else "shared"}
        return np.asarray(oscl.trade_off(search.whole, shares, first, second, **how).errors)


def _evened(view: View) -> Folds:
    """Give every task the same total weight, and so as many surrogates as any other."""
    totals = np.bincount(view.moments.task, view.moments.weights)
    return replace(Folds.of(view), emphasis=(totals.min() / totals)[view.moments.task])


def _by_settings(choices: Sequence[Choice]) -> list[tuple[Choice, np.ndarray]]:
    """List the different choices, each with a mask of the judged tasks that it serves."""
    different = {each.settings: each for each in choices}.values()
    return [(x, np.array([each.settings == x.settings for each in choices])) for x in different]


@container
class Descent:
    """Minimises the log of the goal, plus a penalty for exceeding caps, on the `seen` shares."""

    proxy: Proxy
    seen: Tensor  # (shares,)
    errors: Tensor  # (judged tasks,) measured at the start, or NaN
    caps: Tensor
    rows: float  # that those errors were measured on
    worst: bool  # whether the goal is the worst error, and not the mean
    squared: bool = static()

    def run(self, start: np.ndarray, allows: Callable) -> np.ndarray:
        """Descend from the `start`, and return the best weights that the function `allows`."""
        logits, every = np.log(np.maximum(start, LEAST_START)), np.ones(len(start), bool)
        (_, at_start), _ = _evaluate(logits, every, self.errors, self)

        def cost(logits: np.ndarray) -> tuple[float, np.ndarray]:
            (value, _), slopes = _evaluate(logits, every, at_start, self)
            return float(value), np.asarray(slopes, float)

        logits = scipy.optimize.minimize(cost, logits, (), "L-BFGS-B", True, options=STOPPING).x
        weights = len(start) * scipy.special.softmax(logits)
        if not self.squared:
            return weights
        # A harmful task has to go altogether: a small prior hardly weakens its cells' Gaussians.
        cut_offs = np.array([0, *empirical.NEGLIGIBLE_WEIGHTS]) * (weights**2).mean()
        masks = [kept for kept in weights >= cut_offs[:, None] if allows(weights * kept)]
        costs = [_evaluate(logits, kept, at_start, self)[0][0] for kept in masks]
        return weights * masks[np.argmin(costs)]


@functools.partial(jax.jit, compiler_options=QUICK_COMPILING)
@functools.partial(jax.value_and_grad, has_aux=True)
def _evaluate(logits: Array, kept: Array, at_start: Array, descent: Descent) -> tuple[Array, Array]:
    """Return the cost, the proxy's errors and the gradient, as `(cost, errors), gradient`.

    Only the `kept` tasks have weight. The proxy's errors are scaled, so that those `at_start` would
    equal the measured ones.
    """
    logs, judged = jax.nn.log_softmax(logits) + np.log(len(logits)), ~jnp.isnan(descent.errors)
    weights, floor = jnp.exp(logs), empirical.EXTRA_MISTAKES / descent.rows
    sharpness = jnp.where(descent.worst, empirical.WORST_SHARPNESS, 1)  # At one, it is a mean.
    # The worst error rests on the rows of one task, and so overfits more.
    pull = empirical.WEIGHT_PULL / descent.rows * jnp.where(descent.worst, len(judged), 1)
    errors = descent.proxy.errors(weights * kept, descent.seen, len(judged), descent.squared)
    ratios = jnp.where(judged, (descent.errors + floor) / (at_start + floor), 1)
    log_errors = jnp.log(ratios * (errors + floor))
    # Squared errors move far less than mistakes, so scaled ones would overrate the worst task.
    summed = jnp.log(errors + floor) if descent.squared else log_errors
    goal = jax.nn.logsumexp(sharpness * summed, where=judged) / sharpness
    over = empirical.CAP_PENALTY * judged * jax.nn.relu(log_errors - jnp.log(descent.caps + floor))
    return goal + (over**2).sum() + pull * ((weights - 1) * logs).sum(), errors
