"""Task weights by task id: reading them, and choosing them by gradient."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from jaxcl import oscl, stats
from jaxcl.estimators._ids import Id, check_known
from jaxcl.estimators.continual.rules.oscl import OsclRule
from jaxcl.estimators.continual.storage.view import Training, View


def check_by_task(name: str, values: Any) -> None:
    """Refuse anything but a mapping of task ids to finite numbers that are not negative."""
    if not isinstance(values, Mapping):
        raise ValueError(f"{name} must map task ids to numbers, not be a {type(values).__name__}")
    for task, value in values.items():
        if not (isinstance(value, Real) and 0 <= float(value) < np.inf):
            raise ValueError(
                f"{name} must be finite and not negative, but task {task!r} has {value!r}"
            )


def in_order(view: View, weights: Mapping[Id, float] | None) -> np.ndarray | None:
    """A weight for each of the view's tasks."""
    if not weights:
        return None
    check_known("task in task_weights:", weights, view.task_number)
    ordered = np.array([weights.get(task, 1.0) for task in view.tasks], float)
    if not ordered.any():
        raise ValueError("task_weights are all zero")
    return ordered / ordered.max()


def _split(rule: OsclRule, held_out: View | None) -> tuple[oscl.Problem, stats.Cells | None]:
    """A problem, and other rows' cells to measure it on if there are any.

    One of the model's own folds would not do: it has so few rows of a small task that the weights
    would chase their noise.
    """
    view, budget = rule.view, rule.options.budget
    if held_out is None:
        return rule.problem(Training(view)), None
    known = {key[1:] for key in view.keys}
    check_known("(task, class) in held_out:", {key[1:] for key in held_out.keys}, known)
    labels = np.array(
        [view.classes.index(label) if label in view.classes else 0 for label in held_out.classes]
    )
    layers = rule.grid.layer[[view.task_number[task] for task in held_out.tasks]]
    return rule.problem(Training(view)), rule.grid.cells(Training(held_out), budget, labels, layers)


def tune(
    rule: OsclRule, goal: str, caps: Mapping[Id, float], held_out: View | None, known_task: bool
) -> tuple[dict[Id, float], dict[Id, float]]:
    """The weights for a goal, scaled to average 1, and the errors with them."""
    tasks = rule.view.tasks
    check_by_task("caps", caps)
    check_known("task in caps:", caps, rule.view.task_number)
    limits = rule.padded_weights(np.array([caps.get(task, np.inf) for task in tasks]), np.inf)
    problem, cells = _split(rule, held_out)
    result = oscl.tune_weights(
        problem, goal, caps=limits, held_out=cells, threshold="task" if known_task else "shared"
    )
    errors = dict(zip(tasks, result.errors.tolist(), strict=False))
    status = oscl.Status(int(result.status))
    if oscl.Status.NOT_FINITE in status:
        raise ValueError(status.message)
    if oscl.Status.CAPS_UNMET in status:
        missed = ", ".join(
            f"task {task!r} reaches {errors[task]:.4g} against {cap:g}"
            for task, cap in caps.items()
            if errors[task] > cap
        )
        raise ValueError(f"the caps cannot be met: at best {missed}")
    weights = np.asarray(result.task_weights, float)[: len(tasks)]
    return dict(zip(tasks, (weights / weights.mean()).tolist(), strict=True)), errors


def trade_off(
    rule: OsclRule, first: Id, second: Id, shares: Any, held_out: View | None, known_task: bool
) -> np.ndarray:
    """Two tasks' errors along the line between their weights."""
    check_known("task", (first, second), rule.view.task_number)
    shares = np.asarray(shares, float)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("shares must lie in [0, 1]")
    both = [rule.view.task_number[task] for task in (first, second)]
    problem, cells = _split(rule, held_out)
    curve = oscl.trade_off(
        problem, shares, *both, held_out=cells, threshold="task" if known_task else "shared"
    )
    return np.asarray(curve.errors)[:, both]
