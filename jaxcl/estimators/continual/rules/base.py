"""What every rule offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators.continual.judging.stand_ins import StandIns
from jaxcl.estimators.continual.judging.trial import Verdict
from jaxcl.estimators.continual.storage.view import View

# Scores (rows, classes) of rows in a view's units, for a task's number or for an unknown task.
Scorer = Callable[[np.ndarray, int | None], np.ndarray]

MOST_TASKS_JUDGED = 32


class Rule(ABC):
    """A way to classify, built lazily from one view."""

    def __init__(self, view: View, all_classes: bool) -> None:
        self.view, self.all_classes = view, all_classes

    @property
    @abstractmethod
    def scorer(self) -> Scorer:
        """The classifier that all folds give."""

    @abstractmethod
    def verdict(self, task: int | None) -> Verdict | None:
        """How this task's rule fares on all tasks' held-out folds; None with too few rows."""

    @abstractmethod
    def describe(self) -> str:
        """The rule and its settings, in words."""

    def temperature(self, task: int | None) -> float:
        """What to divide scores by so that their softmax is calibrated."""
        verdict = self.verdict(task)
        return verdict.temperature if verdict else 1.0

    def allowed(self, task: int | None) -> np.ndarray:
        """Which classes a prediction may name."""
        if task is None or self.all_classes:
            return np.bincount(self.view.label, minlength=len(self.view.classes)) > 0
        return self.view.task_counts(task) > 0

    def of_some_tasks(self, stand_ins: StandIns) -> StandIns:
        """The stand-ins of evenly spaced tasks, since each task needs its own classifier."""
        task = self.view.task[stand_ins.part]
        tasks = np.unique(task)
        return stand_ins.where(np.isin(task, tasks[:: -(-len(tasks) // MOST_TASKS_JUDGED)]))

    def score_by_task(self, scorer: Scorer, stand_ins: StandIns) -> np.ndarray:
        """Stand-ins' scores, each told its task."""
        scores = np.empty((len(stand_ins.X), len(self.view.classes)), np.float32)
        for task, rows in rows_by_code(self.view.task[stand_ins.part]):
            scores[rows] = scorer(stand_ins.X[rows], task)
        return scores
