"""What every search does, whatever its rule learns from: try candidates, and fit the final rule."""

import abc
from collections.abc import Callable, Sequence

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl.rules.fitted import Rule, Scorer, passes
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import held_out
from jaxcl.selection.choice import Choice, KnownTask, Outcomes, Request, Settings
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.modelled import Modelled
from jaxcl.selection.trial import Measured, Trial
from jaxcl.stats.moments import Moments
from jaxcl.stats.statistics import Statistics
from jaxcl.stats.view import View

Scores = dict[Settings, np.ndarray]
HeldOutTurn = tuple[
    Splits, Moments, held_out.HeldOut
]  # the splits, what is learned, and what is judged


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
    def fit(self, settings: Settings, moments: Moments, task: int | None = None) -> Scorer:
        """Fit a scorer to some of the folds. Most rules have one scorer for every task."""

    @abc.abstractmethod
    def score(self, candidates: Sequence[Settings], turn: HeldOutTurn, known: bool) -> Scores:
        """Fit each candidate to what a turn learns, and score the rows that it holds out."""

    @abc.abstractmethod
    def proxy(self, settings: Settings, splits: Splits, known: bool) -> Callable:
        """Make a smooth function from task weights to the judged tasks' errors under this rule."""

    def choose_known(self, choice: Choice) -> KnownTask:
        """Calibrate the chosen rule again, for rows whose task is known."""
        return KnownTask(self.assess(choice, Splits(self.folds, self.folds), known=True), None)

    def rule(self, settings: Settings, task: int | None) -> Rule:
        """Fit the final rule to all folds. It is not calibrated yet."""
        scorer, one = self.fit(settings, self.folds.whole, task), np.ones((), np.float32)
        return Rule(scorer, self.present, self.view.centre, self.view.gain, one, np.int32(0))

    def notices(self, rule: Rule) -> list[str]:
        """List what the user should be warned of about a rule that this search fitted."""
        return []

    def assess(self, choice: Choice, splits: Splits, known: bool, calibrate: bool = True) -> Choice:
        """Try one choice, and return it with its outcomes. With too few rows it is unchanged."""
        trial = self.trial_of(choice, splits, known)
        return trial.assess(choice, calibrate=calibrate) if trial else choice

    def unweighted_outcomes(self, choice: Choice, known: bool) -> Outcomes | None:
        """Judge a weighted rule on rows as they come, without task and class weights."""
        if choice.outcomes is None:
            return None
        again = self.assess(choice, Splits(self.folds, self.folds.emphasised(None)), known, False)
        return again.with_uncertainty(choice.outcomes.allowance).outcomes

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | None:
        """Score one choice, with whatever else is needed to assess it."""
        return self.trial(splits, [choice.settings], known)

    def trial(
        self, splits: Splits, candidates: Sequence[Settings], known: bool, fine: bool = False
    ) -> Trial | None:
        """Score every candidate in every turn, or return None if no fold can be held out."""
        exact, turns = any(each.is_quadratic for each in candidates), []
        source = held_out.fine_turns(splits) if fine else held_out.turns(splits, exact=exact)
        for moments, rows in source:
            rows = held_out.of_some_tasks(rows, splits) if known else rows
            found = self.score(candidates, (splits, moments, rows), known)
            turns.append((rows.part, rows.weight, found))
        kind = self.modelled if splits.judged.kept is None else Measured
        return kind(splits, turns) if turns else None

    def allowed(self, task: int) -> np.ndarray:
        """Mark the classes that a known task may be given. A task of -1 was never learned."""
        moments = self.folds.natural
        if task < 0 or self.request.all_classes:
            return np.ones(moments.classes, bool)
        return np.bincount(moments.label[moments.task == task], minlength=moments.classes) > 0

    def _class_weights(self, totals: np.ndarray) -> np.ndarray | None:
        """Return the class weights asked for, given each class's total weight so far."""
        if not self.request.balanced:
            return np.array(self.request.class_weights) if self.request.class_weights else None
        weights = divide(1, totals.astype(float))
        return weights / weights.max()

    def _scores(self, scorer_for: Callable, turn: HeldOutTurn, known: bool) -> np.ndarray:
        """Score each row by `scorer_for(task)`, among the learned classes that its task allows."""
        splits, moments, rows = turn
        learned = self.present & (moments.by_class.weights > 0)
        if not known:
            return scores(scorer_for(None), rows.X, None, learned)
        groups = splits.by_task(rows.part)
        found = [
            scores(scorer_for(task), rows.X[own], task, learned & self.allowed(task))
            for task, own in groups
        ]
        order = np.concatenate([own for _, own in groups]).argsort()
        return np.concatenate(found, axis=-2)[..., order, :]
