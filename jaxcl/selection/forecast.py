"""The error to expect on new rows, from a rule's outcomes on held-out folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from jaxcl._core.containers import container
from jaxcl.selection.choice import Outcomes

OUTSIDE = 0.05  # on each side of a 90% interval


@container
class Forecast:
    """The error to expect on new rows like those learned. All figures are fractions.

    Attributes:
        error: The expected share of mistakes.
        low: The lower end of a 90% interval.
        high: Its upper end.
        per_task: Each task's error, by its id. A task that was not judged has the overall error.
        confusion: For each true class, the share that is given each label (classes, classes).
        rows: The number of held-out rows behind the figures; 0 if there are too few to tell.
        measured: Whether it was measured on kept rows, or else modelled from the statistics.
    """

    error: float
    low: float
    high: float
    per_task: dict[Any, float]
    confusion: np.ndarray
    rows: int
    measured: bool = False

    def __str__(self) -> str:
        if self.rows == 0:
            return "cannot tell: too few rows"
        how = "measured" if self.measured else "modelled"
        return f"{self.error:.1%} error (90% interval {self.low:.1%} to {self.high:.1%}, {how})"


def forecast(outcomes: Outcomes | None, tasks: Sequence[Any], classes: int) -> Forecast:
    """Summarise outcomes. `per_task` has these `tasks` as its keys, in order of their numbers."""
    if outcomes is None or not (judged := outcomes.fold >= 0).any():
        guesses = np.full((classes, classes), 1 / classes)
        return Forecast(0.5, 0.0, 1.0, dict.fromkeys(tasks, 0.5), guesses, 0)

    label, predicted = outcomes.label[judged].astype(int), outcomes.predicted[judged]
    task, weight = outcomes.task[judged], _weights(outcomes)[judged]
    error, low, high = summary(outcomes)
    totals, mistakes = (np.bincount(task, weight * x, len(tasks)) for x in (1, label != predicted))
    per_task = dict(zip(tasks, _shares(mistakes, totals, error).tolist(), strict=True))
    table = np.bincount(label * classes + predicted, weight, classes**2).reshape(classes, classes)
    confusion = _shares(table, table.sum(1, keepdims=True), 1 / classes)
    rows = max(round(weight.sum() * outcomes.rows), 1)
    return Forecast(error, low, high, per_task, confusion, rows, outcomes.measured)


def median_task(task: np.ndarray, rows: np.ndarray) -> int:
    """Return the median row's task, with tasks sorted by size, given each part's task and rows."""
    sizes = np.bincount(task, rows)
    order = sizes.argsort(kind="stable")
    return int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])


def summary(outcomes: Outcomes) -> tuple[float, float, float]:
    """Return the error and its interval. Rows that cannot be judged count as 0.5, from 0 to 1."""
    judged = outcomes.fold >= 0
    if not judged.any():
        return 0.5, 0.0, 1.0
    wrong = (outcomes.label != outcomes.predicted)[judged]
    fold, weight = outcomes.fold[judged], _weights(outcomes)[judged]
    share, totals = min(float(weight.sum()), 1.0), np.bincount(fold, weight)
    by_fold = np.bincount(fold, weight * wrong)[totals > 0] / totals[totals > 0]
    error, rows = float(np.average(wrong, weights=weight)), max(round(share * outcomes.rows), 1)
    figures = np.array([error, *interval(error, rows, by_fold, outcomes.allowance)])
    error, low, high = (share * figures + (1 - share) * np.array([0.5, 0, 1])).tolist()
    return error, low, high


def _weights(outcomes: Outcomes) -> np.ndarray:
    weight = np.ones(len(outcomes.label)) if outcomes.weight is None else outcomes.weight
    return weight.astype(float) / weight.sum(dtype=float)


def _shares(parts: np.ndarray, totals: np.ndarray, otherwise: float) -> np.ndarray:
    return np.where(totals > 0, parts / np.where(totals > 0, totals, 1), otherwise)


def interval(error: float, rows: int, by_fold: np.ndarray, allowance: float) -> tuple[float, float]:
    """Return Clopper and Pearson's 90% interval for an error on so many rows, made wider.

    Args:
        error: The share of mistakes.
        rows: The number of rows that were judged.
        by_fold: Each fold's error, if there are folds.
        allowance: A further uncertainty, which is added in quadrature.
    """
    if len(by_fold) > 1 and by_fold.var() > 0:
        # Folds that disagree more than independent rows would, as groups do, count as fewer rows.
        as_if = int(error * (1 - error) * len(by_fold) / by_fold.var(ddof=1))
        rows = max(min(rows, as_if), len(by_fold))
    wrong = error * rows
    low = scipy.special.betaincinv(wrong, rows - wrong + 1, OUTSIDE) if error > 0 else 0.0
    high = scipy.special.betaincinv(wrong + 1, rows - wrong, 1 - OUTSIDE) if error < 1 else 1.0
    below, above = np.hypot([error - low, high - error], allowance).tolist()
    return max(error - below, 0.0), min(error + above, 1.0)
