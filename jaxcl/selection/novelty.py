"""Novelty: a row's distance from the nearest class, and the distance that usual rows reach.

The distance uses a covariance that is half the pooled one and half the class's own. The pooled one
alone gives the Mahalanobis distance of Lee, Lee, Lee and Shin, "A Simple Unified Framework for
Detecting Out-of-Distribution Samples and Adversarial Attacks", 2018.
"""

import functools
from dataclasses import replace

import numpy as np
import scipy

from jaxcl._core import empirical
from jaxcl._core.arrays import cholesky, solve_lower
from jaxcl.rules import covariances, fitted
from jaxcl.selection import calibration, held_out, search
from jaxcl.stats.moments import Moments
from jaxcl.stats.view import View

LEAST_SHRINKAGE = 1e-3  # so that a column that hardly varies within classes does not decide alone
RARE = 0.05  # An event is strange if a smaller share of usual rows would show it.
GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over the unit interval.


class Distances:
    """Measures rows against each class. It whitens by the pooled covariance, then uses Woodbury."""

    def __init__(self, moments: Moments, shrinkage: float, rank: int) -> None:
        """Keep `rank` directions of each class's own covariance. With 0, use the pooled one."""
        self._present = moments.by_class.weights > 0
        self._whitener = cholesky(covariances.shrunk(moments, "class", shrinkage, "identity"))
        self._means = solve_lower(self._whitener, moments.by_class.means)
        self.directions = self._means[:, None][:, :0]  # (classes, rank, features)
        if rank:
            factors = solve_lower(self._whitener, moments.factors("class", rank))
            variances, vectors = np.linalg.eigh(factors @ factors.mT)
            self.directions = vectors.mT @ factors / (1 + abs(variances[..., None])) ** 0.5
        self._centres = (self.directions * self._means[:, None]).sum(2)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return the squared distances (rows, classes), divided by the number of features."""
        (classes, rank, features), means, found = self.directions.shape, self._means, []
        for rows in fitted.passes(self, X, classes):
            with np.errstate(all="ignore"):  # A row may be wild.
                rows = solve_lower(self._whitener, rows)
                squares = (rows**2).sum(1)[:, None] - 2 * rows @ means.T + (means**2).sum(1)
                along = rows @ self.directions.reshape(classes * rank, features).T
                along = along.reshape(len(rows), classes, rank) - self._centres
                found.append(squares - np.einsum("ijk,ijk->ij", along, along))
        squares = np.concatenate(found, dtype=float).clip(0) * (2 if rank else 1) / features
        return np.where(self._present & ~np.isnan(squares), squares, np.inf)


class Novelty:
    """The distances of rows in a view's units, and their thresholds. It has no task weights."""

    def __init__(self, view: View) -> None:
        self.view, self._folds = view, held_out.Folds.of(view)
        self._shrinkage = max(covariances.estimated_shrinkage(view.moments), LEAST_SHRINKAGE)
        self._rank = search.affordable_rank(self._folds, "class")
        self.distances = Distances(view.moments, self._shrinkage, self._rank)
        self._constants = view.store.extremes()[:, view.gain == 0]

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Return rows' distances from the nearest class, plus more if a constant column changed."""
        values, (least, greatest) = features[:, self.view.gain == 0], self._constants
        changed = (np.maximum(least - values, values - greatest) > 1e-6 * np.abs(values)).any(1)
        return self.distances(self.view.standardised(features)).min(1) + changed * self._surprise

    def threshold(self, false_alarms: float) -> float:
        """Return the score that this share of usual rows exceed: measured if enough are kept."""
        if self._folds.kept is not None:
            scores, weight = self._measured
            if len(scores) * false_alarms >= 1:
                return -calibration.least(-scores, weight, false_alarms)
        scores, weight, excess = self._modelled
        # Real rows' distances vary more than surrogates', so spread them by log-normal factors.
        variance = empirical.OUTWARD_SHARE * np.log1p(max(excess, 0))
        normal = scipy.special.ndtri((0.5 + GOLDEN * np.arange(len(scores))) % 1)
        scores = scores * np.exp(variance**0.5 * normal - variance / 2)
        return float(np.quantile(scores, 1 - false_alarms, weights=weight, method="inverted_cdf"))

    @functools.cached_property
    def _surprise(self) -> float:
        """What a change in a constant column adds to a score. A usual row's score is about 1.

        By Good and Turing's estimate, a usual row is as likely to be the first to change a feature
        as a learned row is to be the only one that did. That feature has a variance of 1 / rows.
        """
        rows, variances = self.view.moments.counts.sum(), self.view.moments.variances
        changed_once = np.count_nonzero((variances > 0) & (variances * rows < 1.5))
        return max(RARE * float(rows) / (changed_once + 1) - 1, 0)

    @functools.cached_property
    def _measured(self) -> tuple[np.ndarray, ...]:
        """The kept rows' held-out scores, and their weights."""
        return self._held_out(self._folds)[:2]

    @functools.cached_property
    def _modelled(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The surrogates' scores and weights, and how much more real rows' distances vary."""
        folds = replace(self._folds, kept=None)
        scores, weight, part, own = self._held_out(folds)
        if held_out.can_be_exact(folds) and folds.form == "cell":
            factors, excess = _excess_by_parts(folds, part, weight, own)
            return factors * scores, weight, excess
        return scores, weight, _excess_by_traces(folds, self.view.traces())

    def _held_out(self, folds: held_out.Folds) -> tuple[np.ndarray, ...]:
        """Return held-out rows' scores, weights, parts, and distances from their own classes."""
        turns = []
        for moments, rows in held_out.turns(
            held_out.Splits(folds, folds, thorough=True), exact=True
        ):
            found = Distances(moments, self._shrinkage, self._rank)(rows.X)
            own = found[np.arange(len(found)), folds.natural.label[rows.part]]
            left_out = np.full(len(own), 1 - moments.weights.sum() / folds.whole.weights.sum())
            seen = self.distances(rows.X).min(1)
            columns = rows.part, rows.weight, own, found.min(1), seen, left_out
            turns.append(np.array(columns)[:, own < np.inf])
        if not sum(turn.size for turn in turns):
            raise ValueError("there are too few rows, or folds, to tell how far usual rows stray")
        part, weight, own, unseen, seen, left_out = np.hstack(turns)
        # Correct for the fold that was left out. An unseen row lies too far by as much as a learned
        # row lies too near, and both errors shrink in proportion to the rows learned.
        if (total := weight @ unseen) > 0:
            unseen *= 1 - (1 - weight @ seen / total) * left_out / (2 - left_out)
        return unseen, weight, part.astype(int), own


def _excess_by_parts(
    folds: held_out.Folds, part: np.ndarray, weight: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, float]:
    """Estimate how much more real rows' distances vary than exact surrogates' do.

    A part's mean distance is the same for its surrogates as for its real rows, so the differences
    between a cell's parts reveal the real variance.

    Returns:
        Factors that make each part like its cell's median part, since one far row would otherwise
        move all of its part's surrogates outward; and the excess, as a share of the squared mean.
    """
    parts, place = np.unique(part, return_inverse=True)
    means = (np.bincount(place, weight * own) / np.bincount(place, weight)).clip(1e-30)
    cells, cell = np.unique(folds.natural.cell[parts], return_inverse=True)
    medians = np.array(scipy.ndimage.median(means, cell, np.arange(len(cells))))[cell]
    # The gaps are scaled to those of single rows. A few far rows do not move their median.
    gaps = (folds.natural.counts[parts] ** 0.5 * np.abs(means / medians - 1))[means != medians]
    real = (np.median(gaps) / scipy.special.ndtri(0.75)) ** 2 if len(gaps) else 0
    modelled = np.average((own / means[place] - 1) ** 2, weights=weight)
    return (medians / means)[place], float((real - modelled) / (1 + modelled))


def _excess_by_traces(folds: held_out.Folds, traces: np.ndarray) -> float:
    """Estimate the same excess without exact surrogates, from the traces of parts' covariances."""
    moments, known = folds.natural, np.flatnonzero(traces > 0)
    cells, cell = np.unique(moments.cell[known], return_inverse=True)
    if len(known) <= len(cells):
        return 0.0
    freedom, traces = folds.rows[known] - 1, traces[known]
    of_cell = (np.bincount(cell, freedom * traces) / np.bincount(cell, freedom))[cell]
    within = freedom @ (traces / of_cell - 1) ** 2 / (len(known) - len(cells))
    between = np.average((of_cell / np.average(of_cell, weights=freedom) - 1) ** 2, weights=freedom)
    pooled = moments.scatter("class").astype(float)
    gaussian = 2 * np.vdot(pooled, pooled) / pooled.trace() ** 2
    return float((within + between * (not moments.own_scatters) - gaussian) / (1 + gaussian))
