"""The search for rules that vote among contrasts: OSCL and SPCA. This module loads optax.

They have no settings to choose, so the search only poses their problem, calibrates and forecasts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import divide
from jaxcl._core.checks import format_bytes
from jaxcl._core.forks import check_not_forked
from jaxcl._core.padding import bucket
from jaxcl.rules import registry
from jaxcl.rules.fitted import Rule
from jaxcl.rules.votes import PosedProblem
from jaxcl.selection import held_out, modelled
from jaxcl.selection.choice import Choice, Request, Settings
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.grid import Grid
from jaxcl.selection.proxies import Questions
from jaxcl.selection.search import HeldOutTurn, Scores, Search
from jaxcl.selection.trial import answers, joined_scores
from jaxcl.stats.moments import Moments
from jaxcl.stats.statistics import Statistics

FAR_ORIGIN = 200  # spans from the origin, where products of means round off classes' differences


class ModelledVotes(modelled.Modelled):
    """Votes have no margins to widen, so the outliers were put among the surrogates themselves."""

    def simulate(self, choice: Choice) -> tuple[np.ndarray, float]:
        """Return the votes as they are, and an uncertainty from what the outliers added."""
        source, truth = self.panel.source, self.panel.truth
        votes = joined_scores(self.turns, choice.settings)[source]
        spreads = [modelled.outlier_spreads(self.folds, len(part)) for part, _, _ in self.turns]
        wrong, is_usual = answers(votes, truth) != truth, np.concatenate(spreads)[source, 0] == 1
        added = wrong.mean() - wrong[is_usual].mean()
        return votes, modelled.uncertainty_of_tails(self.folds, added)


class VoteSearch(Search):
    """Task and class weights enter OSCL's loss, and leave the moments as they are."""

    modelled = ModelledVotes

    def __init__(self, statistics: Statistics, request: Request) -> None:
        check_not_forked()
        super().__init__(statistics, request)
        self.view = statistics.view()
        self.folds, totals = Folds.of(self.view), self.view.moments.by_class.weights
        self.grid = Grid(self.view, request.memory, self.options["contrasts"] == "one-vs-one")
        self._check_size()
        self._slots = bucket(statistics.tasks, 16)  # Weights are padded, to compile less often.
        self._by_class = weights = self._class_weights(totals)
        self.present = totals > 0 if weights is None else totals * weights > 0
        if request.balanced and self.options["priors"] == "equal":
            self._by_class = None  # Equal priors are balanced already.
        if self._by_class is not None:
            self.options["placement"] = "optimal"  # No other threshold heeds the priors.

    def choose(self) -> Choice:
        """Find the temperature and the outcomes."""
        choice = Choice(Settings(self.request.rule))
        return self.assess(choice, Splits(self.folds, self.folds), known=False)

    def fit(self, settings: Settings, moments: Moments, task: int | None = None) -> Any:
        """Fit the votes for one task."""
        return self._votes(self.whole if moments is self.folds.whole else self._pose(moments), task)

    def notices(self, rule: Rule) -> list[str]:
        """Report labels that did not converge, and rows that lie too far from the origin."""
        status = _status(rule.scorer)
        found = [status.message] if status else []
        if np.abs(self.grid.centre).max() > FAR_ORIGIN * self.grid.scale.max() > 0:
            found.append(
                f"rule={self.request.rule!r} works about the origin, in float32, and these rows "
                "lie too far from it. Centre the columns, or use rule='auto'."
            )
        return found

    def score(self, candidates: Sequence[Settings], turn: HeldOutTurn, known: bool) -> Scores:
        """Count the votes. Some surrogates move outward first, to stand for heavier tails."""
        splits, moments, rows = turn
        if splits.judged.kept is None:
            centres = splits.judged.natural.means[rows.part]
            spreads = modelled.outlier_spreads(splits.judged, len(rows.X))
            turn = splits, moments, replace(rows, X=centres + spreads * (rows.X - centres))
        votes_for = functools.lru_cache(1)(functools.partial(self._votes, self._pose(moments)))
        if known and self.task_weights is not None:  # All known tasks share one set of labels.
            return {candidates[0]: self._scores(lambda task: votes_for(min(task, 0)), turn, known)}
        return {candidates[0]: self._scores(votes_for, turn, known)}

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> Callable:
        """Model the votes by each class's worst contest, with labels fitted to all folds."""
        [(_, rows)] = held_out.turns(replace(splits, apart=True))
        questions = Questions.of(rows, splits, self.allowed if known else None)
        questions = replace(questions, allowed=questions.allowed & self.present)
        how = {"known": known, "weighted": True, "optimizer": "lbfgs"}
        settings = settings.but(placement=self.options["placement"], **how)
        return jax.tree_util.Partial(_smooth_errors, self.whole, questions, settings)

    @functools.cached_property
    def whole(self) -> PosedProblem:
        """The problem that all folds pose."""
        return self._pose(self.folds.whole)

    def _pose(self, moments: Moments) -> PosedProblem:
        grid, half = self.grid, None
        options = {name: self.options[name] for name in registry.CONTRAST_OPTIONS}
        if options["correction"] == "halves":
            some = moments.weighted(self.folds.fold % 2 == 0)
            half = grid.cells(some, pooled=True) if some.weights.any() else None
            options["correction"] = "halves" if half else "trace"
        problem = oscl.problem(grid.cells(moments), half=half, **options)
        emphasis, (layers, slots) = problem.emphasis, grid.owner.shape
        if self._by_class is not None:
            by_class = np.pad(self._by_class, (0, slots - moments.classes))
            by_cell = jnp.asarray(np.tile(by_class, (layers, 1)), jnp.float32)
            emphasis = by_cell if emphasis is None else emphasis * by_cell
        owner = jnp.asarray(grid.owner)
        problem = replace(problem, owner=owner, tasks=self._slots, emphasis=emphasis)
        return PosedProblem(problem, grid.layer, grid.centre, grid.scale)

    def _votes(self, posed: PosedProblem, task: int | None) -> Any:
        """A known task gets labels of its own, unless task weights ask for shared ones."""
        tasks, weights = self.statistics.tasks, self.task_weights
        known, weighted = task is not None and task >= 0, weights is not None
        if weights is None:
            weights = np.arange(tasks) == task if known else np.ones(tasks)
        padded = jnp.asarray(np.pad(weights.astype(np.float32), (0, self._slots - tasks)))
        fit = registry.module(self.request.rule).fit
        votes = fit(posed, weights=padded, known=known, weighted=weighted, **self.options)
        if oscl.Status.NOT_FINITE in (status := _status(votes)):
            raise ValueError(status.message)
        return votes

    def _check_size(self) -> None:
        (layers, classes), budget = self.grid.owner.shape, self.request.memory
        cells, pairs = layers * classes, classes * (classes - 1) // 2
        by_pairs = self.options["contrasts"] == "one-vs-one"
        own_spans = pairs * (2 * layers) ** 2 if by_pairs and self.options["span"] == "pair" else 0
        contrasts = pairs if by_pairs else classes
        needed = 4 * (contrasts * (self.view.moments.features + cells) + 3 * cells**2 + own_spans)
        if needed > budget:
            raise MemoryError(
                f"{contrasts:,} contrasts over {cells:,} cells need {format_bytes(needed)}, more "
                f"than memory={format_bytes(budget)!r}. Use contrasts='one-vs-all' or rule='auto'."
            )


def _status(votes: Any) -> oscl.Status:
    return oscl.Status(int(np.bitwise_or.reduce(np.asarray(votes.status))))


def _smooth_errors(posed: PosedProblem, asked: Questions, how: Settings, weights: Array) -> Array:
    weights = jnp.pad(weights, (0, posed.problem.tasks - len(weights)))
    votes: Any = registry.module(how.rule).fit(posed, weights=weights, **how.keywords)
    told = jnp.full(len(asked.X), -1) if asked.told is None else asked.told
    return divide(*asked.tally(votes.margins(asked.X, told, asked.allowed)))
