"""OSCL and plain SPCA on a model's statistics, in whichever scenario those turn out to be.

Tasks with no class in common share a *layer*: one row of the cell grid. A class-incremental
stream is then a single layer, and a pair has two slots however many tasks there are. One-vs-all
merges a layer's classes, so there each task has a layer to itself.
"""

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxcl import oscl, stats
from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators._padding import bucket, by_chunks
from jaxcl.estimators.continual.judging.allowances import outlier_spreads
from jaxcl.estimators.continual.judging.stand_ins import held_out_folds
from jaxcl.estimators.continual.judging.trial import Trial, Verdict
from jaxcl.estimators.continual.rules.base import Rule, Scorer
from jaxcl.estimators.continual.storage.store import FORMS
from jaxcl.estimators.continual.storage.view import Training, View
from jaxcl.oscl._classifier import tally
from jaxcl.runners._memory import format_bytes

# Small grids are padded to a few shapes, which share compiled programs as a stream goes on.
PADDED_CLASSES, PADDED_LAYERS = 10, (1, 2, 5, 10)


def dense_bytes(cells: int, features: int) -> int:
    """What posing a problem takes with a covariance for each cell: three copies of them."""
    return 12 * cells * features**2


@dataclass(frozen=True)
class OsclOptions:
    """The estimator's options that these rules read."""

    optimised: bool
    span: str
    contrasts: str
    priors: str
    correction: str
    placement: str
    optimizer: Any
    budget: int


class Grid:
    """Where each task's cells lie."""

    def __init__(self, view: View, budget: int, share_layers: bool) -> None:
        classes, features = len(view.classes), view.store.features
        taken: list[np.ndarray] = []
        self.layer = np.zeros(len(view.tasks), int)
        for task, parts in rows_by_code(view.task):
            labels = view.label[parts] if share_layers else np.arange(classes)
            free = (number for number, owners in enumerate(taken) if (owners[labels] < 0).all())
            self.layer[task] = next(free, len(taken))
            taken += [np.full(classes, -1)] * int(self.layer[task] == len(taken))
            taken[self.layer[task]][labels] = task
        shape = len(taken), max(classes, 2)
        for layers in PADDED_LAYERS if classes <= PADDED_CLASSES else ():
            if layers >= len(taken) and dense_bytes(layers * PADDED_CLASSES, features) <= budget:
                shape = layers, PADDED_CLASSES
                break
        self.owner = np.zeros(shape, np.int32)
        self.owner[: len(taken), :classes] = np.maximum(taken, 0)
        self.weight_slots = bucket(len(view.tasks), 16)

    def cells(
        self,
        training: Training,
        budget: int,
        labels: np.ndarray | None = None,
        layers: np.ndarray | None = None,
    ) -> stats.Cells:
        """Some folds as dense cells, with one covariance for all if one each would not fit."""
        view, pooling = training.view, training.by_cell
        features = view.store.features
        task, label = divmod(pooling.codes, len(view.classes))
        place = (
            (self.layer if layers is None else layers)[task],
            label if labels is None else labels[label],
        )
        counts = np.zeros(self.owner.shape, np.int32)
        means = np.zeros((*self.owner.shape, features), np.float32)
        counts[place], means[place] = pooling.counts, pooling.means * view.scale + view.centre
        if FORMS[view.store.form] == 2 and dense_bytes(counts.size, features) <= budget:
            scatter = np.zeros((*counts.shape, features, features), np.float32)
            for index, members in rows_by_code(pooling.member):
                own = training.own_scatter(pooling, members)
                scatter[place[0][index], place[1][index]] = own.matrix()
        else:
            scatter = (training.within(pooling) * view.scale[:, None] * view.scale)[None, None]
        return stats.Cells(*map(jnp.asarray, (counts, means, scatter, np.int32(0))))


class OsclRule(Rule):
    """`rule="oscl"` and `rule="spca"`."""

    def __init__(
        self, view: View, all_classes: bool, options: OsclOptions, task_weights: np.ndarray | None
    ) -> None:
        super().__init__(view, all_classes)
        self.options, self.task_weights = options, task_weights
        self.grid = Grid(view, options.budget, options.contrasts == "one-vs-one")
        self._verdicts: dict[bool, Verdict | None] = {}
        layers, classes = self.grid.owner.shape
        cells, pairs = layers * classes, classes * (classes - 1) // 2
        own_span = options.span == "pair" and options.contrasts == "one-vs-one"
        contrasts = pairs if options.contrasts == "one-vs-one" else classes
        needed = 4 * (
            contrasts * (view.store.features + cells)
            + 3 * cells**2
            + own_span * pairs * (2 * layers) ** 2
        )
        if needed > options.budget:
            raise MemoryError(
                f"{contrasts:,} contrasts over {cells:,} cells need {format_bytes(needed)}, "
                "more than memory="
                f"{format_bytes(options.budget)!r}. Use contrasts='one-vs-all' or rule='auto'."
            )

    def problem(self, training: Training) -> oscl.Problem:
        """The problem that these folds pose, with each cell weighted by its own task."""
        options, correction, half = self.options, self.options.correction, None
        if correction == "halves":
            some = training.only(self.view.fold % 2 == 0)
            if some.rows:
                half = self.grid.cells(some, budget=0)
            else:
                correction = "trace"
        cells = self.grid.cells(training, options.budget)
        problem = oscl.problem(
            cells,
            options.span,
            contrasts=options.contrasts,
            priors=options.priors,
            correction=correction,
            half=half,
        )
        return replace(problem, owner=jnp.asarray(self.grid.owner), tasks=self.grid.weight_slots)

    def padded_weights(self, weights: np.ndarray, filler: float = 0.0) -> np.ndarray:
        """One number for each task, lengthened to the problem's weight slots."""
        return np.pad(
            weights.astype(np.float32),
            (0, self.grid.weight_slots - len(weights)),
            constant_values=filler,
        )

    def labels(self, problem: oscl.Problem, task: int | None) -> oscl.Fit:
        """A known task has labels of its own, unless task weights ask for shared ones."""
        tasks, weights = len(self.view.tasks), self.task_weights
        if weights is None:
            weights = np.ones(tasks) if task is None else np.arange(tasks) == task
        weights = self.padded_weights(weights)
        if not self.options.optimised:
            return replace(oscl.plain(problem), task_weights=jnp.asarray(weights / weights.sum()))
        threshold = "shared" if task is None else "task"
        fit = oscl.optimize(problem, weights, threshold=threshold, optimizer=self.options.optimizer)
        status = oscl.Status(int(np.bitwise_or.reduce(np.asarray(fit.status))))
        if oscl.Status.NOT_FINITE in status:
            raise ValueError(status.message)
        if status:
            warnings.warn(status.message, ConvergenceWarning, stacklevel=2)
        return fit

    def _fit(self, training: Training) -> Scorer:
        """Votes for each class."""
        view, problem = self.view, self.problem(training)
        learned = np.asarray(problem.counts).sum(0) > 0

        @functools.lru_cache(16)
        def classifier(task: int | None) -> oscl.Classifier:
            return oscl.classifier(
                problem, self.labels(problem, task), placement=self.options.placement
            )

        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            rule = classifier(task if task is None or self.task_weights is None else 0)
            allowed = learned & np.pad(self.allowed(task), (0, len(learned) - len(view.classes)))
            layer = np.int32(-1 if task is None else self.grid.layer[task])
            votes = by_chunks(
                lambda X: tally(rule, X, layer, allowed),
                X * view.scale + view.centre.astype(np.float32),
            )
            return votes[:, : len(view.classes)]

        return scores

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The votes that all folds give."""
        return self._fit(Training(self.view))

    def verdict(self, task: int | None) -> Verdict | None:
        """All known tasks share one."""
        known = task is not None
        if known not in self._verdicts:
            trial: Trial[None] = Trial(self.view)
            for training, stand_ins in held_out_folds(self.view):
                stand_ins = self.of_some_tasks(stand_ins) if known else stand_ins
                centres, scorer = self.view.means[stand_ins.part], self._fit(training)
                X = centres + outlier_spreads(self.view, len(centres)) * (stand_ins.X - centres)
                stand_ins = replace(stand_ins, X=X)
                trial.next_fold(stand_ins)
                trial.add(None, self.score_by_task(scorer, stand_ins) if known else scorer(X, None))
            self._verdicts[known] = trial.verdict_on_votes(None)
        return self._verdicts[known]

    def describe(self) -> str:
        """The method and its layout."""
        name = f"OSCL, span {self.options.span}" if self.options.optimised else "plain SPCA"
        return f"{name}, {self.options.contrasts}"
