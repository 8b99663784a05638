"""How far each rival class leads a surrogate's own, and what the spread of those margins shows."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from jaxcl.selection.folds import Folds

OUTCOMES, FEW_OUTCOMES = 4096, 1024


def averager(codes: np.ndarray, weights: np.ndarray) -> "scipy.sparse.csr_array":
    """The matrix that takes the weighted mean of the rows with each code."""
    shares = (weights / np.bincount(codes, weights)[codes]).astype(np.float32)
    return scipy.sparse.csr_array((shares, (codes, np.arange(len(codes)))))


class Panel:
    """The surrogates of all held-out folds, from which equally weighted *outcomes* are drawn."""

    def __init__(self, folds: Folds, part: np.ndarray, weight: np.ndarray) -> None:
        moments = folds.natural
        self.part, self.label = part, moments.label[part]
        self.cell = np.unique(moments.cell[part], return_inverse=True)[1]
        parts, first, in_part = np.unique(part, return_index=True, return_inverse=True)
        self.rows = round(folds.effective_rows(parts))
        self.by_cell, self.by_part = averager(self.cell, weight), averager(in_part, weight)
        self.part_cell, self.part_rows = self.cell[first], moments.counts[parts]
        count = OUTCOMES if len(part) > 2 * FEW_OUTCOMES else FEW_OUTCOMES
        places = (np.arange(count) + 0.5) * weight.sum() / count
        self.source = np.searchsorted(weight.cumsum(), places)  # each outcome's surrogate
        self.truth = self.label[self.source]

    def margins(self, scores: np.ndarray) -> "Margins":
        """Those of scores (surrogates, classes), in which -inf rules a class out."""
        own = scores[np.arange(len(scores)), self.label, None]
        if np.isfinite(scores.min()):
            leads = scores - own
            means = self.by_cell @ leads
            return Margins(self, scores, means, leads - means[self.cell])
        known = np.isfinite(scores) & np.isfinite(own)
        leads = np.subtract(scores, own, out=np.zeros_like(scores), where=known)
        means = self.by_cell @ leads / np.maximum(self.by_cell @ known, 1e-30)
        return Margins(self, scores, means, np.where(known, leads - means[self.cell], 0))

    def answers(self, outcomes: np.ndarray) -> np.ndarray:
        """The class that each outcome's scores name. If all are ruled out, it is a wrong one."""
        best = outcomes.argmax(1)
        ruled_out = np.isneginf(outcomes[:, 0]) & (best == 0) & (self.truth == 0)
        return np.where(ruled_out, outcomes.shape[1] - 1, best)

    def error(self, outcomes: np.ndarray) -> float:
        """The share of outcomes' scores that name the wrong class."""
        return float((self.answers(outcomes) != self.truth).mean())


@dataclass(frozen=True)
class Margins:
    """One rule's scores on a panel."""

    panel: Panel
    scores: np.ndarray  # (surrogates, classes)
    means: np.ndarray  # (cells, classes): of each class's lead over the cell's own
    deviations: np.ndarray  # (surrogates, classes): from those

    def outcomes(self, spread: float | np.ndarray = 1.0) -> np.ndarray:
        """Scores (outcomes, classes) whose margins are `spread` times as wide."""
        scores, deviations = self._drawn
        return scores + (spread - 1) * deviations

    def nearness(self) -> np.ndarray:
        """(cells, classes): how many outcomes each rival would win with margins twice as wide."""
        panel, winner = self.panel, self.outcomes(2).argmax(1)
        pair = panel.cell[panel.source] * self.means.shape[1] + winner
        return np.bincount(pair, winner != panel.truth, self.means.size).reshape(self.means.shape)

    def overdispersion(self, linear: "Margins") -> float:
        """The log of how much more real rows vary a quadratic rule's margins than surrogates do.

        The variance between the parts' exact mean margins shows the real rows'. Whatever its
        `linear` part seems to have can only be noise, and is taken off.
        """
        usable = (self._expected > 0) & (linear._expected > 0)
        if not usable.any():
            return 0.0
        nearness = self.nearness()[usable] + 1e-6

        def ratio(margins: Margins) -> float:
            ratios = margins._between_parts[usable] / margins._expected[usable]
            return max(float(np.average(ratios, weights=nearness)), 1e-6)

        return max(float(np.log(ratio(self) / ratio(linear))), 0.0)

    @functools.cached_property
    def _drawn(self) -> tuple[np.ndarray, np.ndarray]:
        return self.scores.take(self.panel.source, 0), self.deviations.take(self.panel.source, 0)

    @functools.cached_property
    def _between_parts(self) -> np.ndarray:
        """(cells, classes): the sum of squares of the parts' mean margins, by their rows."""
        panel, squares = self.panel, np.zeros(self.means.shape)
        means = (panel.by_part @ self.deviations).astype(float)
        np.add.at(squares, panel.part_cell, panel.part_rows[:, None] * means**2)
        return squares

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        """What that sum would be if real rows varied as the surrogates do."""
        freedom = np.bincount(self.panel.part_cell)[:, None] - 1
        return freedom * (self.panel.by_cell @ self.deviations.astype(float) ** 2)
