"""Measure how well each task is remembered while later ones are learned."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from jaxcl._core.checks import require
from jaxcl._core.containers import container


@container
class Task:
    """One task's rows, for `accuracy_matrix`.

    Args:
        X: The training rows (rows, features), in any form that the model takes.
        y: Their labels (rows,).
        X_test: The test rows.
        y_test: Their labels.
    """

    X: Any
    y: Any
    X_test: Any
    y_test: Any


class Accuracies:
    """Every task's accuracy at every stage, with the usual measures of continual learning.

    *Stage* t is the moment just after task t has been learned.

    Args:
        rows: For each stage t, the accuracies of tasks 0 to t. Any further values are ignored.

    Attributes:
        matrix: (stages, tasks). `matrix[t, k]` is task k's accuracy at stage t, or NaN for k > t.

    Example:
        The first task falls from 90% to 60% when the second is learned:

        >>> result = Accuracies([[0.9], [0.6, 0.8]])
        >>> round(result.final, 2), round(result.forgetting, 2)
        (0.7, 0.3)
    """

    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        require(len(rows), "an accuracy matrix must have a row")
        self.matrix = np.full((len(rows), len(rows)), np.nan)
        for stage, row in enumerate(rows):
            require(len(row) > stage, "row t of an accuracy matrix must hold tasks 0 to t")
            self.matrix[stage, : stage + 1] = row[: stage + 1]

    @property
    def by_stage(self) -> np.ndarray:
        """At each stage (stages,), the mean accuracy of the tasks learned so far."""
        return np.nanmean(self.matrix, axis=1)

    @property
    def mean(self) -> float:
        """The mean of `by_stage`, which papers call the average accuracy."""
        return float(self.by_stage.mean())

    @property
    def final(self) -> float:
        """The mean accuracy of all tasks at the last stage."""
        return float(self.by_stage[-1])

    @property
    def forgetting_by_stage(self) -> np.ndarray:
        """At each stage but the first, the mean fall of the earlier tasks from their best."""
        best_before = np.fmax.accumulate(self.matrix)[:-1]
        return np.nanmean(best_before - self.matrix[1:], axis=1)

    @property
    def forgetting(self) -> float:
        """The last value of `forgetting_by_stage`, or 0 if there is only one task."""
        return float(self.forgetting_by_stage[-1:].sum())

    @property
    def backward_transfer(self) -> float:
        """The mean gain of all tasks but the last, from when each was learned to the end."""
        gains = (self.matrix[-1] - self.matrix.diagonal())[:-1]
        return float(gains.mean()) if len(gains) else 0.0


def accuracy_matrix(
    model: Any,
    tasks: Sequence[Task],
    *,
    known_task: bool = False,
    progress: Callable[[], object] | None = None,
) -> Accuracies:
    """Teach a classifier some tasks in turn, and after each one test all that it has learned.

    Args:
        model: A `ContinualClassifier`. A fresh copy with its options is taught.
        tasks: The tasks, in order. Each one's position is its id.
        known_task: Whether the model is told a test row's task. The default is false.
        progress: A function of no arguments, which is called after each task.

    Returns:
        The `Accuracies`.

    Example:
        Each of two tasks brings two new classes:

        >>> from jaxcl import ContinualClassifier
        >>> y = np.arange(80) % 4
        >>> X = 10 * np.eye(4)[y] + np.random.default_rng(0).normal(size=(80, 4))
        >>> tasks = [Task(X[own], y[own], X[own], y[own]) for own in (y < 2, y >= 2)]
        >>> accuracy_matrix(ContinualClassifier("discriminant"), tasks).by_stage.tolist()
        [1.0, 1.0]
    """
    model, rows = clone(model), []

    def score(number: int) -> float:
        task = tasks[number]
        return model.score(task.X_test, task.y_test, task=number if known_task else None)

    for stage, task in enumerate(tasks):
        model.partial_fit(task.X, task.y, task=stage)
        rows.append([score(number) for number in range(stage + 1)])
        if progress:
            progress()
    return Accuracies(rows)
