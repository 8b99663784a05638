"""An evaluation's facts as sentences and tables."""

from collections import Counter
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl.cli._page import MOST_SHADED, Section, id_text
from jaxcl.cli._terminal import counted
from jaxcl.cli.scoring._facts import Facts

CONFUSIONS_LISTED = 15
CLASSES_AT_A_GLANCE = 5  # whose confusion needs no list
EXTRA_COLUMNS = {"forecast": "forecast", "offline_error": "offline error", "precision": "precision"}


def arranged(facts: Facts) -> tuple[list[str], list[Section]]:
    """Long tables come last, so that they hide nothing."""
    lines = [
        f"{_with_interval(facts)} on {counted(facts['rows'], 'row')}.",
        *_expectation(facts),
        _probabilities(facts),
        "The intervals assume that rows are independent of each other.",
    ]
    roles = {"classes": "class", "tasks": "task", "users": "user"}
    scores = [_scores(role, facts[key]) for key, role in roles.items() if key in facts]
    sections = [
        _confusion(facts),
        *_commonest_confusions(facts),
        _reliability(facts["calibration"]["bins"]),
        *sorted(scores, key=lambda section: len(section.rows)),
    ]
    return lines, sections


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _ends(score: Facts) -> str:
    return "" if score["low"] is None else f"{score['low']:.1%} to {score['high']:.1%}"


def _with_interval(score: Facts) -> str:
    return f"{score['error']:.1%} error (90% interval {_ends(score)})"


def _expectation(facts: Facts) -> list[str]:
    """What the model expected of new rows, and whether these bear it out."""
    if "offline_error" in facts:
        return [f"The offline model has {facts['offline_error']:.1%} error on the same rows."]
    if expected := facts.get("forecast"):
        lines = [f"Forecast{' for a known task' * expected['known_task']}: {expected['text']}."]
        if expected := expected["for_these_tasks"]:
            lines.append(f"Forecast for just these tasks: {_with_interval(expected)}.")
        expected, name = expected or facts["forecast"], "the forecast"
        cause = "These rows may differ from those learned, or those may depend on each other."
    elif expected := facts.get("running_error"):
        lines, name = [f"While learning: {expected['text']}."], "the running error"
        cause = "Here it learns nothing between rows, and the stream may have moved."
    else:
        return []
    if facts["agrees"] is None:
        return lines
    if facts["agrees"]:
        return [*lines, f"The error agrees with {name}: their intervals overlap."]
    is_higher, unknown = facts["error"] > expected["error"], facts["rows_with_unknown_labels"]
    if not is_higher:
        cause = "These rows may be easier than those learned, or be among them."
    elif 0 < unknown < facts["rows"]:
        rest = (facts["mistakes"] - unknown) / (facts["rows"] - unknown)
        cause = f"Without the labels that the model never learned, it is {rest:.1%}."
    how = "higher" if is_higher else "lower"
    return [*lines, f"They disagree: the error is clearly {how} than {name}. {cause}"]


def _probabilities(facts: Facts) -> str:
    calibration, loss = facts["calibration"], facts["log_loss"]
    where = " where the label is known" * bool(facts["rows_with_unknown_labels"])
    return ("" if loss is None else f"Log loss {loss:.3f}{where}. ") + (
        f"Calibration error {calibration['error']:.1%}: on average it is "
        f"{calibration['confidence']:.1%} sure, and {1 - facts['error']:.1%} right."
    )


def _scores(role: str, groups: list[Facts]) -> Section:
    """A row for each class, task or user."""
    extras = [key for key in EXTRA_COLUMNS if any(each.get(key) is not None for each in groups)]
    rows = [
        (
            id_text(group[role]) + " (not learned)" * (not group["known"]),
            f"{group['rows']:,}",
            _percent(group["error"]),
            _ends(group),
            *(_percent(group[key]) for key in extras),
        )
        for group in sorted(groups, key=lambda group: -group["mistakes"])
    ]
    columns = role, "rows", "error", "90% interval", *map(EXTRA_COLUMNS.get, extras)
    return Section(f"By {role}, most mistakes first", columns, rows)


def _mistakes(facts: Facts) -> list[Facts]:
    return [pair for pair in facts["confusion"] if pair["true"] != pair["predicted"]]


def _confusion(facts: Facts) -> Section:
    """Of very many classes, it shows those that take part in most mistakes."""
    title, classes = (
        "Confusion: each true class's rows, by what they are taken for",
        facts["classes"],
    )
    if len(classes) > MOST_SHADED:
        involved = Counter[Any]()
        for pair in _mistakes(facts):
            involved.update(dict.fromkeys((pair["true"], pair["predicted"]), pair["rows"]))
        worst = sorted(range(len(classes)), key=lambda at: -involved[classes[at]["class"]])
        title += f" (the {MOST_SHADED} most confused of {len(classes):,}; --json has all)"
        classes = [classes[at] for at in sorted(worst[:MOST_SHADED])]
    row_of = positions(each["class"] for each in classes)
    column_of = positions(each["class"] for each in classes if each["known"])
    counts = np.zeros((len(row_of), len(column_of)), int)
    for pair in facts["confusion"]:
        if pair["true"] in row_of and pair["predicted"] in column_of:
            counts[row_of[pair["true"]], column_of[pair["predicted"]]] = pair["rows"]
    rows = [
        (label, *(f"{count:,}" if count else "" for count in own))
        for label, own in zip(row_of, counts.tolist(), strict=True)
    ]
    totals = np.array([[each["rows"] or 1] for each in classes])
    return Section(title, ("", *column_of), rows, counts / totals)


def _commonest_confusions(facts: Facts) -> list[Section]:
    rows_of = {each["class"]: each["rows"] for each in facts["classes"]}
    pairs = sorted(_mistakes(facts), key=lambda pair: -pair["rows"])[:CONFUSIONS_LISTED]
    rows = [
        (x["true"], x["predicted"], f"{x['rows']:,}", f"{x['rows'] / rows_of[x['true']]:.1%}")
        for x in pairs
    ]
    columns = "true class", "taken for", "rows", "of the class"
    is_needed = bool(rows) and len(rows_of) > CLASSES_AT_A_GLANCE
    return [Section("The commonest confusions", columns, rows, names=2)] * is_needed


def _reliability(bins: list[Facts]) -> Section:
    rows = [
        (
            f"{each['from']:.0%} to {each['to']:.0%}",
            f"{each['rows']:,}",
            _percent(each["confidence"]),
            _percent(1 - each["error"]),
        )
        for each in bins
    ]

    def picture(plots: Any) -> Any:
        confidence, counts, errors = (
            [x[key] for x in bins] for key in ("confidence", "rows", "error")
        )
        return plots.reliability(confidence, 1 - np.array(errors), counts)

    title = "Reliability: how often it is right, by how sure it is"
    return Section(title, ("confidence", "rows", "mean", "right"), rows, picture=picture)
