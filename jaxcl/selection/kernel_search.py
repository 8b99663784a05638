"""The search for the kernel rule, which must do better than the default rule to be chosen.

The Fourier features' statistics have no folds, so `ridge_formulas` finds the penalties, and scores
rows as if they had not been learned.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.codes import rows_by_code
from jaxcl.rules import registry
from jaxcl.rules.fitted import Scorer
from jaxcl.selection.choice import Choice, KnownTask, Outcomes, Request, Settings
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.forecast import summary
from jaxcl.selection.held_out import HeldOut, kept_rows
from jaxcl.selection.modelled import Modelled, uncertainty_of_gain
from jaxcl.selection.moment_search import MomentSearch
from jaxcl.selection.ridge_formulas import LeaveOut, best_penalties
from jaxcl.selection.trial import Measured, Trial
from jaxcl.stats.moments import Moments
from jaxcl.stats.statistics import Statistics

ROWS_AT_ONCE = 4096


class KernelSearch(MomentSearch):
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
        found = best_penalties(heeded, self._map.blocks, int(folds.rows[folds.parts].sum()))
        settings = Settings.of(self.request.rule, penalties=tuple(float(f"{x:.3g}") for x in found))
        ours = self.assess(Choice(settings), Splits(self.folds, self.folds), known=False)
        if rival.outcomes is None or ours.outcomes is None:  # There is one fold, or one group.
            return ours.with_uncertainty(float(grouped))
        kept, measured = self.folds.kept, ours.outcomes.measured
        all_kept = kept is not None and np.allclose(kept.weight, kept.own_weight, rtol=1e-3)
        leaks = grouped and not all_kept  # Rows of a judged row's own group were learned.
        enough = all_kept or ours.outcomes.rows >= empirical.KEPT_ROWS_TO_CHOOSE
        if measured and enough and not leaks:
            return rival if _loss(rival.outcomes) <= _loss(ours.outcomes) else ours
        (error, _, _), (theirs, _, their_high) = summary(ours.outcomes), summary(rival.outcomes)
        if their_high < error:
            return rival
        # A modelled gain is as uncertain as a mixture's, and a leak may explain all of it.
        gain = max(theirs - error, 0)
        uncertainty = gain if leaks else uncertainty_of_gain(gain) * (not measured)
        return ours.with_uncertainty(float(np.hypot(ours.outcomes.allowance, uncertainty)))

    def choose_known(self, choice: Choice) -> KnownTask:
        """The kernel rule does not adapt to a task. It only keeps to the task's classes."""
        if choice.settings.rule != self.request.rule or choice.outcomes is None:
            return super().choose_known(choice)
        known = self.assess(choice, Splits(self.folds, self.folds), known=True)
        return KnownTask(known.with_uncertainty(choice.outcomes.allowance), None)

    def fit(self, settings: Settings, moments: Moments, task: int | None = None) -> Scorer:
        """Fit a scorer. The kernel rule's always learns all rows, whatever the `moments`."""
        if settings.rule != self.request.rule:
            return super().fit(settings, moments)
        fit, view = registry.module(settings.rule).fit, self._features
        units = {"features": self._map, "centre": view.centre, "gain": view.gain}
        return fit(self._feature_folds.whole, penalty=self._penalty(settings), **units)

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | None:
        """Leave the model's own rows out by a formula. Another model's rows are simply scored."""
        settings, judged = choice.settings, splits.judged
        if settings.rule != self.request.rule or splits.apart:
            return super().trial_of(choice, splits, known)
        ridge = LeaveOut(self._feature_folds.whole, self._penalty(settings))
        if on_rows := judged.kept is not None:
            splits = replace(splits, apart=not self.statistics.grouped)
            scored = self._scores_of_kept_rows(ridge, judged)
        else:
            judged = self._feature_folds if judged is self.folds else Folds.of(self._features)
            splits, scored = Splits(judged, judged, apart=True), ridge.of_surrogates(judged)
        allowed = np.broadcast_to(self.present, scored.X.shape).copy()
        for task, rows in splits.by_task(scored.part) if known else ():
            allowed[rows] &= self.allowed(task)
        turn = scored.part, scored.weight, {settings: np.where(allowed, scored.X, -np.inf)}
        return (Measured if on_rows else Modelled)(splits, [turn])

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> Callable:
        """Let a linear rule on the columns show which way the weights should move."""
        if settings.rule == self.request.rule:
            settings = Settings.of(self.family.linear, shrinkage=0.1, target="identity")
        return super().proxy(settings, splits, known)

    def _penalty(self, settings: Settings) -> np.ndarray:
        by_block = np.array(settings.keywords["penalties"], np.float32)
        return self._feature_folds.whole.weights.sum() * by_block[self._map.blocks]

    def _scores_of_kept_rows(self, ridge: LeaveOut, judged: Folds) -> HeldOut:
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
