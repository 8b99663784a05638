"""What the search for a rule may ask of a model's statistics."""

from dataclasses import replace

import numpy as np

from jaxcl.features import FourierMap
from jaxcl.stats import wild
from jaxcl.stats.kernel import with_indicators
from jaxcl.stats.store import Budget, label_of, task_of
from jaxcl.stats.summary import Summary
from jaxcl.stats.view import View

Weights = np.ndarray | None  # one for each task, or for each class


class Statistics:
    """A summary, to be read under some options. Its tasks and classes are numbers.

    Attributes:
        tasks: The number of tasks.
        classes: The number of classes, including any that have no rows.
        task: Each part's task. Like the next three, it covers wild parts too.
        label: Each part's class.
        rows: Each part's number of rows.
        weight: Each part's weight.
        form: The form of the store.
        indicators: How many of the last features are indicators.
        grouped: Whether any rows came in groups, and so depend on each other.
    """

    def __init__(
        self, summary: Summary, classes: int, grouped: bool, keep_rows: int, budget: Budget
    ) -> None:
        self._summary, self._keep_rows, self._budget = summary, keep_rows, budget
        store, self.indicators = summary.store, len(summary.encoding.indicators)
        self.tasks, self.classes, self.grouped = len(store.limits), classes, grouped
        self.task, self.label = task_of(store.keys), label_of(store.keys)
        self.rows, self.weight, self.form = store.rows, store.weights, store.form

    def view(
        self, by_task: Weights = None, by_class: Weights = None, *, kernel: bool = False
    ) -> View:
        """Return the view under these weights. The `kernel` rule is judged on any waiting rows."""
        summary = self._summary.keeping(self._keep_rows)
        view = View.of(summary.store, self.classes, by_task, by_class)
        sample = summary.real_rows if kernel else summary.kept
        removable = view.store is summary.store and not self.grouped
        return view.with_rows(sample, summary.expand, removable=removable)

    def fourier(self, view: View, by_task: Weights, by_class: Weights) -> tuple[FourierMap, View]:
        """Return the Fourier map of a view's standardised rows, and a view of its features."""
        kernel, encoding = self._summary.kernel, self._summary.encoding
        assert kernel is not None
        feature_map = kernel.map_for(self._summary.store, encoding, for_now=True)
        store = kernel.fixed(feature_map, encoding, self._budget).store
        extended = with_indicators(feature_map, encoding)
        features = View.of(store, self.classes, by_task, by_class, scaled=extended.blocks == 0)
        return extended.of_standardised(view.centre, view.scale), features

    def beside(self, view: View) -> View:
        """Return these statistics and their real rows, in the units of another model's view."""
        view = replace(view, store=wild.without_wild_folds(self._summary.store)[0], few=False)
        return view.with_rows(self._summary.real_rows, self._summary.expand, removable=False)
