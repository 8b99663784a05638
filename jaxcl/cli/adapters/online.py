"""The commands' view of an `OnlineClassifier`."""

import dataclasses
import math
import warnings
from array import array
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing
from jaxcl._host.notices import SortedRowsWarning
from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.findings import Facts, Findings, Section, counted
from jaxcl.cli.scoring import judge
from jaxcl.tables.batch import is_sorted_by_class

MOST_BARS, BAR_WIDTH = 20, 24
WHY_WORSE = "Here it learns nothing between rows, and the stream may have moved."


class OnlineAdapter(Adapter):
    """A classifier of one stream, which knows its running error."""

    kind = "OnlineClassifier"
    uses = Adapter.uses.union(
        ["learn", "--learn", "--online", "--keep-order", "--text", "--categorical"]
    )

    def __init__(self, options: dict[str, Any], learned: Any, only_predicts: bool = False) -> None:
        super().__init__(options, learned, only_predicts)
        self._is_new, self._numbers, self._labels = learned is None, dict[Any, int](), array("i")

    def note_labels(self, y: Any) -> None:
        """Keep a new model's class numbers, since a sorted table may span many chunks."""
        if self._is_new:
            warnings.simplefilter("ignore", SortedRowsWarning)  # It would judge the first chunk.
            self._labels.extend(self._numbers.setdefault(x, len(self._numbers)) for x in y)

    def check_labels(self) -> None:
        """Refuse a new model whose table was sorted by class."""
        if is_sorted_by_class(np.asarray(self._labels)):
            raise ValueError(
                "The rows are sorted by class, so an online model would learn only that the last "
                "class goes on. Leave out --online. If they are in time order, add --keep-order."
            )

    def compare(self, facts: Facts) -> list[str]:
        """Set the running error beside the error."""
        running = facts["running_error"] = self._running_error()
        verdict = judge(facts, running, "the running error", WHY_WORSE)
        return [f"While learning: {running['text']}.", verdict]

    def summary(self) -> str:
        """Count the classes, and give the running error."""
        return f"{counted(len(self.classes), 'class')}, and made {self._running_error()['text']}"

    def report(self) -> Findings:
        """Give the error along the stream, and the drifts."""
        running, history, drifts = self._running_error(), self.model.history(), self.model.drifts_
        facts = {
            "rows": int(history["rows"].sum()),
            "features": self.model.n_features_in_,
            "classes": self.classes,
            "error": _mean_error(history),
            "running_error": running,
            "history": history.to_dict("records"),
            "drifts": drifts,
        }
        size = f"{counted(facts['rows'], 'row')} of {counted(facts['features'], 'feature')}"
        lines = [
            f"{size}, in {counted(len(self.classes), 'class')}.",
            f"Predicting each row before learning it: {facts['error']:.1%} error in all.",
            f"Lately: {running['text']}.",
            f"Rows that marked a drift, counted from 0 and latest first: {listing(drifts[::-1])}.",
        ]
        return Findings(facts, lines, [_error_along_the_stream(history, drifts)])

    def _running_error(self) -> Facts:
        running = self.model.running_error()
        text = str(running)
        if running.last_label_error is not None:
            text += f", against {running.last_label_error:.1%} for repeating the last label"
        return dataclasses.asdict(running) | {"text": text}


def _mean_error(history: pd.DataFrame) -> float:
    return float(np.average(history["error"], weights=history["rows"]))


def _error_along_the_stream(history: pd.DataFrame, drifts: list[int]) -> Section:
    """Return a table of bars for a terminal, with a picture for a page."""
    joined = math.ceil(len(history) / MOST_BARS)
    spans = [history[start : start + joined] for start in range(0, len(history), joined)]
    worst, rows = max(map(_mean_error, spans)) or 1, []
    for span in spans:
        start, error = span["start"].min(), _mean_error(span)
        bar = ("#" * round(BAR_WIDTH * error / worst)).ljust(BAR_WIDTH, ".")
        marked = sum(start <= row < start + span["rows"].sum() for row in drifts)
        rows.append([f"{start:,}", error, bar, marked or None])
    title, headings = "The error along the stream", ["from row", "error", "", "drifts"]
    return Section(title, headings, rows, picture=lambda plots: plots.stream_error(history, drifts))
