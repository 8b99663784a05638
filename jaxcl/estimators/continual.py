"""The estimator for new tasks and classes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._core.forks import check_not_forked
from jaxcl._core.meshes import without_mesh
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators import _continual_editing as _editing
from jaxcl.estimators import _continual_slips as _slips
from jaxcl.estimators import _continual_start as _start
from jaxcl.estimators._base import TableClassifier, update
from jaxcl.estimators._batches import is_repeat
from jaxcl.estimators._continual_given import Given
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.estimators.predictor import Predictor
from jaxcl.features import FourierMap
from jaxcl.selection.forecast import Forecast
from jaxcl.stats.budget import check_counts
from jaxcl.tables.schema import Names
from jaxcl.tables.sentences import DEFAULT_MODEL


class ContinualClassifier(TableClassifier):
    """Learns new tasks and classes at any time, from their means and covariances.

    >>> model = ContinualClassifier()
    >>> model = model.partial_fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"], task="monday")
    >>> model = model.partial_fit([[9, 0]], ["c"], task="tuesday")
    >>> model.predict([[4, 3], [8, 1]]).tolist()
    ['b', 'c']

    Every option may be changed after learning, except `folds`, `rank`, `random_features`, `text`
    and `seed`. `covariance` may only move to a cheaper form, `keep_rows` may only fall, and `rule`
    may become `"kernel"` only if it began so. Any threads may learn and predict.

    By default it keeps no rows as such, but the statistics of a cell with few rows reveal them.

    Args:
        rule: `"auto"` chooses among `"discriminant"`, `"mixture"` and, for a known task,
            `"transfer"`. `"ridge"` is least squares, `"oscl"` the published method and `"spca"` its
            baseline. `"kernel"` is ridge on random Fourier features, for curved boundaries. It
            keeps its first 4,000 rows until they have come, and then fixes its feature map by
            their columns' scales, so it gives up independence of order.
        keep_rows: Keep up to this many real rows of each cell, in memory and in files, to choose,
            calibrate and forecast with. `predict_set` needs them.
        feature_map: For `"kernel"`: another model's `feature_map_`, so that the two can merge.
            Then no rows wait, and order does not matter.
        missing: A gap is an `"error"`, or `"impute"` fills it with its column's mean and flags it.
        categorical: Columns that hold categories, whatever they look like. Others are judged by
            their first values.
        text: The column, or columns, of free text to embed. It needs the `text` extra.
        text_model: What embeds it: a name on huggingface.co, or a folder.
        shrinkage: Of the Gaussian rules' pooled covariance, in (0, 1]; by default it is chosen.
        retune: Keep the chosen settings until the rows have grown by this share, or a class or a
            task is new. Above 0 this gives up independence of order: the settings then depend on
            when predictions were made. The rule is still fitted to all rows.
        task_weights: A number for each task id, 1 if not named. It multiplies the weights of the
            task's rows or, for `"oscl"`, the task's error.
        class_weight: Likewise for each label; or `"balanced"`, so that all classes weigh the same,
            and one with few rows does not lose for its mean's noise.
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
        random_features: Append this many random ReLU features, for columns of like scale. For
            `"kernel"`, it is the number of Fourier features, 3,072 if 0.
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
    keep_rows: int = 0
    feature_map: FourierMap | None = None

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
        keep_rows: int = 0,
        feature_map: FourierMap | None = None,
        missing: str = "error",
        categorical: Names = None,
        text: Names = None,
        text_model: str = DEFAULT_MODEL,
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
        self.keep_rows = keep_rows
        self.feature_map = feature_map
        self.missing = missing
        self.categorical = categorical
        self.text = text
        self.text_model = text_model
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

    def predict_set(self, X: Any, coverage: float = 0.9, task: Any = None) -> np.ndarray:
        """Booleans (rows, `classes_`): sets that hold the true class for that share of new rows.

        It needs `keep_rows`. The share is over all rows, and not for each class or task. Where
        `predict` is right more often than that, a doubtful row's set is empty.
        """
        return self._predictor().predict_set(X, coverage, task)

    def novelty(self, X: Any) -> np.ndarray:
        """Each row's squared distance from the nearest class, so higher is stranger."""
        return self._predictor().novelty(X)

    def is_novel(self, X: Any, false_alarms: float = 0.05) -> np.ndarray:
        """Whether each row's `novelty` is above that of all but this share of rows like the old."""
        predictor = self._predictor()
        return predictor.usual_novelty(false_alarms) < predictor.novelty(X)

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
        return self._become(_editing.without_tasks(learned, gone)) if gone else self

    @update
    def forget_classes(self, *labels: Any) -> Self:
        """Become the model that never saw these classes, in any task."""
        learned = self._fitted()
        gone = {ids.plain(label, "class") for label in labels}
        _check_classes(gone, learned)
        rest = _editing.without_classes(learned, gone) if gone else learned
        return self._become(rest, dict.fromkeys(gone))

    @update
    def rename_classes(self, names: Mapping[Id, Id]) -> Self:
        """Become the model whose rows had new labels, `{old: new}`. Two may become one."""
        learned = self._fitted()
        if not isinstance(names, Mapping):
            raise ValueError(f"names must map old labels to new, not be a {type(names).__name__}")
        names = {ids.plain(old, "class"): ids.plain(new, "class") for old, new in names.items()}
        _check_classes(names, learned)
        ids.encode_labels([names.get(x, x) for x in learned.classes], len(learned.classes), self)
        return self._become(_editing.renamed(learned, names), names)

    @update
    def unlearn(
        self,
        X: Any,
        y: Any,
        task: Any = None,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        batch_id: Any = None,
    ) -> Self:
        """Become the model that never saw these rows. Give them just as they were learned.

        Rows that cannot have been learned are refused. But a large cell's statistics cannot tell
        a row from others like it, and taking out one that was never there leaves them wrong.
        A `batch_id` is forgotten too, so that its batch can be learned again.
        """
        learned = self._fitted()
        options = self._options(learned)
        rows = Given.read(self, learned, learned.columns, X, y, task, groups, sample_weight)
        known = {} if batch_id is None else {ids.plain(batch_id, "batch_id"): None}
        ids.check_known("batch_id", known, learned.batches)
        if not (batch := rows.batch(learned.store.folds)).rows_of:
            return self
        batches = {name: learned.batches[name] for name in learned.batches if name not in known}
        learned = replace(learned, batches=batches)
        return self._become(_editing.without_rows(learned, batch, rows.encoding, options.keep_rows))

    @update
    def merge(self, other: "ContinualClassifier") -> Self:
        """Become the model of both models' rows: exactly, or in the low-rank form approximately."""
        if not isinstance(other, ContinualClassifier):
            kind = type(other).__name__
            raise TypeError(f"only another ContinualClassifier can be merged, not {kind}")
        options, theirs = self._options(self._learned), other._fitted()
        columns = _start.columns(self._learned, options, self.feature_map) or theirs.columns
        if self._learned is None:
            columns = _start.with_text_of(theirs.columns, columns, options)
        ours = _start.state(self._learned, columns, options, self.feature_map)
        self._learned = _editing.merged(ours, theirs, options.budget, options.keep_rows)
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

    @property
    def feature_map_(self) -> FourierMap:
        """The kernel rule's features: as they are fixed, or as the rows so far would fix them."""
        learned = self._fitted()
        if learned.lifted is None:
            raise AttributeError("only a model that was begun with rule='kernel' has a feature map")
        return learned.lifted.map_for(learned.store, learned.columns, learned.encoding)

    def describe_rule(self) -> str:
        """The rule that predicts when the task is unknown, and its settings, in words."""
        return self._predictor().describe_rule()

    def _become(self, learned: Learned | None, names: Mapping[Id, Id] | None = None) -> Self:
        """Store an edited state. Weights follow classes' new `names`, and go with what is gone."""
        before, tasks, classes = self._fitted(), self.task_weights, self.class_weight
        if isinstance(tasks, Mapping):
            gone = set(before.tasks).difference(learned.tasks if learned else ())
            tasks = {task: weight for task, weight in tasks.items() if task not in gone}
        if isinstance(classes, Mapping) and names:
            moved = {names[old]: classes[old] for old in classes if names.get(old) is not None}
            classes = moved | {label: classes[label] for label in classes if label not in names}
        self.__dict__.update(_learned=learned, task_weights=tasks, class_weight=classes)
        return self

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
        options = self._options(learned)
        columns = _start.columns(learned, options, self.feature_map)
        rows = Given.read(self, learned, columns, X, y, task, groups, sample_weight)
        declared = [] if classes is None else ids.encode_labels(classes, len(classes), self)[0]
        if len(rows.used) == 0:
            return learned
        before = _start.state(learned, rows.columns, options, self.feature_map)
        ids.check_kinds("y", rows.y[0] + declared, before.classes)
        # Going through very many cells would take a while, so first they are only counted.
        count, cells = len({*declared, *before.classes, *rows.taught(rows.y)}), rows.cells
        check_counts(count, cells, max(count, cells) * before.store.least_part_size)
        named = (
            {} if batch_id is None else {ids.plain(batch_id, "batch_id"): rows.taught(rows.task)}
        )
        learned = before.with_rows(
            rows.batch(before.store.folds), rows.encoding, options.budget, options.keep_rows
        )
        _slips.warn_of_wild_rows(
            rows.numbers[:, : rows.columns.count],
            rows.y[1],
            rows.weights,
            rows.columns,
            before.store,
        )
        return replace(
            learned,
            declared=before.declared.union(declared),
            batches={**before.batches, **named} if named else before.batches,
            grouped=before.grouped.union(() if groups is None else rows.taught(rows.task)),
        )

    def _check(self) -> None:
        Options.of(self).checked(self._learned)

    def _options(self, learned: Learned | None) -> Options:
        return Options.of(self).checked(learned).noting_unused()

    def _predictor(self) -> Predictor:
        now = self._snapshot()
        return now._fitted().predictor(Options.of(now))

    def _tuner(self, held_out: Any, known_task: bool, errors: str) -> Any:
        from jaxcl.estimators.tuning import Tuning

        if not isinstance(held_out, ContinualClassifier | None):
            kind = type(held_out).__name__
            raise TypeError(f"held_out must be a ContinualClassifier of other rows, not {kind}")
        check_not_forked()
        other = None if held_out is None else held_out._fitted()
        return Tuning(self._predictor(), other, known_task, errors)


def _check_classes(labels: Collection[Id], learned: Learned) -> None:
    ids.check_kinds("the classes", labels, learned.classes)
    ids.check_known("class", labels, positions(learned.classes))
