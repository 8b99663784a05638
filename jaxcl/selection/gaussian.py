"""The rules that are fitted from weighted moments, as a `Predictor` uses them."""

import functools
from dataclasses import replace

import numpy as np

from jaxcl._core.codes import positions
from jaxcl.estimators import _weights
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.rules.fitted import Scorer
from jaxcl.selection import search
from jaxcl.selection.choice import Choice, KnownTask, Settings
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.measured import Measurement
from jaxcl.selection.proxies import RuleProxy, rule_proxy
from jaxcl.selection.sizes import mixture_kinds
from jaxcl.selection.trial import Trial
from jaxcl.selection.view import View
from jaxcl.stats.batch import Key


class Gaussian:
    """`rule="auto"`, or any rule in `FAMILIES`."""

    def __init__(self, learned: Learned, options: Options) -> None:
        self._options, self._numbers = (
            options,
            (positions(learned.tasks), positions(learned.classes)),
        )
        self._indicators = len(learned.encoding.indicators)
        self._task_weights = _weights.by_task(options.task_weights, learned.tasks)
        self.class_weights = None
        if options.class_weight:
            parts = learned.store.parts
            weights = [part.weight * self._emphasis(key) for key, part in parts.items()]
            label = [self._numbers[1][key[2]] for key in parts]
            totals = np.bincount(label, weights, len(learned.classes))
            self.class_weights = _weights.by_class(options.class_weight, learned.classes, totals)
        if not any(map(self._emphasis, learned.store.parts)):
            raise ValueError("task_weights and class_weight leave no row with any weight")
        self.view = View(learned.store, learned.classes, self._emphasis)
        folds = self._weighted(learned.folds_in(self.view, options))
        # With fewer rows than features, a mean's own error outweighs any prior.
        counts = folds.whole.by_class.counts
        if options.class_weight == "balanced" and counts[counts > 0].min() < folds.whole.features:
            folds = replace(folds, natural=replace(folds.natural, evened=True))
        self.folds, self.present = folds, counts > 0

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

    def trial_of(self, choice: Choice, splits: Splits, known: bool) -> Trial | Measurement:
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

    def _emphasis(self, key: Key) -> float:
        """What a part's rows' weights are multiplied by."""
        tasks, classes = self._numbers
        by_task = 1 if self._task_weights is None else self._task_weights[tasks[key[1]]]
        return by_task * (1 if self.class_weights is None else self.class_weights[classes[key[2]]])

    def _weighted(self, folds: Folds) -> Folds:
        pairs = (self._task_weights, folds.natural.task), (self.class_weights, folds.natural.label)
        factors = [weights[member] for weights, member in pairs if weights is not None]
        return folds.emphasised(np.prod(factors, 0)) if factors else folds

    @functools.cached_property
    def _search(self) -> search.Search:
        options = self._options
        return search.Search(
            self.folds,
            "auto" if options.rule == "kernel" else options.rule,
            None if options.shrinkage is None else float(options.shrinkage),
            strangers=options.unknown_task == "shared",
            all_classes=options.task_classes == "all",
            indicators=self._indicators,
        )
