"""What every rule offers, and how one is judged on held-out stand-ins."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators._padding import bucket, padded
from jaxcl.estimators.continual import _held_out
from jaxcl.estimators.continual._held_out import StandIns
from jaxcl.estimators.continual._view import Training, View
from jaxcl.rules import calibration

# Scores (rows, classes) of rows in a view's units, for a task's number or for an unknown task.
Scorer = Callable[[np.ndarray, int | None], np.ndarray]
Candidate = TypeVar("Candidate", bound=Hashable)

ROWS_TO_CHOOSE = 3000  # More held-out rows than this would not change a choice.
DRAWS_TO_CHOOSE = 4000
FEWEST_ROWS = 10  # With fewer, nothing is chosen or calibrated.
MOST_TASKS_JUDGED = 32


class Rule(ABC):
    """A way to classify, built lazily from one view."""

    def __init__(self, view: View, all_classes: bool) -> None:
        self.view, self.all_classes = view, all_classes

    @abstractmethod
    def fit(self, training: Training) -> Scorer:
        """The classifier that some of the folds give."""

    @abstractmethod
    def describe(self) -> str:
        """The rule and its settings, in words."""

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The classifier that all folds give."""
        return self.fit(Training(self.view))

    def temperature(self, task: int | None) -> float:
        """What to divide scores by so that their softmax is calibrated."""
        return self._unknown_temperature if task is None else self._known_temperature

    @functools.cached_property
    def _unknown_temperature(self) -> float:
        return self._calibrate(known_task=False)

    @functools.cached_property
    def _known_temperature(self) -> float:
        return self._calibrate(known_task=True)

    def _calibrate(self, known_task: bool) -> float:
        trial: Trial[None] = Trial()
        for training, stand_ins in choosing_folds(self.view):
            stand_ins = of_some_tasks(stand_ins) if known_task else stand_ins
            trial.add(None, score_stand_ins(self.fit(training), stand_ins, known_task), stand_ins)
        return trial.temperature(None)

    def allowed(self, task: int | None) -> np.ndarray:
        """Which classes a prediction may name."""
        if task is None or self.all_classes:
            return np.bincount(self.view.label, minlength=len(self.view.classes)) > 0
        return self.view.task_counts(task) > 0


def choosing_folds(view: View) -> list[tuple[Training, StandIns]]:
    """The held-out folds on which settings are chosen; none if there are too few rows."""
    if view.counts.sum() < FEWEST_ROWS:
        return []
    return list(_held_out.folds(view, enough_rows=ROWS_TO_CHOOSE, draws=DRAWS_TO_CHOOSE, seed=0))


def of_some_tasks(stand_ins: StandIns) -> StandIns:
    """The stand-ins of evenly spaced tasks, where each task needs a classifier of its own."""
    tasks = np.unique(stand_ins.task)
    kept = np.isin(stand_ins.task, tasks[:: -(-len(tasks) // MOST_TASKS_JUDGED)])
    rows = int(np.ceil(stand_ins.rows * kept.mean()))
    return StandIns(stand_ins.X[kept], stand_ins.label[kept], stand_ins.task[kept], rows)


def score_stand_ins(scorer: Scorer, stand_ins: StandIns, known_task: bool) -> np.ndarray:
    """Their scores, with or without their tasks."""
    if not known_task:
        return scorer(stand_ins.X, None)
    rows, scores = zip(*[(rows, scorer(stand_ins.X[rows], task)) for task, rows in rows_by_code(stand_ins.task)], strict=True)
    return np.concatenate(scores)[np.argsort(np.concatenate(rows))]


class Trial(Generic[Candidate]):
    """Candidates' scores on the same held-out folds."""

    def __init__(self) -> None:
        self._leads: dict[Candidate, list[np.ndarray]] = defaultdict(list)
        self._rows: dict[Candidate, int] = defaultdict(int)

    def add(self, candidate: Candidate, scores: Any, stand_ins: StandIns) -> None:
        """Record a candidate's scores on one fold."""
        count, slots = len(stand_ins.label), bucket(scores.shape[1], 16)
        table = np.full((bucket(count, 1024), slots), -np.inf, np.float32)
        table[:count, : scores.shape[1]] = scores
        leads = calibration.leads(table, padded(stand_ins.label, len(table)))
        self._leads[candidate].append(np.asarray(leads)[:count])
        self._rows[candidate] += stand_ins.rows

    def _judge(self, candidate: Candidate) -> tuple[float, float]:
        leads = np.concatenate(self._leads[candidate])
        length = bucket(len(leads), 4096)
        weights = padded(np.ones(len(leads), np.float32), length)
        temperature, brier = calibration.judge(padded(leads, length), weights, float(self._rows[candidate]))
        return float(temperature), float(brier)

    def best(self, default: Candidate) -> Candidate:
        """The candidate with the least Brier score; the earliest of those that all but tie."""
        briers = {candidate: self._judge(candidate)[1] for candidate in self._leads}
        least = min(briers.values(), default=0)
        return next((each for each, brier in briers.items() if brier <= least * 1.001 + 1e-6), default)

    def temperature(self, candidate: Candidate) -> float:
        """The temperature that calibrates a candidate; 1 if it was never scored."""
        return self._judge(candidate)[0] if candidate in self._leads else 1.0
