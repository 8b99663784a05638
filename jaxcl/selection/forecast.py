"""The error to expect on new rows, from a rule's outcomes on held-out folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from jaxcl._core.arrays import divide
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
        measured: Whether it was measured on real rows, or else modelled from the statistics.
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

    weight = np.ones(len(judged)) if outcomes.weight is None else outcomes.weight.astype(float)
    weight = weight[judged] / weight.sum()
    label, predicted = outcomes.label[judged].astype(int), outcomes.predicted[judged]
    wrong, share = label != predicted, min(float(weight.sum()), 1.0)

    def errors_by(codes: np.ndarray, count: int, otherwise: float) -> np.ndarray:
        mistakes, totals = (np.bincount(codes[judged], weight * x, count) for x in (wrong, 1))
        return np.where(totals > 0, divide(mistakes, totals), otherwise)

    by_fold = errors_by(outcomes.fold, 0, np.nan)
    error, rows = float(np.average(wrong, weights=weight)), max(round(share * outcomes.rows), 1)
    figures = [error, *interval(error, rows, by_fold[by_fold >= 0], outcomes.allowance)]
    # Rows that cannot be judged count as half wrong, with an interval from 0 to 1.
    error, low, high = (share * np.array(figures) + (1 - share) * np.array([0.5, 0, 1])).tolist()
    per_task = dict(zip(tasks, errors_by(outcomes.task, len(tasks), error).tolist(), strict=True))
    table = np.bincount(label * classes + predicted, weight, classes**2).reshape(classes, classes)
    totals = table.sum(1, keepdims=True)
    confusion = np.where(totals > 0, divide(table, totals), 1 / classes)
    return Forecast(error, low, high, per_task, confusion, rows, outcomes.measured)


def median_task(task: np.ndarray, rows: np.ndarray) -> int:
    """Return the median row's task, with tasks sorted by size, given each part's task and rows."""
    sizes = np.bincount(task, rows)
    order = sizes.argsort(kind="stable")
    return int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])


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
