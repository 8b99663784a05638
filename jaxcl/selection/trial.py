"""A trial: candidates' scores on the same held-out rows, and what follows from them.

A trial ranks its candidates, calibrates one, and records its outcomes for the forecast. `Measured`
does so on real rows, and `modelled.Modelled` on surrogates.
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor
from jaxcl.rules.fitted import ABSENT, softened
from jaxcl.selection import calibration
from jaxcl.selection.choice import Choice, Outcomes, Settings
from jaxcl.selection.held_out import Splits

RANKING_RIVALS = 12  # Ranking heeds this many wrong classes of a row. Calibrating heeds them all.

Scores = dict[Settings, np.ndarray]  # each (rows, classes), with -inf for a class that is ruled out


def answers(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the class that each row's scores name, or a wrong class if all are ruled out."""
    best = scores.argmax(1)
    ruled_out = np.isneginf(scores[:, 0]) & (best == 0)
    return np.where(ruled_out, (truth + 1) % scores.shape[1], best)


class Trial(abc.ABC):
    """What measured and modelled trials share.

    Attributes:
        part: The part that each held-out row stands for. `label` is its class.
        weight: The weight of the real rows that each stands for.
        scores: Each candidate's scores of those rows.
    """

    def __init__(self, splits: Splits, part: Tensor, weight: Tensor, scores: Scores) -> None:
        self.splits, self.folds, self.scores = splits, splits.judged, scores
        self.part, self.weight = part, weight.astype(float)
        self.label = self.folds.natural.label[part]

    @abc.abstractmethod
    def best(self, among: Sequence[Settings]) -> Settings:
        """Return the best candidate. A near tie goes to the earliest."""

    @abc.abstractmethod
    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Return the choice with its outcomes and, if asked to `calibrate`, a new temperature."""

    def task_errors(self, choice: Choice) -> np.ndarray:
        """Return each judged task's error, or NaN if it cannot be judged.

        Each task gets a trial of its own, since surrogates flatter a task of many rows the most.
        """
        moments = self.folds.natural
        errors = np.full(moments.tasks, np.nan)
        task = np.where(self._can_judge(self.part), moments.task[self.part], -1)
        for number in np.unique(task[task >= 0]):
            alone, own = replace(self.folds, emphasis=moments.task == number), task == number
            rows = self.part[own], self.weight[own], {x: self.scores[x][own] for x in self.scores}
            trial = type(self)(replace(self.splits, judged=alone), *rows)
            found = trial.assess(choice, calibrate=False).outcomes
            assert found is not None
            errors[number] = np.average(found.label != found.predicted, weights=found.weight)
        return errors

    def _can_judge(self, part: np.ndarray) -> np.ndarray:
        """A class whose rows are all in one fold is never both learned and held out."""
        label, fold = self.folds.natural.label, self.folds.fold
        folds_of_class = np.bincount(np.unique(label * (fold.max() + 1) + fold) // (fold.max() + 1))
        return self.splits.apart | (folds_of_class[label[part]] > 1)

    def _outcomes(self, part: np.ndarray, scores: np.ndarray, rows: int) -> Outcomes:
        label, task = self.folds.natural.label[part], self.folds.natural.task[part]
        fold = np.where(self._can_judge(part), self.folds.fold[part], -1)
        columns = label, answers(scores, label), task, fold
        narrow = np.min_scalar_type(-1 - int(np.max(columns)))  # They are saved with the model.
        label, predicted, task, fold = np.array(columns, narrow)
        return Outcomes(label, predicted, task, fold, rows, allowance=0.0)


class Measured(Trial):
    """A trial on real rows, whose scores need no correction."""

    def __init__(self, splits: Splits, part: Tensor, weight: Tensor, scores: Scores) -> None:
        super().__init__(splits, part, weight / weight.sum(dtype=float), scores)
        self._rows = round(1 / float(self.weight @ self.weight))  # equal rows that say as much
        for each in scores.values():
            each[~(np.abs(each) < -ABSENT / 2)] = -np.inf  # A wild row may overflow.

    def best(self, among: Sequence[Settings]) -> Settings:
        """Rank by the error, which is what counts, plus the Brier score, which is steadier."""
        losses = np.array([self._loss(self.scores[candidate]) for candidate in among])
        return among[int((losses <= losses.min() * empirical.NEAR_TIE + 1e-6).argmax())]

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Calibrate by the knee and the temperature with the least log loss, and keep the odds."""
        scores = self.scores[choice.settings]
        if calibrate:
            choice = min(self._calibrations(choice), key=self._log_loss)
        outcomes = self._outcomes(self.part, scores, self._rows)
        weight, odds = self.weight.astype(np.float32), self._odds(choice)
        return replace(choice, outcomes=replace(outcomes, weight=weight, odds=odds))

    def _loss(self, scores: np.ndarray) -> float:
        _, brier = calibration.judge(scores, self.label, self._rows, RANKING_RIVALS, self.weight)
        return float(self.weight @ (answers(scores, self.label) != self.label)) + brier

    def _calibrations(self, choice: Choice) -> Iterator[Choice]:
        """Try no knee, and knees at some shares of the best class's typical lead over the next."""
        scores = self.scores[choice.settings]
        best_two = np.sort(np.maximum(scores, ABSENT), axis=1)[:, -2:]
        leads = np.diff(best_two[best_two[:, 0] > ABSENT])
        typical = float(np.median(leads)) if leads.size else 0.0
        for knee in [None, *(share * typical for share in empirical.KNEES if typical > 0)]:
            soft = softened(scores, knee)
            temperature, _ = calibration.judge(soft, self.label, self._rows, None, self.weight)
            yield replace(choice, temperature=temperature, knee=knee)

    def _odds(self, choice: Choice) -> np.ndarray:
        logits = softened(self.scores[choice.settings], choice.knee)
        odds = calibration.log_odds(logits / np.float32(choice.temperature))
        return odds[np.arange(len(odds)), self.label].astype(np.float32)

    def _log_loss(self, choice: Choice) -> float:
        odds = self._odds(choice)
        return float(self.weight @ np.where(odds > -np.inf, np.logaddexp(0, -odds), 0))
