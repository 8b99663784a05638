"""Measure how well a model learns.

`accuracy_matrix` shows how well a classifier remembers old tasks as it learns new ones.
`predict_then_learn` gives the error that each user of an ensemble would have met. `baselines` has
simple methods to compare with, and `simulations` draws the papers' synthetic data.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from sklearn.base import clone

from jaxcl._core.checks import check_count, require
from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._core.containers import container
from jaxcl._host import ids
from jaxcl.evaluation import baselines as baselines
from jaxcl.evaluation import simulations as simulations
from jaxcl.runners import mistakes_of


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


def mistakes(scores: ArrayLike, y: ArrayLike | None = None) -> np.ndarray:
    """Mark each wrong prediction with 1, and each right one with 0.

    A tie counts as a random guess among the tied classes, so it gets a number in between.

    Args:
        scores: Without `y`, scores of any shape that are positive where a prediction is right, as
            `ist.simulate` gives them. With `y`, a score for each class (..., classes).
        y: The true classes' numbers (...).

    Returns:
        A float32 array with one number for each prediction.

    Example:
        >>> mistakes([0.4, 0.0, -0.2]).tolist()
        [0.0, 0.5, 1.0]
        >>> mistakes([[3, 1, 0], [3, 1, 0]], y=[0, 2]).tolist()
        [0.0, 1.0]
    """
    return np.asarray(mistakes_of(scores, y))


@container
class OnlineErrors:
    """The result of `predict_then_learn`.

    Attributes:
        rows: A data frame with a line for each row. Its columns are the `user`, the `step` (how
            many of that user's rows came earlier), and whether the prediction was `wrong`.
    """

    rows: pd.DataFrame

    @property
    def error(self) -> float:
        """The share of all rows that were predicted wrongly."""
        return float(self.rows["wrong"].mean())

    @property
    def per_user(self) -> pd.Series:
        """Each user's error, as a series that is indexed by user."""
        return self.rows.groupby("user", dropna=False)["wrong"].mean()

    @property
    def by_step(self) -> np.ndarray:
        """The error on the users' first rows, on their second rows, and so on."""
        return self.rows.groupby("step")["wrong"].mean().to_numpy()


def predict_then_learn(
    model: Any, votes: Any, y: Any, user: Any = None, *, delay: int = 0
) -> OnlineErrors:
    """Run a copy of a `PersonalizedEnsemble`, predicting each row before learning it.

    Args:
        model: The ensemble, fitted or not. It is left unchanged. An ensemble that has learned
            nothing cannot predict, so its first rows count as wrong.
        votes: The experts' votes (rows, experts), in any form that `partial_fit` takes.
        y: The true labels (rows,).
        user: One user's id, or one for each row. By default the rows have no user.
        delay: Each label arrives after this many more of the same user's rows have been predicted.
            The default is 0.

    Returns:
        The `OnlineErrors`.
    """
    check_count("delay", delay, least=0)
    model = copy.deepcopy(model)
    votes = votes if isinstance(votes, pd.DataFrame | np.ndarray) else np.array(votes, object)
    labels, label = ids.encode_labels(y, len(votes), model)
    names, codes = ids.encode(user, "user", len(votes))
    y, users, step = ids.as_array(labels)[label], ids.as_array(names)[codes], ranks(codes)
    # A round has the next row of every user, so that one call serves them all.
    rounds = [rows for _, rows in rows_by_code(step)]

    def who(rows: np.ndarray) -> Any:
        return None if user is None else users[rows]

    wrong = np.ones(len(y), bool)
    for number, rows in enumerate(rounds):
        if model.__sklearn_is_fitted__():
            wrong[rows] = model.predict(votes.take(rows, axis=0), user=who(rows)) != y[rows]
        if number >= delay:
            due = rounds[number - delay]
            model.partial_fit(votes.take(due, axis=0), y[due], classes=labels, user=who(due))
    return OnlineErrors(pd.DataFrame({"user": users, "step": step, "wrong": wrong}))
