"""The estimator for new tasks and classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import optax
import scipy.special

from jaxcl._core import check_choice, check_count
from jaxcl.estimators import _ids
from jaxcl.estimators._base import Estimator, batches_without, is_repeat
from jaxcl.estimators._columns import Columns, read_features
from jaxcl.estimators._ids import Id
from jaxcl.estimators._limits import check_limit
from jaxcl.estimators.continual import _tuning
from jaxcl.estimators.continual._budget import CHEAPER, choose_form
from jaxcl.estimators.continual._forecast import Forecast, forecast
from jaxcl.estimators.continual._gaussian_rule import GaussianRule
from jaxcl.estimators.continual._learned import Learned, aligned
from jaxcl.estimators.continual._oscl_rule import OsclOptions, OsclRule
from jaxcl.estimators.continual._rule import Rule
from jaxcl.estimators.continual._store import FORMS, Store, assign_folds
from jaxcl.estimators.continual._view import View
from jaxcl.oscl._classifier import PLACEMENTS
from jaxcl.oscl._problem import CONTRASTS, CORRECTIONS, PRIORS, SPANS
from jaxcl.runners._memory import parse_bytes

OPTIMIZERS = {"lbfgs": None, "adam": optax.adam(0.02), "sgd": optax.sgd(0.3, momentum=0.5)}
CHOICES = {
    "rule": ("auto", "discriminant", "mixture", "transfer", "oscl", "spca"),
    "task_classes": ("own", "all"),
    "unknown_task": ("error", "shared"),
    "covariance": ("auto", *FORMS),
    "span": SPANS,
    "contrasts": CONTRASTS,
    "priors": PRIORS,
    "correction": CORRECTIONS,
    "placement": PLACEMENTS,
    "optimizer": tuple(OPTIMIZERS),
}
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
        unknown_task: Predicting for a task never seen is an `"error"`, or uses the `"shared"` rule.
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
        return forecast(self._rule(self._fitted()), known_task)

    def forget(self, *tasks: Any) -> Self:
        """Become the model that never saw these tasks."""
        learned = self._fitted()
        gone = {_ids.plain(task, "task") for task in tasks}
        _ids.check_known("task", gone, learned.store.limits)
        if gone == set(learned.store.limits):
            self._learned = None
        elif gone and learned.store.form == "shared":
            raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
        elif gone:
            self._learned = replace(
                learned,
                store=learned.store.without(gone),
                batches=batches_without(learned.batches, gone),
            )
        if gone and self.task_weights:
            self.task_weights = {
                task: weight for task, weight in self.task_weights.items() if task not in gone
            }
        return self

    def merge(self, other: "ContinualClassifier") -> Self:
        """Become the model of both models' rows: exactly, or in the low-rank form approximately."""
        if not isinstance(other, ContinualClassifier):
            raise TypeError(
                f"only another ContinualClassifier can be merged, not {type(other).__name__}"
            )
        self._check_options(self._learned)
        theirs = other._fitted()
        ours = self._learned or self._blank(theirs.columns)
        store = aligned(ours, theirs)
        if repeated := ours.batches.keys() & theirs.batches.keys():
            raise ValueError(
                f"both models have learned batch {_ids.listing(repeated)}, which would count twice"
            )
        _ids.check_kinds("the classes", theirs.classes, ours.classes)
        _ids.check_kinds("the tasks", store.limits, ours.store.limits)
        common = next(
            (form for form in CHEAPER[ours.store.form] if form in CHEAPER[store.form]), None
        )
        if common is None or (common == "shared" != ours.store.form and self.forgettable):
            raise ValueError(
                f"statistics in the {store.form!r} form cannot be merged into the "
                f"{ours.store.form!r} form" + (" unless forgettable=False" if common else "")
            )
        form = self._form(replace(ours.store, form=common), ours.store.counts() + store.counts())
        merged = ours.store.in_form(form).merge(store.in_form(form))
        self._learned = replace(
            ours,
            store=merged,
            declared=ours.declared | theirs.declared,
            batches={**ours.batches, **theirs.batches},
        )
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
        self.task_weights, errors = _tuning.tune(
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
        return _tuning.trade_off(
            self._oscl_rule(), first, second, shares, self._view_of(held_out), known_task
        )

    @property
    def tasks_(self) -> list[Id]:
        """The task ids, sorted. Rows learned without one belong to the task `None`."""
        return _ids.ordered(self._fitted().store.limits)

    @property
    def counts_(self) -> np.ndarray:
        """The rows learned (`tasks_`, `classes_`)."""
        view = self._view(self._fitted())
        shape = len(view.tasks), len(view.classes)
        return np.bincount(view.cell, view.counts, shape[0] * shape[1]).astype(int).reshape(shape)

    @property
    def covariance_form_(self) -> str:
        """The form in which the covariances are stored now."""
        return self._fitted().store.form

    def describe_rule(self) -> str:
        """The rule that predicts when the task is unknown, and its settings, in words."""
        return self._rule(self._fitted()).describe()

    def _check_options(self, learned: Learned | None) -> None:
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, least in {"folds": 1, "rank": 1, "random_features": 0, "seed": 0}.items():
            check_count(name, getattr(self, name), least)
        parse_bytes(self.memory)
        if self.shrinkage is not None and not (
            isinstance(self.shrinkage, Real) and 0 < float(self.shrinkage) <= 1
        ):
            raise ValueError(f"shrinkage must be in (0, 1] or None, not {self.shrinkage!r}")
        if self.task_weights:
            _tuning.check_by_task("task_weights", self.task_weights)
            if self.rule != "oscl":
                raise ValueError(f"task_weights need rule='oscl', not {self.rule!r}")
        if learned is not None:
            own = learned.store.folds, learned.store.rank, *learned.projection
            for name, value in zip(("folds", "rank", "random_features", "seed"), own, strict=True):
                if getattr(self, name) != value:
                    raise ValueError(f"{name} was {value} while learning; only fit can change it")

    def _blank(self, columns: Columns) -> Learned:
        width = columns.count + self.random_features
        check_limit("features", width, "Reduce them first, for instance by a random projection.")
        store = Store(width, int(self.folds), "cell", int(self.rank))
        return Learned(columns, store, (int(self.random_features), int(self.seed)))

    def _form(self, store: Store, counts: Counter[Any]) -> str:
        return choose_form(
            store, counts, self.covariance, parse_bytes(self.memory), self.forgettable
        )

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
        self._check_options(learned)
        X, columns = read_features(X, learned.columns if learned else None, self)
        labels, label = _ids.encode_labels(y, len(X), self)
        tasks, task = _ids.encode(task, "task", len(X))
        declared = [] if classes is None else _ids.encode_labels(classes, len(classes), self)[0]
        if len(X) == 0:
            return learned
        learned = learned or self._blank(columns)
        _ids.check_kinds("y", labels + declared, learned.classes)
        _ids.check_kinds("task", tasks, learned.store.limits)

        fold = assign_folds(
            X, None if groups is None else _ids.encode(groups, "groups", len(X)), self.folds
        )
        rows_of = {
            (int(fold[rows[0]]), tasks[task[rows[0]]], labels[label[rows[0]]]): rows
            for _, rows in _ids.rows_by_code((task * len(labels) + label) * self.folds + fold)
        }
        counts = learned.store.counts() + Counter({key: len(rows) for key, rows in rows_of.items()})
        store = learned.store.in_form(self._form(learned.store, counts)).learn(
            X, rows_of, learned.expand
        )
        batch = {} if batch_id is None else {_ids.plain(batch_id, "batch_id"): frozenset(tasks)}
        return replace(
            learned,
            store=store,
            declared=learned.declared.union(declared),
            batches={**learned.batches, **batch},
        )

    def _view(self, learned: Learned) -> View:
        if "view" not in learned.cache:
            learned.cache["view"] = View(learned.store, learned.classes)
        return learned.cache["view"]

    def _view_of(self, other: "ContinualClassifier | None") -> View | None:
        if other is None:
            return None
        theirs = other._fitted()
        return View(aligned(self._fitted(), theirs, same_folds=False), theirs.classes)

    def _rule(self, learned: Learned) -> Rule:
        self._check_options(learned)
        weights = self.task_weights and dict(self.task_weights)
        options = [getattr(self, name) for name in CHOICES], self.shrinkage, self.memory, weights
        cached = learned.cache.get("rule")
        if cached is None or cached[0] != options:
            cached = learned.cache["rule"] = options, self._build_rule(self._view(learned))
        return cached[1]

    def _build_rule(self, view: View) -> Rule:
        all_classes = self.task_classes == "all"
        if self.rule not in ("oscl", "spca"):
            return GaussianRule(view, all_classes, self.rule, self.shrinkage)
        options = OsclOptions(
            optimised=self.rule == "oscl",
            span=self.span,
            contrasts=self.contrasts,
            priors=self.priors,
            correction=self.correction,
            placement="optimal" if self.rule == "oscl" else self.placement,
            optimizer=OPTIMIZERS[self.optimizer],
            budget=parse_bytes(self.memory),
        )
        return OsclRule(
            view, all_classes, options, _tuning.weights_in_order(view, self.task_weights)
        )

    def _oscl_rule(self) -> OsclRule:
        if self.rule != "oscl":
            raise ValueError(f"task weights need rule='oscl', not {self.rule!r}")
        rule = self._rule(self._fitted())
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
        rule = self._rule(learned)
        result = (
            np.zeros((len(X), len(learned.classes))) if probabilities else np.zeros(len(X), int)
        )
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
                    result[some] = scipy.special.softmax(
                        scores.astype(float) / rule.temperature(number), axis=1
                    )
                else:
                    result[some] = scores.argmax(1)
        return result
