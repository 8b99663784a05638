"""What every search does, whatever its rule learns from: try candidates, and fit the final rule."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl.rules.fitted import Rule, Scorer, passes
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import held_out
from jaxcl.selection.choice import Choice, Extent, KnownTask, Outcomes, Request, Selection, Settings
from jaxcl.selection.held_out import Folds, HeldOut, Splits
from jaxcl.selection.modelled import Modelled
from jaxcl.selection.trial import Measured, Scores, Trial
from jaxcl.stats.moments import Moments
from jaxcl.stats.summary import Statistics
from jaxcl.stats.view import View

MOST_TASKS_JUDGED = 32  # Each known task is scored separately, so only a few of them are.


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
    """

    view: View
    folds: Folds
    present: np.ndarray
    modelled: type[Trial] = Modelled  # the kind of trial that judges this rule on surrogates

    def __init__(self, statistics: Statistics, request: Request) -> None:
        self.statistics, self.request = statistics, request
        self.family, self.options = FAMILIES[request.rule], dict(request.options)
        self.task_weights = np.array(request.task_weights) if request.task_weights else None

    @abc.abstractmethod
    def choose(self) -> Choice:
        """Choose and calibrate the rule for an unknown task."""

    @abc.abstractmethod
    def fit(self, settings: Settings, moments: Moments) -> Callable[[int | None], Scorer]:
        """Fit to some folds, and return a function that gives the scorer for a task, or None."""

    @abc.abstractmethod
    def proxy(self, settings: Settings, splits: Splits) -> Callable:
        """Make a smooth function from task weights to the judged tasks' errors under this rule."""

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

    def unweighted_outcomes(self, choice: Choice, known: bool) -> Outcomes | None:
        """Judge a weighted rule on rows as they come, without task and class weights."""
        if choice.outcomes is None:
            return None
        splits = self.splits(replace(self.folds, emphasis=None), known=known)
        again = self.assess(choice, splits, calibrate=False)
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
        found: Scores = {}
        for joined, alike in in_groups(among, moments.features).items():
            scorer_for = self.fit(joined, moments)
            if splits.known:
                stacked = np.empty((len(alike), len(rows.X), len(learned)), np.float32)
                for task, own, allowed in splits.by_task(rows.part):
                    stacked[:, own] = scores(scorer_for(task), rows.X[own], task, learned & allowed)
            else:
                stacked = scores(scorer_for(None), rows.X, None, learned)
            found.update(zip(alike, stacked.reshape(len(alike), len(rows.X), -1), strict=True))
        return found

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
