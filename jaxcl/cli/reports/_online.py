"""The report on an `OnlineClassifier`."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing
from jaxcl.cli._page import Section
from jaxcl.cli._terminal import counted

TERMINAL_SPANS, BAR = 20, 24


def facts_of(model: Any) -> dict[str, Any]:
    """What `--json` gives."""
    running, history = model.running_error(), model.history()
    return {
        "kind": "OnlineClassifier",
        "rows": int(history["rows"].sum()),
        "features": model.n_features_in_,
        "classes": model.classes_.tolist(),
        "error": float(np.average(history["error"], weights=history["rows"])),
        "running_error": dataclasses.asdict(running) | {"text": str(running)},
        "history": history.to_dict("records"),
        "drifts": model.drifts_,
    }


def arranged(facts: dict[str, Any]) -> tuple[list[str], list[Section]]:
    """The same as lines, and as bars for a terminal or a picture for a page."""
    history, drifts = pd.DataFrame(facts["history"]), facts["drifts"]
    lines = [
        f"{counted(facts['rows'], 'row')} of {counted(facts['features'], 'feature')}, "
        f"in {counted(len(facts['classes']), 'class')}.",
        f"Predicting each row before learning it: {facts['error']:.1%} error in all.",
        f"Lately: {facts['running_error']['text']}.",
        f"Rows that marked a drift, counted from 0 and latest first: {listing(drifts[::-1])}.",
    ]
    joined = -(-len(history) // TERMINAL_SPANS)
    spans = [
        (own["start"].min(), own["rows"].sum(), np.average(own["error"], weights=own["rows"]))
        for _, own in history.groupby(history.index // joined)
    ]
    worst = max(error for *_, error in spans) or 1
    rows = [
        (
            f"{start:,}",
            f"{error:.1%}",
            ("#" * round(BAR * error / worst)).ljust(BAR, "."),
            sum(start <= row < start + length for row in drifts) or "",
        )
        for start, length, error in spans
    ]

    def picture(plots: Any) -> Any:
        return plots.stream_error(history, drifts)

    columns = "from row", "error", "", "drifts"
    return lines, [Section("The error along the stream", columns, rows, picture=picture)]
