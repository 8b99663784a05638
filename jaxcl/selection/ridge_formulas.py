"""Formulas that do for ridge what folds do for the other rules. The kernel rule has no folds.

`best_penalties` maximises the marginal likelihood. With g the number of a block's weights that the
rows determine, and s the residual variance, the block's best penalty is `g * s / |weights|^2`. Both
depend on the penalty, so the update is repeated. See MacKay, "Bayesian Interpolation", 1992.

`LeaveOut` scores rows as if they had not been learned. A row with target t, fitted value f and
leverage h would have scored `t + (f - t) / (1 - h)`. See Hastie, Tibshirani and Friedman, "The
Elements of Statistical Learning", section 7.10.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.arrays import add_diagonal, cholesky, invert_lower
from jaxcl.rules import registry
from jaxcl.rules.covariances import normal_equations
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.held_out import HeldOut, turns
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.scatter import Scatter

MOST_ROUNDS, CLOSE_ENOUGH = 8, 0.03  # Stop when g changes by less than this share.
# The first penalties determine at most this many weights for each row, since the rounds get
# nowhere from a fit that is nearly exact.
FIRST_FREEDOM = 0.1
STRIDE = 1.5  # The plain update creeps, so its factor is raised to this power.
MOST_LEVERAGE = 0.999


def best_penalties(moments: Moments, block: np.ndarray, rows: int) -> np.ndarray:
    """Return each block's penalty for each unit of the rows' weight. `block` is each feature's."""
    scatter, products = normal_equations(moments)
    classes, traces = moments.by_class.weights.astype(float), np.bincount(block, scatter.diagonal())
    weight = classes.sum()
    squares = weight - classes @ classes / weight  # of the centred targets
    if not (squares > 0 and traces.any()):
        return np.ones(len(traces))
    traces = np.maximum(traces, 1e-6 * traces.max())
    penalty = traces * len(traces) / (FIRST_FREEDOM * rows)
    least = 1e-5 * traces / np.bincount(block)  # Less would be lost in float32's rounding.
    before: np.ndarray = np.zeros(len(traces))
    for _ in range(MOST_ROUNDS):
        diagonal = penalty[block].astype(np.float32)
        inverse = invert_lower(cholesky(add_diagonal(scatter, diagonal))[None])[0]
        directions = products @ inverse.T @ inverse
        freedom = np.bincount(block, 1 - diagonal * np.einsum("ij,ij->j", inverse, inverse))
        lengths = np.bincount(block, np.square(directions, dtype=float).sum(0))
        residual = squares - np.vdot(directions, products) - penalty @ lengths
        noise = max(residual, 1e-4 * squares) / max(rows - 1 - freedom.sum(), 1)
        ratio = np.maximum(freedom, 1e-3) * noise / np.maximum(lengths * penalty, 1e-30)
        penalty = np.clip(penalty * np.clip(ratio, 1 / 30, 30) ** STRIDE, least, 1e3 * traces)
        if np.abs(freedom - before).sum() < CLOSE_ENOUGH * freedom.sum():
            break
        before = freedom
    return penalty / weight


class LeaveOut:
    """Ridge fitted to these moments, with a penalty for each feature."""

    def __init__(self, moments: Moments, penalty: np.ndarray) -> None:
        self._moments = moments
        fit = registry.module("ridge").fit
        self._linear: Any = fit(moments, penalty=penalty, target="identity")
        factor = cholesky(add_diagonal(normal_equations(moments)[0], penalty))
        self._whitener = invert_lower(factor[None])[0]
        self._freedom = 1 + float((1 - penalty * np.square(self._whitener).sum(0)).sum())

    def of_rows(
        self, X: np.ndarray, label: np.ndarray, weight: np.ndarray, *, together: bool
    ) -> np.ndarray:
        """Score rows that were learned with these weights, leaving out each, or all `together`."""
        moments, target = self._moments, self._targets(label)
        residuals = self._linear.scores(X, None, None) - target
        intercept = np.full((len(X), 1), moments.weights.sum() ** -0.5)
        whitened = np.hstack([(X - moments.mean) @ self._whitener.T, intercept])
        if together:
            leverages = MOST_LEVERAGE * (whitened @ whitened.T) * weight
            residuals = np.linalg.solve(np.eye(len(X)) - leverages, residuals)
            return target + residuals.astype(np.float32)
        leverage = np.minimum(weight * np.square(whitened).sum(1), MOST_LEVERAGE)
        return target + residuals / (1 - leverage[:, None]).astype(np.float32)

    def of_surrogates(self, judged: Folds) -> HeldOut:
        """Draw left-out scores, as the `X` of rows, from each cell's Gaussian of fitted values.

        A row's leverage is taken to be its weight's share of the total leverage.
        """
        moments, natural = self._moments, judged.natural
        assert isinstance(natural.scatters, Ragged)
        directions = (self._linear.directions * natural.scatters.gain).T
        ones = np.ones(natural.classes, np.float32)
        scatters = [
            Scatter(own.factor @ directions)
            if own.full is None
            else Scatter(own.factor[:0] @ directions, own.projected(directions))
            for own in natural.scatters.scatters
        ]
        means = self._linear.scores(natural.means, None, None)
        of_scores = replace(natural, means=means, scatters=Ragged(scatters, ones, ones))
        scored = replace(judged, natural=of_scores)
        [(_, made_up)] = turns(Splits(scored, scored, apart=True))
        leverage = self._freedom * moments.weights / judged.rows / moments.weights.sum()
        leverage = np.minimum(leverage, MOST_LEVERAGE)[made_up.part, None].astype(np.float32)
        target = self._targets(natural.label[made_up.part])
        return replace(made_up, X=target + (made_up.X - target) / (1 - leverage))

    def _targets(self, label: np.ndarray) -> np.ndarray:
        return (label[:, None] == np.arange(self._moments.classes)).astype(np.float32)
