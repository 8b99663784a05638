"""Scores rows as ridge would if it had not learned them, with no folds and no second fit.

A row with target t, fitted value f and leverage h would have scored `t + (f - t) / (1 - h)`. See
Hastie, Tibshirani and Friedman, "The Elements of Statistical Learning", section 7.10.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.arrays import add_diagonal, cholesky, invert_lower
from jaxcl.rules import registry
from jaxcl.rules.covariances import normal_equations
from jaxcl.selection import held_out
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.surrogates import HeldOut
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.scatter import Scatter

MOST_LEVERAGE = 0.999


class LeaveOut:
    """Ridge fitted to these moments, with a penalty for each feature."""

    def __init__(self, moments: Moments, penalty: np.ndarray) -> None:
        self._moments = moments
        self._linear: Any = registry.module("ridge").fit(
            moments, penalty=penalty, target="identity"
        )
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
        [(_, made_up)] = held_out.turns(Splits(scored, scored, apart=True))
        leverage = self._freedom * moments.weights / judged.rows / moments.weights.sum()
        leverage = np.minimum(leverage, MOST_LEVERAGE)[made_up.part, None].astype(np.float32)
        target = self._targets(natural.label[made_up.part])
        return replace(made_up, X=target + (made_up.X - target) / (1 - leverage))

    def _targets(self, label: np.ndarray) -> np.ndarray:
        return (label[:, None] == np.arange(self._moments.classes)).astype(np.float32)
