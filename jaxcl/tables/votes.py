"""Read the votes of an ensemble's experts, which are labels or else probabilities of classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import positions
from jaxcl._core.containers import container
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.ensemble.contrasts import are_shares, capped
from jaxcl.tables.frames import Frame
from jaxcl.tables.schema import Schema


@container
class ExpertVotes:
    """A batch of votes, checked.

    Attributes:
        labels: The distinct labels that the votes name.
        values: Positions among `labels` (rows, experts), with -1 for an abstention; or the
            probabilities (rows, experts, labels).
        columns: The experts.
    """

    labels: list[Id]
    values: np.ndarray
    columns: Schema

    def numbered(self, rows: np.ndarray, position: Mapping[Id, int]) -> np.ndarray:
        """Return some rows' `values` for classes at these positions. Other labels abstain."""
        numbers = np.array([*(position.get(label, -1) for label in self.labels), -1])
        if self.values.ndim == 2:
            return numbers[self.values[rows]]
        return self.values[rows] @ (numbers[:-1, None] == np.arange(len(position)))

    def named_in(self, row: int) -> list[Id]:
        """Return the labels that one row's votes name."""
        if self.values.ndim == 3:
            return self.labels
        return [self.labels[code] for code in set(self.values[row].tolist()) if code >= 0]


def read_votes(votes: Any, vote_classes: Any, known: Schema | None) -> ExpertVotes:
    """Check a batch of votes, and put its experts in the order of the `known` ones, if any."""
    frame = None if type(votes) in (np.ndarray, list) else Frame.of(votes)
    if frame:
        array = frame.labels()[:, known.among(frame) if known else slice(None)]
    else:  # A list stays objects, or NumPy would turn 7 beside "7" into text.
        array = np.asarray(votes, object if isinstance(votes, list | tuple) else None)
    if array.ndim not in (2, 3) or array.shape[1] == 0:
        raise ValueError(
            f"votes must have shape (rows, experts) or (rows, experts, classes), not {array.shape}"
        )
    columns = known or Schema.of(frame, array.shape[1])
    if array.shape[1] != columns.count:
        raise ValueError(f"votes has {array.shape[1]} experts, but the model has {columns.count}")
    is_hard = array.ndim == 2
    return _labels(array, columns) if is_hard else _probabilities(array, vote_classes, columns)


def _labels(array: np.ndarray, columns: Schema) -> ExpertVotes:
    try:
        codes, distinct = ids.factorize(array.ravel())
    except TypeError:
        raise ValueError("votes must hold one label for each row and expert, not lists") from None
    labels = []
    for code, label in enumerate(distinct):
        is_float = isinstance(label, float | np.floating)  # A gap turns whole numbers into floats.
        if is_float and not label.is_integer():
            row, expert = divmod(int(np.argmax(codes == code)), columns.count)
            raise ValueError(
                f"votes holds {label} in row {row}, column {columns.describe(expert)}, which is no "
                "label. Give probabilities the shape (rows, experts, classes), with vote_classes."
            )
        labels.append(int(label) if is_float else ids.plain(label, "votes"))
    return ExpertVotes(labels, codes.reshape(array.shape), columns)


def _probabilities(array: np.ndarray, vote_classes: Any, columns: Schema) -> ExpertVotes:
    if vote_classes is None:
        raise ValueError("probabilities as votes need vote_classes, the labels of their last axis")
    labels, _ = ids.encode(vote_classes, "vote_classes", len(vote_classes))
    if len(labels) != len(vote_classes) or len(labels) != array.shape[2]:
        given = ids.listing(vote_classes)
        raise ValueError(f"vote_classes must hold {array.shape[2]} different labels, not {given}")
    shares = array.astype(np.float32)
    shares[np.isnan(shares).all(2)] = 0  # The expert abstains.
    if (bad := ~are_shares(shares)).any():
        row, expert = np.argwhere(bad)[0]
        place = f"row {row}, column {columns.describe(expert)}"
        raise ValueError(
            f"votes holds {array[row, expert].tolist()} in {place}. "
            "Probabilities must be >= 0 and sum to at most 1, or all be NaN for a missing vote."
        )
    return ExpertVotes(labels, capped(shares), columns)


def votes_of(
    experts: Mapping[str, Any] | Sequence[Any], X: Any, *, vote_classes: Any = None
) -> Any:
    """Collect the votes of fitted scikit-learn classifiers, for a `PersonalizedEnsemble`.

    Args:
        experts: A list of the classifiers, or a dict of them by name.
        X: Some rows, in any form that the classifiers take.
        vote_classes: If given, the votes are probabilities of these labels, in this order. An
            expert that has no `predict_proba` gives probability one to its prediction.

    Returns:
        Labels (rows, experts), as a data frame if the experts have names. With `vote_classes`, an
        array of probabilities (rows, experts, classes).

    Example:
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> X, y = [[0], [1], [5]], ["cat", "cat", "dog"]
        >>> experts = [KNeighborsClassifier(k).fit(X, y) for k in (1, 3)]
        >>> votes_of(experts, [[6]]).tolist()
        [['dog', 'cat']]
    """
    named = dict(experts) if isinstance(experts, Mapping) else dict(enumerate(experts))
    if not named:
        raise ValueError("experts is empty")
    if vote_classes is None:
        table = pd.DataFrame({name: expert.predict(X) for name, expert in named.items()})
        return table if isinstance(experts, Mapping) else table.to_numpy()

    position, columns = positions(vote_classes), []
    for name, expert in named.items():
        own = np.asarray(expert.classes_)
        ids.check_known(f"class of expert {name!r}:", own.tolist(), position)
        is_soft = hasattr(expert, "predict_proba")
        given = expert.predict_proba(X) if is_soft else expert.predict(X)[:, None] == own
        columns.append(np.zeros((len(given), len(position)), np.float32))
        columns[-1][:, [position[label] for label in own]] = given
    return np.stack(columns, 1)
