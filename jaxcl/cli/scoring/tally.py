"""Counts of a classifier's results. They grow with its classes and users, not with the rows."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id, listing, plain
from jaxcl._host.notices import warn
from jaxcl.cli.findings import Facts, counted
from jaxcl.selection.forecast import interval
from jaxcl.tables.roles import looks_of

BINS = 10  # of equal width, for the *confidence*: the probability of the predicted class
MOST_NEW_IDS = 10_000
LEAST_PROBABILITY = np.finfo(float).eps  # as in scikit-learn, so that a log loss is finite


class Numbering:
    """Numbers for a model's ids, and after them for new ones. Past a limit, new ids share one."""

    def __init__(self, known: list[Id]) -> None:
        self.known, self.ids, self._numbers = len(known), list(known), positions(known)

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """Return the number of each row's id."""
        codes, distinct = pd.factorize(values)
        return np.array([*map(self._number, distinct.tolist())])[codes]

    def _number(self, value: Id) -> int:
        if value not in self._numbers and len(self.ids) >= self.known + MOST_NEW_IDS:
            value = "(others)"
        if value not in self._numbers:
            self._numbers[value] = len(self.ids)
            self.ids.append(plain(value, "a label or an id"))
        return self._numbers[value]


class LabelNumbering(Numbering):
    """Numbers for labels. A new label that looks like exactly one class is taken for that class."""

    def __init__(self, classes: list[Id]) -> None:
        super().__init__(classes)
        self.respelled: dict[Id, Id] = {}  # for a class, the first label that was taken for it
        self._by_looks = defaultdict(list)
        for label in classes:
            self._by_looks[looks_of(label)].append(label)

    def _number(self, value: Id) -> int:
        alike = [] if value in self._numbers else self._by_looks.get(looks_of(value), [])
        if len(alike) == 1:
            self.respelled.setdefault(alike[0], value)
            value = alike[0]
        return super()._number(value)


class Tally:
    """Sums over the rows that were scored. An *owner* is a task or a user."""

    def __init__(self, classes: list[Id], owners: list[Id]) -> None:
        self._labels, self._owners = LabelNumbering(classes), Numbering(owners)
        self._role = ""  # "task" or "user", if the rows have owners
        self._pairs = Counter[tuple[int, int]]()  # rows, by true and predicted class
        self._owner_rows, self._owner_mistakes = Counter[int](), Counter[int]()
        self._bins = np.zeros((3, BINS))  # rows, the sum of their confidence, and their mistakes
        self._loss = 0.0  # of the rows whose label the model knows

    def add(self, y: np.ndarray, whose: dict[str, Any], probabilities: np.ndarray) -> None:
        """Count some rows. `whose` is empty, or has `"task"` or `"user"`: one id, or each row's."""
        label, predicted = self._labels.numbers(y), probabilities.argmax(1)
        wrong, confidence = predicted != label, probabilities.max(1)
        self._pairs.update(zip(label.tolist(), predicted.tolist(), strict=True))
        for role, ids in whose.items():
            self._role, owner = role, self._owners.numbers(np.full(len(y), ids, object))
            self._owner_rows.update(owner.tolist())
            self._owner_mistakes.update(owner[wrong].tolist())
        bin_of = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
        self._bins += [np.bincount(bin_of, each, BINS) for each in (None, confidence, wrong)]
        known = np.flatnonzero(label < self._labels.known)
        of_truth = probabilities[known, label[known]].astype(float)
        self._loss -= float(np.log(np.maximum(of_truth, LEAST_PROBABILITY)).sum())

    def scores(self) -> Facts:
        """Return the error over all rows and, if they have owners, that of each owner."""
        facts, owners = _score(*self._bins[[0, 2]].sum(1)), self._owners
        for at, rows in sorted(self._owner_rows.items()):
            own = {self._role: owners.ids[at], "known": at < owners.known}
            own |= _score(rows, self._owner_mistakes[at])
            facts.setdefault(f"{self._role}s", []).append(own)
        return facts

    def facts(self) -> Facts:
        """Return all that was counted, and warn of labels that are not the model's classes."""
        facts, labels, known = self.scores(), self._labels.ids, self._labels.known
        (true, predicted), counts = np.array([*self._pairs]).T, np.array([*self._pairs.values()])
        # For each label: the rows that have it, that were taken for it, and that did both.
        rows, chosen = (np.bincount(each, counts, len(labels)) for each in (true, predicted))
        right = np.bincount(true, counts * (true == predicted), len(labels))
        unknown = facts["rows_with_unknown_labels"] = int(rows[known:].sum())
        facts["log_loss"] = self._loss / rows[:known].sum() if unknown < facts["rows"] else None
        facts["calibration"] = _calibration(*self._bins)
        facts["classes"] = [
            {"class": labels[at], "known": at < known, **_score(rows[at], rows[at] - right[at])}
            | {"precision": right[at] / chosen[at] if chosen[at] else None, "forecast": None}
            for at in np.flatnonzero(rows + chosen).tolist()
        ]
        facts["confusion"] = [
            {"true": labels[first], "predicted": labels[second], "rows": count}
            for (first, second), count in sorted(self._pairs.items())
        ]
        if taken := self._labels.respelled:
            which = f"{listing(taken.values())} for {listing(taken)}"
            warn(f"labels are taken for the classes that they look like: {which}")
        if unknown:
            which = f"{counted(unknown, 'row')}: {listing(labels[known:])}"
            warn(f"labels that the model never learned count as errors, in {which}")
        return facts


def with_interval(error: float, rows: int, least_margin: float = 0) -> Facts:
    """Return an error with the ends of its 90% interval, for rows that are independent."""
    low, high = interval(error, rows, np.zeros(0), least_margin)
    return {"error": error, "low": low, "high": high}


def _score(rows: float, mistakes: float) -> Facts:
    unknown = dict.fromkeys(["error", "low", "high"])
    error = with_interval(mistakes / rows, int(rows)) if rows else unknown
    return {"rows": int(rows), "mistakes": int(mistakes), **error}


def _calibration(rows: np.ndarray, confidence: np.ndarray, mistakes: np.ndarray) -> Facts:
    """Return the bins, and the mean gap over rows between their bin's confidence and accuracy."""
    bins = [
        {"from": at / BINS, "to": (at + 1) / BINS, "confidence": confidence[at] / rows[at]}
        | _score(rows[at], mistakes[at])
        for at in np.flatnonzero(rows).tolist()
    ]
    error = np.abs(confidence - (rows - mistakes)).sum() / rows.sum()
    return {"error": error, "confidence": confidence.sum() / rows.sum(), "bins": bins}
