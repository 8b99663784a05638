"""Margins on surrogates: by how much each rival class leads a row's own class.

A margin is its cell's mean margin plus a deviation. Scaling the deviations models real rows that
spread more than the surrogates do.
"""

import functools

import numpy as np
import scipy

from jaxcl.selection.folds import Folds
from jaxcl.selection.held_out import evenly
from jaxcl.selection.trial import answers

OUTCOMES, FEW_OUTCOMES = 4096, 1024


class Panel:
    """The surrogates of all turns, and the equally weighted *outcomes* that are drawn from them.

    Attributes:
        part: Each surrogate's part. `label` is its class, and `cell` its cell among those judged.
        rows: How many real rows they stand for.
        source: Each outcome's surrogate. `truth` is its class.
    """

    def __init__(self, folds: Folds, part: np.ndarray, weight: np.ndarray) -> None:
        moments = folds.natural
        self.part, self.label = part, moments.label[part]
        self.cell = np.unique(moments.cell[part], return_inverse=True)[1]
        parts, first, in_part = np.unique(part, return_index=True, return_inverse=True)
        self.rows = round(folds.effective_rows(parts))
        self.by_cell, self.by_part = _averager(self.cell, weight), _averager(in_part, weight)
        self.part_cell, self.part_rows = self.cell[first], moments.counts[parts]
        self.source = evenly(weight, OUTCOMES if len(part) > 2 * FEW_OUTCOMES else FEW_OUTCOMES)
        self.truth = self.label[self.source]

    def error(self, outcomes: np.ndarray) -> float:
        """Return the share of scores (outcomes, classes) that name a wrong class."""
        return float((answers(outcomes, self.truth) != self.truth).mean())


def _averager(codes: np.ndarray, weights: np.ndarray) -> "scipy.sparse.csr_array":
    """Make the matrix that takes the weighted mean of the rows with each code."""
    shares = (weights / np.bincount(codes, weights)[codes]).astype(np.float32)
    return scipy.sparse.csr_array((shares, (codes, np.arange(len(codes)))))


class Margins:
    """One rule's margins on a panel, from scores (surrogates, classes) that may hold -inf.

    Attributes:
        means: Each class's mean lead over the cell's own class (cells, classes).
        deviations: Each surrogate's leads, less those means (surrogates, classes).
    """

    def __init__(self, panel: Panel, scores: np.ndarray) -> None:
        own = scores[np.arange(len(scores)), panel.label, None]
        if np.isfinite(scores.min()):
            leads = scores - own
            self.means = panel.by_cell @ leads
            self.deviations = leads - self.means[panel.cell]
        else:
            known = np.isfinite(scores) & np.isfinite(own)
            leads = np.subtract(scores, own, out=np.zeros_like(scores), where=known)
            self.means = panel.by_cell @ leads / np.maximum(panel.by_cell @ known, 1e-30)
            self.deviations = np.where(known, leads - self.means[panel.cell], 0)
        self.panel = panel
        self._drawn = scores.take(panel.source, 0), self.deviations.take(panel.source, 0)

    def outcomes(self, spread: float | np.ndarray = 1.0) -> np.ndarray:
        """Return scores (outcomes, classes) whose margins deviate `spread` times as much."""
        scores, deviations = self._drawn
        return scores + (spread - 1) * deviations

    def nearness(self) -> np.ndarray:
        """Count (cells, classes) the outcomes that each rival wins at twice the deviations."""
        panel, winner = self.panel, self.outcomes(2).argmax(1)
        pair = panel.cell[panel.source] * self.means.shape[1] + winner
        return np.bincount(pair, winner != panel.truth, self.means.size).reshape(self.means.shape)

    def overdispersion(self, linear: "Margins") -> float:
        """Return the log of how much more a quadratic rule's margins vary on real rows than here.

        Each part's mean margin is exact, so the variance between those means reveals the real
        rows' variance. Any excess that the rule's `linear` part shows is noise, and is divided out.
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
    def _between_parts(self) -> np.ndarray:
        """The sum of squares (cells, classes) of the parts' mean deviations, weighted by rows."""
        panel, squares = self.panel, np.zeros(self.means.shape)
        means = (panel.by_part @ self.deviations).astype(float)
        np.add.at(squares, panel.part_cell, panel.part_rows[:, None] * means**2)
        return squares

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        """What `_between_parts` would be if real rows varied as the surrogates do."""
        freedom = np.bincount(self.panel.part_cell)[:, None] - 1
        return freedom * (self.panel.by_cell @ self.deviations.astype(float) ** 2)
