"""How strange a row is: its distance from the nearest class. And how strange usual rows are."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from jaxcl.rules import distances
from jaxcl.selection import few_rows, search, sets, sizes, surrogates
from jaxcl.selection.allowances import FITTED, Allowances
from jaxcl.selection.folds import Folds, Splits
from jaxcl.stats.moments import Moments

LEAST_SHRINKAGE = 1e-3  # so that a column that hardly varies within classes does not decide alone
GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over the unit interval.


@dataclass(frozen=True)
class Novelty:
    """Of standardised rows, beside some folds."""

    folds: Folds
    traces: np.ndarray  # of each part's own covariance, or NaN

    def scores(self, X: np.ndarray) -> np.ndarray:
        """The squared distance from the nearest class, for each feature."""
        return self._distances(self._whole, self.folds.whole, X).min(1)

    def threshold(self, false_alarms: float, allowances: Allowances = FITTED) -> float:
        """The score that this share of usual rows would exceed."""
        scores, weight, _ = self._usual
        if self.folds.kept is not None and len(scores) * false_alarms >= 1:
            return -sets.least(-scores, weight, false_alarms)
        scores, weight, excess = self._modelled._usual
        variance = allowances.outward * np.log1p(max(excess, 0))
        normal = scipy.special.ndtri((0.5 + GOLDEN * np.arange(len(scores))) % 1)
        scores = scores * np.exp(variance**0.5 * normal - variance / 2)
        return float(np.quantile(scores, 1 - false_alarms, weights=weight, method="inverted_cdf"))

    @functools.cached_property
    def _modelled(self) -> "Novelty":
        return self if self.folds.kept is None else Novelty(self.folds.modelled, self.traces)

    @functools.cached_property
    def _settings(self) -> tuple[float, int]:
        return max(few_rows.shrinkage(self.folds.whole), LEAST_SHRINKAGE), sizes.rank(
            self.folds, "class"
        )

    @functools.cached_property
    def _whole(self) -> distances.Distances:
        return distances.fit(self.folds.whole, *self._settings)

    def _distances(
        self, fitted: distances.Distances, moments: Moments, X: np.ndarray
    ) -> np.ndarray:
        present = moments.by_class.weights > 0
        with np.errstate(all="ignore"):
            found = search.scores(fitted, X, None, np.ones_like(present))
        return np.where(present & ~np.isnan(found), found, np.inf).astype(float)

    @functools.cached_property
    def _usual(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Held-out rows' scores and weights, and how much more real rows' distances vary."""
        folds, turns = self.folds, []
        for moments, rows in surrogates.turns(Splits(folds, folds, thorough=True), exact=True):
            held_out = self._distances(distances.fit(moments, *self._settings), moments, rows.X)
            own = held_out[np.arange(len(rows.X)), folds.natural.label[rows.part]]
            left_out = 1 - moments.weights.sum() / folds.whole.weights.sum()
            found = [
                rows.part,
                rows.weight,
                own,
                held_out.min(1),
                self.scores(rows.X),
                0 * rows.part + left_out,
            ]
            turns.append(np.array(found)[:, own < np.inf])
        if not sum(turn.size for turn in turns):
            raise ValueError("there are too few rows, or folds, to tell how far usual rows stray")
        part, weight, own, unseen, seen, left_out = np.hstack(turns)
        # An unseen row lies as much further than it should as a learned one lies nearer, and both
        # in inverse proportion to the rows learned.
        if (total := weight @ unseen) > 0:
            unseen *= 1 - (1 - weight @ seen / total) * left_out / (2 - left_out)
        if folds.kept is not None:
            return unseen, weight, 0.0
        if surrogates.can_be_exact(folds) and folds.form == "cell":
            evened, excess = _by_parts(folds, part.astype(int), weight, own)
            return evened * unseen, weight, excess
        return unseen, weight, self._by_traces()

    def _by_traces(self) -> float:
        """That variance where parts share a covariance: by the rows' plain squared lengths."""
        moments, known = self.folds.natural, np.flatnonzero(self.traces > 0)
        cell = np.unique(moments.cell[known], return_inverse=True)[1]
        if len(known) <= len(np.unique(cell)):
            return 0.0
        freedom, traces = self.folds.rows[known] - 1, self.traces[known]
        of_cell = (np.bincount(cell, freedom * traces) / np.bincount(cell, freedom))[cell]
        within = freedom @ (traces / of_cell - 1) ** 2 / (len(known) - cell.max() - 1)
        between = np.average(
            (of_cell / np.average(of_cell, weights=freedom) - 1) ** 2, weights=freedom
        )
        pooled = moments.scatter("class").astype(float)
        gaussian = 2 * np.vdot(pooled, pooled) / pooled.trace() ** 2
        return float((within + between * (not moments.own_scatters) - gaussian) / (1 + gaussian))


def _by_parts(
    folds: Folds, part: np.ndarray, weight: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, float]:
    """Factors that make each part as its cell's median one; and real distances' further variance.

    A part's mean distance is the same for its surrogates and its real rows. So how those means
    differ within a cell shows the real variance, here as a squared share of the mean. But one far
    row would move all its part's surrogates out, which the factors undo.
    """
    parts, place = np.unique(part, return_inverse=True)
    means = (np.bincount(place, weight * own) / np.bincount(place, weight)).clip(1e-30)
    cells, cell = np.unique(folds.natural.cell[parts], return_inverse=True)
    medians = np.array(scipy.ndimage.median(means, cell, np.arange(len(cells))))[cell]
    # In standard deviations of one row. Their median is not moved by a few far rows either.
    gaps = (folds.natural.counts[parts] ** 0.5 * np.abs(means / medians - 1))[means != medians]
    real = (np.median(gaps) / scipy.special.ndtri(0.75)) ** 2 if len(gaps) else 0
    modelled = np.average((own / means[place] - 1) ** 2, weights=weight)
    return (medians / means)[place], float((real - modelled) / (1 + modelled))
