"""The rules that are fitted from weighted moments, as a `Predictor` uses them."""

import functools
import itertools
from dataclasses import replace

from jaxcl.estimators.continual import _weights
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual._options import Options
from jaxcl.estimators.continual.storage.view import View
from jaxcl.rules.fitted import Scorer
from jaxcl.selection import search
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.proxies import RuleProxy, rule_proxy
from jaxcl.selection.sizes import mixture_kinds
from jaxcl.selection.trial import Trial


class Gaussian:
    """`rule="auto"`, or any rule in `FAMILIES`."""

    def __init__(self, learned: Learned, options: Options) -> None:
        self._options = options
        weights = _weights.by_task(options.task_weights, learned.tasks)
        ignored = set() if weights is None else set(itertools.compress(learned.tasks, weights == 0))
        self.view = View(learned.store, learned.classes, ignored)
        folds = self.view.folds
        moments = folds.natural
        folds = folds if weights is None else folds.emphasised(weights[moments.task])
        self.class_weights = _weights.by_class(options.class_weight, learned.classes, folds.whole)
        if self.class_weights is not None:
            by_task = 1 if folds.emphasis is None else folds.emphasis
            folds = folds.emphasised(by_task * self.class_weights[moments.label])
        if len(folds.parts) == 0:
            raise ValueError("task_weights and class_weight leave no row with any weight")
        self.folds, self.present = folds, folds.whole.by_class.weights > 0

    def choose(self) -> Choice:
        """The settings for an unknown task."""
        moments, strangers = self.folds.natural, self._search.strangers
        if self._options.rule == "mixture" and not mixture_kinds(self.folds, strangers):
            raise ValueError(
                "rule='mixture' needs a covariance for each cell (covariance='cell' or 'low_rank') "
                f"and a moderate size; the model has the {self.folds.form!r} form, "
                f"{moments.classes} classes and {moments.features} features"
            )
        return self._search.choose()

    def choose_known(self, choice: Choice) -> KnownTask:
        """The choices for a task that is known."""
        return self._search.choose_known(choice)

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial:
        """A choice's scores on other rows, or on these with other weights."""
        return self._search.trial_of(choice, splits, known=known)

    def fit(self, settings: Settings, task: int | None) -> Scorer:
        """The scorer of all folds. One serves every task."""
        return search.fit(settings, self.folds.whole)

    def proxy(self, settings: Settings, splits: Splits, known: bool) -> RuleProxy:
        """A model of how a rule with these settings answers to task weights."""
        label = self.folds.natural.label
        by_class = None if self.class_weights is None else self.class_weights[label]
        splits = replace(splits, trained=self.folds.emphasised(by_class))
        return rule_proxy(settings, splits, self._search.allowed if known else None)

    @functools.cached_property
    def _search(self) -> search.Search:
        options = self._options
        return search.Search(
            self.folds,
            options.rule,
            None if options.shrinkage is None else float(options.shrinkage),
            strangers=options.unknown_task == "shared",
            all_classes=options.task_classes == "all",
        )
