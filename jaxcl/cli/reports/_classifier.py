"""The report on a `ContinualClassifier`."""

from typing import Any

import numpy as np

from jaxcl.cli._page import MOST_SHADED, Section, id_text
from jaxcl.cli._terminal import counted


def facts_of(model: Any) -> dict[str, Any]:
    """What `--json` gives."""
    forecast, counts = model.forecast(), model.counts_
    tasks = zip(model.tasks_, counts.tolist(), strict=True)
    return {
        "kind": "ContinualClassifier",
        "rows": int(counts.sum()),
        "features": model.n_features_in_,
        "rule": model.describe_rule(),
        "covariance": model.covariance_form_,
        "classes": model.classes_.tolist(),
        "tasks": [
            {"task": task, "rows": sum(own), "rows_by_class": own, "error": forecast.per_task[task]}
            for task, own in tasks
        ],
        "forecast": {
            name: getattr(forecast, name) for name in ("error", "low", "high", "rows", "measured")
        }
        | {"text": str(forecast)},
        "confusion": forecast.confusion,
    }


def arranged(facts: dict[str, Any]) -> tuple[list[str], list[Section]]:
    """The same as lines and tables."""
    classes, tasks, told = facts["classes"], facts["tasks"], facts["forecast"]["rows"] > 0
    lines = [
        (
            f"{counted(facts['rows'], 'row')} of {counted(facts['features'], 'feature')}, "
            f"in {counted(len(tasks), 'task')} and {counted(len(classes), 'class')}."
        ),
        f"Forecast for new rows: {facts['forecast']['text']}.",
        "It assumes that rows are independent of each other, and that new ones are like the old.",
        f"Rule: {facts['rule']}.",
    ]

    def error(value: float) -> str:
        return f"{value:.1%}" if told else "?"

    confusion = facts["confusion"]
    counts = np.array([task["rows_by_class"] for task in tasks])
    by_task = [
        (id_text(task["task"]), f"{task['rows']:,}", np.count_nonzero(own), error(task["error"]))
        for task, own in zip(tasks, counts, strict=True)
    ]
    by_class = [
        (label, f"{rows:,}", error(1 - right))
        for label, rows, right in zip(classes, counts.sum(0), confusion.diagonal(), strict=True)
    ]
    sections = [
        Section("Tasks", ("task", "rows", "classes", "forecast error"), by_task),
        Section("Classes", ("class", "rows", "forecast error"), by_class),
    ]
    if told:
        rows = [
            # Past that size it is only ever drawn.
            (label, *(f"{x:.0%}" * bool(x >= 0.005) for x in row[: MOST_SHADED + 1]))
            for label, row in zip(classes, confusion, strict=True)
        ]
        title = "Confusion: each true class, by what it is taken for"
        picture = (
            None if len(rows) <= MOST_SHADED else lambda plots: plots.confusion(confusion, classes)
        )
        sections.append(Section(title, ("", *classes), rows, confusion, picture))
    return lines, sections
