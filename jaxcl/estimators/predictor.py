"""What a classifier derives from its statistics and options: settings, rules and answers.

Each is worked out when it is first needed, and kept. Nothing here imports scikit-learn, and only
OSCL loads optax or compiles, so a saved model answers as soon as it is read.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcl._core.codes import positions, rows_by_code
from jaxcl._core.meshes import without_mesh
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators import _continual_slips as _slips
from jaxcl.estimators._fitted import Fitted
from jaxcl.estimators._selection import Extent, Selection
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.rules.families import SMALL_TASK
from jaxcl.rules.fitted import ABSENT, Rule, evaluate, expanded
from jaxcl.selection import search, sets
from jaxcl.selection.choice import Choice, KnownTask, Outcomes, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.forecast import Forecast, forecast
from jaxcl.selection.gaussian import Gaussian
from jaxcl.selection.kernel import KernelRule
from jaxcl.selection.novelty import Novelty
from jaxcl.selection.view import View
from jaxcl.tables.reading import Read, Reading, read_to_predict

if TYPE_CHECKING:
    from jaxcl.selection.oscl import Oscl

MOST_RULES_KEPT = 18  # OSCL has one for each known task.

Answer = Callable[[np.ndarray, int | None], np.ndarray]  # from some rows' logits, and their task


class Predictor(Fitted):
    """One state under one set of options."""

    def __init__(self, learned: Learned, options: Options, kept: Selection | None = None) -> None:
        """A selection that is `kept` is used if it still holds."""
        self.learned, self.options = learned, options.checked(learned)
        self.rules: dict[str, Rule] = {}
        self.selection = None
        self._unweighted: dict[tuple[Settings, bool], Outcomes | None] = {}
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
        best = self._outputs(X, task, lambda logits, _: logits.argmax(1), calibrated=False)
        return self._labels[best]

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Calibrated probabilities (rows, classes)."""
        return self._outputs(X, task, lambda logits, _: _softmax(logits))

    def predict_set(self, X: Any, coverage: float, task: Any = None) -> np.ndarray:
        """(rows, classes): whether each class is in each row's set."""
        _check_share("coverage", coverage)
        if not self.options.keep_rows:
            raise ValueError("sets need real rows: learn with keep_rows, such as keep_rows=100")

        def members(logits: np.ndarray, task: int | None) -> np.ndarray:
            outcomes, least = self._outcomes(task), -np.inf
            if outcomes is not None and outcomes.odds is not None and outcomes.weight is not None:
                least = sets.least(outcomes.odds, outcomes.weight, 1 - coverage)
            return (logits > ABSENT / 2) & (sets.log_odds(logits).astype(np.float32) >= least)

        return self._outputs(X, task, members)

    def novelty(self, X: Any) -> np.ndarray:
        """How strange each row is."""
        rows = self.read(X)
        (view, novelty), scores = self._novelty, np.zeros(len(rows.X))
        for start in range(0, len(rows.X), search.ROWS_PER_PASS[1]):
            some = slice(start, start + search.ROWS_PER_PASS[1])
            with np.errstate(over="ignore"):
                features = expanded(self._encoded(rows, some), self.learned.relu_weights)
                scores[some] = novelty.scores(view.standardised(features))
        return scores

    def read(self, X: Any) -> Read:
        """A table as rows. Any method takes those too, so that text need be embedded only once."""
        if isinstance(X, Read):
            return X
        learned, options = self.learned, Reading.of(self.options)
        return read_to_predict(X, learned.columns, learned.encoding, options, "ContinualClassifier")

    def usual_novelty(self, false_alarms: float) -> float:
        """The most that all but this share of usual rows have."""
        _check_share("false_alarms", false_alarms)
        return self._novelty[1].threshold(false_alarms)

    def forecast(self, known_task: bool) -> Forecast:
        """The error to expect."""
        with without_mesh():
            outcomes = self._outcomes(self.middling_task if known_task else None)
        return forecast(outcomes, self.learned.tasks, len(self.learned.classes))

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
        knee = np.float32(choice.knee) if choice and choice.knee else None
        projection = self.learned.relu_weights
        return replace(rule, temperature=temperature, projection=projection, knee=knee)

    @functools.cached_property
    def method(self) -> "Gaussian | Oscl":
        """What chooses and fits the kind of rule that the options name."""
        if not self.options.noting_unused().votes:
            kind = KernelRule if self.options.rule == "kernel" else Gaussian
            return kind(self.learned, self.options)
        from jaxcl.selection.oscl import Oscl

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
        return positions(self.learned.tasks)

    def _for_task(self, known: KnownTask, task: int) -> Choice:
        """A task with few rows gets the transfer rule whenever tasks differ."""
        counts = self.learned.task_rows(task)
        is_small = counts[counts > 0].mean() < SMALL_TASK
        transfer = known.transfer if known.transfer_is_better or is_small else None
        choice = transfer or known.shared
        assert choice is not None
        return choice

    @functools.cached_property
    def _novelty(self) -> tuple[View, Novelty]:
        """No task or class weight makes a row stranger."""
        view = View(self.learned.store, self.learned.classes)
        return view, Novelty(self.learned.folds_in(view, self.options), view.traces())

    def _outcomes(self, task: int | None) -> Outcomes | None:
        """With task or class weights, rows are judged again without them."""
        choice = self.choice(task)
        if not self._is_weighted or choice.outcomes is None:
            return choice.outcomes
        key = choice.settings, task is not None
        if key not in self._unweighted:
            folds = self.method.folds
            trial = self.method.trial_of(choice, Splits(folds, folds.emphasised(None)), key[1])
            again = trial.assess(choice, calibrate=False)
            self._unweighted[key] = again.doubted(choice.outcomes.allowance).outcomes
        return self._unweighted[key]

    def _outputs(self, X: Any, task: Any, answer: Answer, *, calibrated: bool = True) -> np.ndarray:
        read, result = self.read(X), None
        with without_mesh():
            for number, rows in self._by_task(task, len(read.X)):
                for some, logits in self._logits(read, rows, number, calibrated):
                    found = answer(logits, number)
                    if result is None:
                        result = np.zeros((len(read.X), *found.shape[1:]), found.dtype)
                    result[some] = found
            return answer(np.zeros((0, len(self._labels))), None) if result is None else result

    def _encoded(self, read: Read, some: np.ndarray | slice) -> np.ndarray:
        usual = self.learned.usual if read.has_gaps else None
        return self.learned.encoding.features(read.X[some], usual)

    def _by_task(self, task: Any, rows: int) -> list[tuple[int | None, np.ndarray]]:
        """Each task's number, or None if it is unknown, with its rows."""
        if task is None:
            return [(None, np.arange(rows))] * (rows > 0)
        tasks, codes = ids.encode_owners(task, "task", rows)
        ids.check_kinds("task", tasks, self.learned.tasks[-1:])
        if self.options.unknown_task == "error":
            advice = ". unknown_task='shared' allows others."
            ids.check_known("task", tasks, self.learned.store.limits, advice)
        return [(self._task_number.get(tasks[code]), own) for code, own in rows_by_code(codes)]

    def _logits(
        self, read: Read, rows: np.ndarray, task: int | None, calibrated: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of one task's rows at a time, to bound the memory, and their logits."""
        rule = self.rule(task, calibrated=calibrated)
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
                logits = evaluate(rule, self._encoded(read, some), task, allowed)
            best = logits.max(1)
            if not (sound := (best > ABSENT / 2) & (best < np.inf)).all():
                raise ValueError(
                    f"row {some[sound.argmin()]} of X is too far from all that was learned to be "
                    "scored"
                )
            yield some, logits


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True)


def _check_share(name: str, value: Any) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must be a share between 0 and 1, not {value!r}")
