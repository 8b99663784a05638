"""Choosing among the discriminant, mixture and transfer rules on held-out folds."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxcl.estimators.continual.judging.allowances import VARIANCE_HANDICAP, optimism
from jaxcl.estimators.continual.judging.stand_ins import StandIns, held_out_folds
from jaxcl.estimators.continual.judging.trial import Trial, Verdict
from jaxcl.estimators.continual.rules.base import Rule, Scorer
from jaxcl.estimators.continual.rules.gaussian_fit import (
    SMALL_TASK,
    GaussianFit,
    Setting,
    mixture_rank,
)
from jaxcl.estimators.continual.storage.view import Training, View
from jaxcl.rules.gaussians import Axes

# Both targets follow the columns' units, so no choice depends on those.
TARGETS = {"range": 1.0, "variance": VARIANCE_HANDICAP}
SHRINKAGES = (0.3, 1.0, 0.9, 0.6, 0.1, 0.03, 0.01, 1e-3, 1e-4)
MIXTURE_SHRINKAGES = (1.0, 0.9, 0.5, 0.1, 0.01)
BLENDS = (0.0, 0.05, 0.1, 0.2, 0.5, 0.75, 0.9, 0.99)
# A few rows' mean is noisy along the directions of least variance.
LEAST_TRANSFER_SHRINKAGE = 0.1
MOST_FEATURES_KEPT = 2048  # Past this, the folds' axes are found again, to save memory.


class GaussianRule(Rule):
    """`rule="auto"`, or one of the rules that it chooses among."""

    def __init__(
        self, view: View, all_classes: bool, name: str, shrinkage: float | None, strangers: bool
    ) -> None:
        """A rule that must serve `strangers` has no Gaussian for each cell: they have no cells."""
        super().__init__(view, all_classes)
        self.name, self.shrinkage = name, shrinkage
        self._whole = GaussianFit(Training(view))
        self._fold_axes: dict[int, dict[str, Axes]] = {}
        classes_are_cells = len(set(view.cell)) == len(set(view.label))
        kinds = ("class",) if strangers or classes_are_cells else ("class", "cell")
        mixes = name in ("auto", "mixture")
        self.kinds = [kind for kind in kinds if mixes and mixture_rank(view, kind)]
        if name == "mixture" and not self.kinds:
            raise ValueError(
                "rule='mixture' needs a covariance for each cell (covariance='cell' or 'low_rank') "
                f"and a moderate size; the model has the {view.store.form!r} form, "
                f"{len(view.classes)} classes and {view.store.features} features"
            )

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The chosen settings, on all folds. Each rule is built when a row first needs it."""
        shared = functools.cache(lambda: self._whole.shared(self._chosen[0]))
        transferred = functools.cache(lambda: self._whole.transferred(self._transfer_setting))
        return self._restricted(
            lambda X, task: (transferred if self._transfers(task) else shared)()(X, task)
        )

    def verdict(self, task: int | None) -> Verdict | None:
        """That of the rule which this task gets."""
        if task is None:
            return self._chosen[1]
        return self._known[1]["transfer" if self._transfers(task) else "shared"]

    def describe(self) -> str:
        """The rule for an unknown task."""
        return str(self._chosen[0])

    def _folds(self, *, exact: bool = False) -> Iterator[tuple[GaussianFit, StandIns]]:
        keep = self.kinds and self.view.store.features <= MOST_FEATURES_KEPT
        for number, (training, stand_ins) in enumerate(held_out_folds(self.view, exact=exact)):
            axes = self._fold_axes.setdefault(number, {}) if keep else None
            yield GaussianFit(training, axes), stand_ins

    @functools.cached_property
    def _linear(self) -> tuple[Setting, Verdict | None, float]:
        """The best discriminant, how it fares, and how much wider its real margins are."""
        shrinkages = SHRINKAGES if self.shrinkage is None else (self.shrinkage,)
        trial: Trial[Setting] = Trial(self.view)
        for fit, stand_ins in self._folds():
            trial.next_fold(stand_ins)
            for target in TARGETS:
                settings = [Setting(target, shrinkage) for shrinkage in shrinkages]
                scores = fit.linear(*settings)(stand_ins.X)
                for setting, each in zip(settings, scores, strict=True):
                    trial.add(setting, each)
        among = {Setting(aim, each): TARGETS[aim] for aim in TARGETS for each in shrinkages}
        best = trial.best(next(iter(among)), among)
        spread = trial.spread(best, self._whole.linear(best)(self.view.means)[0])
        return best, trial.verdict(best, spread=spread), spread

    def _mixtures(self, linear: Setting) -> list[Setting]:
        """The mixtures to try on a discriminant's axes, each before any blend."""
        *shrinkages, least = MIXTURE_SHRINKAGES
        shrinkages.append(min(least, linear.shrinkage))
        return [
            Setting(linear.target, shrinkage, kind)
            for kind in self.kinds
            for shrinkage in (shrinkages if self.shrinkage is None else [self.shrinkage])
        ]

    @functools.cached_property
    def _chosen(self) -> tuple[Setting, Verdict | None]:
        """The best of that discriminant and the mixtures on its axes, and how it fares."""
        linear, verdict, spread = self._linear
        if not self.kinds:
            return linear, verdict
        mixtures = self._mixtures(linear)
        trial: Trial[Setting] = Trial(self.view)
        for fit, stand_ins in self._folds(exact=True):
            trial.next_fold(stand_ins)
            trial.add(linear, fit.linear(linear)(stand_ins.X)[0])
            X = fit.rotate(stand_ins.X, linear.target)
            for setting in mixtures:
                for blend, scores in zip(BLENDS, fit.quadratic(setting)(X, BLENDS), strict=True):
                    blended = replace(setting, blend=blend)
                    flattery = optimism(self.view, setting.shrinkage, blend)
                    trial.add(blended, scores, linear_part=setting, optimism=flattery)
        among = [replace(setting, blend=blend) for setting in mixtures for blend in BLENDS]
        if self.name == "auto":
            default, among = linear, [linear, *among]
        else:
            default = replace(linear, components=self.kinds[-1], blend=0.5)
        best = trial.best(default, dict.fromkeys(among, 1))
        return best, trial.verdict(best, baseline=linear, spread=spread)

    @functools.cached_property
    def _known(self) -> tuple[str, dict[str, Verdict | None]]:
        """Which rule is better for a task that is known, and how each fares."""
        linear, _, spread = self._linear
        settings = {} if self.name == "transfer" else {"shared": self._chosen[0]}
        quadratic = any(setting.blend for setting in settings.values())
        if quadratic:
            settings |= {"linear part": replace(self._chosen[0], blend=0.0), "baseline": linear}
        trial: Trial[str] = Trial(self.view)
        for fit, stand_ins in self._folds(exact=quadratic):
            stand_ins = self.of_some_tasks(stand_ins)
            trial.next_fold(stand_ins)
            scorers = {name: fit.shared(setting) for name, setting in settings.items()}
            if self._may_transfer:
                scorers["transfer"] = fit.transferred(self._transfer_setting)
            for name, scorer in scorers.items():
                scores = self.score_by_task(self._restricted(scorer), stand_ins)
                part = "linear part" if quadratic and name == "shared" else None
                trial.add(name, scores, linear_part=part)
        rules = "shared", "transfer"
        best = trial.best("transfer" if self._may_transfer else "shared", dict.fromkeys(rules, 1))
        return best, {
            name: trial.verdict(name, baseline="baseline", spread=spread) for name in rules
        }

    @property
    def _transfer_setting(self) -> Setting:
        linear = self._linear[0]
        shrinkage = self.shrinkage or max(linear.shrinkage, LEAST_TRANSFER_SHRINKAGE)
        return replace(linear, shrinkage=shrinkage)

    @property
    def _may_transfer(self) -> bool:
        if self.name == "auto":
            return self._whole.between_tasks is not None
        return self.name == "transfer"

    def _transfers(self, task: int | None) -> bool:
        if task is None or not self._may_transfer:
            return False
        counts = self.view.task_counts(task)
        is_small = counts[counts > 0].mean() < SMALL_TASK
        return self.name == "transfer" or is_small or self._known[0] == "transfer"

    def _restricted(self, scorer: Scorer) -> Scorer:
        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            allowed = self.allowed(task)
            return np.where(allowed, scorer(X, task)[:, : len(allowed)], -np.inf)

        return scores
