"""A stream of tasks: how well each is remembered as the later ones are learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone


@dataclass(frozen=True)
class Task:
    """One task's training and test rows."""

    X: Any
    y: Any
    X_test: Any
    y_test: Any


class Accuracies:
    """An accuracy matrix: `matrix[t, k]` is task k's after learning task t, and NaN for k > t.

    >>> round(Accuracies([[0.9], [0.6, 0.8]]).forgetting, 2)
    0.3
    """

    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        if len(rows) == 0 or any(len(row) <= stage for stage, row in enumerate(rows)):
            raise ValueError(
                "row t of an accuracy matrix must hold tasks 0 to t, and there must be a row"
            )
        self.matrix = np.full((len(rows), len(rows)), np.nan)
        for stage, row in enumerate(rows):
            self.matrix[stage, : stage + 1] = row[: stage + 1]

    @property
    def by_stage(self) -> np.ndarray:
        """After each task, the mean over the tasks so far."""
        return np.nanmean(self.matrix, axis=1)

    @property
    def mean(self) -> float:
        """The mean of `by_stage`."""
        return float(self.by_stage.mean())

    @property
    def final(self) -> float:
        """The last of `by_stage`."""
        return float(self.by_stage[-1])

    @property
    def forgetting_by_stage(self) -> np.ndarray:
        """From the second task on: the mean fall of each earlier task from its best."""
        stages = range(1, len(self.matrix))
        return np.array(
            [(np.nanmax(self.matrix[:t, :t], 0) - self.matrix[t, :t]).mean() for t in stages]
        )

    @property
    def forgetting(self) -> float:
        """The last of `forgetting_by_stage`; 0 for one task."""
        return float(self.forgetting_by_stage[-1:].sum())

    @property
    def backward_transfer(self) -> float:
        """The mean gain of each earlier task, from when it was learned to the end."""
        gains = (self.matrix[-1] - self.matrix.diagonal())[:-1]
        return float(gains.mean()) if len(gains) else 0.0


def accuracy_matrix(
    model: Any,
    tasks: Sequence[Task],
    *,
    known_task: bool = False,
    progress: Callable[[], object] | None = None,
) -> Accuracies:
    """Teach a fresh copy of a `ContinualClassifier` each task in turn, testing all so far.

    Args:
        model: Only its options are used.
        tasks: Their ids are their positions.
        known_task: Whether `predict` is told the task.
        progress: Called after each task.
    """
    model, rows = clone(model), []
    for stage, task in enumerate(tasks):
        model.partial_fit(task.X, task.y, task=stage)
        seen = enumerate(tasks[: stage + 1])
        rows.append(
            [model.score(old.X_test, old.y_test, task=k if known_task else None) for k, old in seen]
        )
        if progress:
            progress()
    return Accuracies(rows)
