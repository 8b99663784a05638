"""Predict each row, then learn it: the error that each user would have met."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count
from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._host import ids
from jaxcl.runners._users import mistakes_of


def mistakes(scores: ArrayLike, y: ArrayLike | None = None) -> np.ndarray:
    """1 for each wrong row and 0 for each right one. A tie counts as a guess among the tied.

    Args:
        scores: As `ist.simulate` gives them or, with `y`, one for each class on the last axis.
        y: The true classes' numbers.
    """
    return np.asarray(mistakes_of(scores, y))


@dataclass(frozen=True)
class OnlineErrors:
    """`rows` has each row's `user`, its `step` for that user, and whether it was `wrong`."""

    rows: pd.DataFrame

    @property
    def error(self) -> float:
        """Over all rows."""
        return float(self.rows["wrong"].mean())

    @property
    def per_user(self) -> pd.Series:
        """Each user's error."""
        return self.rows.groupby("user", dropna=False)["wrong"].mean()

    @property
    def by_step(self) -> np.ndarray:
        """The error at users' first rows, second rows and so on, over those who got there."""
        return self.rows.groupby("step")["wrong"].mean().to_numpy()


def predict_then_learn(
    model: Any, votes: Any, y: Any, user: Any = None, *, delay: int = 0
) -> OnlineErrors:
    """Run a copy of a `PersonalizedEnsemble` through some users' rows.

    Args:
        model: Fitted or not; it is left unchanged. While it knows nothing, it is always wrong.
        votes: As for `partial_fit`.
        y: The true labels.
        user: One id, or one for each row.
        delay: A label arrives after this many more of the same user's rows have been predicted.
    """
    check_count("delay", delay, least=0)
    model = copy.deepcopy(model)
    votes = votes if isinstance(votes, pd.DataFrame | np.ndarray) else np.array(votes, object)
    labels, label = ids.encode_labels(y, len(votes), model)
    names, codes = ids.encode(user, "user", len(votes))
    y, users, step = ids.as_array(labels)[label], ids.as_array(names)[codes], ranks(codes)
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
