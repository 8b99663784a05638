"""A classifier's store as the search sees it, with tasks and classes as numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl.stats.kernel import over_features
from jaxcl.stats.sample import Sample
from jaxcl.stats.view import View


class StoreStatistics:
    """The parts' tasks, classes, rows and weights, and views of them."""

    def __init__(self, learned: Any, options: Any) -> None:
        self._learned, self._options, parts = learned, options, learned.store.parts
        self._numbers = tasks, classes = positions(learned.tasks), positions(learned.classes)
        self.tasks, self.classes, self.form = len(tasks), len(classes), learned.store.form
        self.task = np.array([tasks[key[1]] for key in parts])
        self.label = np.array([classes[key[2]] for key in parts])
        self.rows = np.array([part.rows for part in parts.values()])
        self.weight = np.array([part.weight for part in parts.values()])
        self.indicators, self.grouped = len(learned.encoding.indicators), bool(learned.grouped)

    def view(self, by_task: Any = None, by_class: Any = None, *, kernel: bool = False) -> View:
        """Scale the columns under these weights."""
        learned = self._learned
        view = View(learned.store, learned.classes, self._emphasis(by_task, by_class))
        waiting = learned.lifted.waiting if kernel else Sample()
        sample = waiting if waiting.cells else learned.sample.at_most(self._options.keep_rows)
        return view.with_rows(sample, learned.expand, independent=not self.grouped)

    def fourier(self, view: View, by_task: Any, by_class: Any) -> tuple[Any, View]:
        """Return the map of a view's rows, and a view of its features."""
        learned, budget = self._learned, self._options.budget
        lifted = learned.lifted.for_now(learned.store, learned.columns, learned.encoding, budget)
        encoded = over_features(lifted.map, learned.encoding)
        emphasis = self._emphasis(by_task, by_class)
        features = View(lifted.store, learned.classes, emphasis, encoded.blocks == 0)
        return encoded.of_standardised(view.centre, view.scale), features

    def beside(self, view: View) -> View:
        """Return these statistics in the units of another model's view."""
        learned, lifted = self._learned, self._learned.lifted
        sample = lifted.waiting if lifted and lifted.waiting.cells else learned.sample
        return view.folds_of(learned.store, sample, learned.expand)

    def _emphasis(self, by_task: Any, by_class: Any) -> Callable:
        tasks, classes = self._numbers
        return lambda key: (
            (1 if by_task is None else by_task[tasks[key[1]]])
            * (1 if by_class is None else by_class[classes[key[2]]])
        )
