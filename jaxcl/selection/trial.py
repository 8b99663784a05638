"""A trial: candidates' scores on the same held-out rows, and what follows from them.

A trial ranks its candidates, calibrates one, and records its outcomes for the forecast. `Measured`
does so on real rows, and `modelled.Modelled` on surrogates.
"""

import abc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl.rules.fitted import ABSENT, softened
from jaxcl.selection import calibration, sets
from jaxcl.selection.choice import Choice, Outcomes, Settings
from jaxcl.selection.folds import Splits

RANKING_RIVALS = 12  # Ranking heeds this many wrong classes of a row. Calibrating heeds them all.

# One turn: its rows' parts, their weights, and each candidate's scores (rows, classes) of them.
Turn = tuple[np.ndarray, np.ndarray, dict[Settings, np.ndarray]]


def joined_scores(turns: list[Turn], candidate: Settings) -> np.ndarray:
    """Join a candidate's scores from all turns. A class that is ruled out has -inf."""
    return np.concatenate([scores[candidate] for _, _, scores in turns])


def answers(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the class that each row's scores name, or a wrong class if all are ruled out."""
    best = scores.argmax(1)
    ruled_out = np.isneginf(scores[:, 0]) & (best == 0)
    return np.where(ruled_out, (truth + 1) % scores.shape[1], best)


class Trial(abc.ABC):
    """What measured and modelled trials share. There is at least one turn."""

    def __init__(self, splits: Splits, turns: list[Turn]) -> None:
        self.splits, self.folds, self.turns = splits, splits.judged, turns
        self.part = np.concatenate([part for part, _, _ in turns])
        self.weight = np.concatenate([weight for _, weight, _ in turns], dtype=float)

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
        scores = {each: joined_scores(self.turns, each) for each in self.turns[0][2]}
        task = np.where(self._can_judge(self.part), moments.task[self.part], -1)
        for number in np.unique(task[task >= 0]):
            alone, own = self.folds.emphasised(moments.task == number), task == number
            turn = self.part[own], self.weight[own], {each: scores[each][own] for each in scores}
            trial = type(self)(replace(self.splits, judged=alone), [turn])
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

    def __init__(self, splits: Splits, turns: list[Turn]) -> None:
        super().__init__(splits, turns)
        self._truth = self.folds.natural.label[self.part]
        self._share = self.weight / self.weight.sum()
        self._rows = round(1 / float(self._share @ self._share))  # equal rows that say as much

    def best(self, among: Sequence[Settings]) -> Settings:
        """Rank by the error, which is what counts, plus the Brier score, which is steadier."""
        losses = np.array([self._loss(self._scores(candidate)) for candidate in among])
        return among[int((losses <= losses.min() * empirical.NEAR_TIE + 1e-6).argmax())]

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Calibrate by the knee and the temperature with the least log loss, and keep the odds."""
        scores = self._scores(choice.settings)
        if calibrate:
            calibrated = [self._with_knee(choice, scores, knee) for knee in _knees(scores)]
            choice = min(calibrated, key=lambda each: self._log_loss(each, scores))
        outcomes = self._outcomes(self.part, scores, self._rows)
        weight, odds = self._share.astype(np.float32), self._odds(choice, scores)
        return replace(choice, outcomes=replace(outcomes, weight=weight, odds=odds))

    def _scores(self, candidate: Settings) -> np.ndarray:
        scores = joined_scores(self.turns, candidate)
        return np.where(np.abs(scores) < -ABSENT / 2, scores, -np.inf)  # A wild row may overflow.

    def _loss(self, scores: np.ndarray) -> float:
        _, brier = calibration.judge(scores, self._truth, self._rows, RANKING_RIVALS, self._share)
        return float(self._share @ (answers(scores, self._truth) != self._truth)) + brier

    def _with_knee(self, choice: Choice, scores: np.ndarray, knee: float | None) -> Choice:
        soft = softened(scores, knee)
        temperature, _ = calibration.judge(soft, self._truth, self._rows, None, self._share)
        return replace(choice, temperature=temperature, knee=knee)

    def _odds(self, choice: Choice, scores: np.ndarray) -> np.ndarray:
        logits = softened(scores, choice.knee) / np.float32(choice.temperature)
        return sets.log_odds(logits)[np.arange(len(scores)), self._truth].astype(np.float32)

    def _log_loss(self, choice: Choice, scores: np.ndarray) -> float:
        odds = self._odds(choice, scores)
        return float(self._share @ np.where(odds > -np.inf, np.logaddexp(0, -odds), 0))


def _knees(scores: np.ndarray) -> list[float | None]:
    """List no knee, and knees at some shares of the best class's typical lead over the next."""
    best_two = np.sort(np.maximum(scores, ABSENT), axis=1)[:, -2:]
    leads = np.diff(best_two[best_two[:, 0] > ABSENT])
    typical = float(np.median(leads)) if leads.size else 0.0
    return [None, *(share * typical for share in empirical.KNEES if typical > 0)]
