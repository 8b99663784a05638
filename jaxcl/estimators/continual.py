"""The estimator that learns new tasks and classes.

An update checks its arguments, asks the `ContinualState` for a new state, and commits that.
Predictions are the work of a `Predictor`, which is kept until the state or an option changes.
"""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxcl._core.checks import whole
from jaxcl._core.hosting import check_not_forked, one_blas_thread, without_mesh
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import WildRowWarning, warn
from jaxcl.estimators.base import BaseClassifier, update
from jaxcl.estimators.continual_options import ContinualOptions
from jaxcl.estimators.continual_state import ContinualState
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.estimators.options import checked_options
from jaxcl.estimators.predictor import Predictor
from jaxcl.features import FourierMap
from jaxcl.features.fill_codes import codes_in, find_fill_codes, is_code
from jaxcl.selection.forecast import Forecast
from jaxcl.stats.batch import wild_values
from jaxcl.tables.batch import MOST_WEIGHT, Batch, check_no_totals, read_batch
from jaxcl.tables.numbers import LARGEST_VALUE
from jaxcl.tables.rows import Rows, read_rows, with_codes_as_gaps
from jaxcl.tables.schema import Schema


class ContinualClassifier(ContinualOptions, BaseClassifier):
    """Learns new tasks and classes at any time, from their means and covariances.

    A *cell* is one class of one task. The model keeps each cell's statistics, and fits its rule to
    them at the next prediction. So neither the order of the rows nor their batching matters. By
    default it keeps no rows, but the statistics of a cell with few rows still reveal them.

    Any threads may learn and predict. Options may be changed after learning, with these exceptions:
    `folds`, `rank`, `random_features`, `text` and `seed` are fixed; `covariance` may only move to a
    cheaper form; `keep_rows` may only fall; and `rule` may be `"kernel"` only if it began so.

    Args:
        rule: How to classify. `"auto"`, the default, chooses among `"discriminant"`, `"mixture"`
            and, for a known task, `"transfer"`. `"ridge"` is least squares. `"oscl"` is the
            published method, and `"spca"` is its baseline. `"kernel"` is ridge on random Fourier
            features, for curved boundaries. It keeps its first rows until 4,000 have come, and
            scales its features by those, so for it the order of the rows does matter.
        shrinkage: How far the Gaussian rules shrink the pooled covariance, in (0, 1]. By default it
            is chosen from the data.
        task_classes: Whether a known task chooses among its `"own"` classes, or among `"all"`.
        unknown_task: Whether predicting for a task never learned is an `"error"`, or uses the
            `"shared"` rule. That rule then never has a Gaussian for each cell.
        memory: The most that the statistics may take, as bytes or as text such as `"2GiB"`.
        covariance: Which covariances are stored: one for each `"cell"`, a `"low_rank"` one for each
            cell, one for each `"task"`, one `"shared"` by all, or a `"diagonal"` for each task.
            `"auto"` moves along that list as `memory` requires, but never to `"diagonal"`.
        rank: The number of directions that `"low_rank"` keeps for each fold of a cell.
        forgettable: Whether `covariance="auto"` must stay able to `forget`, as `"shared"` is not.
        folds: The number of folds that the statistics are kept in. Folds are held out in turn to
            choose the settings, to calibrate and to forecast.
        random_features: The number of random ReLU features to append, for columns of like scale.
            For `"kernel"` it is the number of Fourier features, and 0 stands for 3,072.
        seed: Picks the random features.
        task_weights: A dict with a weight for each task id; a task that is not named has 1. It
            multiplies the weights of the task's rows or, for `"oscl"`, the task's error.
        class_weight: A dict with a weight for each label, or `"balanced"`. With that, all classes
            weigh the same, and a class with few rows does not lose for the noise in its mean.
        retune: Keep the chosen settings until the rows have grown by this share, or a class or a
            task is new. The rule is still fitted to all rows. Above 0, the settings depend on when
            predictions were made.
        keep_rows: Keep up to this many real rows of each cell, in memory and in files. They are
            used to choose, to calibrate and to forecast, and `predict_set` needs them.
        feature_map: For `"kernel"`: another model's `feature_map_`, so that the two can merge. The
            model then keeps no first rows, and their order does not matter.
        missing: Whether a gap is an `"error"`. `"impute"` fills a gap with its column's mean, and
            adds a feature that marks it.
        categorical: The columns that hold categories, whatever they look like. Other columns are
            judged by their first values.
        text: The column, or columns, of free text to embed. It needs the `text` extra.
        text_model: The sentence model that embeds them: a name on huggingface.co, or a folder.
        span: For `"oscl"` and `"spca"`: which cells' means a direction may use. See `oscl.problem`.
        contrasts: For `"oscl"` and `"spca"`: `"one-vs-one"` or `"one-vs-all"`.
        priors: For `"oscl"` and `"spca"`: whether the two sides of a contrast are `"equal"`, or
            weigh as their `"counts"`.
        correction: For `"oscl"` and `"spca"`: how the noise of the means is taken out of their
            products. See `oscl.problem`.
        placement: For `"spca"`: where a contrast's threshold lies. See `oscl.classifier`.
        optimizer: For `"oscl"`: `"lbfgs"` alone, or `"adam"` or `"sgd"` before it.

    Example:
        >>> model = ContinualClassifier()
        >>> model = model.partial_fit([[0, 0], [0, 1], [4, 4]], ["a", "a", "b"], task="monday")
        >>> model = model.partial_fit([[9, 0]], ["c"], task="tuesday")
        >>> model.predict([[4, 3], [8, 1]]).tolist()
        ['b', 'c']
    """

    __metadata_request__fit = {"task": True, "groups": True}  # noqa: RUF012
    __metadata_request__partial_fit = __metadata_request__fit
    __metadata_request__predict = __metadata_request__predict_proba = {"task": True}  # noqa: RUF012
    __metadata_request__score = {"task": True}  # noqa: RUF012

    @update
    def fit(
        self, X: Any, y: Any, task: Any = None, *, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Forget everything, and learn these rows. The arguments are those of `partial_fit`.

        Returns:
            The model itself.
        """
        options, _, batches = self._to_learn(afresh=True)
        rows, given = self._read(options, None, X, y, task, sample_weight)
        if not len(given.used):
            cause = "sample_weight is zero for every row" if len(rows.X) else "X has 0 rows"
            raise ValueError(f"{cause}, and fit needs at least one row to learn")
        state, _ = _learn(None, rows, given, groups, options)
        return self._commit(state, batches)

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
        """Learn more rows. No rule is fitted until the next prediction.

        Args:
            X: (rows, features): an array, or a data frame whose columns are matched by name.
            y: (rows,) labels: text, whole numbers or booleans.
            classes: Labels to list in `classes_` before their rows come. They are never required.
            task: None, one task id, or an id for each row.
            groups: (rows,) ids. Rows that depend on each other, such as one person's, should have
                the same id, so that they are held out together.
            sample_weight: (rows,) how much each row counts; by default 1. Only ratios matter. A row
                with weight zero is not learned.
            batch_id: An id for this batch. If it was learned before, it is skipped with a warning.

        Returns:
            The model itself.
        """
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        rows, given = self._read(options, state, X, y, task, sample_weight, classes)
        if not len(given.used):
            return self
        state, taught = _learn(state, rows, given, groups, options)
        return self._commit_batch(state, batches, batch_id, taught, self._retained(options))

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """Predict each row's label.

        Args:
            X: (rows, features), as for `partial_fit`.
            task: None if the task is unknown; else one task id, or an id for each row.

        Returns:
            (rows,) labels.
        """
        return self.predictor().predict(X, task)

    def predict_proba(self, X: Any, task: Any = None) -> np.ndarray:
        """Predict calibrated probabilities. The arguments are those of `predict`.

        Returns:
            (rows, classes), in the order of `classes_`. The largest is `predict`'s answer.
        """
        return self.predictor().predict_proba(X, task)

    def predict_set(self, X: Any, coverage: float = 0.9, task: Any = None) -> np.ndarray:
        """Predict a set of labels for each row. This needs the option `keep_rows`.

        Args:
            X: (rows, features).
            coverage: The share of new rows whose set should hold the true class. It is a share of
                all rows, and not of each class or task. If `predict` is right more often than
                that, the most doubtful rows get empty sets.
            task: As for `predict`.

        Returns:
            (rows, classes) booleans, in the order of `classes_`.
        """
        return self.predictor().predict_set(X, coverage, task)

    def novelty(self, X: Any) -> np.ndarray:
        """Measure how unlike every learned class each row of `X` is.

        Returns:
            (rows,) squared distances from the nearest class, so higher is stranger.
        """
        return self.predictor().novelty(X)

    def is_novel(self, X: Any, false_alarms: float = 0.05) -> np.ndarray:
        """Mark the rows that seem to belong to no learned class.

        Args:
            X: (rows, features).
            false_alarms: The share of rows like those learned that may be marked too.

        Returns:
            (rows,) booleans.
        """
        predictor = self.predictor()
        return predictor.usual_novelty(false_alarms) < predictor.novelty(X)

    def score(self, X: Any, y: Any, task: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X, task)` against the labels `y`, with these weights."""
        return self._accuracy(self.predict(X, task), y, sample_weight)

    def forecast(self, *, known_task: bool = False) -> Forecast:
        """Estimate the error of `predict` on new rows, with no test set.

        It assumes that rows, or their groups, are independent, and that new rows are like the old.
        Rows count by their `sample_weight`. Task and class weights change only the rule.

        Args:
            known_task: Whether `predict` will be told the task.

        Returns:
            The `error`, its interval from `low` to `high`, the errors `per_task`, and `confusion`.
        """
        return self.predictor().forecast(known_task)

    @update
    def forget(self, *tasks: Any) -> Self:
        """Become the model that never saw the tasks with these ids, and return it."""
        state, gone = self.state_, {ids.plain(task, "task") for task in tasks}
        ids.check_known("task", gone, dict.fromkeys(state.tasks))
        return self._become(state.without_tasks(gone), self.batches_) if gone else self

    @update
    def forget_classes(self, *labels: Any) -> Self:
        """Become the model that never saw these classes in any task, and return it."""
        state, gone = self.state_, {ids.plain(label, "class") for label in labels}
        _check_classes(gone, state)
        return self._become(state.without_classes(gone), self.batches_, dict.fromkeys(gone))

    @update
    def rename_classes(self, names: Mapping[Id, Id]) -> Self:
        """Become the model whose rows had other labels.

        Args:
            names: `{old: new}`. Two classes that are given the same label become one.

        Returns:
            The model itself.
        """
        state = self.state_
        if not isinstance(names, Mapping):
            raise ValueError(f"names must map old labels to new, not be a {type(names).__name__}")
        names = {ids.plain(old, "class"): ids.plain(new, "class") for old, new in names.items()}
        _check_classes(names, state)
        ids.encode_labels([names.get(x, x) for x in state.classes], len(state.classes), self)
        return self._become(state.renamed(names), self.batches_, names)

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
        """Become the model that never saw these rows. Give them just as `partial_fit` had them.

        A row is refused if it was not learned with this label, task and weight, or has been
        unlearned already. In a cell of over 5,000 different rows, only a sample is checked.

        If a `batch_id` is given, it is forgotten too, so that its batch can be learned again.

        Returns:
            The model itself.
        """
        state, batches = self.state_, self.batches_
        options = checked_options(self, state)
        rows, given = self._read(options, state, X, y, task, sample_weight)
        named = [] if batch_id is None else [ids.plain(batch_id, "batch_id")]
        ids.check_known("batch_id", named, batches)
        if not len(given.used):
            return self
        rest = state.without_rows(rows, given, groups, options.keep_rows)
        return self._become(rest, batches.without(named))

    @update
    def merge(self, other: "ContinualClassifier") -> Self:
        """Become the model of both models' rows. That is exact, except in the low-rank form.

        Args:
            other: A model with the same columns, `folds`, `random_features` and `seed`. It is left
                as it is.

        Returns:
            The model itself.
        """
        theirs = self._learned_by(other)
        options, state, batches = self._to_learn()
        if repeated := [batch for batch in theirs.batches if batch in batches]:
            raise ValueError(
                f"both models have learned batch {ids.listing(repeated)}, which would count twice"
            )
        if state is None:
            columns = theirs.state.columns
            if (columns.text is None) != (options.text is None):
                raise ValueError("the models differ in which columns hold text")
            columns = replace(_columns_of_map(options) or columns, text=columns.text)
            state = ContinualState.blank(columns, options)
        state = state.merged(theirs.state, options)
        batches = batches.merged(theirs.batches)
        return self._commit_merge(other, state, batches, self._retained(options))

    @update
    @one_blas_thread
    def tune_task_weights(
        self,
        goal: str = "worst",
        *,
        caps: Mapping[Id, float] | None = None,
        held_out: "ContinualClassifier | None" = None,
        known_task: bool = False,
        errors: str = "auto",
    ) -> dict[Id, float]:
        """Find `task_weights` by gradient descent, and take them if they are surely better.

        They are judged on folds that the descent did not see. The present weights stay, unless the
        gain is beyond the noise or they miss a cap. The attribute `tuning_` then tells what
        happened, until the model next learns or forgets; `jaxcl.save` leaves it out. It is a data
        frame with a row for each judged task: the error `before` and `after`, the `_low` and
        `_high` ends of their 90% intervals, and whether the new weights were `taken`.

        Args:
            goal: Minimise the `"worst"` task's error, or the `"mean"` over tasks.
            caps: The most error allowed for some tasks. If that cannot be met, this raises.
            held_out: A model fitted to other rows. Errors are then measured on its tasks, which may
                be any, so a few trusted rows can show which tasks do harm. By default errors are
                measured on this model's own folds.
            known_task: Whether `predict` will be told the task.
            errors: `"classes"` counts errors as `score` does. For OSCL, `"pairs"` is the much
                smaller mean over pairs of classes. `"auto"` is pairs for OSCL, unless `held_out`
                has cells that the model lacks.

        Returns:
            Each judged task's error with the weights that the model now has, by id.
        """
        weights, found, report = self._tuning(held_out, known_task, errors).tune(goal, caps or {})
        self.__dict__.update(task_weights=weights, tuning_=report)
        return found

    @one_blas_thread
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
        """Trace how the errors of two tasks move as weight shifts from one to the other.

        Args:
            first: A task id.
            second: Another task id. It takes the weight that `first` does not, and others get none.
            shares: The shares of the weight to try for `first`, each in [0, 1].
            held_out: As for `tune_task_weights`.
            known_task: As for `tune_task_weights`.
            errors: As for `tune_task_weights`.

        Returns:
            (shares, 2): the errors of `first` and `second`.
        """
        with without_mesh():
            return self._tuning(held_out, known_task, errors).trade_off(first, second, shares)

    @property
    def tasks_(self) -> list[Id]:
        """The task ids, sorted. Rows learned without one belong to the task `None`."""
        return list(self.state_.tasks)

    @property
    def counts_(self) -> np.ndarray:
        """The number of rows learned in each cell: (`tasks_`, `classes_`)."""
        state = self.state_
        return np.array([state.task_rows(task) for task in range(len(state.tasks))])

    @property
    def covariance_form_(self) -> str:
        """The form in which the covariances are stored now."""
        return self.state_.store.form

    @property
    def feature_map_(self) -> FourierMap:
        """The kernel rule's features: as they are fixed, or as the rows so far would fix them."""
        state = self.state_.resolved
        if state.kernel is None:
            raise AttributeError("only a model that was begun with rule='kernel' has a feature map")
        return state.kernel.map_for(state.store, state.encoding)

    def describe_rule(self) -> str:
        """Return the rule that predicts when the task is unknown, and its settings, in words."""
        return self.predictor().describe_rule()

    def predictor(self) -> Predictor:
        """Return what answers queries now. The commands and `export` use it; it is not public."""
        options, learned = self._to_predict()
        if getattr(learned.fitted, "options", None) is not options:
            options._warn_of_unused()
        return Predictor.of(learned, options)

    def snapshot(self) -> tuple[dict[str, Any], Learned | None]:
        """Return the options and what to save: only the rows and rules that those options keep."""
        options, learned = super().snapshot()
        if learned is None:
            return options, None
        state, fitted = learned.state, None
        with contextlib.suppress(ValueError):  # Wrong options can be saved, and mended later.
            state = state.keeping(whole(0).check("keep_rows", options["keep_rows"]))
            if learned.fitted:
                fitted = Predictor.of(learned, checked_options(self, state, options)).fitted
        return options, Learned(state, learned.batches, fitted)

    def _read(
        self, options: Any, state: Any, X: Any, y: Any, task: Any, weights: Any, classes: Any = None
    ) -> tuple[Rows, Batch]:
        """Check the arguments of `partial_fit` against the state, which may be None."""
        options._warn_of_unused()
        given = {"classes": classes, "owners": task, "weights": weights}
        if state is None:
            rows = read_rows(X, _columns_of_map(options), None, options, type(self).__name__)
        else:
            rows = read_rows(X, state.columns, state.encoding, options, type(self).__name__)
            given |= {"known_classes": state.classes[-1:], "known_owners": state.tasks[-1:]}
        batch = read_batch(self, len(rows.X), y, **given)
        check_no_totals(rows, batch, state.classes if state else ())
        if batch.weights is None:
            return rows, batch
        largest = np.sqrt(batch.weights) * np.fmax.reduce(np.abs(_numbers(rows)), 1, initial=0)
        if largest.max(initial=0) > LARGEST_VALUE:
            row = np.argmax(largest > LARGEST_VALUE)
            raise ValueError(
                f"sample_weight {batch.weights[row]:g} is too large for the values in row {row}. "
                "Scale all weights down: only their ratios matter."
            )
        return rows, replace(batch, weights=batch.weights * (batch.weights >= 1 / MOST_WEIGHT))

    def _retained(self, options: ContinualOptions) -> Any:
        """Return the chosen settings that `retune` lets the next state keep, if any."""
        fitted = self._learned and self._learned.fitted
        return fitted.lasting() if fitted and options.retune else None

    def _become(
        self, state: ContinualState | None, batches: BatchLog, names: Mapping[Id, Id] | None = None
    ) -> Self:
        """Commit an edit. Weights and batches follow the classes' new `names`, or go with them."""
        gone = set(self.state_.tasks).difference(state.tasks if state else ())
        tasks, classes = self.task_weights, self.class_weight
        if isinstance(tasks, Mapping):
            tasks = {task: weight for task, weight in tasks.items() if task not in gone}
        if isinstance(classes, Mapping) and names:
            moved = {names[old]: classes[old] for old in classes if names.get(old) is not None}
            classes = moved | {label: classes[label] for label in classes if label not in names}
        batches = batches.forgetting(gone)
        return self._commit(state, batches, task_weights=tasks, class_weight=classes)

    def _commit(self, state: Any, batches: BatchLog, fitted: Any = None, **options: Any) -> Self:
        super()._commit(state, batches, fitted, **options)
        self.__dict__.pop("tuning_", None)  # It was about other rows.
        return self

    def _tuning(self, held_out: Any, known_task: bool, errors: str) -> Any:
        from jaxcl.estimators.tuning import Tuning  # It loads pandas.

        if not isinstance(held_out, ContinualClassifier | None):
            kind = type(held_out).__name__
            raise TypeError(f"held_out must be a ContinualClassifier of other rows, not {kind}")
        check_not_forked()
        return Tuning(self.predictor(), held_out and held_out.state_, known_task, errors)


def _check_classes(labels: Collection[Id], state: ContinualState) -> None:
    ids.check_kinds("the classes", labels, state.classes)
    ids.check_known("class", labels, dict.fromkeys(state.classes))


def _columns_of_map(options: ContinualOptions) -> Schema | None:
    """Return the columns that a shared feature map requires of a new model, if it names them."""
    names = options.feature_map and options.feature_map.names
    return Schema(len(names), names) if names else None


def _numbers(rows: Rows) -> np.ndarray:
    """Return the rows with zeros in place of the codes of categories."""
    if not rows.categories:
        return rows.X
    return np.where(np.isin(range(rows.X.shape[1]), list(rows.categories)), 0, rows.X)


def _learn(
    state: ContinualState | None, rows: Rows, given: Batch, groups: Any, options: ContinualOptions
) -> tuple[ContinualState, list[Id]]:
    """Return the state with these rows, and the tasks that they taught. Warn of odd values."""
    state = state or ContinualState.blank(rows.schema, options)
    cells = find_fill_codes(rows.X)
    cells = cells if given.weights is None else cells[:, given.weights[cells[0]] > 0]
    codes = state.codes_to_mark(codes_in(rows.X, cells)) if cells.size else ()
    new, taught = state.with_rows(rows, given, groups, options, codes)
    rows = with_codes_as_gaps(rows, cells, new.are_gaps) if codes else rows
    _check_wild_values(rows, given, state)
    return new, taught


def _check_wild_values(rows: Rows, given: Batch, state: ContinualState) -> None:
    """Warn of a value far outside its column. Refuse one that is a code, with random features."""
    X = _numbers(rows)[:, : rows.schema.count]
    found, (low, high) = wild_values(X, given.label_codes, state.store)
    if wild := [row for row in found if given.weights is None or given.weights[row]]:
        codes = [row for row in wild if state.relu_features and is_code(X[row, found[row]])]
        row, column = min(codes or wild), found[min(codes or wild)]
        where = f"row {row}, column {rows.schema.describe(column)}"
        if codes:
            raise ValueError(
                f"X, {where}: the fill code {X[row, column]:.8g} stands for a gap, and "
                "random_features needs numbers without gaps. Use rule='kernel'."
            )
        others = f", and {len(wild):,} rows in all hold such values" if len(wild) > 1 else ""
        what = (
            f"{X[row, column]:g} lies far outside the column's usual {low[column]:.3g} to "
            f"{high[column]:.3g}{others}. If it stands for a missing value, make it a gap"
        )
        warn(WildRowWarning(f"X, {where}: {what}.", row, column, what))
