"""Choosing a rule and its settings: first a linear one, then mixtures, then for a known task."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxcl.rules.families import FAMILIES, tasks_differ
from jaxcl.rules.fitted import Scorer
from jaxcl.rules.kernel import Kernel
from jaxcl.selection import few_rows, surrogates
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import FEWEST_ROWS, Folds, Splits
from jaxcl.selection.measured import Measurement
from jaxcl.selection.sizes import mixture_kinds, rank_setting
from jaxcl.selection.spread import final_spread
from jaxcl.selection.trial import Trial
from jaxcl.stats.moments import Moments

GAUSSIAN = ("auto", "mixture", "transfer")  # These start from the best discriminant.
NUMBERS_PER_PASS = 2**20  # of a mixture's projections, so that they stay in a core's cache
VERY_WIDE = 4096
ENOUGH_TO_CHOOSE = 200  # kept rows. Fewer are noisier than surrogates are biased.
MOST_DISCRETE = 0.25  # of the variance. A few gaps, or one flag among many numbers, do no harm.
ROWS_PER_PASS = (256, 8192)  # at least and at most


def fit(settings: Settings, moments: Moments) -> Scorer:
    """The scorer that these settings give."""
    return FAMILIES[settings.rule].fit(moments, **settings.keywords)


def rows_per_pass(scorer: Scorer, classes: int) -> int:
    """How many rows to score at a time."""
    directions, (least, most) = getattr(scorer, "directions", np.zeros((classes, 1))), ROWS_PER_PASS
    if isinstance(scorer, Kernel) or directions.size == 0:
        return least
    return max(least, min(NUMBERS_PER_PASS * directions.shape[-1] // directions.size, most))


def _passes(scorer: Scorer, X: np.ndarray, classes: int) -> list[np.ndarray]:
    return np.array_split(X, -(-len(X) // rows_per_pass(scorer, classes)))


def scores(scorer: Scorer, X: np.ndarray, task: int | None, allowed: np.ndarray) -> np.ndarray:
    """(..., rows, classes), with -inf for the classes that are not allowed."""
    passes = _passes(scorer, X, len(allowed))
    result = np.concatenate([scorer.scores(some, task, allowed) for some in passes], axis=-2)
    return result if allowed.all() else np.where(allowed, result, -np.inf)


def allowed_classes(folds: Folds, task: int | None, all_classes: bool) -> np.ndarray:
    """Which classes a prediction may name."""
    if task is None or task < 0 or all_classes:
        return np.ones(folds.natural.classes, bool)
    return folds.task_rows(task) > 0


@dataclass(frozen=True)
class Search:
    """The search for one of the rules in `FAMILIES`, or for `"auto"`."""

    folds: Folds
    rule: str
    shrinkage: float | None  # to keep fixed
    strangers: bool  # whether the rule must serve tasks that have no cells
    all_classes: bool  # whether a known task chooses among all classes
    fit: Callable[[Settings, Moments], Scorer] = fit
    indicators: int = 0  # how many of the last features mark categories and gaps

    def choose(self) -> Choice:
        """The settings for an unknown task."""
        linear, trial = self.best_of("discriminant" if self.rule in GAUSSIAN else self.rule)
        kinds = (
            mixture_kinds(self.folds, self.strangers) if self.rule in ("auto", "mixture") else []
        )
        if not kinds or (self.rule == "auto" and not self._can_judge_mixtures):
            return self._assessed(trial, linear)
        mixtures = self.mixtures(linear.settings, kinds)
        trial = self.trial(self._own, [linear.settings, *mixtures])
        if trial:
            among = [linear.settings] * (self.rule == "auto") + mixtures
            best = trial.best(among)
        elif self.rule == "auto":
            best = linear.settings
        else:
            best = mixtures[-1].but(**linear.settings.keywords, blend=0.5)
        return self._assessed(trial, Choice(best, baseline=linear.settings, spread=linear.spread))

    def choose_known(self, chosen: Choice) -> KnownTask:
        """How the chosen rule fares once it is told the task, beside the transfer rule."""
        shared = None if self.rule == "transfer" else replace(chosen, outcomes=None)
        transfer = None
        if self.rule == "transfer" or (self.rule == "auto" and tasks_differ(self.folds.whole)):
            transfer = Choice(
                self._transfer(chosen.baseline or chosen.settings), spread=chosen.spread
            )
        rivals = [each for each in (shared, transfer) if each]
        trial = self.trial(self._own, _needed_for(rivals), known=True)
        best = trial.best([each.settings for each in rivals]) if trial else rivals[-1].settings
        shared, transfer = (
            each and self._assessed(trial, each, True) for each in (shared, transfer)
        )
        return KnownTask(shared, transfer, best.rule == "transfer")

    def trial_of(self, choice: Choice, splits: Splits, *, known: bool) -> Trial | Measurement:
        """A choice's scores on other rows, or on the same rows with other weights."""
        candidates = _needed_for([choice]) if splits.judged.kept is None else [choice.settings]
        return self.trial(splits, candidates, known=known, fine=True)

    @property
    def _own(self) -> Splits:
        kept = self.folds.kept
        on_rows = kept is not None and kept.count >= ENOUGH_TO_CHOOSE and not self.folds.few
        return Splits(self.folds, self.folds if on_rows else self.folds.modelled)

    @functools.cached_property
    def has_spread(self) -> bool:
        """Whether held-out folds can show how far rows stray from their classes."""
        whole = self.folds.whole
        freedom = np.maximum(whole.by_class.counts - 1, 0).sum()
        return not self.folds.few or bool(freedom >= FEWEST_ROWS and whole.scatter("class").any())

    @property
    def _is_worth_a_search(self) -> bool:
        """With very many features it would take an hour, and a few rows could not tell much."""
        return self.has_spread and not (self.folds.few and self.folds.natural.features > VERY_WIDE)

    @property
    def _can_judge_mixtures(self) -> bool:
        """An indicator's spread only repeats its mean, yet on surrogates it seems to tell more."""
        variances = self.folds.whole.variances
        discrete = variances[len(variances) - self.indicators :].sum()
        misleading = self._own.judged.kept is None and discrete > MOST_DISCRETE * variances.sum()
        return self._is_worth_a_search and not misleading

    def _assessed(self, trial: Trial | Measurement, choice: Choice, known: bool = False) -> Choice:
        folds, whole = self.folds, self.folds.whole
        if folds.kept is not None:
            trial = self.trial_of(choice, Splits(folds, folds), known=known) or trial
        choice = trial.assess(choice)
        # With two or three rows, the class that one is held out from is at too great a loss.
        judged = choice.outcomes is not None and (choice.outcomes.fold >= 0).any()
        if not folds.few or (self.has_spread and judged and whole.by_class.counts.max() > 3.5):
            return choice
        temperature = few_rows.temperature(fit(choice.settings, whole), whole)
        return trial.assess(replace(choice, temperature=temperature, knee=None), calibrate=False)

    def best_of(self, rule: str) -> tuple[Choice, Trial | Measurement]:
        """The best of a rule's own candidates, with how much wider its real margins are."""
        whole = self.folds.whole
        among = [
            Settings.of(rule, **each) for each in FAMILIES[rule].candidates(whole, self.shrinkage)
        ]
        if self.folds.few and rule == "discriminant" and self.shrinkage is None:
            among.insert(0, among[0].but(shrinkage=few_rows.shrinkage(whole)))
        among = among if self._is_worth_a_search else among[:1]
        trial = self.trial(self._own, among)
        best = trial.best(among) if trial else among[0]
        if not trial or isinstance(trial, Measurement):
            return Choice(best), trial
        scorer, present = fit(best, whole), whole.by_class.weights > 0

        def fitted(classes: np.ndarray) -> np.ndarray:
            passes = _passes(scorer, whole.means, len(present))
            return np.concatenate([scorer.scores(X, None, present)[:, classes] for X in passes])

        spread = final_spread(self.folds, trial.margins(best), fitted)
        return Choice(best, spread=spread), trial

    def mixtures(self, linear: Settings, kinds: list[str]) -> list[Settings]:
        """The mixtures with a discriminant's target, and down to as little shrinkage as it has."""
        target, its_shrinkage = (linear.keywords[name] for name in ("target", "shrinkage"))
        grid = FAMILIES["mixture"].candidates(self.folds.whole, self.shrinkage)
        least = min(each["shrinkage"] for each in grid)
        for each in grid:
            if each["shrinkage"] == least:
                each["shrinkage"] = min(least, its_shrinkage)
        ranks = {kind: rank_setting(self.folds, kind) for kind in kinds}
        return [
            Settings.of("mixture", **each, target=target, components=kind, rank=ranks[kind])
            for kind in kinds
            for each in grid
        ]

    def _transfer(self, linear: Settings) -> Settings:
        """The transfer rule's settings that are nearest to a discriminant's."""
        target, shrinkage = (linear.keywords[name] for name in ("target", "shrinkage"))
        grid = FAMILIES["transfer"].candidates(self.folds.whole, self.shrinkage)
        nearest = min(grid, key=lambda x: (x["target"] != target, abs(x["shrinkage"] - shrinkage)))
        return Settings.of("transfer", **nearest)

    def trial(
        self,
        splits: Splits,
        candidates: Sequence[Settings],
        known: bool = False,
        fine: bool = False,
    ) -> Trial | Measurement:
        """Score every candidate in every turn. `fine` turns leave out less, and so are more."""
        blends = defaultdict(list)  # Mixtures that differ only in their blend are scored together.
        for candidate in dict.fromkeys(candidates):
            blends[candidate.linear_part].append(candidate)
        on_rows, exact = splits.judged.kept is not None, any(x.is_quadratic for x in candidates)
        trial = Measurement(splits) if on_rows else Trial(splits)
        turns = (
            surrogates.fine_turns
            if fine and on_rows
            else functools.partial(surrogates.turns, exact=exact)
        )
        for moments, made_up in turns(splits):
            made_up = made_up.of_some_tasks(splits) if known else made_up
            found: dict[Settings, np.ndarray] = {}
            for alike in blends.values():
                scorer = self.fit(together(alike, moments.features), moments)
                with np.errstate(all="ignore"):  # A kept row may be wild.
                    stacked = self._scores(scorer, moments, made_up, splits if known else None)
                found |= dict(zip(alike, stacked.reshape(-1, *stacked.shape[-2:]), strict=True))
            trial.add(made_up.part, made_up.weight, found)
        return trial

    def _scores(
        self, scorer: Scorer, moments: Moments, made_up: surrogates.Surrogates, told: Splits | None
    ) -> np.ndarray:
        learned = moments.by_class.weights > 0
        if told is None:
            return scores(scorer, made_up.X, None, learned)
        by_task = [  # Surrogates come in mirrored halves, so one task's may not be adjacent.
            (rows, scores(scorer, made_up.X[rows], task, learned & self.allowed(task)))
            for task, rows in told.by_task(made_up.part)
        ]
        rows, found = zip(*by_task, strict=True)
        return np.concatenate(found, axis=-2)[..., np.concatenate(rows).argsort(), :]

    def allowed(self, task: int) -> np.ndarray:
        """Which classes a known task's predictions may name."""
        return allowed_classes(self.folds, task, self.all_classes)


def _needed_for(choices: Sequence[Choice]) -> list[Settings]:
    """The choices' settings, with those that a quadratic rule's gain is measured from."""
    needed = [choice.settings for choice in choices]
    for choice in choices:
        if choice.settings.is_quadratic:
            needed += [choice.settings.linear_part, choice.baseline or choice.settings.linear_part]
    return needed


def together(alike: list[Settings], features: int) -> Settings:
    """One mixture with all these blends. At full rank it equals the one with no rank."""
    if alike[0].rule != "mixture":
        return alike[0]
    blends = tuple(each.keywords["blend"] for each in alike)
    return alike[0].but(blend=blends, rank=alike[0].keywords["rank"] or features)
