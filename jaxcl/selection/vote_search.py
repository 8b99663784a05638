"""The search for rules that vote among contrasts: OSCL and SPCA. This module loads optax.

They have no settings to choose, so the search only poses their problem, calibrates and forecasts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcl import oscl, stats
from jaxcl._core.checks import format_bytes
from jaxcl._core.codes import rows_by_code
from jaxcl._core.hosting import check_not_forked
from jaxcl._core.padding import bucket, padded
from jaxcl.rules import registry, votes
from jaxcl.rules.fitted import Rule, Scorer
from jaxcl.selection import search, trial
from jaxcl.selection.choice import Choice, Request, Settings
from jaxcl.selection.held_out import Folds, HeldOut, Splits
from jaxcl.stats.moments import Moments
from jaxcl.stats.summary import Statistics
from jaxcl.stats.view import View

FAR_ORIGIN = 200  # spans from the origin, where products of means round off classes' differences

# Small grids are padded to a few shapes, so that a growing model compiles few programs.
PADDED_CLASSES, PADDED_LAYERS = 10, (1, 2, 5, 10)


class ModelledVotes(trial.Modelled):
    """Votes have no margins to widen, so the outliers were put among the surrogates themselves."""

    def simulate(self, choice: Choice) -> tuple[np.ndarray, float]:
        """Return the votes as they are, and an uncertainty from what the outliers added."""
        counted = self.scores[choice.settings][self.source]
        turn_sizes = np.bincount(self.folds.fold[self.part])
        spreads = np.concatenate([trial.outlier_spreads(self.folds, n) for n in turn_sizes])
        wrong = trial.answers(counted, self.truth) != self.truth
        added = wrong.mean() - wrong[spreads[self.source, 0] == 1].mean()
        return counted, trial.uncertainty_of_tails(self.folds, added)


class VoteSearch(search.Search):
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
        self.class_weights = weights = self._class_weights(totals)
        self.present = totals > 0 if weights is None else totals * weights > 0
        if request.balanced and self.options["priors"] == "equal":
            self.class_weights = None  # Equal priors are balanced already.
        if self.class_weights is not None:
            self.options["placement"] = "optimal"  # No other threshold heeds the priors.

    def choose(self) -> Choice:
        """Find the temperature and the outcomes."""
        return self.assess(Choice(Settings(self.request.rule)), self.splits())

    def fit(self, settings: Settings, moments: Moments) -> Callable[[int | None], Scorer]:
        """Pose the problem. A known task gets labels of its own, unless there are task weights."""
        problem = self.whole if moments is self.folds.whole else self._pose(moments)
        votes_for = functools.lru_cache(1)(functools.partial(self._votes, problem))
        if self.task_weights is None:
            return votes_for
        return lambda task: votes_for(None if task is None or task < 0 else 0)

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

    def score(
        self, among: Sequence[Settings], splits: Splits, moments: Moments, rows: HeldOut
    ) -> trial.Scores:
        """Count the votes. Some surrogates move outward first, to stand for heavier tails."""
        if splits.judged.kept is None:
            centres = splits.judged.natural.means[rows.part]
            spreads = trial.outlier_spreads(splits.judged, len(rows.X))
            rows = replace(rows, X=centres + spreads * (rows.X - centres))
        return super().score(among, splits, moments, rows)

    @functools.cached_property
    def whole(self) -> oscl.Problem:
        """The problem that all folds pose."""
        return self._pose(self.folds.whole)

    def _pose(self, moments: Moments) -> oscl.Problem:
        grid, half = self.grid, None
        options = {name: self.options[name] for name in registry.CONTRAST_OPTIONS}
        if options["correction"] == "halves":
            some = moments.weighted(self.folds.fold % 2 == 0)
            half = grid.cells(some, pooled=True) if some.weights.any() else None
            options["correction"] = "halves" if half else "trace"
        problem = oscl.problem(grid.cells(moments), half=half, **options)
        emphasis, (layers, slots) = problem.emphasis, grid.owner.shape
        if self.class_weights is not None:
            by_class = np.pad(self.class_weights, (0, slots - moments.classes))
            by_cell = jnp.asarray(np.tile(by_class, (layers, 1)), jnp.float32)
            emphasis = by_cell if emphasis is None else emphasis * by_cell
        return replace(problem, owner=jnp.asarray(grid.owner), tasks=self._slots, emphasis=emphasis)

    def _votes(self, problem: oscl.Problem, task: int | None) -> votes.Votes:
        rule, tasks, weights = self.request.rule, self.statistics.tasks, self.task_weights
        known, weighted = task is not None and task >= 0, weights is not None
        if weights is None:
            weights = np.arange(tasks) == task if known else np.ones(tasks)
        filled = jnp.asarray(padded(weights.astype(np.float32), self._slots))
        classifier, flags = votes.fit(problem, filled, rule, known, weighted, **self.options)
        found = votes.Votes(classifier, self.grid.layer, self.grid.centre, self.grid.scale, flags)
        if oscl.Status.NOT_FINITE in (status := _status(found)):
            raise ValueError(status.message)
        return found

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


def _status(scorer: Any) -> oscl.Status:
    return oscl.Status(int(np.bitwise_or.reduce(np.asarray(scorer.status))))


class Grid:
    """Lays a model's cells out on the dense grid of (layers, classes) that OSCL works on.

    Tasks with no class in common share a *layer*: one row of the grid. A stream of new classes is
    then a single layer, so a pair of classes has two cells however many tasks there are. One-vs-all
    merges a layer's classes, so there each task has a layer to itself.

    Attributes:
        layer: Each task's layer (tasks,).
        owner: The task of each cell of the grid (layers, classes).
        centre: With `scale`, it turns the view's rows back into the columns' own units.
    """

    def __init__(self, view: View, budget: int, share_layers: bool) -> None:
        moments, scale = view.moments, view.scale * (view.gain > 0)
        # A factor that all columns share makes no difference to OSCL. But it takes fourth powers,
        # so very large or small columns are brought near 1, by a power of two.
        size = np.log2(float(scale.max()) or 1)
        unit = 2.0 ** round(size) if abs(size) > 10 else 1.0
        self.centre, self.scale = ((x / unit).astype(np.float32) for x in (view.centre, scale))
        self._most_scatters = budget // (12 * moments.features**2)  # Posing makes three copies.

        classes, self.layer = moments.classes, np.zeros(moments.tasks, int)
        taken: list[np.ndarray] = []
        for task, parts in rows_by_code(moments.task):
            labels = moments.label[parts] if share_layers else np.arange(classes)
            free = (number for number, owners in enumerate(taken) if (owners[labels] < 0).all())
            self.layer[task] = next(free, len(taken))
            if self.layer[task] == len(taken):
                taken.append(np.full(classes, -1))
            taken[self.layer[task]][labels] = task
        shape = len(taken), max(classes, 2)
        affordable = self._most_scatters // PADDED_CLASSES
        fitting = [layers for layers in PADDED_LAYERS if len(taken) <= layers <= affordable]
        if fitting and classes <= PADDED_CLASSES:
            shape = fitting[0], PADDED_CLASSES
        self.owner = np.zeros(shape, np.int32)
        self.owner[: len(taken), :classes] = np.maximum(taken, 0)

    def cells(
        self, moments: Moments, *, pooled: bool = False, tasks: np.ndarray | None = None
    ) -> stats.Cells:
        """Put moments on the grid, with one covariance if `pooled` or if one each would not fit.

        Another model's moments need `tasks`: the number that each of their tasks has here.
        """
        pooling, (task, label) = moments.by_cell, divmod(moments.codes, moments.classes)
        place = self.layer[task if tasks is None else tasks[task]], label

        def on_grid(values: np.ndarray, dtype: type = np.float32) -> np.ndarray:
            grid: np.ndarray = np.zeros(self.owner.shape + values.shape[1:], dtype)
            grid[place] = values
            return grid

        if moments.own_scatters and not pooled and self.owner.size <= self._most_scatters:
            scatter = on_grid(moments.own_scatter("cell"))
        else:
            scatter = moments.scatter("cell")[None, None].copy()
        scatter *= self.scale[:, None] * self.scale
        means = (pooling.weights > 0)[:, None] * (pooling.means * self.scale + self.centre)
        counts = np.rint(np.bincount(moments.cell, moments.counts * (moments.weights > 0)))
        # Rounded, so that a cell of three rows does not seem to have just under three.
        typical = pooling.weights / np.maximum(pooling.counts.round(2), 1)
        fields = on_grid(counts, np.int32), on_grid(means), scatter, np.int32(0)
        return stats.Cells(*map(jnp.asarray, (*fields, on_grid(pooling.weights), on_grid(typical))))
