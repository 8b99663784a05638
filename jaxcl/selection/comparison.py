"""Compares two rules on the same held-out rows: each task's errors, and whether a gain is real.

Folds are dealt by a hash, so where a person's neighbouring rows are alike, a held-out row has twins
among those learned, and later rows differ from both. Statistics cannot show that. So a task's error
is taken to be as uncertain as if each cell's n rows were sqrt(n) *runs* of alike rows. That is the
usual choice for a series whose dependence is unknown: see Flegal and Jones, "Batch Means and
Spectral Variance Estimators in Markov Chain Monte Carlo", 2010.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy

from jaxcl._core.arrays import divide
from jaxcl._core.containers import container
from jaxcl.rules.fitted import ABSENT
from jaxcl.selection import calibration
from jaxcl.selection.choice import Choice
from jaxcl.selection.forecast import interval
from jaxcl.selection.trial import Trial, answers

FUTURES = 2000  # that a gain is simulated in


@container
class Measurement:
    """How a rule did on held-out rows. A task that cannot be judged has NaN for its figures."""

    task: np.ndarray  # (rows,)
    fold: np.ndarray  # (rows,)
    weight: np.ndarray  # (rows,)
    wrong: np.ndarray  # (rows,) the share of mistakes: among classes, or among pairs of them
    loss: np.ndarray  # (rows,) in [0, 1]: a mistake, plus the Brier score, which is steadier
    rows: np.ndarray  # (tasks,) the number of real rows behind these
    runs: np.ndarray  # (tasks,) how many independent rows they are taken to be worth
    excess: np.ndarray  # (tasks,) how much more real rows are forecast to err than surrogates do
    allowance: np.ndarray  # (tasks,) how far off that forecast may be

    @staticmethod
    def of(trials: Sequence[tuple[Trial, Choice, np.ndarray]], pairs: str | None) -> "Measurement":
        """Gather trials of the same rows, each with its choice and a mask of the tasks it serves.

        To count errors over pairs of classes, give their priors as `pairs`.
        """
        first = trials[0][0]
        moments, part, label = first.folds.natural, first.part, first.label
        task, weight = moments.task[part], first.weight * first.can_judge(part)
        scores, forecasts = np.empty((len(part), moments.classes)), np.zeros((2, moments.tasks))
        for trial, choice, served in trials:
            scores[served[task]] = trial.scores[choice.settings][served[task]]
            forecasts[:, served] = 0 if pairs else trial.task_errors(choice)[:, served]

        truth, wrong = label[:, None] == np.arange(moments.classes), answers(scores, label) != label
        temperature, _ = calibration.judge(scores, label, moments.counts.sum(), None, first.weight)
        chances = scipy.special.softmax(np.maximum(scores, ABSENT) / temperature, axis=1)
        loss = (wrong + ((chances - truth) ** 2).sum(1)) / 3
        if pairs:  # A row is then as wrong as the share of other classes that outscore its own.
            rivals, own = np.isfinite(scores) & ~truth, scores[truth, None]
            lost = rivals * ((scores > own) + (scores == own) / 2)
            wrong, cell = divide(lost.sum(1), rivals.sum(1)), moments.cell[part]
            weight = divide(weight, np.bincount(cell, weight)[cell]) if pairs == "equal" else weight

        counts, owner = np.bincount(moments.cell, moments.counts), moments.codes // moments.classes
        rows, runs = np.bincount(owner, counts), np.bincount(owner, np.sqrt(counts))
        order = part.argsort(kind="stable")  # However the turns went, rows then match in pairs.
        by_row = (each[order] for each in (task, first.folds.fold[part], weight, 1.0 * wrong, loss))
        found = Measurement(*(*by_row, rows, runs, *forecasts))
        return found if pairs else replace(found, excess=forecasts[0] - found.mean(found.wrong))

    def mean(self, values: np.ndarray, rows: np.ndarray | bool = True) -> np.ndarray:
        """Return each task's mean of some rows' values, or NaN if it has none of those rows."""
        weight, tasks = self.weight * rows, len(self.rows)
        sums, totals = (np.bincount(self.task, weight * each, tasks) for each in (values, 1))
        return sums / np.where(totals > 0, totals, np.nan)

    def errors(self, rows: np.ndarray | bool = True) -> np.ndarray:
        """Return each task's error, on some of the rows if it has any of those."""
        some, every = self.mean(self.wrong, rows), self.mean(self.wrong)
        return (np.where(np.isnan(some), every, some) + self.excess).clip(0, 1)

    def intervals(self) -> np.ndarray:
        """Return each task's error, and the two ends of its 90% interval: (tasks, 3)."""
        figures = zip(self.errors(), self.runs, self.allowance, strict=True)
        ends = [interval(x, n, np.zeros(0), more) if x >= 0 else (x, x) for x, n, more in figures]
        return np.c_[self.errors(), ends]

    def overshoots(self, earlier: "Measurement") -> bool:
        """Tell whether the task that was the worst is now two standard errors below the worst."""
        errors, task = self.errors(), np.nanargmax(earlier.errors())
        worst = np.nanmax(errors)
        return bool(worst - errors[task] > 2 * (worst / self.rows[task]) ** 0.5)

    def beside(self, other: "Measurement") -> "Measurement":
        """Take the smaller of two excesses, so that errors differ only as the rows showed.

        A mixture's excess grows with its gain over a linear rule: too much, if tasks conflict.
        """
        allowance = np.minimum(self.allowance, other.allowance)
        return replace(self, excess=np.minimum(self.excess, other.excess), allowance=allowance)


def is_better(after: Measurement, before: Measurement, goal: Callable, grouped: bool) -> bool:
    """Tell whether the `goal`, a mean or a maximum over n tasks, falls by more than the noise.

    The loss must fall by sqrt(2 log n) standard deviations, which is about what the luckiest of n
    tasks gets by chance. And if tasks' levels are only as sure as their runs make them, the error
    itself must still fall, in all but one case in 2(n - 1).
    """
    judged, random = ~np.isnan(before.errors() + after.errors()), np.random.default_rng(0)
    # The rows differ only if just one of the two is the kernel rule, which has its own surrogates.
    paired, tasks = np.array_equal(before.task, after.task), max(judged.sum(), 2)

    def gains(old: np.ndarray, new: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Draw the goal's fall. Tasks' levels are drawn too, since another may be the worst."""
        was, now = before.mean(old), after.mean(new)
        both = before.mean(old * new) if paired else was * now
        squares = before.mean(old**2) - 2 * both + after.mean(new**2)
        variance = np.maximum(squares - (now - was) ** 2, 0) / before.rows
        if grouped and paired:  # Groups vary more than rows do, and the folds show it.
            folds = [before.mean(new - old, before.fold == each) for each in np.unique(before.fold)]
            by_fold = np.ma.masked_invalid(folds)
            variance = np.maximum(variance, (by_fold.var(0, ddof=1) / by_fold.count(0)).filled(0))
        mistakes, shape = (counts * (was + now) / 2)[judged], (FUTURES, judged.sum())
        level = random.beta(mistakes + 0.5, counts[judged] - mistakes + 0.5, shape)
        change = random.normal((now - was)[judged], np.sqrt(variance[judged]), shape)
        return goal(level - change / 2, 1) - goal(level + change / 2, 1)

    in_loss = gains(before.loss, after.loss, before.rows)
    loss_falls = in_loss.mean() > in_loss.std() * np.sqrt(2 * np.log(tasks))
    error_falls = goal(after.errors()[judged]) < goal(before.errors()[judged])
    chance_of_no_gain = (gains(before.wrong, after.wrong, before.runs) <= 0).mean()
    return bool(loss_falls and error_falls and chance_of_no_gain < 0.5 / (tasks - 1))
