"""Ranking candidate rules, and saying how one fares, by their scores on held-out stand-ins."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from jaxcl.estimators.continual.judging import allowances
from jaxcl.estimators.continual.judging.margins import Margins, Panel
from jaxcl.estimators.continual.judging.spread import final_spread
from jaxcl.estimators.continual.judging.stand_ins import StandIns
from jaxcl.estimators.continual.storage.view import View
from jaxcl.rules import calibration

Candidate = TypeVar("Candidate", bound=Hashable)

NEAR_TIE = 1.002
FEW_CLASSES = 4  # They get a smaller compiled program of their own.
WIDEST_SPREAD, BISECTIONS = 8.0, 12


@dataclass(frozen=True)
class Verdict:
    """One candidate's simulated outcomes on new rows, equally weighted."""

    part: np.ndarray
    predicted: np.ndarray
    rows: int  # the real rows behind them
    temperature: float
    doubt: float  # how far off their error may be because real rows are not stand-ins


class Trial(Generic[Candidate]):
    """Candidates' scores on the same held-out folds."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._folds: list[tuple[np.ndarray, np.ndarray]] = []
        self._scores: dict[Candidate, list[np.ndarray]] = {}
        self._quadratic: dict[Candidate, tuple[Candidate, float]] = {}

    def next_fold(self, stand_ins: StandIns) -> None:
        """Begin a fold, on which every candidate must then be scored."""
        self._folds.append((stand_ins.part, stand_ins.weight))

    def add(
        self,
        candidate: Candidate,
        scores: np.ndarray,
        *,
        linear_part: Candidate | None = None,
        optimism: float = 0.0,
    ) -> None:
        """Record scores (stand-ins, classes).

        A quadratic rule needs exact stand-ins, the candidate that is its `linear_part`, and its
        `allowances.optimism`.
        """
        self._scores.setdefault(candidate, []).append(scores[:, : len(self._view.classes)].copy())
        if linear_part is not None and linear_part != candidate:
            self._quadratic[candidate] = linear_part, optimism

    def best(self, default: Candidate, among: Mapping[Candidate, float]) -> Candidate:
        """The candidate with the least Brier score; the earliest of those that all but tie.

        `among` gives the candidates, and for each a handicap that multiplies its score.
        """
        view, margins = self._view, functools.lru_cache(2)(self._margins)
        spread = allowances.ranking_spread(view)
        brier = functools.cache(lambda each: self._judge(margins(each).outcomes(spread))[1])

        def discounted(candidate: Candidate) -> float:
            if candidate not in self._quadratic:
                return brier(candidate)
            linear, optimism = self._quadratic[candidate]
            gain = max(brier(linear) - brier(candidate), 0)
            excess = margins(candidate).excess(margins(linear))
            return brier(candidate) + allowances.lost_in_ranking(view, gain, excess, optimism)

        briers = {each: discounted(each) * among[each] for each in among if each in self._scores}
        good_enough = min(briers.values(), default=0) * NEAR_TIE + 1e-6
        return next((each for each in briers if briers[each] <= good_enough), default)

    def spread(self, candidate: Candidate, fitted: np.ndarray) -> float:
        """A linear candidate's `final_spread`, from its scores of all parts' means."""
        if candidate not in self._scores:
            return 1.0
        fitted = fitted[:, : len(self._view.classes)]
        return final_spread(self._view, self._margins(candidate), fitted)

    def verdict(
        self, candidate: Candidate, *, baseline: Candidate | None = None, spread: float = 1.0
    ) -> Verdict | None:
        """How a candidate fares; None if there were too few rows to try it.

        A quadratic rule's gain is measured from `baseline`, the best linear rule. A linear rule's
        margins are taken to be `spread` times as wide as the stand-ins'.
        """
        if candidate not in self._scores:
            return None
        margins, error = self._margins(candidate), self._panel.error
        gaussian = error(margins.outcomes())
        heavy = spread * allowances.outlier_spreads(self._view, len(self._panel.source))
        if candidate not in self._quadratic:
            outcomes = margins.outcomes(heavy)
            light = error(margins.outcomes(spread))
            doubt = allowances.linear_doubt(self._view, error(outcomes) - light, light - gaussian)
            return self._verdict(outcomes, doubt)

        linear = self._quadratic[candidate][0]
        excess = margins.excess(self._margins(linear))
        baseline = linear if baseline is None else baseline
        gain = max(error(self._margins(baseline).outcomes(heavy)) - gaussian, 0)
        lost, doubt = allowances.lost_in_forecast(self._view, gain, excess)
        return self._verdict(self._widened(margins, gaussian + lost), doubt)

    def verdict_on_votes(self, candidate: Candidate) -> Verdict | None:
        """Likewise for votes, which have no margins: their stand-ins must include the outliers."""
        if candidate not in self._scores:
            return None
        panel, votes = self._panel, np.concatenate(self._scores[candidate])
        spreads = np.concatenate(
            [allowances.outlier_spreads(self._view, len(part)) for part, _ in self._folds]
        )
        wrong = (votes.argmax(1) != panel.label)[panel.source]
        gaussian = wrong[spreads[panel.source, 0] == 1].mean()
        doubt = allowances.linear_doubt(self._view, wrong.mean() - gaussian)
        return self._verdict(votes[panel.source], doubt)

    @functools.cached_property
    def _panel(self) -> Panel:
        return Panel(self._view, *map(np.concatenate, zip(*self._folds, strict=True)))

    def _margins(self, candidate: Candidate) -> Margins:
        return self._panel.margins(np.concatenate(self._scores[candidate]))

    def _widened(self, margins: Margins, error: float) -> np.ndarray:
        """Outcomes whose margins are just wide enough to have this error."""
        narrow, wide = 1.0, WIDEST_SPREAD
        for _ in range(BISECTIONS):
            middle = (narrow + wide) / 2
            enough = self._panel.error(margins.outcomes(middle)) > error
            narrow, wide = (narrow, middle) if enough else (middle, wide)
        return margins.outcomes(narrow)

    def _judge(self, outcomes: np.ndarray) -> tuple[float, float]:
        panel, classes = self._panel, outcomes.shape[1]
        slots = FEW_CLASSES if classes <= FEW_CLASSES else self._view.slots
        table = np.full((len(outcomes), slots), -np.inf, np.float32)
        table[:, :classes] = outcomes
        temperature, brier = calibration.judge(table, panel.label[panel.source], float(panel.rows))
        return float(temperature), float(brier)

    def _verdict(self, outcomes: np.ndarray, doubt: float) -> Verdict:
        panel, (temperature, _) = self._panel, self._judge(outcomes)
        return Verdict(panel.part[panel.source], outcomes.argmax(1), panel.rows, temperature, doubt)
