"""Measure the error that users would have met, by predicting each row before it is learned."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count
from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._core.containers import container
from jaxcl._host import ids
from jaxcl.runners import mistakes_of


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
