"""How strange a row is: its distance from the nearest class. And how strange usual rows are."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from jaxcl.rules import distances
from jaxcl.selection import few_rows, search, sets, sizes, surrogates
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

    def threshold(self, false_alarms: float) -> float:
        """The score that this share of usual rows would exceed."""
        scores, weight = self._usual
        if self.folds.kept is not None and len(scores) * false_alarms >= 1:
            return -sets.least(-scores, weight, false_alarms)
        scores, weight = self._modelled._usual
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
    def _usual(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores that new rows like the old would have, and their weights."""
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
        if folds.kept is None:
            exact = surrogates.can_be_exact(folds) and folds.form == "cell"
            excess = (
                _unexplained(folds, part.astype(int), weight, own) if exact else self._by_traces()
            )
            variance = np.log1p(max(excess, 0))
            normal = scipy.special.ndtri((0.5 + GOLDEN * np.arange(len(own))) % 1)
            unseen *= np.exp(variance**0.5 * normal - variance / 2)
        return unseen, weight

    def _by_traces(self) -> float:
        """As `_unexplained`, where parts share a covariance: by the rows' plain squared lengths."""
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


def _unexplained(folds: Folds, part: np.ndarray, weight: np.ndarray, own: np.ndarray) -> float:
    """How much more real rows' distances vary than surrogates', as a squared share of their mean.

    A part's mean distance is the same for both, and how those differ within a cell shows the rest.
    """

    def means(code: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (np.bincount(code, weight * values) / np.bincount(code, weight).clip(1e-30))[code]

    cell, first = folds.natural.cell[part], np.unique(part, return_index=True)[1]
    relative = own / np.maximum(means(cell, own), 1e-30) - 1
    between = folds.natural.counts[part[first]] @ means(part, relative)[first] ** 2
    real = between / max(len(first) - len(np.unique(cell)), 1)
    modelled = np.average(relative**2, weights=weight)
    return float((real - modelled) / (1 + modelled))
