"""What a classifier derives from its statistics and options: settings, rules and answers.

Each is worked out when it is first needed, and kept. Nothing here imports scikit-learn, and only
OSCL loads optax or compiles, so a saved model answers as soon as it is read.
"""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._meshes import without_mesh
from jaxcl.estimators._columns import read_features
from jaxcl.estimators._fitted import Fitted
from jaxcl.estimators.continual import _slips
from jaxcl.estimators.continual._gaussian import Gaussian
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual._options import Options
from jaxcl.estimators.continual._selection import Extent, Selection
from jaxcl.rules.families import SMALL_TASK
from jaxcl.rules.fitted import ABSENT, Rule, evaluate
from jaxcl.selection import search
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.forecast import Forecast, forecast

if TYPE_CHECKING:
    from jaxcl.estimators.continual._oscl import Oscl

MOST_RULES_KEPT = 18  # OSCL has one for each known task.


class Predictor(Fitted):
    """One state under one set of options."""

    def __init__(self, learned: Learned, options: Options, kept: Selection | None = None) -> None:
        """A selection that is `kept` is used if it still holds."""
        self.learned, self.options = learned, options.checked(learned)
        self.rules: dict[str, Rule] = {}
        self.selection = None
        if kept is not None and kept.holds_for(options, self.extent):
            self.selection = replace(kept, options=options)

    @staticmethod
    def of(learned: Learned, options: Options) -> "Predictor":
        """The predictor that is kept with `learned` until the options change."""
        predictor = learned.cache.get("predictor")
        if predictor is None or predictor.options != options:
            predictor = learned.cache["predictor"] = Predictor(learned, options, learned.selection)
        return predictor

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """The label of each row."""
        with without_mesh():
            return self._labels[self._outputs(X, task, probabilities=False)]

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Calibrated probabilities (rows, classes)."""
        with without_mesh():
            return self._outputs(X, task, probabilities=True)

    def forecast(self, known_task: bool) -> Forecast:
        """The error to expect. With task or class weights, rows are judged again without them."""
        with without_mesh():
            choice = self.choice(self.middling_task if known_task else None)
        if self._is_weighted:
            folds = self.method.folds
            splits = Splits(folds, folds.emphasised(None))
            choice = self.method.trial_of(choice, splits, known_task).assess(choice)
        return forecast(choice.outcomes, self.learned.tasks, len(self.learned.classes))

    def describe(self) -> str:
        """The rule for an unknown task, in words."""
        options = self.options
        if options.votes:
            name = f"OSCL, span {options.span}" if options.rule == "oscl" else "plain SPCA"
            return f"{name}, {options.contrasts}"
        return str(self.choice(None).settings)

    def prepare(self) -> None:
        """Choose and fit all that predictions and the forecast may need, ready to be saved."""
        tasks = range(len(self.learned.tasks)) if self.learned.tasks != [None] else ()
        for task in [None, *tasks[: MOST_RULES_KEPT - 2 if self.options.votes else None]]:
            self.rule(task, calibrated=True)

    def choice(self, task: int | None) -> Choice:
        """The settings and the temperature for a task's number, or for an unknown task."""
        selection = self.selection
        if selection is None:
            selection = self.selection = Selection(self.options, self.extent, self.method.choose())
        if task is None:
            return selection.choice
        known = selection.known
        if known is None:
            known = self.method.choose_known(selection.choice)
            self.selection = replace(selection, known=known)
        return self._for_task(known, task)

    def rule(self, task: int | None, *, calibrated: bool) -> Rule:
        """The fitted rule. Votes need no search unless they are to be `calibrated`."""
        options = self.options
        choice = self.choice(task) if calibrated or not options.votes else None
        settings = choice.settings if choice else Settings(options.rule)
        name = settings.rule
        if options.votes and task is not None:
            name += " for any task" if options.task_weights else f" for task {task}"
        rule = self.rules.get(name)
        if rule is None:
            method, one = self.method, np.ones((), np.float32)
            scaling = method.view.centre, method.view.gain
            rule = Rule(method.fit(settings, task), method.present, *scaling, one, np.int32(0))
            self.rules = dict([*self.rules.items(), (name, rule)][-MOST_RULES_KEPT:])
        temperature = np.float32(choice.temperature if choice else 1)
        return replace(rule, temperature=temperature, projection=self.learned.relu_weights)

    @functools.cached_property
    def method(self) -> "Gaussian | Oscl":
        """What chooses and fits the kind of rule that the options name."""
        if not self.options.noting_unused().votes:
            return Gaussian(self.learned, self.options)
        from jaxcl.estimators.continual._oscl import Oscl

        return Oscl(self.learned, self.options)

    @functools.cached_property
    def extent(self) -> Extent:
        """How much has been learned."""
        learned = self.learned
        rows = sum(part.rows for part in learned.store.parts.values())
        taught = len({key[2] for key in learned.store.parts})
        return Extent(rows, len(learned.tasks), len(learned.classes), taught, learned.store.form)

    @property
    def middling_task(self) -> int:
        """The task of the median row, when rows are sorted by the size of their task."""
        sizes = np.array([self.learned.task_rows(task).sum() for task in range(len(self.tasks_))])
        order = sizes.argsort(kind="stable")
        return int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])

    @property
    def tasks_(self) -> list[Id]:
        """The task ids, sorted."""
        return self.learned.tasks

    def _fitted(self) -> Learned:
        return self.learned

    @property
    def _is_weighted(self) -> bool:
        return (
            bool(self.options.task_weights or self.options.class_weight) and not self.options.votes
        )

    @functools.cached_property
    def _labels(self) -> np.ndarray:
        return ids.as_array(self.learned.classes)

    @functools.cached_property
    def _task_number(self) -> dict[Id, int]:
        return ids.positions(self.learned.tasks)

    def _for_task(self, known: KnownTask, task: int) -> Choice:
        """A task with few rows gets the transfer rule whenever tasks differ."""
        counts = self.learned.task_rows(task)
        is_small = counts[counts > 0].mean() < SMALL_TASK
        transfer = known.transfer if known.transfer_is_better or is_small else None
        choice = transfer or known.shared
        assert choice is not None
        return choice

    def _outputs(self, X: Any, task: Any, *, probabilities: bool) -> np.ndarray:
        learned = self.learned
        X, _ = read_features(X, learned.columns, "ContinualClassifier")
        if task is None:
            return self._answers(X, np.arange(len(X)), None, probabilities)
        tasks, codes = ids.encode_owners(task, "task", len(X))
        ids.check_kinds("task", tasks, learned.tasks[-1:])
        if self.options.unknown_task == "error":
            advice = ". unknown_task='shared' allows others."
            ids.check_known("task", tasks, learned.store.limits, advice)
        result = self._blank(len(X), probabilities)
        for code, rows in ids.rows_by_code(codes):
            number = self._task_number.get(tasks[code])
            result[rows] = self._answers(X, rows, number, probabilities)
        return result

    def _blank(self, rows: int, probabilities: bool) -> np.ndarray:
        return np.zeros((rows, len(self._labels))) if probabilities else np.zeros(rows, int)

    def _answers(
        self, X: np.ndarray, rows: np.ndarray, task: int | None, probabilities: bool
    ) -> np.ndarray:
        """For some rows of one task, in passes that bound the memory."""
        result = self._blank(len(rows), probabilities)
        if len(rows) == 0:
            return result
        rule = self.rule(task, calibrated=probabilities)
        allowed, length = rule.present, search.rows_per_pass(rule.scorer, len(rule.present))
        if task is not None and self.options.task_classes == "own":
            allowed = allowed & (self.learned.task_rows(task) > 0)
            if not allowed.any():
                raise ValueError(
                    f"no class of task {self.learned.tasks[task]!r} has any weight. "
                    "See task_weights and class_weight."
                )
            _slips.warn_of_unlearned_classes(
                self.learned, task, self.options.unknown_task == "shared"
            )
        for start in range(0, len(rows), length):
            some = rows[start : start + length]
            with np.errstate(all="ignore"):
                logits = evaluate(rule, X[some], task, allowed)
            best = logits.max(1, keepdims=True)
            if not (sound := (best > ABSENT / 2) & (best < np.inf)).all():
                raise ValueError(
                    f"row {some[sound.argmin()]} of X is too far from all that was learned to be "
                    "scored"
                )
            if probabilities:
                shares = np.exp(logits.astype(float) - best)
                result[start : start + length] = shares / shares.sum(1, keepdims=True)
            else:
                result[start : start + length] = logits.argmax(1)
        return result
