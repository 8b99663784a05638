"""`tune_task_weights` and `trade_off`: checks their arguments, and turns task ids into numbers."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.checks import check_choice, mapping_of, number
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators.predictor import Predictor
from jaxcl.selection.weighting import GOALS, Judge

COLUMNS = ["before", "before_low", "before_high", "after", "after_low", "after_high"]


class Tuning:
    """A model, with the rows to judge it on: its own folds, or the state `held_out`."""

    def __init__(self, predictor: Predictor, held_out: Any, known_task: bool, errors: str) -> None:
        check_choice("errors", errors, ("auto", "classes", "pairs"))
        state, options = predictor.state, predictor.options
        other = held_out or state
        own, cells = (_cells(each, each.statistics(options)) for each in (state, other))
        has_pairs = options.rule == "oscl"
        by_pairs = errors == "pairs" or (errors == "auto" and has_pairs and cells <= own)
        if by_pairs and not has_pairs:
            raise ValueError(f"errors='pairs' needs rule='oscl', not {options.rule!r}")
        ids.check_known("(task, class) in held_out:", cells if by_pairs else (), own)
        ids.check_known("class in held_out:", {label for _, label in cells}, set(state.classes))
        self._trained = positions(state.tasks)
        self._judged = positions(other.tasks)
        if known_task and options.unknown_task == "error":
            ids.check_known("task in held_out:", self._judged, self._trained)
        told = np.array([self._trained.get(task, -1) for task in other.tasks])
        rows = held_out and state.beside(held_out).statistics(options)
        model = predictor.statistics, predictor.request, predictor.fitted.selection
        pairs = options.priors if by_pairs else None
        self._judge = Judge(*model, rows, told, bool(known_task), pairs)
        # Equal weights are as none, except to OSCL: with none, each task has its own labels.
        given = dict(options.task_weights or {})
        self._present = dict.fromkeys(state.tasks if given or not has_pairs else (), 1.0) | given

    def tune(self, goal: str, caps: Mapping[Id, float]) -> tuple[dict, dict, pd.DataFrame]:
        """Return the weights to use from now on, the judged tasks' errors with them, and why."""
        check_choice("goal", goal, tuple(GOALS))
        mapping_of(number("[0, inf)")).check("caps", caps)
        ids.check_known("task in caps:", caps, self._judged)
        limits = np.array([caps.get(task, np.inf) for task in self._judged], float)
        verdict = self._judge.tune(goal, limits)
        self._check_judged(verdict[1].errors() if verdict else limits * np.nan, caps)
        assert verdict is not None
        weights, before, after = verdict
        errors = (before if weights is None else after).errors()
        if (errors > limits).any():
            best = zip(self._judged, after.errors(), limits, strict=True)
            missed = (
                f"task {x!r} reaches {e:.4g} against {cap:g}" for x, e, cap in best if e > cap
            )
            raise ValueError(f"the caps cannot be met: at best {', '.join(missed)}")

        tasks = pd.Index(list(self._judged), name="task", dtype=object)
        report = pd.DataFrame(np.c_[before.intervals(), after.intervals()], tasks, COLUMNS)
        report["taken"], chosen = weights is not None, self._present
        if weights is not None:
            chosen = dict(zip(self._trained, (weights / weights.mean()).tolist(), strict=True))
        return chosen, dict(zip(self._judged, errors.tolist(), strict=True)), report

    def trade_off(self, first: Id, second: Id, shares: Any) -> np.ndarray:
        """Return two tasks' errors (shares, 2) as the first takes each share of the weight."""
        ids.check_known("task", (first, second), self._trained)
        ids.check_known("task in held_out:", (first, second), self._judged)
        if first == second:
            raise ValueError(f"first and second must be two tasks, not both {first!r}")
        shares = np.asarray(shares, float)
        if shares.ndim != 1 or not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError("shares must be a list of numbers in [0, 1]")
        curve = self._judge.trade_off(self._trained[first], self._trained[second], shares)
        for errors in curve:
            self._check_judged(errors, (first, second))
        return curve[:, [self._judged[first], self._judged[second]]]

    def _check_judged(self, errors: np.ndarray, needed: Collection[Id]) -> None:
        """Refuse if a `needed` task, or every task, has no error."""
        lacking = [task for task, place in self._judged.items() if np.isnan(errors[place])]
        if len(lacking) < len(self._judged):
            lacking = [task for task in lacking if task in needed]
        if lacking:
            raise ValueError(
                f"too few rows or folds to measure the error of task {ids.listing(lacking)}. "
                "Learn more rows, or pass held_out."
            )


def _cells(state: Any, statistics: Any) -> set[tuple[Id, Id]]:
    pairs = zip(statistics.task.tolist(), statistics.label.tolist(), strict=True)
    return {(state.tasks[task], state.classes[label]) for task, label in pairs}
