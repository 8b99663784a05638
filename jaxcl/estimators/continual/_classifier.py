"""The estimator for new tasks and classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.special

from jaxcl.estimators import _ids
from jaxcl.estimators._base import Estimator, is_repeat
from jaxcl.estimators._columns import Columns, read_features
from jaxcl.estimators._ids import Id
from jaxcl.estimators._limits import check_limit
from jaxcl.estimators.continual import _options
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual.judging.forecast import Forecast, forecast
from jaxcl.estimators.continual.rules import task_weights as weighting
from jaxcl.estimators.continual.rules.base import Rule
from jaxcl.estimators.continual.rules.oscl import OsclRule
from jaxcl.estimators.continual.storage.store import Store
from jaxcl.estimators.continual.storage.view import View

ROWS_PER_PASS = 8192  # Bounds the copies made of the rows to predict.


class ContinualClassifier(Estimator):
    """Learns new tasks and classes at any time, keeping means and covariances and no rows.

    >>> model = ContinualClassifier()
    >>> model = model.partial_fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"], task="monday")
    >>> model = model.partial_fit([[9, 0]], ["c"], task="tuesday")
    >>> model.predict([[4, 3], [8, 1]]).tolist()
    ['b', 'c']

    Every option may be changed after learning, except `folds`, `rank`, `random_features` and
    `seed`. `covariance` may only move to a cheaper form.

    Args:
        rule: `"auto"` chooses among `"discriminant"`, `"mixture"` and, for a known task,
            `"transfer"`. `"oscl"` is the published method and `"spca"` its baseline.
        shrinkage: Of the pooled covariance, in (0, 1]; by default chosen from the statistics.
        task_classes: A known task chooses among its `"own"` classes, or `"all"`.
        unknown_task: Predicting for a task never seen is an `"error"`, or uses the `"shared"` rule,
            which then has no Gaussian for each cell, since those know only the tasks seen.
        memory: The most that the statistics may take, folds included.
        covariance: What is stored: one for each `"cell"`, a `"low_rank"` one for each cell, one
            for each `"task"`, one `"shared"` by all, or a `"diagonal"` for each task. `"auto"`
            moves along that list as `memory` requires, but never to `"diagonal"`.
        rank: The directions that `"low_rank"` keeps for each fold of a cell.
        forgettable: Whether `"auto"` must stay able to `forget`, which `"shared"` is not.
        folds: The statistics are kept in this many folds, to choose, calibrate and forecast with.
        random_features: Append this many random ReLU features, for columns of like scale.
        seed: Picks those features.
        task_weights: For `"oscl"`: a weight for each task id; tasks not named have weight 1.
        span: For `"oscl"`, as in `oscl.problem`.
        contrasts: For `"oscl"` and `"spca"`, as in `oscl.problem`.
        priors: Likewise.
        correction: Likewise.
        placement: For `"spca"`, as in `oscl.classifier`.
        optimizer: For `"oscl"`: `"lbfgs"`, or `"adam"` or `"sgd"` before it.
    """

    __metadata_request__fit = __metadata_request__partial_fit = {"task": True}  # noqa: RUF012
    __metadata_request__predict = __metadata_request__predict_proba = {"task": True}  # noqa: RUF012
    __metadata_request__score = {"task": True}  # noqa: RUF012

    def __init__(
        self,
        rule: str = "auto",
        *,
        shrinkage: float | None = None,
        task_classes: str = "own",
        unknown_task: str = "error",
        memory: int | str = "2GiB",
        covariance: str = "auto",
        rank: int = 32,
        forgettable: bool = True,
        folds: int = 5,
        random_features: int = 0,
        seed: int = 0,
        task_weights: Mapping[Id, float] | None = None,
        span: str = "pair",
        contrasts: str = "one-vs-one",
        priors: str = "equal",
        correction: str = "trace",
        placement: str = "midpoint",
        optimizer: str = "lbfgs",
    ) -> None:
        self.rule = rule
        self.shrinkage = shrinkage
        self.task_classes = task_classes
        self.unknown_task = unknown_task
        self.memory = memory
        self.covariance = covariance
        self.rank = rank
        self.forgettable = forgettable
        self.folds = folds
        self.random_features = random_features
        self.seed = seed
        self.task_weights = task_weights
        self.span = span
        self.contrasts = contrasts
        self.priors = priors
        self.correction = correction
        self.placement = placement
        self.optimizer = optimizer

    def fit(self, X: Any, y: Any, task: Any = None, *, groups: Any = None) -> Self:
        """Start afresh from these rows. The arguments are `partial_fit`'s."""
        learned = self._learn(None, X, y, None, task, groups, None)
        if learned is None:
            raise ValueError("X has 0 rows, and fit needs at least one")
        self._learned = learned
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        task: Any = None,
        *,
        groups: Any = None,
        batch_id: Any = None,
    ) -> Self:
        """Learn more rows. No rule is chosen until the next prediction.

        Args:
            X: (rows, features): an array, or a data frame whose columns are matched by name.
            y: Labels: text, whole numbers or booleans.
            classes: Labels to list in `classes_` before their rows come. Never required.
            task: Nothing, one id, or one for each row.
            groups: Ids of rows that depend on each other, and so must share a fold.
            batch_id: A batch with an id that was learned before is skipped, with a warning.
        """
        if not is_repeat(batch_id, self._learned.batches if self._learned else {}):
            self._learned = self._learn(self._learned, X, y, classes, task, groups, batch_id)
        return self

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """The label of each row, for a `task` that is unknown, one id, or one for each row."""
        learned = self._fitted()
        return _ids.as_array(learned.classes)[self._outputs(learned, X, task, probabilities=False)]

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Calibrated probabilities (rows, `classes_`). The largest is `predict`'s answer."""
        return self._outputs(self._fitted(), X, task, probabilities=True)

    def score(self, X: Any, y: Any, task: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on these rows."""
        return self._accuracy(self.predict(X, task), y, sample_weight)

    def forecast(self, *, known_task: bool = False) -> Forecast:
        """The error to expect from `predict`, without its `task` or with it.

        It assumes that rows, or their groups, are independent, and that new rows are like the old.
        """
        rule = self._rule()
        return forecast(rule.view, rule.verdict(rule.view.middling_task() if known_task else None))

    def forget(self, *tasks: Any) -> Self:
        """Become the model that never saw these tasks."""
        learned = self._fitted()
        gone = {_ids.plain(task, "task") for task in tasks}
        _ids.check_known("task", gone, learned.store.limits)
        if gone == set(learned.store.limits):
            self._learned = None
        elif gone:
            self._learned = learned.without(gone)
        if gone and self.task_weights:
            self.task_weights = {
                task: weight for task, weight in self.task_weights.items() if task not in gone
            }
        return self

    def merge(self, other: "ContinualClassifier") -> Self:
        """Become the model of both models' rows: exactly, or in the low-rank form approximately."""
        if not isinstance(other, ContinualClassifier):
            kind = type(other).__name__
            raise TypeError(f"only another ContinualClassifier can be merged, not {kind}")
        _options.check(self, self._learned)
        theirs = other._fitted()
        ours = self._learned or self._blank(theirs.columns)
        self._learned = ours.merged(theirs, _options.budget(self))
        return self

    def tune_task_weights(
        self,
        goal: str = "worst",
        *,
        caps: Mapping[Id, float] | None = None,
        held_out: "ContinualClassifier | None" = None,
        known_task: bool = False,
    ) -> dict[Id, float]:
        """Set `task_weights` by gradient, for OSCL, and return each task's error with them.

        The errors are those of `oscl.task_errors`: with more than two classes, means over pairs.

        Args:
            goal: Minimise the `"worst"` task's error, or the `"mean"`.
            caps: The most error allowed for some tasks. If they cannot be met, this raises.
            held_out: A model fitted to other rows of the same tasks, to measure the errors on.
                By default they are predicted from the model's own statistics.
            known_task: Whether `predict` will be told the task.
        """
        self.task_weights, errors = weighting.tune(
            self._oscl_rule(), goal, caps or {}, self._view_of(held_out), known_task
        )
        return errors

    def trade_off(
        self,
        first: Id,
        second: Id,
        shares: Any,
        *,
        held_out: "ContinualClassifier | None" = None,
        known_task: bool = False,
    ) -> np.ndarray:
        """Both tasks' errors (shares, 2) as `first` takes each share, and `second` the rest."""
        return weighting.trade_off(
            self._oscl_rule(), first, second, shares, self._view_of(held_out), known_task
        )

    @property
    def tasks_(self) -> list[Id]:
        """The task ids, sorted. Rows learned without one belong to the task `None`."""
        return _ids.ordered(self._fitted().store.limits)

    @property
    def counts_(self) -> np.ndarray:
        """The rows learned (`tasks_`, `classes_`)."""
        view = self._fitted().view
        shape = len(view.tasks), len(view.classes)
        return np.bincount(view.cell, view.counts, shape[0] * shape[1]).astype(int).reshape(shape)

    @property
    def covariance_form_(self) -> str:
        """The form in which the covariances are stored now."""
        return self._fitted().store.form

    def describe_rule(self) -> str:
        """The rule that predicts when the task is unknown, and its settings, in words."""
        return self._rule().describe()

    def _blank(self, columns: Columns) -> Learned:
        width = columns.count + self.random_features
        check_limit("features", width, "Reduce them first, for instance by a random projection.")
        store = Store(width, int(self.folds), "cell", int(self.rank))
        return Learned(columns, store, (int(self.random_features), int(self.seed)))

    def _learn(
        self,
        learned: Learned | None,
        X: Any,
        y: Any,
        classes: Any,
        task: Any,
        groups: Any,
        batch_id: Any,
    ) -> Learned | None:
        _options.check(self, learned)
        X, columns = read_features(X, learned.columns if learned else None, self)
        labels, label = _ids.encode_labels(y, len(X), self)
        tasks, task = _ids.encode(task, "task", len(X))
        declared = [] if classes is None else _ids.encode_labels(classes, len(classes), self)[0]
        if len(X) == 0:
            return learned
        learned = learned or self._blank(columns)
        _ids.check_kinds("y", labels + declared, learned.classes)
        _ids.check_kinds("task", tasks, learned.store.limits)

        groups = None if groups is None else _ids.encode(groups, "groups", len(X))
        budget = _options.budget(self)
        learned = learned.with_rows(X, (labels, label), (tasks, task), groups, budget)
        batch = {} if batch_id is None else {_ids.plain(batch_id, "batch_id"): frozenset(tasks)}
        return replace(
            learned, declared=learned.declared.union(declared), batches={**learned.batches, **batch}
        )

    def _view_of(self, other: "ContinualClassifier | None") -> View | None:
        if other is None:
            return None
        theirs = other._fitted()
        return View(self._fitted().aligned(theirs, same_folds=False), theirs.classes)

    def _rule(self) -> Rule:
        return _options.rule(self, self._fitted())

    def _oscl_rule(self) -> OsclRule:
        if self.rule != "oscl":
            raise ValueError(f"task weights need rule='oscl', not {self.rule!r}")
        rule = self._rule()
        assert isinstance(rule, OsclRule)
        return rule

    def _outputs(self, learned: Learned, X: Any, task: Any, *, probabilities: bool) -> np.ndarray:
        X, _ = read_features(X, learned.columns, self)
        tasks, codes = _ids.encode(task, "task", len(X))
        _ids.check_kinds("task", tasks, learned.store.limits)
        if task is not None and self.unknown_task == "error":
            _ids.check_known(
                "task", tasks, learned.store.limits, ". unknown_task='shared' allows others."
            )
        rule = _options.rule(self, learned)
        classes = len(learned.classes)
        result = np.zeros((len(X), classes)) if probabilities else np.zeros(len(X), int)
        for code, rows in _ids.rows_by_code(codes):
            number = None if task is None else rule.view.task_number.get(tasks[code])
            for some in np.array_split(rows, -(-len(rows) // ROWS_PER_PASS)):
                scores = rule.scorer(rule.view.standardise(learned.expand(X[some])), number)
                if not np.isfinite(best := scores.max(1)).all():
                    raise ValueError(
                        f"row {some[np.isfinite(best).argmin()]} of X is too far from all that "
                        "was learned to be scored"
                    )
                if probabilities:
                    logits = scores.astype(float) / rule.temperature(number)
                    result[some] = scipy.special.softmax(logits, axis=1)
                else:
                    result[some] = scores.argmax(1)
        return result
