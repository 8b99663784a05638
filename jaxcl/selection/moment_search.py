"""The search for rules that learn from weighted moments.

It finds the best linear rule first, then tries mixtures that start from it. When a task is first
named, it tries a rule that adapts to the task. `rules.registry.Family` says which stages apply.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl.rules import registry
from jaxcl.rules.covariances import tasks_differ
from jaxcl.rules.fitted import Scorer
from jaxcl.selection import few_rows, mixtures, proxies
from jaxcl.selection.choice import Choice, KnownTask, Request, Settings
from jaxcl.selection.folds import FEWEST_ROWS, Folds, Splits
from jaxcl.selection.modelled import Modelled
from jaxcl.selection.search import HeldOutTurn, Scores, Search
from jaxcl.selection.spread import final_spread
from jaxcl.selection.trial import Trial
from jaxcl.stats.moments import Moments
from jaxcl.stats.statistics import Statistics
from jaxcl.stats.view import View

VERY_WIDE = 4096  # features. A search would take an hour, and a few rows could not tell much.


class MomentSearch(Search):
    """Task and class weights multiply the weights of the rows."""

    def __init__(self, statistics: Statistics, request: Request) -> None:
        super().__init__(statistics, request)
        by_task = 1 if self.task_weights is None else self.task_weights[statistics.task]
        totals = np.bincount(statistics.label, statistics.weight * by_task, statistics.classes)
        self.class_weights = self._class_weights(totals)
        if self.class_weights is not None and not (totals * self.class_weights).any():
            raise ValueError("task_weights and class_weight leave no row with any weight")
        kernel = self.family.learns_from == "fourier"
        self.view = statistics.view(self.task_weights, self.class_weights, kernel=kernel)
        folds = self._weighted(self.view)
        # With fewer rows than features, a mean's own error would outweigh the balanced prior.
        counts = folds.whole.by_class.counts
        if request.balanced and counts[counts > 0].min() < folds.whole.features:
            folds = replace(folds, natural=replace(folds.natural, evened=True))
        self.folds, self.present = folds, counts > 0

    def choose(self) -> Choice:
        """Take the best linear rule, unless a mixture does better or was asked for."""
        quadratic, folds = self.family.quadratic, self.folds
        required = quadratic == self.request.rule
        kinds = mixtures.affordable_kinds(folds, self.request.strangers) if quadratic else []
        if required and not kinds:
            raise ValueError(
                f"rule={quadratic!r} needs a covariance for each cell (covariance='cell' or "
                f"'low_rank') and a moderate size; the model has the {folds.form!r} form, "
                f"{folds.natural.classes} classes and {folds.natural.features} features"
            )
        linear, trial = self.best_linear()
        if not (quadratic and kinds and (required or self._can_judge_mixtures)):
            return self._calibrated(trial, linear, known=False)
        baseline = linear.settings
        among = mixtures.candidates(quadratic, folds, baseline, kinds, self.options["shrinkage"])
        trial = self.trial(self.ranking_splits, [baseline, *among], known=False)
        if trial:
            best = trial.best(among if required else [baseline, *among])
        else:
            best = among[-1].but(**baseline.keywords, blend=0.5) if required else baseline
        return self._calibrated(trial, replace(linear, settings=best, baseline=baseline), False)

    def best_linear(self) -> tuple[Choice, Trial | None]:
        """Run the first stage. Return its winner, not yet calibrated, and the trial."""
        rule, whole, fixed = self.family.linear, self.folds.whole, self.options["shrinkage"]
        among = [Settings.of(rule, **x) for x in registry.module(rule).candidates(whole, fixed)]
        if self.folds.few and fixed is None and "shrinkage" in among[0].keywords:
            among.insert(0, among[0].but(shrinkage=few_rows.shrinkage(whole)))
        among = among if self._is_worth_a_search else among[:1]
        trial = self.trial(self.ranking_splits, among, known=False)
        best = trial.best(among) if trial else among[0]
        if not isinstance(trial, Modelled):
            return Choice(best), trial
        spread = final_spread(self.folds, trial.margins(best), self.fit(best, whole))
        return Choice(best, spread=spread), trial

    def choose_known(self, choice: Choice) -> KnownTask:
        """Tell the chosen rule the task and, if tasks differ, compare it with one that adapts."""
        adapting = self.family.for_task
        required = adapting == self.request.rule
        shared, transfer = None if required else replace(choice, outcomes=None), None
        if adapting and (required or tasks_differ(self.folds.whole)):
            nearest = self._nearest(adapting, choice.baseline or choice.settings)
            transfer = Choice(nearest, spread=choice.spread)
        rivals = [each for each in (shared, transfer) if each]
        trial = self.trial(self.ranking_splits, _with_baselines(rivals), known=True)
        best = trial.best([each.settings for each in rivals]) if trial else rivals[-1].settings
        shared, transfer = (x and self._calibrated(trial, x, True) for x in (shared, transfer))
        return KnownTask(shared, transfer, transfer_is_better=best.rule == adapting)

    def fit(self, settings: Settings, moments: Moments, task: int | None = None) -> Scorer:
        """Fit one scorer, which serves every task."""
        return registry.module(settings.rule).fit(moments, **settings.keywords)

    def score(self, candidates: Sequence[Settings], turn: HeldOutTurn, known: bool) -> Scores:
        """Score the candidates. Mixtures that differ only in their blend share one fit."""
        (_, moments, _), groups = turn, defaultdict(list)
        found: Scores = {}
        for candidate in dict.fromkeys(candidates):
            groups[candidate.linear_part].append(candidate)
        for alike in groups.values():
            scorer = self.fit(mixtures.together(alike, moments.features), moments)
            stacked = self._scores(lambda _, scorer=scorer: scorer, turn, known)
            found |= dict(zip(alike, stacked.reshape(-1, *stacked.shape[-2:]), strict=True))
        return found

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | None:
        """Measure a choice finely on kept rows, or else model it beside its baselines."""
        if splits.judged.kept is None:
            return self.trial(splits, _with_baselines([choice]), known)
        return self.trial(splits, [choice.settings], known, fine=True)

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> Callable:
        """Model the rule in a few directions, keeping the class weights."""
        by_class, label = self.class_weights, self.folds.natural.label
        trained = self.folds.emphasised(None if by_class is None else by_class[label])
        allowed = self.allowed if known else None
        return proxies.of_rule(settings, replace(splits, trained=trained), allowed)

    @functools.cached_property
    def ranking_splits(self) -> Splits:
        """The splits to rank candidates on: kept rows if there are enough, or else surrogates."""
        folds, kept = self.folds, self.folds.kept
        on_rows = kept is None or (len(kept.X) >= empirical.KEPT_ROWS_TO_CHOOSE and not folds.few)
        return Splits(folds, folds if on_rows else replace(folds, kept=None))

    @functools.cached_property
    def _has_spread(self) -> bool:
        """Whether held-out folds can show how far rows stray from their classes' means."""
        whole = self.folds.whole
        freedom = np.maximum(whole.by_class.counts - 1, 0).sum()
        return not self.folds.few or bool(freedom >= FEWEST_ROWS and whole.scatter("class").any())

    @property
    def _is_worth_a_search(self) -> bool:
        return self._has_spread and not (self.folds.few and self.folds.natural.features > VERY_WIDE)

    @property
    def _can_judge_mixtures(self) -> bool:
        """A 0-or-1 feature's variance only repeats its mean, but on surrogates it seems useful."""
        variances = self.folds.whole.variances
        discrete = variances[len(variances) - self.statistics.indicators :].sum()
        misleading = discrete > empirical.MOST_DISCRETE_VARIANCE * variances.sum()
        on_rows = self.ranking_splits.judged.kept is not None
        return self._is_worth_a_search and (on_rows or not misleading)

    def _weighted(self, view: View) -> Folds:
        pairs = (self.task_weights, view.moments.task), (self.class_weights, view.moments.label)
        factors = [weights[member] for weights, member in pairs if weights is not None]
        return Folds.of(view).emphasised(np.prod(factors, 0) if factors else None)

    def _calibrated(self, trial: Trial | None, choice: Choice, known: bool) -> Choice:
        """Give a stage's winner its temperature and outcomes, from kept rows if there are any."""
        folds, whole = self.folds, self.folds.whole
        if folds.kept is not None:
            trial = self.trial_of(choice, Splits(folds, folds), known) or trial
        choice = trial.assess(choice) if trial else choice
        judged = choice.outcomes is not None and (choice.outcomes.fold >= 0).any()
        # Holding out one of a class's two or three rows would handicap it too much to calibrate.
        enough = whole.by_class.counts.max() > empirical.ROWS_TO_CALIBRATE
        if not folds.few or (self._has_spread and judged and enough):
            return choice
        temperature = few_rows.temperature(self.fit(choice.settings, whole), whole)
        choice = replace(choice, temperature=temperature, knee=None)
        return trial.assess(choice, calibrate=False) if trial else choice

    def _nearest(self, rule: str, linear: Settings) -> Settings:
        """Return the rule's candidate whose target and shrinkage are nearest to a linear rule's."""
        target, shrinkage = linear.keywords["target"], linear.keywords["shrinkage"]
        grid = registry.module(rule).candidates(self.folds.whole, self.options["shrinkage"])
        nearest = min(grid, key=lambda x: (x["target"] != target, abs(x["shrinkage"] - shrinkage)))
        return Settings.of(rule, **nearest)


def _with_baselines(choices: Sequence[Choice]) -> list[Settings]:
    """List the choices' settings, and those from which a quadratic rule's gain is measured."""
    needed = [choice.settings for choice in choices]
    for choice in choices:
        if choice.settings.is_quadratic:
            needed += [choice.settings.linear_part, choice.baseline or choice.settings.linear_part]
    return needed
