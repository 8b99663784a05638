"""Judging candidate rules by their scores on held-out stand-ins.

Counting the stand-ins' mistakes would flatter a quadratic rule many times over, because Gaussian
rows lack the look-alikes that real classes have. So each cell's score margins are instead taken to
be Gaussian themselves, with the stand-ins' mean, which is exact. Their spread is scaled to what
the variance between the parts' mean margins shows the real rows' to be, and then by `TAILS`.

That gives the better forecast, but is unfair to rules whose margins really are skewed. Candidates
are therefore ranked on margins that are scaled in the same way and keep their shape.
"""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import scipy.sparse

from jaxcl.estimators.continual._stand_ins import StandIns
from jaxcl.estimators.continual._view import View
from jaxcl.rules import calibration

Candidate = TypeVar("Candidate", bound=Hashable)

# Real margins have a heavier low side than Gaussian ones. One factor serves all data and rules;
# docs/forecasts.md says where it comes from and how it was checked.
TAILS = 1.12
OUTCOMES = 8192
TERMS = 16  # An outcome sums this many stand-ins' deviations, which makes it nearly Gaussian.
NEAR_TIE = 1.002


@dataclass(frozen=True)
class Verdict:
    """One candidate's simulated outcomes on new rows, equally weighted."""

    part: np.ndarray
    predicted: np.ndarray
    rows: int  # the real rows behind them
    temperature: float
    brier: float


def _averager(codes: np.ndarray, weights: np.ndarray) -> scipy.sparse.csr_array:
    shares = weights / np.bincount(codes, weights)[codes]
    return scipy.sparse.csr_array((shares, (codes, np.arange(len(codes)))))


class _Panel:
    """The stand-ins of all held-out folds, and the random numbers that all candidates share."""

    def __init__(self, view: View, part: np.ndarray, weight: np.ndarray) -> None:
        self.part, self.label, self.rows = part, view.label[part], round(weight.sum())
        self.cell = np.unique(view.cell[part], return_inverse=True)[1]
        parts, first, in_part = np.unique(part, return_index=True, return_inverse=True)
        self.by_cell, self.by_part = _averager(self.cell, weight), _averager(in_part, weight)
        self.part_cell, self.part_rows = self.cell[first], view.counts[parts]

        self.source = np.searchsorted(
            weight.cumsum(), (np.arange(OUTCOMES) + 0.5) * weight.sum() / OUTCOMES
        )
        random, sizes, cell = (
            np.random.default_rng(0),
            np.bincount(self.cell),
            self.cell[self.source, None],
        )
        picks = (sizes.cumsum() - sizes)[cell] + (
            random.random((OUTCOMES, TERMS)) * sizes[cell]
        ).astype(int)
        terms = np.argsort(self.cell, kind="stable")[picks]
        factors = random.choice([-1, 1], terms.shape) * np.sqrt(
            weight[terms] / weight[terms].sum(1, keepdims=True)
        )
        starts = np.arange(0, terms.size + 1, TERMS)
        self.mixer = scipy.sparse.csr_array(
            (factors.ravel(), terms.ravel(), starts), (OUTCOMES, len(part))
        )

    def _margins(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's mean lead of every class over its own, and each stand-in's deviation."""
        own = scores[np.arange(len(scores)), self.label, None]
        known = np.isfinite(scores) & np.isfinite(own)
        margins = np.subtract(scores, own, out=np.zeros(scores.shape), where=known)
        shares = self.by_cell @ known
        means = np.divide(
            self.by_cell @ margins, shares, out=np.full(shares.shape, -np.inf), where=shares > 0
        )
        return means, np.where(known, margins - means[self.cell], 0)

    def variance_ratio(self, scores: np.ndarray) -> float:
        """The real margins' variance over the stand-ins', most of all for close rivals."""
        means, deviations = self._margins(scores)
        between = np.zeros_like(means)
        np.add.at(
            between, self.part_cell, self.part_rows[:, None] * (self.by_part @ deviations) ** 2
        )
        freedom, variances = np.bincount(self.part_cell)[:, None] - 1, self.by_cell @ deviations**2
        usable = (freedom > 0) & (variances > 0) & np.isfinite(means)
        if not usable.any():
            return 1.0
        freedom = np.broadcast_to(freedom, means.shape)[usable]
        ratios = between[usable] / freedom / variances[usable]
        distances = means[usable] ** 2 / variances[usable] / max(ratios.mean(), 1)
        return max(
            float(np.average(ratios, weights=freedom * np.exp((distances.min() - distances) / 6))),
            1e-6,
        )

    def simulate(self, scores: np.ndarray, spread: float, gaussian: bool) -> np.ndarray:
        """Scores (outcomes, classes) whose margins are `spread` times as wide."""
        means, deviations = self._margins(scores)
        deviations = self.mixer @ deviations if gaussian else deviations[self.source]
        simulated = means[self.cell[self.source]] + spread * deviations
        was_learned = np.isfinite(scores[self.source, self.label[self.source]])
        return np.where(was_learned[:, None], simulated, scores[self.source])


class Trial(Generic[Candidate]):
    """Candidates' scores on the same held-out folds."""

    def __init__(self, view: View, *, votes: bool = False) -> None:
        """Scores that are `votes` have no margins to speak of, and are taken as they come."""
        self._view, self._votes = view, votes
        self._folds: list[tuple[np.ndarray, np.ndarray]] = []
        self._scores: dict[Candidate, list[np.ndarray]] = {}
        self._handicaps: dict[Candidate, float] = {}
        self._controls: dict[Candidate, Candidate] = {}

    def next_fold(self, stand_ins: StandIns) -> None:
        """Begin a fold, on which every candidate must then be scored."""
        self._folds.append((stand_ins.part, stand_ins.weight))

    def add(
        self,
        candidate: Candidate,
        scores: np.ndarray,
        *,
        control: Candidate | None = None,
        handicap: float = 1,
    ) -> None:
        """Record scores (stand-ins, classes).

        A quadratic rule needs exact stand-ins, and a `control`: the candidate that is its linear
        part. What varies between that one's parts is noise, or the folds' differing classifiers.
        A `handicap` multiplies the Brier score when candidates are ranked.
        """
        self._scores.setdefault(candidate, []).append(
            np.array(scores[:, : len(self._view.classes)])
        )
        self._handicaps[candidate] = handicap
        if control is not None:
            self._controls[candidate] = control

    @functools.cached_property
    def _panel(self) -> _Panel:
        return _Panel(self._view, *map(np.concatenate, zip(*self._folds, strict=True)))

    def verdict(self, candidate: Candidate, *, gaussian: bool = True) -> Verdict | None:
        """How a candidate fared; None if there were too few rows to try it."""
        if candidate not in self._scores:
            return None
        panel, scores = self._panel, np.concatenate(self._scores[candidate])
        ratio = 1.0
        if candidate in self._controls:
            control = np.concatenate(self._scores[self._controls[candidate]])
            ratio = max(panel.variance_ratio(scores) / panel.variance_ratio(control), 1)
        scores = (
            scores[panel.source]
            if self._votes
            else panel.simulate(scores, TAILS * ratio**0.5, gaussian)
        )
        table = np.full((OUTCOMES, self._view.slots), -np.inf, np.float32)
        table[:, : scores.shape[1]] = scores
        temperature, brier = calibration.judge(table, panel.label[panel.source], float(panel.rows))
        return Verdict(
            panel.part[panel.source], scores.argmax(1), panel.rows, float(temperature), float(brier)
        )

    def best(self, default: Candidate, *, among: Iterable[Candidate] | None = None) -> Candidate:
        """The candidate with the least Brier score; the earliest of those that all but tie."""
        briers = {
            each: verdict.brier * self._handicaps[each]
            for each in among or self._scores
            if (verdict := self.verdict(each, gaussian=False))
        }
        least = min(briers.values(), default=0)
        return next(
            (each for each, brier in briers.items() if brier <= least * NEAR_TIE + 1e-6), default
        )
