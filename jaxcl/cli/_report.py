"""`jaxcl report`: the facts about a model, and the same facts as tables."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl import ist
from jaxcl._host.disk import replacing
from jaxcl.cli._models import CLASSIFIER, ENSEMBLE, load_as
from jaxcl.cli._page import MOST_SHADED, Section, page
from jaxcl.cli._terminal import counted, printable, say, show_table
from jaxcl.estimators._disk_format import is_model
from jaxcl.estimators.continual._classifier import ContinualClassifier
from jaxcl.estimators.personal._ensemble import PersonalizedEnsemble

TERMINAL_ROWS, TERMINAL_COLUMNS = 30, 13
LEADING_EXPERTS = 4


def classifier_facts(model: ContinualClassifier) -> dict[str, Any]:
    """What `--json` gives for a classifier."""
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


def ensemble_facts(model: PersonalizedEnsemble) -> dict[str, Any]:
    """What `--json` gives for an ensemble."""
    users = model.summary().reset_index().to_dict("records")
    for user, name in zip(users, model.users_, strict=True):
        user |= {
            "user": name,
            "message": ist.Status(user["status"]).message,
            "weights": model.weights(name).astype(float).round(6).tolist(),
            "bias": model.bias(name).astype(float).round(6).tolist(),
        }
    return {
        "kind": "PersonalizedEnsemble",
        "rows": sum(user["rows"] for user in users),
        "experts": list(getattr(model, "feature_names_in_", range(model.n_features_in_))),
        "classes": model.classes_.tolist(),
        "contrasts": model.contrasts_,
        "users": users,
    }


def _name(value: Any) -> str:
    return "(unnamed)" if value is None else str(value)


def _classifier_sections(facts: dict[str, Any]) -> tuple[list[str], list[Section]]:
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
        (_name(task["task"]), f"{task['rows']:,}", np.count_nonzero(own), error(task["error"]))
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
        sections.append(Section(title, ("", *classes), rows, confusion))
    return lines, sections


def _ensemble_sections(facts: dict[str, Any]) -> tuple[list[str], list[Section]]:
    users, experts = facts["users"], facts["experts"]
    bad = [(_name(user["user"]), user["message"]) for user in users if user["status"]]
    lines = [
        f"{counted(facts['rows'], 'row')} of {counted(len(users), 'user')}, "
        f"with {counted(len(experts), 'expert')} and {counted(len(facts['classes']), 'class')}."
    ]
    if users:
        own, offline = (
            sum(user[key] * user["rows"] for user in users) / facts["rows"]
            for key in ("error", "offline_error")
        )
        lines.append(
            f"Predicting each row before learning it: {own:.1%} error, "
            f"against {offline:.1%} for the offline model."
        )
    lines.append(f"Users whose status is bad: {len(bad):,}.")

    def leaders(weights: list[list[float]]) -> str:
        mean = np.mean(weights, 0) if weights else np.zeros(0)
        return ", ".join(
            f"{experts[index]}: {mean[index]:.0%}"
            for index in np.argsort(-mean, kind="stable")[:LEADING_EXPERTS]
        )

    rows = [
        (
            _name(user["user"]),
            f"{user['rows']:,}",
            f"{user['error']:.1%}",
            f"{user['offline_error']:.1%}",
            leaders(user["weights"]),
        )
        for user in users
    ]
    sections = [
        Section("Users", ("user", "rows", "error", "offline error", "largest weights"), rows)
    ]
    return lines, [Section("Bad statuses", ("user", "what to do"), bad)] * bool(bad) + sections


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    is_page = path.suffix.lower() in (".html", ".htm") or start[:1] in (b"", b"<")
    return is_page and not is_model(path)


def report(path: Path, html: Path | None, as_json: bool) -> None:
    """`jaxcl report`."""
    model = load_as(path, CLASSIFIER + ENSEMBLE, "report")
    if not model.__sklearn_is_fitted__():
        raise ValueError(f"{path} has learned nothing")
    if html and html.is_file() and not _is_replaceable(html):
        raise ValueError(f"--html names {html}, which is no page, and would be lost")
    if isinstance(model, ContinualClassifier):
        facts, arrange = classifier_facts(model), _classifier_sections
    else:
        facts, arrange = ensemble_facts(model), _ensemble_sections
    if as_json:
        # An array is taken a row at a time, as lists of all its numbers would be large.
        json.dump(facts, sys.stdout, default=lambda x: list(x) if x.ndim > 1 else x.tolist())
        print()
        return
    lines, sections = arrange(facts)
    if html:
        with replacing(html) as temporary:
            temporary.write_text(page(path.name, lines, sections), encoding="utf-8")
        say(f"Wrote {html}.")
        return
    print(*map(printable, lines), "", sep="\n")
    for section in sections:
        if len(section.columns) <= TERMINAL_COLUMNS:
            show_table(
                section.heading(TERMINAL_ROWS), section.columns, section.rows[:TERMINAL_ROWS]
            )
