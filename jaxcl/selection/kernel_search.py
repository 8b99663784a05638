"""The search for the kernel rule, which must do better than the default rule to be chosen.

The Fourier features' statistics have no folds, so two formulas for ridge stand in for them.

`best_penalties` maximises the marginal likelihood. With g the number of a block's weights that the
rows determine, and s the residual variance, the block's best penalty is `g * s / |weights|^2`. Both
depend on the penalty, so the update is repeated. See MacKay, "Bayesian Interpolation", 1992.

`LeaveOut` scores rows as if they had not been learned. A row with target t, fitted value f and
leverage h would have scored `t + (f - t) / (1 - h)`. See Hastie, Tibshirani and Friedman, "The
Elements of Statistical Learning", section 7.10.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.arrays import add_diagonal, cholesky, invert_lower, large_matmul
from jaxcl._core.codes import rows_by_code
from jaxcl.rules import covariances, fitted, registry
from jaxcl.selection import search
from jaxcl.selection.choice import Choice, KnownTask, Outcomes, Request, Settings
from jaxcl.selection.forecast import forecast
from jaxcl.selection.held_out import Folds, HeldOut, Splits, kept_rows, turns
from jaxcl.selection.trial import Measured, Modelled, Trial, uncertainty_of_gain
from jaxcl.stats.moments import Moments, Ragged
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.summary import Statistics

ROWS_AT_ONCE = 4096  # of the kept rows, whose features are worked out together
MOST_ROUNDS, CLOSE_ENOUGH = 8, 0.03  # Stop when g changes by less than this share.
# The first penalties determine at most this many weights for each row, since the rounds get
# nowhere from a fit that is nearly exact.
FIRST_FREEDOM = 0.1
STRIDE = 1.5  # The plain update creeps, so its factor is raised to this power.
MOST_LEVERAGE = 0.999


class KernelSearch(search.MomentSearch):
    """Handles the kernel rule's settings itself, and leaves its rival's to `MomentSearch`."""

    def __init__(self, statistics: Statistics, request: Request) -> None:
        super().__init__(statistics, request)
        weights = self.task_weights, self.class_weights
        self._map, self._features = statistics.fourier(self.view, *weights)
        self._feature_folds = self._weighted(self._features)

    def choose(self) -> Choice:
        """Compare with the default rule on kept rows.

        With too few, keep the kernel rule unless the default's whole error interval is lower.
        """
        rival, folds, grouped = super().choose(), self._feature_folds, self.statistics.grouped
        if not self._has_spread:
            return rival
        heeded = folds.natural.weighted(folds.whole.weights > 0)
        rows = round(folds.rows[folds.parts].sum() / self.view.copies)
        found = best_penalties(heeded, self._map.blocks, rows)
        settings = Settings.of(self.request.rule, penalties=tuple(float(f"{x:.3g}") for x in found))
        ours = self.assess(Choice(settings), self.splits())
        if rival.outcomes is None or ours.outcomes is None:  # There is one fold, or one group.
            return ours.with_uncertainty(float(grouped))
        kept, measured = self.folds.kept, ours.outcomes.measured
        all_kept = kept is not None and np.allclose(kept.weight, kept.own_weight, rtol=1e-3)
        leaks = grouped and not all_kept  # Rows of a judged row's own group were learned.
        enough = all_kept or ours.outcomes.rows >= empirical.KEPT_ROWS_TO_CHOOSE
        if measured and enough and not leaks:
            return rival if _loss(rival.outcomes) <= _loss(ours.outcomes) else ours
        tasks, classes = range(self.statistics.tasks), self.statistics.classes
        expected, theirs = (forecast(each.outcomes, tasks, classes) for each in (ours, rival))
        if theirs.high < expected.error:
            return rival
        # A modelled gain is as uncertain as a mixture's, and a leak may explain all of it.
        gain = max(theirs.error - expected.error, 0)
        uncertainty = gain if leaks else uncertainty_of_gain(gain) * (not measured)
        return ours.with_uncertainty(float(np.hypot(ours.outcomes.allowance, uncertainty)))

    def choose_known(self, choice: Choice) -> KnownTask:
        """The kernel rule does not adapt to a task. It only keeps to the task's classes."""
        if choice.settings.rule != self.request.rule or choice.outcomes is None:
            return super().choose_known(choice)
        known = self.assess(choice, self.splits(known=True))
        return KnownTask(known.with_uncertainty(choice.outcomes.allowance), None)

    def fit(self, settings: Settings, moments: Moments) -> Callable[[int | None], fitted.Scorer]:
        """Fit a scorer. The kernel rule's always learns all rows, whatever the `moments`."""
        if settings.rule != self.request.rule:
            return super().fit(settings, moments)
        fit, view = registry.module(settings.rule).fit, self._features
        whole, penalty = self._feature_folds.whole, self._penalty(settings)
        scorer = fit(whole, self._map, view.centre, view.gain, penalty)
        return lambda _: scorer

    def trial_of(self, choice: Choice, splits: Splits) -> Trial | None:
        """Leave the model's own rows out by a formula. Another model's rows are simply scored."""
        settings, judged, only = choice.settings, splits.judged, splits.rows
        if settings.rule != self.request.rule or splits.apart:
            return super().trial_of(choice, splits)
        if only and not judged.kept and judged.fold.min() < judged.fold[only.part].min():
            return None  # The features have no folds, so all their rows go with the first.
        ridge = LeaveOut(self._feature_folds.whole, self._penalty(settings))
        if on_rows := judged.kept is not None:
            splits = replace(splits, apart=not self.statistics.grouped)
            scored = self._scores_of_kept_rows(ridge, judged)
            scored = scored.take(np.isin(scored.part, only.part)) if only else scored
        else:
            judged = self._feature_folds if judged is self.folds else Folds.of(self._features)
            splits = replace(splits, judged=judged, apart=True)
            scored = ridge.of_surrogates(judged, self.view.copies)
        allowed = np.broadcast_to(self.present, scored.X.shape).copy()
        for _, rows, own_classes in splits.by_task(scored.part) if splits.known else ():
            allowed[rows] &= own_classes
        scores = {settings: np.where(allowed, scored.X, -np.inf)}
        return (Measured if on_rows else Modelled)(splits, scored.part, scored.weight, scores)

    def _penalty(self, settings: Settings) -> np.ndarray:
        by_block = np.array(settings.keywords["penalties"], np.float32)
        return self._feature_folds.whole.weights.sum() * by_block[self._map.blocks]

    def _scores_of_kept_rows(self, ridge: "LeaveOut", judged: Folds) -> HeldOut:
        """Leave out each kept row or, if rows are grouped, each fold's kept rows together."""
        assert judged.kept is not None
        rows, index = kept_rows(judged, 4 * ROWS_AT_ONCE)
        emphasis = 1 if self.folds.emphasis is None else self.folds.emphasis[rows.part]
        label, weight = judged.natural.label[rows.part], judged.kept.own_weight[index] * emphasis
        by_fold = self.statistics.grouped and len(np.unique(judged.fold)) > 1
        batch = judged.fold[rows.part] if by_fold else np.arange(len(index)) // ROWS_AT_ONCE
        scores = np.empty((len(index), len(self.present)), np.float32)
        for _, own in rows_by_code(batch):
            X = self._features.standardised(self._map(rows.X[own]))
            scores[own] = ridge.of_rows(X, label[own], weight[own], together=by_fold)
        return replace(rows, X=scores)


def _loss(measured: Outcomes) -> float:
    """Return the error, plus the squared probability of the wrong classes, which is steadier."""
    assert measured.odds is not None
    wrong, doubt = measured.label != measured.predicted, np.exp(-np.logaddexp(0, measured.odds))
    return float(np.average(wrong + doubt**2, weights=measured.weight))


def best_penalties(moments: Moments, block: np.ndarray, rows: int) -> np.ndarray:
    """Return each block's penalty for each unit of the rows' weight. `block` is each feature's."""
    scatter, products = covariances.normal_equations(moments)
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
        self._moments, self._targets = moments, np.eye(moments.classes, dtype=np.float32)
        self._linear = registry.module("ridge").fit(moments, penalty, "identity")
        factor = cholesky(add_diagonal(covariances.normal_equations(moments)[0], penalty))
        self._whitener = invert_lower(factor[None])[0]
        self._freedom = 1 + float((1 - penalty * np.square(self._whitener).sum(0)).sum())

    def of_rows(
        self, X: np.ndarray, label: np.ndarray, weight: np.ndarray, *, together: bool
    ) -> np.ndarray:
        """Score rows that were learned with these weights, leaving out each, or all `together`."""
        moments, target = self._moments, self._targets[label]
        residuals = self._linear.scores(X, None, None) - target
        intercept = np.full((len(X), 1), moments.weights.sum() ** -0.5)
        whitened = np.hstack([large_matmul(X - moments.mean, self._whitener.T), intercept])
        if together:
            leverages = MOST_LEVERAGE * (whitened @ whitened.T) * weight
            residuals = np.linalg.solve(np.eye(len(X)) - leverages, residuals)
            return target + residuals.astype(np.float32)
        leverage = np.minimum(weight * np.square(whitened).sum(1), MOST_LEVERAGE)
        return target + residuals / (1 - leverage[:, None]).astype(np.float32)

    def of_surrogates(self, judged: Folds, copies: float) -> HeldOut:
        """Draw left-out scores, as the `X` of rows, from each cell's Gaussian of fitted values.

        A row is left out with its `copies`. Their leverage is their weight's share of the total.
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
        leverage = self._freedom * copies * moments.weights / judged.rows / moments.weights.sum()
        leverage = np.minimum(leverage, MOST_LEVERAGE)[made_up.part, None].astype(np.float32)
        target = self._targets[natural.label[made_up.part]]
        return replace(made_up, X=target + (made_up.X - target) / (1 - leverage))
