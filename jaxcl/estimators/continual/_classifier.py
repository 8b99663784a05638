"""The estimator for new tasks and classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxcl._forks import check_not_forked
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._meshes import without_mesh
from jaxcl.estimators._base import Estimator, update
from jaxcl.estimators._batches import is_repeat
from jaxcl.estimators._columns import Columns, read_features
from jaxcl.estimators._limits import check_limit
from jaxcl.estimators.continual import _slips
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual._options import Options
from jaxcl.estimators.continual._predictor import Predictor
from jaxcl.estimators.continual._weights import read_sample_weight
from jaxcl.estimators.continual.storage.store import Store
from jaxcl.selection.forecast import Forecast


class ContinualClassifier(Estimator):
    """Learns new tasks and classes at any time, from their means and covariances.

    >>> model = ContinualClassifier()
    >>> model = model.partial_fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"], task="monday")
    >>> model = model.partial_fit([[9, 0]], ["c"], task="tuesday")
    >>> model.predict([[4, 3], [8, 1]]).tolist()
    ['b', 'c']

    Every option may be changed after learning, except `folds`, `rank`, `random_features` and
    `seed`. `covariance` may only move to a cheaper form. Any threads may learn and predict.

    It keeps no rows as such, but the statistics of a cell with few rows reveal them.

    Args:
        rule: `"auto"` chooses among `"discriminant"`, `"mixture"` and, for a known task,
            `"transfer"`. `"ridge"` is least squares, `"oscl"` the published method and `"spca"` its
            baseline.
        shrinkage: Of the Gaussian rules' pooled covariance, in (0, 1]; by default it is chosen.
        retune: Keep the chosen settings until the rows have grown by this share, or a class or a
            task is new. Above 0 this gives up independence of order: the settings then depend on
            when predictions were made. The rule is still fitted to all rows.
        task_weights: A number for each task id, 1 if not named. It multiplies the weights of the
            task's rows or, for `"oscl"`, the task's error.
        class_weight: Likewise for each label; or `"balanced"`, so that all classes weigh the same.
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
        span: For `"oscl"`, as in `oscl.problem`.
        contrasts: For `"oscl"` and `"spca"`, as in `oscl.problem`.
        priors: Likewise.
        correction: Likewise.
        placement: For `"spca"`, as in `oscl.classifier`.
        optimizer: For `"oscl"`: `"lbfgs"`, or `"adam"` or `"sgd"` before it.
    """

    __metadata_request__fit = {"task": True, "groups": True}  # noqa: RUF012
    __metadata_request__partial_fit = __metadata_request__fit
    __metadata_request__predict = __metadata_request__predict_proba = {"task": True}  # noqa: RUF012
    __metadata_request__score = {"task": True}  # noqa: RUF012

    # For a model that was pickled before it had these options.
    class_weight: Mapping[Id, float] | str | None = None
    retune: float = 0.0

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
        class_weight: Mapping[Id, float] | str | None = None,
        retune: float = 0.0,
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
        self.class_weight = class_weight
        self.retune = retune
        self.span = span
        self.contrasts = contrasts
        self.priors = priors
        self.correction = correction
        self.placement = placement
        self.optimizer = optimizer

    @update
    def fit(
        self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Start afresh from these rows. The arguments are `partial_fit`'s."""
        learned = self._learn(None, X, y, None, task, groups, sample_weight, None)
        if learned is None:
            cause = "sample_weight is zero for every row" if np.size(y) else "X has 0 rows"
            raise ValueError(f"{cause}, and fit needs at least one row to learn")
        self._learned = learned
        return self

    @update
    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        task: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        batch_id: Any = None,
    ) -> Self:
        """Learn more rows. No rule is chosen until the next prediction.

        Args:
            X: (rows, features): an array, or a data frame whose columns are matched by name.
            y: Labels: text, whole numbers or booleans.
            classes: Labels to list in `classes_` before their rows come. Never required.
            task: Nothing, one id, or one for each row.
            groups: Ids of rows that depend on each other, and so must share a fold.
            sample_weight: How much each row counts, beside rows learned with the default of 1.
                Only ratios matter. A row with weight zero is not learned.
            batch_id: A batch with an id that was learned before is skipped, with a warning.
        """
        if not is_repeat(batch_id, self._learned.batches if self._learned else {}):
            self._learned = self._learn(
                self._learned, X, y, classes, task, groups, sample_weight, batch_id
            )
        return self

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """The label of each row, for a `task` that is unknown, one id, or one for each row."""
        return self._predictor().predict(X, task)

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Calibrated probabilities (rows, `classes_`). The largest is `predict`'s answer."""
        return self._predictor().predict_proba(X, task)

    def score(self, X: Any, y: Any, task: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on these rows."""
        return self._accuracy(self.predict(X, task), y, sample_weight)

    def forecast(self, *, known_task: bool = False) -> Forecast:
        """The error to expect from `predict`, without its `task` or with it.

        It assumes that rows, or their groups, are independent, and that new rows are like the old.
        Rows count by their `sample_weight`; task and class weights change only the rule.
        """
        return self._predictor().forecast(known_task)

    @update
    def forget(self, *tasks: Any) -> Self:
        """Become the model that never saw these tasks."""
        learned = self._fitted()
        gone = {ids.plain(task, "task") for task in tasks}
        ids.check_known("task", gone, learned.store.limits)
        if gone:
            rest = None if gone == set(learned.store.limits) else learned.without(gone)
            weights = self.task_weights
            if isinstance(weights, Mapping):
                weights = {task: weight for task, weight in weights.items() if task not in gone}
            self.__dict__.update(_learned=rest, task_weights=weights)
        return self

    @update
    def merge(self, other: "ContinualClassifier") -> Self:
        """Become the model of both models' rows: exactly, or in the low-rank form approximately."""
        if not isinstance(other, ContinualClassifier):
            kind = type(other).__name__
            raise TypeError(f"only another ContinualClassifier can be merged, not {kind}")
        budget = self._options(self._learned).budget
        theirs = other._fitted()
        ours = self._learned or self._blank(theirs.columns)
        self._learned = ours.merged(theirs, budget)
        return self

    @update
    def tune_task_weights(
        self,
        goal: str = "worst",
        *,
        caps: Mapping[Id, float] | None = None,
        held_out: "ContinualClassifier | None" = None,
        known_task: bool = False,
        errors: str = "auto",
    ) -> dict[Id, float]:
        """Set `task_weights` by gradient, and return each judged task's error with them.

        Args:
            goal: Minimise the `"worst"` task's error, or the `"mean"` over tasks.
            caps: The most error allowed for some judged tasks. If they cannot be met, this raises.
            held_out: A model fitted to other rows, whose tasks are then the ones judged. They may
                be any, so a few trusted rows can show which tasks do harm. By default the model's
                own tasks are judged, on its folds.
            known_task: Whether `predict` will be told the task.
            errors: Over all `"classes"`, as `score` counts them; or for OSCL, the much smaller
                means over `"pairs"` of classes that `oscl.task_errors` gives. `"auto"` is pairs for
                OSCL, unless `held_out` has cells that the model lacks.
        """
        tuner = self._tuner(held_out, known_task, errors)
        self.task_weights, found = tuner.tune(goal, caps or {})
        return found

    def trade_off(
        self,
        first: Id,
        second: Id,
        shares: Any,
        *,
        held_out: "ContinualClassifier | None" = None,
        known_task: bool = False,
        errors: str = "auto",
    ) -> np.ndarray:
        """Both tasks' errors (shares, 2) as `first` takes each share of the task weights.

        `second` takes the rest, and other tasks none. The options are `tune_task_weights`'s.
        """
        with without_mesh():
            return self._tuner(held_out, known_task, errors).trade_off(first, second, shares)

    @property
    def tasks_(self) -> list[Id]:
        """The task ids, sorted. Rows learned without one belong to the task `None`."""
        return list(self._fitted().tasks)

    @property
    def counts_(self) -> np.ndarray:
        """The rows learned (`tasks_`, `classes_`)."""
        learned = self._fitted()
        return np.array([learned.task_rows(task) for task in range(len(learned.tasks))])

    @property
    def covariance_form_(self) -> str:
        """The form in which the covariances are stored now."""
        return self._fitted().store.form

    def describe_rule(self) -> str:
        """The rule that predicts when the task is unknown, and its settings, in words."""
        return self._predictor().describe()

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
        sample_weight: Any,
        batch_id: Any,
    ) -> Learned | None:
        budget = self._options(learned).budget
        X, columns = read_features(X, learned.columns if learned else None, type(self).__name__)
        labels, label = ids.encode_labels(y, len(X), self)
        tasks, task = ids.encode_owners(task, "task", len(X))
        weights = read_sample_weight(sample_weight, X)
        declared = [] if classes is None else ids.encode_labels(classes, len(classes), self)[0]
        taught = task if weights is None else task[weights > 0]
        if len(taught) == 0:
            return learned
        learned = learned or self._blank(columns)
        ids.check_kinds("y", labels + declared, learned.classes)
        ids.check_kinds("task", tasks, learned.store.limits)

        groups = None if groups is None else ids.encode(groups, "groups", len(X))
        batches, before = learned.batches, learned.store
        if batch_id is not None:
            taught = tuple(tasks[code] for code in np.unique(taught))
            batches = {**batches, ids.plain(batch_id, "batch_id"): taught}
        rows = X, (labels, label), (tasks, task), groups, weights
        learned = learned.with_rows(*rows, frozenset(declared), budget)
        _slips.warn_of_wild_rows(X, label, weights, columns, before)
        return replace(learned, batches=batches)

    def _check(self) -> None:
        Options.of(self).checked(self._learned)

    def _options(self, learned: Learned | None) -> Options:
        return Options.of(self).checked(learned).noting_unused()

    def _predictor(self) -> Predictor:
        now = self._snapshot()
        return Predictor.of(now._fitted(), Options.of(now))

    def _tuner(self, held_out: Any, known_task: bool, errors: str) -> Any:
        from jaxcl.estimators.continual._tuning import Tuner  # Only tuning loads optax.

        if not isinstance(held_out, ContinualClassifier | None):
            kind = type(held_out).__name__
            raise TypeError(f"held_out must be a ContinualClassifier of other rows, not {kind}")
        check_not_forked()
        other = None if held_out is None else held_out._fitted()
        return Tuner(self._predictor(), other, known_task, errors)
