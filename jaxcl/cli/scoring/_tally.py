"""Sums over scored rows. They grow with the model's classes, tasks and users, not with the rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id, plain

BINS = 10  # of equal width, for the probability of the predicted class
MOST_NEW_IDS = 10_000
OTHERS = "(others)"
LEAST_PROBABILITY = np.finfo(float).eps  # as in scikit-learn, so that a log loss is finite


class Numbering:
    """Numbers for a model's ids, and then for new ones. Past a limit, new ones share a number."""

    def __init__(self, role: str, known: Sequence[Id]) -> None:
        self.role, self.known, self.ids = role, len(known), list(known)
        self._numbers = positions(known)

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """One for each row."""
        codes, distinct = pd.factorize(values)
        return np.array([*map(self.number, distinct.tolist())])[codes]

    def number(self, value: Id) -> int:
        """That of one id."""
        if value not in self._numbers and len(self.new) >= MOST_NEW_IDS:
            value = OTHERS
        if value not in self._numbers:
            self._numbers[value] = len(self.ids)
            self.ids.append(plain(value, self.role))
        return self._numbers[value]

    @property
    def new(self) -> range:
        """The numbers of the ids that the model lacks."""
        return range(self.known, len(self.ids))


class Tally:
    """Labels and owners, which are tasks or users, are counted by their numbers."""

    def __init__(self, classes: Sequence[Id], owners: Sequence[Id]) -> None:
        self.labels, self.owners = Numbering("a label", classes), Numbering("an id", owners)
        self.pairs: Counter[tuple[int, int]] = Counter()  # rows, by true and predicted class
        self.owner_rows: Counter[int] = Counter()
        self.owner_mistakes: Counter[int] = Counter()
        self.offline_mistakes: Counter[int] | None = None  # by user, of an ensemble's offline model
        self.bins = np.zeros((3, BINS))  # rows, their confidence, and those that were right
        self.loss = 0.0  # of the rows whose label the model knows

    def add(self, label: np.ndarray, owner: np.ndarray, probabilities: np.ndarray) -> None:
        """Count some rows."""
        predicted, confidence = probabilities.argmax(1), probabilities.max(1)
        self.pairs.update(zip(label.tolist(), predicted.tolist(), strict=True))
        self.owner_rows.update(owner.tolist())
        self.owner_mistakes.update(owner[predicted != label].tolist())

        bin_of = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
        self.bins += [np.bincount(bin_of, x, BINS) for x in (None, confidence, predicted == label)]
        known = np.flatnonzero(label < self.labels.known)
        of_truth = probabilities[known, label[known]].astype(float)
        self.loss -= float(np.log(np.maximum(of_truth, LEAST_PROBABILITY)).sum())

    def add_offline(self, label: np.ndarray, user: np.ndarray, predicted: np.ndarray) -> None:
        """Count what the offline model makes of the same rows."""
        self.offline_mistakes = self.offline_mistakes or Counter()
        self.offline_mistakes.update(user[predicted != label].tolist())

    def by_label(self) -> np.ndarray:
        """(3, labels): the rows that have each, that were taken for it, and that did both."""
        (true, predicted), rows = np.array(list(self.pairs)).T, np.array(list(self.pairs.values()))
        sums = (true, rows), (predicted, rows), (true, rows * (true == predicted))
        return np.array([np.bincount(at, own, len(self.labels.ids)) for at, own in sums], int)
