"""How `evaluate` scores a classifier: a `Tally` counts the results, and `arrange` words them.

The counts grow with the classes and users, and not with the rows.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id, listing, plain
from jaxcl._host.notices import warn
from jaxcl.cli.findings import MOST_SHADED, Facts, Findings, Section, counted, name_text
from jaxcl.selection.forecast import interval
from jaxcl.tables.roles import looks_of

BINS = 10  # of equal width, for the *confidence*: the probability of the predicted class
MOST_NEW_IDS = 10_000
LEAST_PROBABILITY = np.finfo(float).eps  # as in scikit-learn, so that a log loss is finite
CONFUSIONS_LISTED = 15
CLASSES_AT_A_GLANCE = 5  # The confusion of so few needs no list of its largest cells.
GROUPS = {"classes": "class", "tasks": "task", "users": "user"}
OPTIONAL_COLUMNS = ("forecast", "offline_error", "precision")


class Numbering:
    """Numbers for a model's ids, and after them for new ones. Past a limit, new ids share one.

    Args:
        known: The model's ids.
        by_looks: Whether a new id that looks like exactly one known id is taken for that one.

    Attributes:
        known: The number of the model's ids.
        numbers: Each id's number, in order.
        respelled: For a known id, the first new one that was taken for it.
    """

    def __init__(self, known: list[Id], *, by_looks: bool) -> None:
        self.known, self.numbers, self.respelled = len(known), positions(known), dict[Id, Id]()
        self._alike = defaultdict(list)
        for each in known if by_looks else ():
            self._alike[looks_of(each)].append(each)

    def of(self, values: np.ndarray) -> np.ndarray:
        """Return the number of each row's id."""
        codes, distinct = pd.factorize(values)
        return np.array([*map(self._number, distinct.tolist())])[codes]

    def _number(self, value: Id) -> int:
        if value in self.numbers:
            return self.numbers[value]
        if len(alike := self._alike.get(looks_of(value), [])) == 1:
            self.respelled.setdefault(alike[0], value)
            value = alike[0]
        elif len(self.numbers) >= self.known + MOST_NEW_IDS:
            value = "(others)"
        return self.numbers.setdefault(plain(value, "a label or an id"), len(self.numbers))


class Tally:
    """Sums over the rows that were scored. An *owner* is a task or a user."""

    def __init__(self, classes: list[Id], owners: list[Id]) -> None:
        self._labels = Numbering(classes, by_looks=True)
        self._owners = Numbering(owners, by_looks=False)
        self._pairs = Counter[tuple[int, int]]()  # rows, by true and predicted class
        self._owner_rows, self._owner_mistakes = Counter[int](), Counter[int]()
        self._bins = np.zeros((3, BINS))  # rows, their mistakes, and the sum of their confidence
        self._loss = 0.0  # of the rows whose label the model knows

    def add(self, y: np.ndarray, whose: dict[str, Any], probabilities: np.ndarray) -> None:
        """Count some rows. `whose` is empty, or has `"task"` or `"user"`: one id, or each row's."""
        label, predicted = self._labels.of(y), probabilities.argmax(1)
        wrong, confidence = predicted != label, probabilities.max(1)
        self._pairs.update(zip(label.tolist(), predicted.tolist(), strict=True))
        for ids in whose.values():
            owner = self._owners.of(np.full(len(y), ids, object))
            self._owner_rows.update(owner.tolist())
            self._owner_mistakes.update(owner[wrong].tolist())
        bin_of = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
        self._bins += [np.bincount(bin_of, each, BINS) for each in (None, wrong, confidence)]
        known = np.flatnonzero(label < self._labels.known)
        of_truth = probabilities[known, label[known]].astype(float)
        self._loss -= float(np.log(np.maximum(of_truth, LEAST_PROBABILITY)).sum())

    def facts(self, role: str) -> Facts:
        """Return all that was counted, and warn of labels that are not the model's classes.

        Args:
            role: What the owners are: `"task"` or `"user"`.
        """
        facts = _score(*self._bins[:2].sum(1))
        for owner, at in self._owners.numbers.items():
            if at in self._owner_rows:
                own = _score(self._owner_rows[at], self._owner_mistakes[at])
                named = {role: owner, "known": at < self._owners.known}
                facts.setdefault(f"{role}s", []).append(named | own)

        labels, known = list(self._labels.numbers), self._labels.known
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


def _calibration(rows: np.ndarray, mistakes: np.ndarray, confidence: np.ndarray) -> Facts:
    """Return the bins, and the mean gap over rows between their bin's confidence and accuracy."""
    bins = [
        {"from": at / BINS, "to": (at + 1) / BINS, "confidence": confidence[at] / rows[at]}
        | _score(rows[at], mistakes[at])
        for at in np.flatnonzero(rows).tolist()
    ]
    error = np.abs(confidence - (rows - mistakes)).sum() / rows.sum()
    return {"error": error, "confidence": confidence.sum() / rows.sum(), "bins": bins}


def arrange(facts: Facts, comparison: list[str]) -> Findings:
    """Word an evaluation. `comparison` says what the model itself expected."""
    calibration, loss = facts["calibration"], facts["log_loss"]
    where = " where the label is known" * bool(facts["rows_with_unknown_labels"])
    log_loss = "" if loss is None else f"Log loss {loss:.3f}{where}. "
    sure = f"it is {calibration['confidence']:.1%} sure, and {1 - facts['error']:.1%} right"
    lines = [
        f"{error_text(facts)} on {counted(facts['rows'], 'row')}.",
        *comparison,
        f"{log_loss}Calibration error {calibration['error']:.1%}: on average {sure}.",
        "The intervals assume that rows are independent of each other.",
    ]
    mistakes = [pair for pair in facts["confusion"] if pair["true"] != pair["predicted"]]
    sections = [_confusion(facts, mistakes)]
    if mistakes and len(facts["classes"]) > CLASSES_AT_A_GLANCE:
        sections.append(_commonest_confusions(facts, mistakes))
    sections.append(_reliability(calibration["bins"]))
    # The longest table comes last, so that it hides nothing.
    groups = sorted((key for key in GROUPS if key in facts), key=lambda key: len(facts[key]))
    return Findings(facts, lines, sections + [_by_group(GROUPS[key], facts[key]) for key in groups])


def error_text(score: Facts) -> str:
    """Return text such as "5.0% error (90% interval 4.0% to 6.2%)"."""
    return f"{score['error']:.1%} error (90% interval {_interval_text(score)})"


def _interval_text(score: Facts) -> str:
    return "" if score["low"] is None else f"{score['low']:.1%} to {score['high']:.1%}"


def judge(facts: Facts, expected: Facts, name: str, why_worse: str) -> str:
    """Set `facts["agrees"]`, and return a sentence on whether the error is as the model expected.

    Args:
        facts: The evaluation.
        expected: An `error` with its interval, from `low` to `high`.
        name: What to call that expectation.
        why_worse: The likely cause, if the error is higher than expected.
    """
    facts["agrees"] = facts["low"] <= expected["high"] and expected["low"] <= facts["high"]
    if facts["agrees"]:
        return f"The error agrees with {name}: their intervals overlap."
    how, cause = "higher", why_worse
    if facts["error"] <= expected["error"]:
        how, cause = "lower", "These rows may be easier than those learned, or be among them."
    elif 0 < (unknown := facts["rows_with_unknown_labels"]) < facts["rows"]:
        rest = (facts["mistakes"] - unknown) / (facts["rows"] - unknown)
        cause = f"Without the labels that the model never learned, it is {rest:.1%}."
    return f"They disagree: the error is clearly {how} than {name}. {cause}"


def _by_group(role: str, groups: list[Facts]) -> Section:
    """Return a table with a row for each class, task or user."""
    keys = [key for key in OPTIONAL_COLUMNS if any(each.get(key) is not None for each in groups)]
    rows = []
    for each in sorted(groups, key=lambda each: -each["mistakes"]):
        name = name_text(each[role]) + " (not learned)" * (not each["known"])
        rows.append([name, each["rows"], each["error"], _interval_text(each), *map(each.get, keys)])
    headings = [role, "rows", "error", "90% interval", *(key.replace("_", " ") for key in keys)]
    return Section(f"By {role}, most mistakes first", headings, rows)


def _confusion(facts: Facts, mistakes: list[Facts]) -> Section:
    """Return the confusion table. Of very many classes, it has those in the most mistakes."""
    title = "Confusion: each true class's rows, by what they are taken for"
    if len(classes := facts["classes"]) > MOST_SHADED:
        title += f" (the {MOST_SHADED} most confused of {len(classes):,}; --json has all)"
        involved = Counter({each["class"]: 0 for each in classes})
        for pair in mistakes:
            involved.update({pair["true"]: pair["rows"], pair["predicted"]: pair["rows"]})
        worst = dict(involved.most_common(MOST_SHADED))
        classes = [each for each in classes if each["class"] in worst]
    known = [each["class"] for each in classes if each["known"]]
    counts = {(pair["true"], pair["predicted"]): pair["rows"] for pair in facts["confusion"]}
    rows = [[x["class"], *(counts.get((x["class"], label)) for label in known)] for x in classes]
    totals = np.array([[each["rows"] or 1] for each in classes])
    shades = np.array([[count or 0 for count in row[1:]] for row in rows]) / totals
    return Section(title, ["", *known], rows, shades=shades)


def _commonest_confusions(facts: Facts, mistakes: list[Facts]) -> Section:
    rows_of = {each["class"]: each["rows"] for each in facts["classes"]}
    pairs = sorted(mistakes, key=lambda pair: -pair["rows"])[:CONFUSIONS_LISTED]
    rows = [[x["true"], x["predicted"], x["rows"], x["rows"] / rows_of[x["true"]]] for x in pairs]
    headings = ["true class", "taken for", "rows", "of the class"]
    return Section("The commonest confusions", headings, rows, names=2)


def _reliability(bins: list[Facts]) -> Section:
    ranges = [f"{each['from']:.0%} to {each['to']:.0%}" for each in bins]
    counts, sure = [each["rows"] for each in bins], [each["confidence"] for each in bins]
    right = [1 - each["error"] for each in bins]
    title = "Reliability: how often it is right, by how sure it is"
    headings = ["confidence", "rows", "mean", "right"]
    rows = list(zip(ranges, counts, sure, right, strict=True))
    return Section(title, headings, rows, picture=lambda x: x.reliability(sure, right, counts))
