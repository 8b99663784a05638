"""The commands' view of a `ContinualClassifier`."""

from typing import Any

import numpy as np

from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.findings import MOST_SHADED, Facts, Findings, Section, counted
from jaxcl.cli.scoring import error_text, judge, with_interval

# A file's reader must find this module's container. Searching for it would load scikit-learn.
from jaxcl.estimators import continual_state  # noqa: F401
from jaxcl.estimators.continual_options import ContinualOptions
from jaxcl.estimators.options import checked_options
from jaxcl.estimators.predictor import Predictor
from jaxcl.selection.forecast import Forecast
from jaxcl.tables.kinds import describe_kinds

WHY_WORSE = "These rows may differ from those learned, or those may depend on each other."


class ContinualAdapter(Adapter):
    """A classifier of tasks, which can forecast its own error."""

    kind = "ContinualClassifier"
    uses = Adapter.uses.union(
        ["learn", "merge", "--task", "--task-name", "--class-name", "--groups"],
        ["--weight", "--map-of", "--sets", "--novel", "--false-alarms", "--text", "--categorical"],
    )

    def make(self, options: dict[str, Any], learned: Any, only_predicts: bool) -> Any:
        """To predict, return a `Predictor`. Without scikit-learn, it starts in half the time."""
        if not only_predicts:
            return super().make(options, learned, only_predicts)
        return Predictor.of(learned, checked_options(ContinualOptions(**options), learned.state))

    def kinds(self) -> str:
        """Say how each column was read. A fill code counts as a gap only if it is taken as one."""
        state = self.state
        return describe_kinds(state.columns, state.resolved.encoding) if state else ""

    def prepare(self) -> None:
        """Choose the settings, and fit the rules."""
        if self.state:
            self.model.predictor().prepare()

    def compare(self, facts: Facts) -> list[str]:
        """Set the forecast beside the error: in all, for each class and for each task."""
        known_task = "tasks" in facts
        forecast = self.model.forecast(known_task=known_task)
        told = _forecast_facts(forecast)
        told.update(known_task=known_task, for_these_tasks=None)
        facts |= {"forecast": told, "agrees": None}
        lines = [f"Forecast{' for a known task' * known_task}: {forecast}."]
        for each in facts.get("tasks", ()):
            each["forecast"] = forecast.per_task.get(each["task"]) if forecast.rows else None
        if not forecast.rows:  # There were too few rows to tell.
            return lines
        by_class = dict(zip(self.classes, 1 - forecast.confusion.diagonal(), strict=True))
        for each in facts["classes"]:
            each["forecast"] = by_class.get(each["class"])
        if known_task and {each["task"] for each in facts["tasks"]} < set(self.owners):
            told["for_these_tasks"] = self._forecast_for(facts["tasks"], forecast)
            lines.append(f"Forecast for just these tasks: {error_text(told['for_these_tasks'])}.")
        return [*lines, judge(facts, told["for_these_tasks"] or told, "the forecast", WHY_WORSE)]

    def _forecast_for(self, tasks: list[Facts], forecast: Forecast) -> Facts:
        """Return the forecast for a table that has only some of the tasks.

        It rests on their share of the held-out rows, and is no surer than the forecast for all.
        """
        error = np.average([x["forecast"] for x in tasks], weights=[x["rows"] for x in tasks])
        sizes = {x: self.state.task_rows(at).sum() for at, x in enumerate(self.owners)}
        share = sum(sizes[each["task"]] for each in tasks) / sum(sizes.values())
        rows = max(round(forecast.rows * share), 1)
        return with_interval(float(error), rows, (forecast.high - forecast.low) / 2)

    def summary(self) -> str:
        """Count the classes and the tasks."""
        return f"{counted(len(self.classes), 'class')} in {counted(len(self.owners), 'task')}"

    def report(self) -> Findings:
        """Give the rule, and the forecast by task and by class."""
        forecast, counts, classes = self.model.forecast(), self.model.counts_, self.classes
        tasks = [
            {"task": task, "rows": sum(own), "rows_by_class": own, "error": forecast.per_task[task]}
            for task, own in zip(self.owners, counts.tolist(), strict=True)
        ]
        facts = {
            "rows": int(counts.sum()),
            "features": self.model.n_features_in_,
            "rule": self.model.describe_rule(),
            "covariance": self.model.covariance_form_,
            "classes": classes,
            "tasks": tasks,
            "forecast": _forecast_facts(forecast),
            "confusion": forecast.confusion,
        }
        size = f"{counted(facts['rows'], 'row')} of {counted(facts['features'], 'feature')}"
        lines = [
            f"{size}, in {counted(len(tasks), 'task')} and {counted(len(classes), 'class')}.",
            f"Forecast for new rows: {forecast}.",
            "It assumes that rows are independent, and that new ones are like the old.",
            f"Rule: {facts['rule']}.",
        ]
        errors = [each["error"] for each in tasks], 1 - forecast.confusion.diagonal()
        if not forecast.rows:
            errors = ["?"] * len(tasks), ["?"] * len(classes)
        by_task = zip(self.owners, counts.sum(1), (counts > 0).sum(1), errors[0], strict=True)
        by_class = zip(classes, counts.sum(0), errors[1], strict=True)
        sections = [
            Section("Tasks", ["task", "rows", "classes", "forecast error"], [*by_task]),
            Section("Classes", ["class", "rows", "forecast error"], [*by_class]),
        ]
        if forecast.rows:
            sections.append(_confusion(forecast.confusion, classes))
        return Findings(facts, lines, sections)


def _forecast_facts(forecast: Forecast) -> Facts:
    names = "error", "low", "high", "rows", "measured"
    return {name: getattr(forecast, name) for name in names} | {"text": str(forecast)}


def _confusion(shares: np.ndarray, classes: list[Any]) -> Section:
    """Return the forecast confusion as a shaded table or, for very many classes, as a picture."""
    title, headings = "Confusion: each true class, by what it is taken for", ["", *classes]
    if len(classes) > MOST_SHADED:
        return Section(title, headings, [], picture=lambda plots: plots.confusion(shares, classes))
    cells = [[f"{share:.0%}" if share >= 0.005 else "" for share in row] for row in shares]
    rows = [[label, *own] for label, own in zip(classes, cells, strict=True)]
    return Section(title, headings, rows, shades=shares)
