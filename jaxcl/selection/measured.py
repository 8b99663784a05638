"""Ranking candidate settings, and saying how one fares, by their scores on real held-out rows."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl.rules.fitted import ABSENT, softened
from jaxcl.selection import calibration, sets
from jaxcl.selection.choice import Choice, Settings
from jaxcl.selection.trial import NEAR_TIE, RANKING_RIVALS, Scored

KNEES = (None, 1.0, 0.25, 1 / 16)  # in typical leads of the best class over the next


class Measurement(Scored):
    """As a `Trial`, for kept rows. They need no allowance."""

    def best(self, among: Sequence[Settings]) -> Settings:
        """The candidate with the least `loss`; the earliest of those that all but tie."""
        losses = np.array([self.loss(candidate) for candidate in among])
        return among[int((losses <= losses.min() * NEAR_TIE + 1e-6).argmax())]

    def loss(self, candidate: Settings) -> float:
        """The error, which is what counts, plus the Brier score, which is steadier."""
        scores = self._of(candidate)
        _, brier = calibration.judge(scores, self._truth, self._rows, RANKING_RIVALS, self._weight)
        return float(self._weight @ (self._answers(scores) != self._truth)) + brier

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """A choice with its outcomes and, if wanted, its temperature; if it was tried."""
        if not self:
            return choice
        scores = self._of(choice.settings)
        if calibrate:
            choice = min(
                self._calibrations(choice, scores), key=lambda x: self._log_loss(x, scores)
            )
        outcomes = self._outcomes(self._part, self._answers(scores), self._rows, 0.0)
        weight, odds = self._weight.astype(np.float32), self._odds(choice, scores)
        return replace(choice, outcomes=replace(outcomes, weight=weight, odds=odds))

    def task_errors(self, choice: Choice) -> np.ndarray:
        """Each judged task's error, or NaN."""
        moments = self._folds.natural
        if not self:
            return np.full(moments.tasks, np.nan)
        wrong = self._answers(self._of(choice.settings)) != self._truth
        weight, task = self._weight * self._can_judge(self._truth), moments.task[self._part]
        mistakes, totals = (np.bincount(task, x, moments.tasks) for x in (weight * wrong, weight))
        return np.where(totals > 0, divide(mistakes, totals), np.nan)

    def _calibrations(self, choice: Choice, scores: np.ndarray) -> list[Choice]:
        best_two = np.sort(np.maximum(scores, ABSENT), axis=1)[:, -2:]
        leads = np.diff(best_two[best_two[:, 0] > ABSENT])
        typical, found = float(np.median(leads)) if leads.size else 0.0, []
        for share in KNEES if typical > 0 else KNEES[:1]:
            knee = share and share * typical
            soft = softened(scores, knee)
            temperature, _ = calibration.judge(soft, self._truth, self._rows, None, self._weight)
            found.append(replace(choice, temperature=temperature, knee=knee))
        return found

    def _odds(self, choice: Choice, scores: np.ndarray) -> np.ndarray:
        logits = softened(scores, choice.knee) / np.float32(choice.temperature)
        return sets.log_odds(logits)[np.arange(len(scores)), self._truth].astype(np.float32)

    def _log_loss(self, choice: Choice, scores: np.ndarray) -> float:
        odds = self._odds(choice, scores)
        return float(self._weight @ np.where(odds > -np.inf, np.logaddexp(0, -odds), 0))

    def _of(self, candidate: Settings) -> np.ndarray:
        """A wild row may have overflowed."""
        scores = np.concatenate(self._scores[candidate])
        return np.where(np.abs(scores) < -ABSENT / 2, scores, -np.inf)

    def _answers(self, scores: np.ndarray) -> np.ndarray:
        """Where all classes are ruled out, it is a wrong one."""
        wrong = (self._truth + 1) % scores.shape[1]
        return np.where(np.isneginf(scores.max(1)), wrong, scores.argmax(1))

    @functools.cached_property
    def _part(self) -> np.ndarray:
        return np.concatenate([part for part, _ in self._turns])

    @functools.cached_property
    def _truth(self) -> np.ndarray:
        return self._folds.natural.label[self._part]

    @functools.cached_property
    def _weight(self) -> np.ndarray:
        weight = np.concatenate([weight for _, weight in self._turns], dtype=float)
        return weight / weight.sum()

    @functools.cached_property
    def _rows(self) -> int:
        """How many equal rows would say as much."""
        return round(1 / float(self._weight @ self._weight))
