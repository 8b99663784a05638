"""An evaluation's facts as sentences and tables."""

from collections import Counter

import numpy as np

from jaxcl.cli.findings import MOST_SHADED, Facts, Findings, Section, counted, name_text

CONFUSIONS_LISTED = 15
CLASSES_AT_A_GLANCE = 5  # The confusion of so few needs no list of its largest cells.
GROUPS = {"classes": "class", "tasks": "task", "users": "user"}
OPTIONAL_COLUMNS = ("forecast", "offline_error", "precision")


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
