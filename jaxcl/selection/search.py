"""The search: it tries candidates on held-out folds, and fits the final rule.

`Search` is what every search does. `MomentSearch` is the usual one, for rules that learn from
weighted moments. It finds the best linear rule first, then tries mixtures that start from it. When
a task is first named, it tries a rule that adapts to the task. `rules.registry.Family` says which
stages apply.
"""

import abc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.arrays import divide
from jaxcl._core.hosting import in_parallel
from jaxcl._core.padding import bucket
from jaxcl.rules import covariances, registry
from jaxcl.rules.fitted import Rule, Scorer, passes
from jaxcl.selection import calibration, held_out
from jaxcl.selection.choice import Choice, Extent, KnownTask, Outcomes, Request, Selection, Settings
from jaxcl.selection.held_out import Folds, HeldOut, Splits
from jaxcl.selection.trial import Margins, Measured, Modelled, Scores, Trial, final_spread
from jaxcl.stats.moments import Moments
from jaxcl.stats.summary import Statistics
from jaxcl.stats.view import View

MOST_TASKS_JUDGED = 32  # Each known task is scored separately, so a search judges only a few.
VERY_WIDE = 4096  # features. A search would take an hour, and a few rows could not tell much.
# The limits of a mixture:
LEAST_RANK = 8
MOST_COMPONENTS = 512
MOST_NUMBERS = 2**23  # components * rank * features


def scores(scorer: Scorer, X: np.ndarray, task: int | None, allowed: np.ndarray) -> np.ndarray:
    """Score rows (..., rows, classes) in passes, with -inf for the classes not `allowed`."""
    with np.errstate(all="ignore"):  # A kept row may be wild.
        pieces = [scorer.scores(some, task, allowed) for some in passes(scorer, X, len(allowed))]
    result = np.concatenate(pieces, axis=-2)
    return result if allowed.all() else np.where(allowed, result, -np.inf)


class Search(abc.ABC):
    """One request over one model's statistics.

    Attributes:
        view: The statistics, with their columns centred and scaled.
        folds: The view's folds, weighted as the rule learns them.
        present: Whether each class can be predicted.
        class_weights: What the rule multiplies each class's prior by, if anything.
    """

    view: View
    folds: Folds
    present: np.ndarray
    class_weights: np.ndarray | None
    modelled: type[Trial] = Modelled  # the kind of trial that judges this rule on surrogates

    def __init__(self, statistics: Statistics, request: Request) -> None:
        self.statistics, self.request = statistics, request
        self.family, self.options = registry.FAMILIES[request.rule], dict(request.options)
        self.task_weights = np.array(request.task_weights) if request.task_weights else None

    @abc.abstractmethod
    def choose(self) -> Choice:
        """Choose and calibrate the rule for an unknown task."""

    @abc.abstractmethod
    def fit(self, settings: Settings, moments: Moments) -> Callable[[int | None], Scorer]:
        """Fit to some folds, and return a function that gives the scorer for a task, or None."""

    def choose_known(self, choice: Choice) -> KnownTask:
        """Calibrate the chosen rule again, for rows whose task is known."""
        return KnownTask(self.assess(choice, self.splits(known=True)), None)

    def select(self, earlier: Selection | None, *, known: bool) -> Selection:
        """Choose for an unknown task, and also for a `known` one, unless `earlier` already has."""
        selection = earlier or Selection(Extent.of(self.statistics), self.choose())
        if known and selection.known is None:
            return replace(selection, known=self.choose_known(selection.choice))
        return selection

    def rule(self, settings: Settings, task: int | None) -> Rule:
        """Fit the final rule to all folds. It is not calibrated yet."""
        scorer, one = self.fit(settings, self.folds.whole)(task), np.ones((), np.float32)
        return Rule(scorer, self.present, self.view.centre, self.view.gain, one, np.int32(0))

    def notices(self, rule: Rule) -> list[str]:
        """List what the user should be warned of about a rule that this search fitted."""
        return []

    def splits(self, judged: Folds | None = None, *, known: bool = False) -> Splits:
        """Return splits that learn from this search's folds, and by default judge on them too."""
        all_classes = self.options["task_classes"] == "all"
        return Splits(self.folds, judged or self.folds, known, all_classes)

    def assess(self, choice: Choice, splits: Splits, calibrate: bool = True) -> Choice:
        """Try one choice, and return it with its outcomes. With too few rows it is unchanged."""
        trial = self.trial_of(choice, splits)
        return trial.assess(choice, calibrate=calibrate) if trial else choice

    def plain_outcomes(self, choice: Choice, known: bool, thorough: bool) -> Outcomes | None:
        """Judge a rule again without task and class weights and, if `thorough`, in every task."""
        if choice.outcomes is None:
            return None
        splits = self.splits(replace(self.folds, emphasis=None), known=known)
        again = self.assess(choice, replace(splits, thorough=thorough), calibrate=False)
        return again.with_uncertainty(choice.outcomes.allowance).outcomes

    def trial_of(self, choice: Choice, splits: Splits) -> Trial | None:
        """Score one choice, with whatever else is needed to assess it."""
        return self.trial(splits, [choice.settings])

    def trial(self, splits: Splits, among: Sequence[Settings], fine: bool = False) -> Trial | None:
        """Score every candidate in every turn, or return None if no fold can be held out."""
        exact = any(each.is_quadratic for each in among)
        turns = held_out.fine_turns(splits) if fine else held_out.turns(splits, exact=exact)
        parts, weights, scored = [], [], []
        for moments, rows in turns:
            if splits.known and not splits.thorough:
                task = splits.judged.natural.task[rows.part]
                step = int(np.ceil(len(np.unique(task)) / MOST_TASKS_JUDGED))
                rows = rows.take(np.isin(task, np.unique(task)[::step]))
            parts.append(rows.part)
            weights.append(rows.weight)
            scored.append(self.score(among, splits, moments, rows))
        if not scored:
            return None
        # Scores are large, so each turn lets go of its own as they are joined.
        joined = {x: np.concatenate([turn.pop(x) for turn in scored]) for x in list(scored[0])}
        kind = self.modelled if splits.judged.kept is None else Measured
        return kind(splits, np.concatenate(parts), np.concatenate(weights), joined)

    def score(
        self, among: Sequence[Settings], splits: Splits, moments: Moments, rows: HeldOut
    ) -> Scores:
        """Fit each candidate to a turn's moments, and score its rows among the learned classes."""
        learned = self.present & (moments.by_class.weights > 0)
        groups = in_groups(among, moments.features)
        found: Scores = {}

        def score_group(joined: Settings) -> None:
            scorer_for, alike = self.fit(joined, moments), groups[joined]
            if splits.known:
                stacked = np.empty((len(alike), len(rows.X), len(learned)), np.float32)
                for task, own, allowed in splits.by_task(rows.part):
                    stacked[:, own] = scores(scorer_for(task), rows.X[own], task, learned & allowed)
            else:
                stacked = scores(scorer_for(None), rows.X, None, learned)
            found.update(zip(alike, stacked.reshape(len(alike), len(rows.X), -1), strict=True))

        # Mixtures with the same components share their factors.
        for _, some in itertools.groupby(groups, lambda each: each.keywords.get("components")):
            in_parallel(score_group, list(some), moments.features)
        return {each: found[each] for each in among}

    def _class_weights(self, totals: np.ndarray) -> np.ndarray | None:
        """Return the class weights asked for, given each class's total weight so far."""
        if not self.request.balanced:
            return np.array(self.request.class_weights) if self.request.class_weights else None
        weights = divide(1, totals.astype(float))
        return weights / weights.max()


def in_groups(among: Sequence[Settings], features: int) -> dict[Settings, list[Settings]]:
    """Group candidates under the settings of a fit that serves them all.

    Mixtures that differ only in their blend share one fit. That needs a rank, if only the full one.
    """
    groups: dict[Settings, list[Settings]] = {}
    for candidate in dict.fromkeys(among):
        groups.setdefault(candidate.linear_part, []).append(candidate)
    for linear in [each for each in groups if "blend" in each.keywords]:
        blends = tuple(each.keywords["blend"] for each in groups[linear])
        joined = linear.but(blend=blends, rank=linear.keywords["rank"] or features)
        groups[joined] = groups.pop(linear)
    return groups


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
        # Candidates are ranked on kept rows if there are enough, or else on surrogates.
        enough = folds.kept and len(folds.kept.X) >= empirical.KEPT_ROWS_TO_CHOOSE and not folds.few
        self.ranked_on = folds if enough else replace(folds, kept=None)
        # Can held-out folds show how far rows stray from their classes' means?
        has_freedom = np.maximum(counts - 1, 0).sum() >= held_out.FEWEST_ROWS
        self._has_spread = not folds.few or (has_freedom and folds.whole.scatter("class").any())
        too_wide = folds.few and folds.natural.features > VERY_WIDE
        self._is_worth_a_search = self._has_spread and not too_wide

    def choose(self) -> Choice:
        """Take the best linear rule, unless a mixture does better or was asked for."""
        quadratic, folds = self.family.quadratic, self.folds
        required = quadratic == self.request.rule
        kinds = self.affordable_kinds() if quadratic else []
        if required and not kinds:
            raise ValueError(
                f"rule={quadratic!r} needs a covariance for each cell (covariance='cell' or "
                f"'low_rank') and a moderate size; the model has the {folds.form!r} form, "
                f"{folds.natural.classes} classes and {folds.natural.features} features"
            )
        linear, trial = self.best_linear()
        if not (quadratic and kinds and (required or self._can_judge_mixtures())):
            return self._calibrated(trial, linear, known=False)
        baseline = linear.settings
        among = self.mixtures(quadratic, baseline, kinds)
        trial = self.trial(self.splits(self.ranked_on), [baseline, *among])
        if trial:
            best = trial.best(among if required else [baseline, *among])
        else:
            best = among[-1].but(**baseline.keywords, blend=0.5) if required else baseline
        return self._calibrated(trial, replace(linear, settings=best, baseline=baseline), False)

    def best_linear(self) -> tuple[Choice, Trial | None]:
        """Run the first stage. Return its winner, not yet calibrated, and the trial."""
        among, whole = self._candidates(self.family.linear), self.folds.whole
        is_free = self.options["shrinkage"] is None and "shrinkage" in among[0].keywords
        if is_free and self.folds.few:
            among.insert(0, among[0].but(shrinkage=covariances.estimated_shrinkage(whole)))
        among = among if self._is_worth_a_search else among[:1]
        trial = self.trial(self.splits(self.ranked_on), among)
        best = trial.best(among) if trial else among[0]
        if not isinstance(trial, Modelled):
            return Choice(best), trial
        spread = final_spread(self.folds, Margins(trial, best), self.fit(best, whole)(None))
        return Choice(best, spread=spread), trial

    def affordable_kinds(self) -> list[str]:
        """List the kinds of component to try. Gaussians for cells are no use to unlearned tasks."""
        folds, moments = self.folds, self.folds.natural
        cells, classes = (len(np.unique(x[folds.parts])) for x in (moments.cell, moments.label))
        by_cell = cells > classes and self.options["unknown_task"] != "shared"
        kinds = ("class", "cell") if by_cell else ("class",)
        return [kind for kind in kinds if affordable_rank(folds, kind)]

    def mixtures(self, rule: str, linear: Settings, kinds: list[str]) -> list[Settings]:
        """List mixtures with the linear rule's target, down to as little shrinkage as it has."""
        folds, grid, found = self.folds, self._candidates(rule), []
        least = min(each.keywords["shrinkage"] for each in grid)
        lowered = min(least, linear.keywords["shrinkage"])
        grid = [x.but(shrinkage=lowered) if x.keywords["shrinkage"] == least else x for x in grid]
        for kind in kinds:
            most, target = affordable_rank(folds, kind), linear.keywords["target"]
            rank = None if most == folds.natural.features and folds.form == "cell" else most
            found += [each.but(target=target, components=kind, rank=rank) for each in grid]
        return found

    def choose_known(self, choice: Choice) -> KnownTask:
        """Tell the chosen rule the task and, if tasks differ, compare it with one that adapts."""
        adapting = self.family.for_task
        required = adapting == self.request.rule
        shared, transfer = None if required else replace(choice, outcomes=None), None
        if adapting and (required or covariances.tasks_differ(self.folds.whole)):
            nearest = self._nearest(adapting, choice.baseline or choice.settings)
            transfer = Choice(nearest, spread=choice.spread)
        rivals = [each for each in (shared, transfer) if each]
        trial = self.trial(self.splits(self.ranked_on, known=True), _with_baselines(rivals))
        best = trial.best([each.settings for each in rivals]) if trial else rivals[-1].settings
        shared, transfer = (x and self._calibrated(trial, x, True) for x in (shared, transfer))
        return KnownTask(shared, transfer, transfer_is_better=best.rule == adapting)

    def fit(self, settings: Settings, moments: Moments) -> Callable[[int | None], Scorer]:
        """Fit one scorer, which serves every task."""
        scorer = registry.module(settings.rule).fit(moments, **settings.keywords)
        return lambda _: scorer

    def trial_of(self, choice: Choice, splits: Splits) -> Trial | None:
        """Measure a choice finely on kept rows, or else model it beside its baselines."""
        if splits.judged.kept is None:
            return self.trial(splits, _with_baselines([choice]))
        return self.trial(splits, [choice.settings], fine=True)

    def _can_judge_mixtures(self) -> bool:
        """A 0-or-1 feature's variance only repeats its mean, but on surrogates it seems useful."""
        variances = self.folds.whole.variances
        discrete = variances[len(variances) - self.statistics.indicators :].sum()
        misleading = discrete > empirical.MOST_DISCRETE_VARIANCE * variances.sum()
        return self._is_worth_a_search and (self.ranked_on.kept is not None or not misleading)

    def _weighted(self, view: View) -> Folds:
        pairs = (self.task_weights, view.moments.task), (self.class_weights, view.moments.label)
        factors = [weights[member] for weights, member in pairs if weights is not None]
        return replace(Folds.of(view), emphasis=np.prod(factors, 0) if factors else None)

    def _calibrated(self, trial: Trial | None, choice: Choice, known: bool) -> Choice:
        """Give a stage's winner its temperature and outcomes, from kept rows if there are any."""
        folds, whole = self.folds, self.folds.whole
        if folds.kept is not None:
            trial = self.trial_of(choice, self.splits(known=known)) or trial
        choice = trial.assess(choice) if trial else choice
        judged = choice.outcomes is not None and (choice.outcomes.fold >= 0).any()
        # Holding out one of a class's two or three rows would handicap it too much to calibrate.
        enough = whole.by_class.counts.max() > empirical.ROWS_TO_CALIBRATE
        if not folds.few or (self._has_spread and judged and enough):
            return choice
        temperature = calibration.guess_temperature(self.fit(choice.settings, whole)(None), whole)
        choice = replace(choice, temperature=temperature, knee=None)
        return trial.assess(choice, calibrate=False) if trial else choice

    def _candidates(self, rule: str) -> list[Settings]:
        grid = registry.module(rule).candidates(self.folds.whole, self.options["shrinkage"])
        return [Settings.of(rule, **each) for each in grid]

    def _nearest(self, rule: str, linear: Settings) -> Settings:
        """Return the rule's candidate with a linear rule's target, and the nearest shrinkage."""
        target, shrinkage = linear.keywords["target"], linear.keywords["shrinkage"]
        alike = [each for each in self._candidates(rule) if each.keywords["target"] == target]
        return min(alike, key=lambda each: abs(each.keywords["shrinkage"] - shrinkage))


def _with_baselines(choices: Sequence[Choice]) -> list[Settings]:
    """List the choices' settings, and those from which a quadratic rule's gain is measured."""
    needed = [choice.settings for choice in choices]
    for choice in choices:
        if choice.settings.is_quadratic:
            needed += [choice.settings.linear_part, choice.baseline or choice.settings.linear_part]
    return needed


def affordable_rank(folds: Folds, components: str) -> int:
    """Return a power of two or the number of features; or 0 if no such mixture is affordable."""
    pooling, features = folds.natural.pooling(components), folds.natural.features
    count = len(pooling.weights)
    if count > MOST_COMPONENTS or not held_out.can_be_exact(folds):
        return 0
    rows = int(np.bincount(pooling.member[folds.parts], folds.rows[folds.parts]).max())
    affordable = bucket(MOST_NUMBERS // (count * features) + 1) // 2
    most = min(empirical.MIXTURE_RANK, affordable, bucket(rows, empirical.MIXTURE_RANK // 2))
    return min(most, features) if most >= min(LEAST_RANK, features) else 0
