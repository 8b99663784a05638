"""OSCL and plain SPCA, as a `Predictor` uses them."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.exceptions import ConvergenceWarning

from jaxcl import oscl
from jaxcl._core.forks import check_not_forked
from jaxcl._host.limits import format_bytes
from jaxcl._host.notices import warn
from jaxcl.estimators import _weights
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.rules.votes import Votes, plain_labels
from jaxcl.selection import search, surrogates
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.grid import Grid
from jaxcl.selection.measured import Measurement
from jaxcl.selection.proxies import Questions
from jaxcl.selection.trial import Trial
from jaxcl.selection.view import View
from jaxcl.selection.votes_proxy import VotesProxy
from jaxcl.stats.moments import Moments

FAR_ORIGIN = 200  # ranges away: products of means then round off the classes' differences
OPTIMIZERS = {"lbfgs": None, "adam": optax.adam(0.02), "sgd": optax.sgd(0.3, momentum=0.5)}


class Oscl:
    """`rule="oscl"` and `rule="spca"`. Task and class weights enter the loss, not the moments."""

    def __init__(self, learned: Learned, options: Options) -> None:
        check_not_forked()
        self.options, self.budget = options, options.budget.memory
        self.view = View(learned.store, learned.classes)
        self.folds = learned.folds_in(self.view, options)
        moments = self.folds.natural
        self.grid = Grid(self.view, self.budget, options.contrasts == "one-vs-one")
        self._check_size(moments.features)
        centre, ranges = self.grid.units(self.view)
        if np.abs(centre).max() > FAR_ORIGIN * ranges.max() > 0:
            warn(
                f"rule={options.rule!r} works about the origin, in float32, and these rows lie too "
                "far from it. Centre the columns, or use rule='auto'."
            )
        self._task_weights = _weights.by_task(options.task_weights, learned.tasks)
        self._class_weights = _weights.by_class(
            options.class_weight, learned.classes, moments.by_class.weights
        )
        self.present = moments.by_class.weights > 0
        if self._class_weights is not None:
            self.present &= self._class_weights > 0
        if options.class_weight == "balanced" and options.priors == "equal":
            self._class_weights = None  # Equal priors are balanced already.
        # Only optimal thresholds heed the priors.
        is_plain = options.rule == "spca" and self._class_weights is None
        self.placement = options.placement if is_plain else "optimal"

    def choose(self) -> Choice:
        """There are no settings to choose, only a temperature and a forecast."""
        choice = Choice(Settings(self.options.rule))
        return self.trial_of(choice, self._own, known=False).assess(choice)

    def choose_known(self, choice: Choice) -> KnownTask:
        """All known tasks share one temperature."""
        return KnownTask(self.trial_of(choice, self._own, known=True).assess(choice), None)

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | Measurement:
        """The votes on kept rows; or on surrogates, some of which are outliers."""
        judged = splits.judged
        trial = Trial(splits, votes=True) if judged.kept is None else Measurement(splits)
        for moments, made_up in surrogates.turns(splits):
            made_up = made_up.of_some_tasks(splits) if known else made_up
            X, centres, problem = (
                made_up.X,
                judged.natural.means[made_up.part],
                self.problem(moments),
            )
            if isinstance(trial, Trial):
                X = centres + trial.allowances.outlier_spreads(judged, len(X)) * (X - centres)
            votes = np.empty((len(X), moments.classes), np.float32)
            learned = moments.by_class.weights > 0
            scorer = None
            for task, rows in splits.by_task(made_up.part) if known else [(None, slice(None))]:
                if scorer is None or self._task_weights is None:
                    scorer = self._votes(problem, task)
                votes[rows] = scorer.scores(X[rows], task, learned & self._allowed(task))
            trial.add(made_up.part, made_up.weight, {choice.settings: votes})
        return trial

    def fit(self, settings: Settings, task: int | None) -> Votes:
        """The votes of all folds."""
        return self._votes(self.whole_problem, task)

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> VotesProxy:
        """A model of how the votes answer to task weights. It is fitted to all folds at once."""
        [(_, made_up)] = surrogates.turns(replace(splits, apart=True))
        questions = Questions.of(made_up, splits, self._allowed if known else None)
        questions = replace(questions, allowed=questions.allowed & self.present)
        how = settings.rule == "oscl", self.placement, known
        return VotesProxy(self.whole_problem, questions, *self._placed, *how)

    @functools.cached_property
    def whole_problem(self) -> oscl.Problem:
        """The problem that all folds pose."""
        return self.problem(self.folds.natural)

    def problem(self, moments: Moments) -> oscl.Problem:
        """The problem that some folds pose, with each cell weighted by its own task."""
        options, correction, half = self.options, self.options.correction, None
        if correction == "halves":
            some = moments.weighted(self.folds.fold % 2 == 0)
            if some.weights.any():
                half = self.grid.cells(some, self.view, budget=0)
            else:
                correction = "trace"
        problem = oscl.problem(
            self.grid.cells(moments, self.view, self.budget),
            options.span,
            contrasts=options.contrasts,
            priors=options.priors,
            correction=correction,
            half=half,
        )
        emphasis, (layers, slots) = problem.emphasis, self.grid.owner.shape
        if self._class_weights is not None:
            by_class = np.pad(self._class_weights, (0, slots - moments.classes))
            by_cell = jnp.asarray(np.tile(by_class, (layers, 1)), jnp.float32)
            emphasis = by_cell if emphasis is None else emphasis * by_cell
        owner = jnp.asarray(self.grid.owner)
        return replace(problem, owner=owner, tasks=self.grid.weight_slots, emphasis=emphasis)

    def _allowed(self, task: int | None) -> np.ndarray:
        all_classes = self.options.task_classes == "all"
        return self.present & search.allowed_classes(self.folds, task, all_classes)

    @property
    def _placed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.grid.layer, *self.grid.units(self.view)

    @property
    def _own(self) -> Splits:
        return Splits(self.folds, self.folds)

    def _votes(self, problem: oscl.Problem, task: int | None) -> Votes:
        """A known task has labels of its own, unless task weights ask for shared ones."""
        tasks, weights = self.folds.natural.tasks, self._task_weights
        known = task is not None and task >= 0
        if weights is None:
            weights = np.arange(tasks) == task if known else np.ones(tasks)
        padded = jnp.asarray(self.grid.padded(weights))
        if self.options.rule == "spca":
            fit = plain_labels(problem, padded, reweighted=self._task_weights is not None)
        else:
            optimizer = OPTIMIZERS[self.options.optimizer]
            threshold = "task" if known else "shared"
            fit = oscl.optimize(problem, padded, threshold=threshold, optimizer=optimizer)
            status = oscl.Status(int(np.bitwise_or.reduce(np.asarray(fit.status))))
            if oscl.Status.NOT_FINITE in status:
                raise ValueError(status.message)
            if status:
                warn(ConvergenceWarning(status.message))
        return Votes(oscl.classifier(problem, fit, placement=self.placement), *self._placed)

    def _check_size(self, features: int) -> None:
        layers, classes = self.grid.owner.shape
        cells, pairs = layers * classes, classes * (classes - 1) // 2
        by_pairs = self.options.contrasts == "one-vs-one"
        own_spans = (by_pairs and self.options.span == "pair") * pairs * (2 * layers) ** 2
        contrasts = pairs if by_pairs else classes
        needed = 4 * (contrasts * (features + cells) + 3 * cells**2 + own_spans)
        if needed > self.budget:
            raise MemoryError(
                f"{contrasts:,} contrasts over {cells:,} cells need {format_bytes(needed)}, "
                f"more than memory={format_bytes(self.budget)!r}. "
                "Use contrasts='one-vs-all' or rule='auto'."
            )
