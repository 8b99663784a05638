"""Answers a `ContinualClassifier`'s queries: it turns ids into numbers, and keeps what it fitted.

The first prediction after learning goes `stats` -> `Search.select` -> a rule's `fit`. Later ones
go straight to `rules.fitted.evaluate`. Nothing here imports scikit-learn, and only the voting rules
load optax or compile, so a saved model answers as soon as it is read.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.checks import number
from jaxcl._core.codes import positions, rows_by_code
from jaxcl._core.containers import container, static
from jaxcl._core.hosting import in_parallel, one_blas_thread, without_mesh
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import parse_bytes
from jaxcl._host.notices import FewClassesWarning, warn
from jaxcl.estimators.learned import FittedAttributes, Learned
from jaxcl.features.encoding import with_random_features
from jaxcl.features.fill_codes import find_fill_codes
from jaxcl.rules import registry
from jaxcl.rules.fitted import ABSENT, Rule, evaluate, passes, probabilities
from jaxcl.selection import Search, calibration, search_for
from jaxcl.selection.choice import Choice, Extent, Outcomes, Request, Selection, Settings, relative
from jaxcl.selection.forecast import Forecast, forecast, median_task
from jaxcl.selection.novelty import Novelty
from jaxcl.selection.search import MOST_TASKS_JUDGED
from jaxcl.tables.rows import Rows, read_rows_to_predict, with_codes_as_gaps

MOST_RULES_KEPT = 18  # A voting rule has one for each known task.
SHARE = number("(0, 1)")
REQUESTED_OPTIONS = (*registry.RULE_OPTIONS, "unknown_task", "task_classes", "keep_rows")


@container
class Fitted:
    """What predictions have worked out from one state for one request. It is saved too."""

    request: Request
    retune: float = static()
    selection: Selection | None
    rules: dict[str, Rule]  # by the names that `Predictor` gives them

    def lasting(self) -> "Fitted | None":
        """Return what outlives this state: with `retune`, the selection also serves later ones."""
        return replace(self, rules={}) if self.retune else None


def request_of(options: Any, state: Any) -> Request:
    """Gather the options that bear on the rule, with tasks and classes as their numbers."""
    by_class = options.class_weight if isinstance(options.class_weight, Mapping) else {}
    ids.check_known("task in task_weights:", options.task_weights or (), positions(state.tasks))
    ids.check_kinds("class_weight and the classes", by_class, state.classes)
    return Request(
        options.rule,
        tuple((name, getattr(options, name)) for name in REQUESTED_OPTIONS),
        memory=parse_bytes(options.memory),
        task_weights=_in_order("task_weights", options.task_weights, state.tasks),
        class_weights=_in_order("the weights in class_weight", by_class, state.classes),
        balanced=options.class_weight == "balanced",
    )


def _in_order(name: str, weights: Mapping[Id, float] | None, known: Sequence[Id]) -> Any:
    if not weights:
        return None
    ordered = np.array([weights.get(each, 1.0) for each in known], float)
    if not ordered.any():
        raise ValueError(f"{name} are all zero")
    return relative(ordered)


class Predictor(FittedAttributes):
    """One state under one set of checked options. `ContinualClassifier` documents the queries.

    Attributes:
        state: The state, with its fill codes resolved.
        are_gaps: Takes fill codes and their columns, and tells which of them stand for gaps.
        fitted: All that has been chosen and fitted so far. It is replaced, and never edited.
    """

    @one_blas_thread
    def __init__(self, state: Any, options: Any, earlier: Fitted | None = None) -> None:
        """Start from what was fitted `earlier`, if that still holds."""
        state, self.are_gaps = state.resolved, state.are_gaps
        self.state, self.options, self.statistics = state, options, state.statistics(options)
        self.request, self.tasks_ = request_of(options, state), state.tasks
        self.fitted = Fitted(self.request, options.retune, None, {})
        if earlier and earlier.request == self.request:
            kept = earlier.selection
            if kept is None or kept.still_holds(Extent.of(self.statistics), options.retune):
                self.fitted = replace(earlier, retune=options.retune)
        self._family, self._labels = registry.FAMILIES[options.rule], self.classes_
        self._task_numbers = positions(state.tasks)
        self._choices: dict[int | None, Choice] = {}
        self._judged_again: dict[tuple[Settings, bool], Outcomes | None] = {}

    @staticmethod
    def of(learned: Learned, options: Any) -> "Predictor":
        """Return the predictor in `learned.fitted`. If the options differ, put a new one there."""
        found = learned.fitted
        if not (isinstance(found, Predictor) and found.options == options):
            earlier = found.fitted if isinstance(found, Predictor) else found
            found = learned.fitted = Predictor(learned.state, options, earlier)
        return found

    def lasting(self) -> Fitted | None:
        """Return what a pickle holds in this object's place, and what the next state inherits."""
        return self.fitted.lasting()

    @property
    def state_(self) -> Any:
        """The state that has been learned."""
        return self.state

    def read(self, X: Any) -> Rows:
        """Read a table. Every query takes the result too, so text need be embedded only once."""
        if isinstance(X, Rows):
            return X
        columns, encoding = self.state.columns, self.state.encoding
        rows = read_rows_to_predict(X, columns, encoding, self.options, "ContinualClassifier")
        return with_codes_as_gaps(rows, find_fill_codes(rows.X), self.are_gaps)

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """Return each row's label."""
        return self._labels[self._answers(X, task, lambda logits, _: logits.argmax(1), False)]

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Return calibrated probabilities (rows, classes)."""
        return self._answers(X, task, lambda logits, _: probabilities(logits))

    def predict_set(self, X: Any, coverage: float, task: Any = None) -> np.ndarray:
        """Mark the classes (rows, classes) in each row's set."""
        SHARE.check("coverage", coverage)
        if not self.options.keep_rows:
            raise ValueError("sets need real rows: learn with keep_rows, such as keep_rows=100")
        return self._answers(X, task, lambda x, t: calibration.sets(x, self._outcomes(t), coverage))

    @one_blas_thread
    def novelty(self, X: Any) -> np.ndarray:
        """Return how strange each row is."""
        table, novelty = self.read(X), self._novelty
        scores = np.zeros(len(table.X))
        for some in passes(novelty.distances, np.arange(len(scores)), len(self._labels)):
            with np.errstate(over="ignore"):
                features = with_random_features(self._encoded(table, some), self.state.relu_weights)
                scores[some] = novelty.scores(features)
        return scores

    @one_blas_thread
    def usual_novelty(self, false_alarms: float) -> float:
        """Return the novelty that only this share of usual rows exceed."""
        return self._novelty.threshold(SHARE.check("false_alarms", false_alarms))

    @one_blas_thread
    def forecast(self, known_task: bool = False) -> Forecast:
        """Return the error to expect. A known task gets the rule of the median row's task."""
        task = median_task(self.statistics.task, self.statistics.rows) if known_task else None
        with without_mesh():
            return forecast(self._outcomes(task), self.tasks_, len(self._labels))

    @one_blas_thread
    def describe_rule(self) -> str:
        """Put the rule for an unknown task into words."""
        if self._family.votes:
            return registry.module(self.options.rule).describe(**vars(self.options))
        settings = self._choice(None).settings
        return registry.module(settings.rule).describe(**settings.keywords)

    @one_blas_thread
    def prepare(self) -> None:
        """Choose and fit all that predictions and forecasts may need, so that it can be saved."""
        tasks = range(len(self.tasks_) if self.tasks_ != [None] else 0)
        for task in [None, *tasks[: MOST_RULES_KEPT - 2 if self._family.votes else None]]:
            self._rule(task, calibrated=True)

    @one_blas_thread
    def rule_for(self, task: Id) -> tuple[Rule, int | None, np.ndarray]:
        """Return the calibrated rule for a task id or None, the task's number, and its classes."""
        [(task_number, _)] = self._by_task(task, 1)
        rule = self._rule(task_number, calibrated=True)
        return rule, task_number, self._allowed(rule, task_number)

    @functools.cached_property
    def search(self) -> Search:
        """What chooses and fits the rules. It keeps the covariances that it has worked out."""
        named = self.options.class_weight if self.request.class_weights else ()
        if unknown := set(named).difference(self.state.classes):  # They may be yet to come.
            warn(f"class_weight names classes that were not learned: {ids.listing(unknown)}")
        return search_for(self.statistics, self.request)

    @functools.cached_property
    def _novelty(self) -> Novelty:
        return Novelty(self.statistics.view(kernel=self._family.learns_from == "fourier"))

    def _choice(self, task: int | None) -> Choice:
        if task not in self._choices:
            selection, known = self.fitted.selection, task is not None
            if selection is None or (known and selection.known is None):
                selection = self.search.select(selection, known=known)
                self.fitted = replace(self.fitted, selection=selection)
            own = selection.for_task(self.state.task_rows(task)) if known else selection.choice
            self._choices[task] = own
        return self._choices[task]

    def _rule(self, task: int | None, calibrated: bool) -> Rule:
        """Votes have no settings, so they need a search only if they are to be `calibrated`."""
        votes, options = self._family.votes, self.options
        choice = self._choice(task) if calibrated or not votes else Choice(Settings(options.rule))
        name = choice.settings.rule
        if votes and task is not None:
            name += " for any task" if options.task_weights else f" for task {task}"
        if (rule := self.fitted.rules.get(name)) is None:
            rule = self.search.rule(choice.settings, task)
            for notice in self.search.notices(rule):
                warn(notice)
            rules = [*self.fitted.rules.items(), (name, rule)]
            self.fitted = replace(self.fitted, rules=dict(rules[-MOST_RULES_KEPT:]))
        knee, temperature = choice.knee and np.float32(choice.knee), np.float32(choice.temperature)
        return replace(rule, temperature=temperature, projection=self.state.relu_weights, knee=knee)

    def _outcomes(self, task: int | None) -> Outcomes | None:
        """Judge the rule again if the search weighted the rows, or passed over some tasks."""
        choice, options, known = self._choice(task), self.options, task is not None
        weighted = not self._family.votes and (options.task_weights or options.class_weight)
        passed_over = known and len(self.tasks_) > MOST_TASKS_JUDGED
        if not (weighted or passed_over):
            return choice.outcomes
        if (key := (choice.settings, known)) not in self._judged_again:
            self._judged_again[key] = self.search.plain_outcomes(choice, known, passed_over)
        return self._judged_again[key]

    @one_blas_thread
    def _answers(self, X: Any, task: Any, answer: Callable, calibrated: bool = True) -> np.ndarray:
        """Gather `answer(logits, task number)` for a few rows at a time, to bound the memory."""
        table, result = self.read(X), None

        def fill(some: np.ndarray) -> None:
            nonlocal result
            with np.errstate(all="ignore"):
                logits = evaluate(rule, self._encoded(table, some), task_number, allowed)
            _check_scored(logits, some)
            found = answer(logits, task_number)
            if result is None:
                result = np.zeros((len(table.X), *found.shape[1:]), found.dtype)
            result[some] = found

        # Votes run in JAX, which has its own threads, and settings that hold only in this one.
        features = 1 if self._family.votes else self.state.stores[-1].features
        with without_mesh():
            for task_number, rows in self._by_task(task, len(table.X)):
                rule = self._rule(task_number, calibrated)
                allowed = self._allowed(rule, task_number)
                in_parallel(fill, passes(rule.scorer, rows, len(allowed)), features)
            return answer(np.zeros((0, len(self._labels))), None) if result is None else result

    def _encoded(self, table: Rows, some: np.ndarray) -> np.ndarray:
        usual = self.state.usual if table.has_gaps else None
        start, end = some[0], some[-1] + 1  # They rise, and a slice needs no copy.
        X = table.X[start:end] if end - start == len(some) else table.X[some]
        return self.state.encoding.features(X, usual)

    def _by_task(self, task: Any, rows: int) -> list[tuple[int | None, np.ndarray]]:
        """List each task's number, or None if it is unknown, with the positions of its rows."""
        if task is None:
            return [(None, np.arange(rows))] if rows else []
        tasks, codes = ids.encode_owners(task, "task", rows, known=self.tasks_[-1:])
        if self.options.unknown_task == "error":
            advice = ". unknown_task='shared' allows others."
            ids.check_known("task", tasks, self._task_numbers, advice)
        return [(self._task_numbers.get(tasks[code]), own) for code, own in rows_by_code(codes)]

    def _allowed(self, rule: Rule, task: int | None) -> np.ndarray:
        """Mark the classes that a task may be given, and warn if it has shown only a few."""
        if task is None or self.options.task_classes == "all":
            return rule.present
        name, own, in_all = self.tasks_[task], self.state.task_rows(task), self.state.class_rows
        if not (allowed := rule.present & (own > 0)).any():
            advice = "See task_weights and class_weight."
            raise ValueError(f"no class of task {name!r} has any weight. {advice}")
        count = np.count_nonzero(own)
        lacks_some = (in_all > own)[own > 0].all() and count < np.count_nonzero(in_all)
        if lacks_some and (self.options.unknown_task == "shared" or count == 1):
            has = f"task {name!r} has rows only of {ids.listing(self._labels[own > 0].tolist())}"
            advice = 'task_classes="all" lets it choose among all.'
            warn(FewClassesWarning(f"{has}, so no other class is predicted for it. {advice}"))
        return allowed


def _check_scored(logits: np.ndarray, rows: np.ndarray) -> None:
    best = logits.max(1)
    if not (sound := (best > ABSENT / 2) & (best < np.inf)).all():
        row = rows[sound.argmin()]
        raise ValueError(f"row {row} of X is too far from all that was learned to be scored")
