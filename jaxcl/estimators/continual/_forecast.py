"""The error to expect on new rows, from held-out folds' stand-ins."""

from dataclasses import dataclass

import numpy as np
import scipy.stats

from jaxcl.estimators._ids import Id
from jaxcl.estimators.continual._rule import Rule
from jaxcl.estimators.continual._trial import TAILS

OUTSIDE = 0.05  # on each side of a 90% interval
# The interval allows for margins from Gaussian ones to ones this much wider.
HEAVIEST_TAILS = 1.2


@dataclass(frozen=True)
class Forecast:
    """The error to expect on new rows like those learned. All figures are fractions."""

    error: float
    low: float  # `low` to `high` is a 90% interval
    high: float
    per_task: dict[Id, float]  # a task with no held-out stand-in has the overall error
    confusion: np.ndarray  # (classes, classes): of each true class, the share given each label
    rows: int  # the held-out rows behind it; 0 if there are too few to tell

    def __str__(self) -> str:
        if self.rows == 0:
            return "cannot tell: too few rows"
        return f"{self.error:.1%} error (90% interval {self.low:.1%} to {self.high:.1%})"


def forecast(rule: Rule, known_task: bool) -> Forecast:
    """Summarise a rule's simulated outcomes on held-out folds."""
    view, classes, verdict = rule.view, len(rule.view.classes), rule.verdict(known_task)
    if verdict is None:
        return Forecast(
            0.5,
            0.0,
            1.0,
            dict.fromkeys(view.tasks, 0.5),
            np.full((classes, classes), 1 / classes),
            0,
        )

    label, task, fold = (each[verdict.part] for each in (view.label, view.task, view.fold))
    predicted, rows = verdict.predicted, verdict.rows
    wrong = label != predicted
    error = float(wrong.mean())
    by_task = _shares(
        np.bincount(task, wrong, len(view.tasks)),
        np.bincount(task, minlength=len(view.tasks)),
        error,
    )
    table = np.bincount(label * classes + predicted, minlength=classes**2).reshape(classes, classes)
    confusion = _shares(table, table.sum(1, keepdims=True), 1 / classes)
    by_fold = np.array([wrong[fold == each].mean() for each in np.unique(fold)])
    per_task = dict(zip(view.tasks, by_task.tolist(), strict=True))
    return Forecast(error, *_interval(error, rows, by_fold, classes), per_task, confusion, rows)


def _shares(parts: np.ndarray, totals: np.ndarray, otherwise: float) -> np.ndarray:
    return np.where(totals > 0, parts / np.maximum(totals, 1), otherwise)


def _interval(error: float, rows: int, by_fold: np.ndarray, classes: int) -> tuple[float, float]:
    """Clopper and Pearson's interval, joined with the doubt about the rows' tails."""
    if len(by_fold) > 1 and by_fold.var() > 0:
        # Folds that disagree more than independent rows would, as groups do, count as fewer rows.
        rows = max(
            min(rows, int(error * (1 - error) * len(by_fold) / by_fold.var(ddof=1))), len(by_fold)
        )
    wrong = error * rows
    low = scipy.stats.beta.ppf(OUTSIDE, wrong, rows - wrong + 1) if error > 0 else 0.0
    high = scipy.stats.beta.ppf(1 - OUTSIDE, wrong + 1, rows - wrong) if error < 1 else 1.0
    # Among many classes a row has about two close rivals, each with a tail of its own.
    rivals, capped = min(max(classes - 1, 1), 2), np.clip(error, 1e-6, 0.5)
    score = scipy.stats.norm.isf(capped / rivals) * TAILS
    below, above = np.abs(
        rivals * scipy.stats.norm.sf(score / np.array([1, HEAVIEST_TAILS])) - capped
    )
    # Gaussian rows are a case that must be covered, and not a far tail: so that side is a sum.
    return max(float(low - below), 0.0), min(error + float(np.hypot(high - error, above)), 1.0)
