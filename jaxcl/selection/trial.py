"""Ranking candidate settings, and saying how one fares, by their scores on held-out surrogates."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcl.selection import allowances, calibration
from jaxcl.selection.choice import Choice, Outcomes, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.margins import Margins, Panel

NEAR_TIE = 1.002
# A near tie goes to the span, since scaling by variance magnifies columns that are seldom used.
SPAN_FIRST = 1.05
RANKING_RIVALS = 12  # enough to rank candidates by; the temperature heeds all classes
WIDEST_SPREAD, BISECTIONS = 8.0, 12


class Scored:
    """Candidates' scores on the same held-out rows."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self._folds = splits, splits.judged
        self._turns: list[tuple[np.ndarray, np.ndarray]] = []
        self._scores: dict[Settings, list[np.ndarray]] = {}

    def __bool__(self) -> bool:
        """Whether there were enough rows to try anything."""
        return bool(self._turns)

    def add(self, part: np.ndarray, weight: np.ndarray, scores: dict[Settings, np.ndarray]) -> None:
        """Record one turn: its rows' parts and weights, and every candidate's scores."""
        self._turns.append((part, weight))
        for candidate, own in scores.items():
            self._scores.setdefault(candidate, []).append(own)

    def _can_judge(self, label: np.ndarray) -> np.ndarray:
        """A class whose rows are all in one fold is never both learned and held out."""
        pairs = np.unique([self._folds.natural.label, self._folds.fold], axis=1)
        return self._splits.apart | (np.bincount(pairs[0])[label] > 1)

    def _outcomes(
        self, part: np.ndarray, answers: np.ndarray, rows: int, allowance: float
    ) -> Outcomes:
        moments = self._folds.natural
        fold = np.where(self._can_judge(moments.label[part]), self._folds.fold[part], -1)
        columns = moments.label[part], answers, moments.task[part], fold
        narrow = np.min_scalar_type(-1 - int(np.max(columns)))  # They are saved with the model.
        label, predicted, task, fold = np.array(columns, narrow)
        return Outcomes(label, predicted, task, fold, rows, float(allowance))


class Trial(Scored):
    """Scores on surrogates.

    A quadratic candidate needs exact surrogates, and its linear part among the candidates.
    """

    def __init__(self, splits: Splits, *, votes: bool = False) -> None:
        """Scores that are `votes` have no margins, so their surrogates must include outliers."""
        super().__init__(splits)
        self.allowances, self._votes = allowances.FITTED, votes
        self._briers: dict[Settings, float] = {}
        self._overdispersions: dict[Settings, float] = {}
        self._margins: dict[Settings, Margins] = {}

    def best(self, among: Sequence[Settings]) -> Settings:
        """The candidate with the least Brier score; the earliest of those that all but tie.

        With few rows, one of many would win by luck, so it must beat the first by a standard error.
        """
        briers: dict[Settings, float] = {}
        good_enough = np.inf
        for candidate in among:
            brier = self._brier(candidate)
            # Taking back a gain only adds, so one that is already behind needs no more work.
            if candidate.is_quadratic and brier <= good_enough:
                gain = max(self._brier(candidate.linear_part) - brier, 0)
                overdispersion = self._overdispersion(candidate)
                brier += gain * self.allowances.lost_in_ranking(
                    self._folds, candidate, overdispersion
                )
            if self._folds.few and briers:
                rows = max(self._panel.rows, 1)
                brier += ((briers[among[0]] + 1 / rows) / (2 * rows)) ** 0.5
            by_variance = candidate.keywords.get("target") == "variance"
            briers[candidate] = brier * (SPAN_FIRST if by_variance else 1)
            good_enough = min(good_enough, briers[candidate] * NEAR_TIE + 1e-6)
        return next((each for each in among if briers[each] <= good_enough), among[0])

    def margins(self, candidate: Settings) -> Margins:
        """A candidate's margins on all turns. The last few are kept."""
        kept = self._margins
        if candidate in kept:
            kept[candidate] = kept.pop(candidate)  # It is now the latest.
        else:
            kept[candidate] = self._panel.margins(np.concatenate(self._scores[candidate]))
        if len(kept) > 3:
            del kept[next(iter(kept))]
        return kept[candidate]

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """A choice with its outcomes and, if wanted, its temperature; if it was tried."""
        if not self:
            return choice
        panel, (scores, allowance) = self._panel, self._simulate(choice)
        if calibrate:
            temperature, _ = calibration.judge(scores, panel.truth, panel.rows)
            choice = replace(choice, temperature=temperature, knee=None)
        part, answers = panel.part[panel.source], panel.answers(scores)
        return replace(choice, outcomes=self._outcomes(part, answers, panel.rows, allowance))

    def task_errors(self, choice: Choice) -> np.ndarray:
        """Each judged task's error, or NaN.

        Each has allowances of its own, since surrogates favour a task of many rows the most.
        """
        moments = self._folds.natural
        errors = np.full(moments.tasks, np.nan)
        if not self:
            return errors
        part, weight = map(np.concatenate, zip(*self._turns, strict=True))
        scores = {candidate: np.concatenate(each) for candidate, each in self._scores.items()}
        task = np.where(self._can_judge(moments.label[part]), moments.task[part], -1)
        for number in np.unique(task[task >= 0]):
            alone, own = self._folds.emphasised(moments.task == number), task == number
            trial = Trial(replace(self._splits, judged=alone), votes=self._votes)
            trial.add(part[own], weight[own], {each: scores[each][own] for each in scores})
            errors[number] = trial._panel.error(trial._simulate(choice)[0])
        return errors

    def _simulate(self, choice: Choice) -> tuple[np.ndarray, float]:
        """Scores (outcomes, classes) as real rows would have them, and the allowance for that."""
        folds, panel, error, allowed = self._folds, self._panel, self._panel.error, self.allowances
        if self._votes:
            votes = np.concatenate(self._scores[choice.settings])[panel.source]
            spreads = [allowed.outlier_spreads(folds, len(part)) for part, _ in self._turns]
            wrong = panel.answers(votes) != panel.truth
            gaussian = wrong[np.concatenate(spreads)[panel.source, 0] == 1].mean()
            return votes, allowed.doubt_of_tails(folds, wrong.mean() - gaussian)

        margins = self.margins(choice.settings)
        heavy = choice.spread * allowed.outlier_spreads(folds, len(panel.source))
        gaussian = error(margins.outcomes())
        if not choice.settings.is_quadratic:
            outcomes = margins.outcomes(heavy)
            return outcomes, allowed.doubt_of_tails(folds, error(outcomes) - gaussian)

        share = allowed.lost_in_forecast(folds, self._overdispersion(choice.settings))
        baseline = self.margins(choice.baseline or choice.settings.linear_part)
        gain = max(error(baseline.outcomes(heavy)) - gaussian, 0)
        return self._widened(margins, gaussian + share * gain), allowed.doubt_of_gain(gain)

    @functools.cached_property
    def _panel(self) -> Panel:
        return Panel(self._folds, *map(np.concatenate, zip(*self._turns, strict=True)))

    def _brier(self, candidate: Settings) -> float:
        if candidate not in self._briers:
            outcomes = self.margins(candidate).outcomes()
            _, self._briers[candidate] = calibration.judge(
                outcomes, self._panel.truth, self._panel.rows, RANKING_RIVALS
            )
        return self._briers[candidate]

    def _overdispersion(self, candidate: Settings) -> float:
        if candidate not in self._overdispersions:
            linear = self.margins(candidate.linear_part)
            self._overdispersions[candidate] = self.margins(candidate).overdispersion(linear)
        return self._overdispersions[candidate]

    def _widened(self, margins: Margins, error: float) -> np.ndarray:
        """Outcomes whose margins are just wide enough to have this error."""
        narrow, wide = 1.0, WIDEST_SPREAD
        for _ in range(BISECTIONS):
            middle = (narrow + wide) / 2
            enough = self._panel.error(margins.outcomes(middle)) > error
            narrow, wide = (narrow, middle) if enough else (middle, wide)
        return margins.outcomes(narrow)
