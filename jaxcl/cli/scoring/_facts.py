"""From a tally to what `evaluate --json` gives. A figure that cannot be told is None."""

import dataclasses
from typing import Any

import numpy as np

from jaxcl.cli._models import CLASSIFIER, ENSEMBLE, ONLINE, kind_of
from jaxcl.cli.scoring._tally import BINS, Tally
from jaxcl.selection.forecast import Forecast, interval

Facts = dict[str, Any]
INDEPENDENT = np.zeros(0)  # There are no folds to show that rows depend on each other.


def facts_of(model: Any, tally: Tally, has_owners: bool) -> Facts:
    """The scores, beside what the model itself expected."""
    kind, (rows, given, right) = kind_of(model), tally.by_label()
    known_rows, labels = int(rows[: tally.labels.known].sum()), tally.labels.ids
    facts: Facts = {
        "kind": kind,
        **_score(int(rows.sum()), int((rows - right).sum())),
        "rows_with_unknown_labels": int(rows.sum()) - known_rows,
        "log_loss": tally.loss / known_rows if known_rows else None,
        "calibration": _calibration(tally),
    }
    forecast = model.forecast(known_task=has_owners) if kind in CLASSIFIER else None
    if forecast:
        facts["forecast"] = _forecast(model, forecast, tally, has_owners)
        forecast = forecast if forecast.rows else None
        expected = forecast and (facts["forecast"]["for_these_tasks"] or facts["forecast"])
        facts["agrees"] = expected and _overlap(facts, expected)
    elif kind in ONLINE:
        running = model.running_error()
        facts["running_error"] = dataclasses.asdict(running) | {"text": str(running)}
        facts["agrees"] = _overlap(facts, facts["running_error"])
    elif tally.offline_mistakes is not None:
        facts["offline_error"] = tally.offline_mistakes.total() / facts["rows"]

    expected_errors = dict(enumerate(1 - forecast.confusion.diagonal())) if forecast else {}
    facts["classes"] = [
        {
            "class": labels[at],
            "known": at < tally.labels.known,
            **_score(int(rows[at]), int(rows[at] - right[at])),
            "precision": right[at] / given[at] if given[at] else None,
            "forecast": expected_errors.get(at),
        }
        for at in np.flatnonzero(rows + given).tolist()
    ]
    if has_owners:
        role = "user" if kind in ENSEMBLE else "task"
        facts[f"{role}s"] = [_owner(tally, at, role, forecast) for at in sorted(tally.owner_rows)]
    facts["confusion"] = [
        {"true": labels[true], "predicted": labels[predicted], "rows": count}
        for (true, predicted), count in sorted(tally.pairs.items())
    ]
    return facts


def _score(rows: int, mistakes: int) -> Facts:
    error = low = high = None
    if rows:
        error = mistakes / rows
        low, high = interval(error, rows, INDEPENDENT, 0)
    return {"rows": rows, "mistakes": mistakes, "error": error, "low": low, "high": high}


def _overlap(first: Facts, second: Facts) -> bool:
    return first["low"] <= second["high"] and second["low"] <= first["high"]


def _calibration(tally: Tally) -> Facts:
    """Its error is the mean gap, over rows, between their bin's confidence and its accuracy."""
    rows, confidence, right = tally.bins
    bins = [
        {
            "from": at / BINS,
            "to": (at + 1) / BINS,
            "confidence": confidence[at] / rows[at],
            **_score(int(rows[at]), int(rows[at] - right[at])),
        }
        for at in np.flatnonzero(rows).tolist()
    ]
    error = np.abs(confidence - right).sum() / rows.sum()
    return {"error": error, "confidence": confidence.sum() / rows.sum(), "bins": bins}


def _forecast(model: Any, forecast: Forecast, tally: Tally, known_task: bool) -> Facts:
    told = {name: getattr(forecast, name) for name in ("error", "low", "high", "rows", "measured")}
    tasks = tally.owner_rows
    is_part = known_task and forecast.rows and set(tasks) < set(range(tally.owners.known))
    own = _for_tasks(model, forecast, tally) if is_part else None
    return told | {"known_task": known_task, "text": str(forecast), "for_these_tasks": own}


def _for_tasks(model: Any, forecast: Forecast, tally: Tally) -> Facts:
    """The forecast for a table that has only some of the tasks.

    It rests on their share of the held-out rows, and is no surer than the forecast for all.
    """
    tasks = tally.owner_rows
    errors = [forecast.per_task[tally.owners.ids[at]] for at in tasks]
    error = float(np.average(errors, weights=list(tasks.values())))
    sizes = np.array([model.learned.task_rows(at).sum() for at in range(tally.owners.known)])
    rows = max(round(forecast.rows * sizes[list(tasks)].sum() / sizes.sum()), 1)
    low, high = interval(error, rows, INDEPENDENT, (forecast.high - forecast.low) / 2)
    return {"error": error, "low": low, "high": high}


def _owner(tally: Tally, at: int, role: str, forecast: Forecast | None) -> Facts:
    name, rows = tally.owners.ids[at], tally.owner_rows[at]
    facts = {role: name, "known": at < tally.owners.known, **_score(rows, tally.owner_mistakes[at])}
    if role == "task":
        facts["forecast"] = forecast and forecast.per_task.get(name)
    elif tally.offline_mistakes is not None:
        facts["offline_error"] = tally.offline_mistakes[at] / rows
    return facts
