"""The kernel rule, as a `Predictor` uses it."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.codes import rows_by_code
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.rules import kernel
from jaxcl.rules.fitted import Scorer
from jaxcl.selection import evidence
from jaxcl.selection.allowances import FITTED
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.forecast import summary
from jaxcl.selection.gaussian import Gaussian
from jaxcl.selection.left_out import LeftOut
from jaxcl.selection.measured import Measurement
from jaxcl.selection.proxies import RuleProxy
from jaxcl.selection.search import ENOUGH_TO_CHOOSE
from jaxcl.selection.trial import Trial
from jaxcl.selection.view import View
from jaxcl.stats.kernel import over_features

ROWS_AT_ONCE = 4096


class KernelRule(Gaussian):
    """Ridge on Fourier features; unless the default rule, on the columns, is shown to be better."""

    def __init__(self, learned: Learned, options: Options) -> None:
        super().__init__(learned, options)
        assert learned.lifted is not None
        lifted = learned.lifted.for_now(
            learned.store, learned.columns, learned.encoding, options.budget
        )
        assert lifted.map is not None
        assert lifted.store is not None
        self._is_grouped = bool(learned.grouped)
        # It now takes rows as all other rules do.
        encoded = over_features(lifted.map, learned.encoding)
        self._map = encoded.of_standardised(self.view.centre, self.view.scale)
        self._features = View(lifted.store, learned.classes, self._emphasis, encoded.blocks == 0)
        self._lifted = self._weighted(self._features.folds)

    def choose(self) -> Choice:
        """Enough real rows can show which rule is better. Anything else must leave no doubt."""
        rival, folds = super().choose(), self._lifted
        if not self._search.has_spread:
            return rival
        heeded = folds.natural.weighted(folds.whole.weights > 0)
        found = evidence.penalties(heeded, self._map.blocks, int(folds.rows[folds.parts].sum()))
        ours = Choice(Settings.of("kernel", penalties=tuple(float(f"{x:.3g}") for x in found)))
        ours = self.trial_of(ours, self._own, known=False).assess(ours)
        assert ours.outcomes is not None
        if rival.outcomes is None:  # There is one fold, or one group.
            return ours.doubted(float(self._is_grouped))
        (error, _, _), (theirs, _, their_high) = summary(ours.outcomes), summary(rival.outcomes)
        is_leaky = self._is_grouped and not self._holds_all_rows
        are_enough = self._holds_all_rows or ours.outcomes.rows >= ENOUGH_TO_CHOOSE
        if ours.outcomes.measured and are_enough and not is_leaky:
            return rival if rival.outcomes.loss <= ours.outcomes.loss else ours
        if their_high < error:
            return rival
        # A modelled gain is as doubtful as a mixture's; and wholly so if no group was left out.
        gain = max(theirs - error, 0)
        doubt = gain if is_leaky else FITTED.doubt_of_gain(gain) * (not ours.outcomes.measured)
        return ours.doubted(float(np.hypot(ours.outcomes.allowance, doubt)))

    def choose_known(self, choice: Choice) -> KnownTask:
        """The kernel rule only keeps to the task's classes."""
        if choice.settings.rule != "kernel" or choice.outcomes is None:
            return super().choose_known(choice)
        known = self.trial_of(choice, self._own, known=True).assess(choice)
        return KnownTask(known.doubted(choice.outcomes.allowance), None)

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | Measurement:
        """Its own rows are left out by a formula. Others are simply scored."""
        settings = choice.settings
        if settings.rule != "kernel":
            return super().trial_of(choice, splits, known)
        if splits.apart:
            scorer = self.fit(settings, None)
            return replace(self._search, fit=lambda *_: scorer).trial_of(
                choice, splits, known=known
            )
        left_out = LeftOut(self._lifted.whole, self._penalty(settings))
        trial: Trial | Measurement
        if splits.judged.kept is None:
            judged = self._lifted if splits.judged is self.folds else self._lifted.emphasised(None)
            made_up = left_out.of_surrogates(judged)
            trial = Trial(Splits(judged, judged, apart=True))
            turns = [(made_up.part, made_up.weight, made_up.X)]
        else:
            trial, judged = Measurement(replace(splits, apart=not self._is_grouped)), splits.judged
            turns = self._left_out_rows(left_out, splits)
        for part, weight, scores in turns:
            allowed = np.broadcast_to(self.present, scores.shape).copy()
            for task, rows in rows_by_code(judged.natural.task[part]) if known else ():
                allowed[rows] &= self._search.allowed(task)
            trial.add(part, weight, {settings: np.where(allowed, scores, -np.inf)})
        return trial

    def fit(self, settings: Settings, task: int | None) -> Scorer:
        """One scorer serves every task."""
        if settings.rule != "kernel":
            return super().fit(settings, task)
        units = self._features.centre, self._features.gain
        return kernel.fit(self._map, self._lifted.whole, *units, self._penalty(settings))

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> RuleProxy:
        """A discriminant on the columns shows which way the weights should move."""
        linear = Settings.of("discriminant", shrinkage=0.1, target="identity")
        return super().proxy(linear if settings.rule == "kernel" else settings, splits, known)

    @property
    def _own(self) -> Splits:
        return Splits(self.folds, self.folds)

    @property
    def _holds_all_rows(self) -> bool:
        kept = self.folds.kept
        return kept is not None and bool(np.allclose(kept.weight, kept.own_weight, rtol=1e-3))

    def _penalty(self, settings: Settings) -> np.ndarray:
        by_block = np.array(settings.keywords["penalties"], np.float32)
        return self._lifted.whole.weights.sum() * by_block[self._map.blocks]

    def _left_out_rows(self, left_out: LeftOut, splits: Splits) -> list[tuple[Any, Any, Any]]:
        judged, turns = splits.judged, []
        kept = judged.kept_rows(ROWS_AT_ONCE * 4)
        emphasis = 1 if self.folds.emphasis is None else self.folds.emphasis[kept.part]
        label, weight = judged.natural.label[kept.part], kept.own_weight * emphasis
        by_fold = self._is_grouped and len(np.unique(judged.fold)) > 1
        turn = judged.fold[kept.part] if by_fold else np.arange(kept.count) // ROWS_AT_ONCE
        for _, rows in rows_by_code(turn):
            X = self._features.standardised(self._map(kept.X[rows]))
            scores = left_out.of_rows(X, label[rows], weight[rows], together=by_fold)
            turns.append((kept.part[rows], kept.weight[rows], scores))
        return turns
