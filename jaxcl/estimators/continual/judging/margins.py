"""How far each rival class leads a stand-in's own, and what the spread of those margins shows."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from jaxcl.estimators.continual.storage.view import View

OUTCOMES, FEW_OUTCOMES = 4096, 1024


def averager(codes: np.ndarray, weights: np.ndarray) -> scipy.sparse.csr_array:
    """The matrix that takes the weighted mean of the rows with each code."""
    shares = weights / np.bincount(codes, weights)[codes]
    return scipy.sparse.csr_array((shares, (codes, np.arange(len(codes)))))


class Panel:
    """The stand-ins of all held-out folds, from which equally weighted *outcomes* are drawn."""

    def __init__(self, view: View, part: np.ndarray, weight: np.ndarray) -> None:
        self.part, self.label, self.rows = part, view.label[part], round(weight.sum())
        self.cell = np.unique(view.cell[part], return_inverse=True)[1]
        parts, first, in_part = np.unique(part, return_index=True, return_inverse=True)
        self.by_cell, self.by_part = averager(self.cell, weight), averager(in_part, weight)
        self.part_cell, self.part_rows = self.cell[first], view.counts[parts]
        count = OUTCOMES if len(part) > 2 * FEW_OUTCOMES else FEW_OUTCOMES
        places = (np.arange(count) + 0.5) * weight.sum() / count
        self.source = np.searchsorted(weight.cumsum(), places)  # each outcome's stand-in

    def margins(self, scores: np.ndarray) -> "Margins":
        """Those of scores (stand-ins, classes), in which -inf rules a class out."""
        own = scores[np.arange(len(scores)), self.label, None]
        known = np.isfinite(scores) & np.isfinite(own)
        leads = np.subtract(scores, own, out=np.zeros(scores.shape), where=known)
        means = self.by_cell @ leads / np.maximum(self.by_cell @ known, 1e-30)
        return Margins(self, scores, means, np.where(known, leads - means[self.cell], 0))

    def error(self, outcomes: np.ndarray) -> float:
        """The share of outcomes' scores that name the wrong class."""
        return float((outcomes.argmax(1) != self.label[self.source]).mean())


@dataclass(frozen=True)
class Margins:
    """One rule's scores on a panel."""

    panel: Panel
    scores: np.ndarray  # (stand-ins, classes)
    means: np.ndarray  # (cells, classes): of each class's lead over the cell's own
    deviations: np.ndarray  # (stand-ins, classes): from those

    def outcomes(self, spread: float | np.ndarray = 1.0) -> np.ndarray:
        """Scores (outcomes, classes) whose margins are `spread` times as wide."""
        source = self.panel.source
        return self.scores[source] + (spread - 1) * self.deviations[source]

    def nearness(self) -> np.ndarray:
        """(cells, classes): how many outcomes each rival would win with margins twice as wide."""
        panel, winner = self.panel, self.outcomes(2).argmax(1)
        counts = np.zeros_like(self.means)
        np.add.at(counts, (panel.cell[panel.source], winner), winner != panel.label[panel.source])
        return counts

    def excess(self, linear: "Margins") -> float:
        """The log of how much more real rows vary a quadratic rule's margins than stand-ins do.

        The variance between the parts' exact mean margins shows the real rows'. Whatever excess
        the rule's `linear` part seems to have can only be noise, and is taken off.
        """
        panel = self.panel
        freedom = np.bincount(panel.part_cell)[:, None] - 1
        variances = [panel.by_cell @ each.deviations**2 for each in (self, linear)]
        usable = (freedom > 0) & (variances[0] > 0) & (variances[1] > 0)
        if not usable.any():
            return 0.0
        nearness = self.nearness() + 1e-6

        def ratio(margins: Margins, variance: np.ndarray) -> float:
            ratios = margins._between_parts()[usable] / (freedom * variance)[usable]
            return max(float(np.average(ratios, weights=nearness[usable])), 1e-6)

        return max(float(np.log(ratio(self, variances[0]) / ratio(linear, variances[1]))), 0.0)

    def _between_parts(self) -> np.ndarray:
        panel = self.panel
        squares = np.zeros_like(self.means)
        means = panel.by_part @ self.deviations
        np.add.at(squares, panel.part_cell, panel.part_rows[:, None] * means**2)
        return squares
