"""Experts' votes: labels, or probabilities over classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.ensemble.contrasts import are_shares
from jaxcl.tables.frames import Frame
from jaxcl.tables.schema import Schema


@dataclass(frozen=True)
class Votes:
    """Votes for some `labels`: positions (rows, experts) with -1 for none, or shares of each."""

    labels: list[Id]
    values: np.ndarray
    columns: Schema

    def among(self, rows: np.ndarray, position: Mapping[Id, int]) -> np.ndarray:
        """Some rows' votes for classes at these positions. Other labels are abstentions."""
        numbers = np.array([*(position.get(label, -1) for label in self.labels), -1])
        if self.values.ndim == 2:
            return numbers[self.values[rows]]
        return self.values[rows] @ (numbers[:-1, None] == np.arange(len(position)))

    def named_in(self, row: int) -> list[Id]:
        """The labels that one row's votes mention."""
        if self.values.ndim == 3:
            return self.labels
        return [self.labels[code] for code in set(self.values[row].tolist()) if code >= 0]


def read_votes(votes: Any, vote_classes: Any, known: Schema | None) -> Votes:
    """Check votes, and put the experts in the known order."""
    frame = Frame.of(votes)
    order = known.among(frame) if known else slice(None)
    if frame:
        array = frame.labels()[:, order]
    else:
        array = np.asarray(votes, object if isinstance(votes, list | tuple) else None)
    if array.ndim not in (2, 3) or array.shape[1] == 0:
        raise ValueError(
            f"votes must have shape (rows, experts) or (rows, experts, classes), not {array.shape}"
        )
    columns = known or Schema.of(frame, array.shape[1])
    if array.shape[1] != columns.count:
        raise ValueError(f"votes has {array.shape[1]} experts, but the model has {columns.count}")
    if array.ndim == 3:
        return _probabilities(array, vote_classes, columns)

    try:
        codes, distinct = ids.factorize(array.ravel())
    except TypeError:
        raise ValueError("votes must hold one label for each row and expert, not lists") from None
    labels = []
    for code, label in enumerate(distinct):
        if isinstance(
            label, float | np.floating
        ):  # A missing vote turns whole numbers into floats.
            if not label.is_integer():
                row, expert = divmod(int(np.argmax(codes == code)), columns.count)
                raise ValueError(
                    f"votes holds {label} in row {row}, column {columns.describe(expert)}, "
                    "which is no label. "
                    "Give probabilities the shape (rows, experts, classes), with vote_classes."
                )
            label = int(label)
        labels.append(ids.plain(label, "votes"))
    return Votes(labels, codes.reshape(array.shape), columns)


def _probabilities(array: np.ndarray, vote_classes: Any, columns: Schema) -> Votes:
    if vote_classes is None:
        raise ValueError(
            "votes that are probabilities need vote_classes, the labels of their last axis"
        )
    labels, _ = ids.encode(vote_classes, "vote_classes", len(vote_classes))
    if len(labels) != len(vote_classes) or len(labels) != array.shape[2]:
        raise ValueError(
            f"vote_classes must hold {array.shape[2]} different labels, "
            f"not {ids.listing(vote_classes)}"
        )
    shares = array.astype(np.float32)
    shares[np.isnan(shares).all(2)] = 0  # an abstention
    totals = shares.sum(2)
    if (bad := ~are_shares(shares)).any():
        row, expert = np.argwhere(bad)[0]
        raise ValueError(
            f"votes holds {array[row, expert].tolist()} in row {row}, "
            f"column {columns.describe(expert)}. "
            "Probabilities must be >= 0 and sum to at most 1, or all be NaN for a missing vote."
        )
    return Votes(labels, shares / np.maximum(totals, 1)[..., None], columns)


def votes_of(
    experts: Mapping[str, Any] | Sequence[Any], X: Any, *, vote_classes: Any = None
) -> Any:
    """The votes of fitted scikit-learn classifiers on some rows, for `PersonalizedEnsemble`.

    Args:
        experts: The classifiers; as a mapping, their names become column names.
        X: The rows, as the classifiers take them.
        vote_classes: Ask for probabilities (rows, experts, classes) over these labels. An expert
            without `predict_proba` gives all to its prediction.

    Returns:
        Labels (rows, experts), in a data frame if the experts have names; or those probabilities.
    """
    named = dict(experts) if isinstance(experts, Mapping) else dict(enumerate(experts))
    if not named:
        raise ValueError("experts is empty")
    if vote_classes is None:
        table = pd.DataFrame({name: expert.predict(X) for name, expert in named.items()})
        return table if isinstance(experts, Mapping) else table.to_numpy()

    position = {label: index for index, label in enumerate(vote_classes)}
    columns = []
    for name, expert in named.items():
        own = np.asarray(expert.classes_)
        ids.check_known(f"class of expert {name!r}:", own.tolist(), position)
        if hasattr(expert, "predict_proba"):
            given = expert.predict_proba(X)
        else:
            given = expert.predict(X)[:, None] == own
        columns.append(np.zeros((len(given), len(position)), np.float32))
        columns[-1][:, [position[label] for label in own]] = given
    return np.stack(columns, 1)
