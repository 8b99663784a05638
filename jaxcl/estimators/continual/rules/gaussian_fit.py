"""The discriminant, mixture and transfer rules at given settings, fitted to some folds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxcl._core import matmul
from jaxcl.estimators._padding import bucket, by_chunks, padded
from jaxcl.estimators.continual.judging.stand_ins import exact_size
from jaxcl.estimators.continual.rules.base import Scorer
from jaxcl.estimators.continual.storage.store import FORMS
from jaxcl.estimators.continual.storage.view import Pooling, Training, View, component_slots
from jaxcl.rules import gaussians, transfer

MOST_RANK, LEAST_RANK = 64, 8
MOST_COMPONENTS = 512
MIXTURE_NUMBERS = 2**23  # components * rank * features
MOST_STAND_IN_NUMBERS = 2**26
SMALL_TASK = 20  # rows for each class
TASKS_DIFFER = 1.5  # times the scatter between tasks that sampling alone would give


@dataclass(frozen=True)
class Setting:
    """One member of the family."""

    target: str  # of the shrinkage: each column's "range" or its "variance"
    shrinkage: float
    components: str | None = None  # "class" or "cell"; None for the discriminant
    blend: float = 0.0

    def __str__(self) -> str:
        shrunk = f"shrinkage {self.shrinkage:g} toward each column's {self.target}"
        if self.components is None:
            return f"discriminant, {shrunk}"
        return f"mixture, a Gaussian for each {self.components}, blend {self.blend:g}, {shrunk}"


def mixture_rank(view: View, components: str) -> int:
    """How many directions each component may keep; 0 if a mixture is out of reach."""
    counts = np.bincount(view.cell if components == "cell" else view.label, view.counts)
    count, features = component_slots(int(np.count_nonzero(counts))), view.store.features
    too_large = count > MOST_COMPONENTS or exact_size(view) > MOST_STAND_IN_NUMBERS
    if FORMS[view.store.form] < 2 or too_large:
        return 0
    affordable = bucket(MIXTURE_NUMBERS // (count * features) + 1) // 2
    rank = min(MOST_RANK, affordable, bucket(int(counts.max()), 32))
    return min(rank, features) if rank >= min(LEAST_RANK, features) else 0


class GaussianFit:
    """Some folds' statistics, with the decompositions that settings share."""

    def __init__(self, training: Training, axes: dict[str, gaussians.Axes] | None = None) -> None:
        """`axes` holds, by target, those already found for these folds, and gains new ones."""
        self.training, self.view = training, training.view
        self._axes = {} if axes is None else axes
        self._rotated = functools.lru_cache(1)(self._rotate_components)

    def axes(self, target: str) -> gaussians.Axes:
        """Those of the pooled covariance within classes."""
        if target not in self._axes:
            self._axes[target] = self._decompose(target, self.training.by_class)
        return self._axes[target]

    def rotate(self, X: np.ndarray, target: str) -> np.ndarray:
        """Rows in the axes' coordinates."""
        return by_chunks(lambda X: matmul(X, self.axes(target).basis), X)

    def linear(self, *settings: Setting) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Discriminants with one target, all in one matrix product."""
        classes, table = self.training.by_class, self.training.class_table
        shrinkages = np.array([setting.shrinkage for setting in settings], np.float32)
        rule = gaussians.discriminants(
            self.axes(settings[0].target), table(classes.means), table(classes.counts), shrinkages
        )

        def scores(X: np.ndarray) -> list[np.ndarray]:
            together = by_chunks(lambda X: gaussians.linear_scores(X, *rule), X)
            return np.split(together, len(settings), 1)

        return scores

    def quadratic(self, setting: Setting) -> Callable[..., np.ndarray]:
        """The mixture's scores (blends, rows, classes), for rows in the axes' coordinates."""
        stretch = self.axes(setting.target).stretch(setting.shrinkage)
        mixture = gaussians.mixture(self._rotated(setting.target, setting.components), stretch)
        slots, whitener, count = self.view.slots, np.asarray(stretch), len(mixture.variances)

        def scores(
            X: np.ndarray, blends: tuple[float, ...], allowed: np.ndarray | None = None
        ) -> np.ndarray:
            allowed = np.ones(count, bool) if allowed is None else padded(allowed, count)
            options = mixture, np.array(blends, np.float32), allowed, slots
            return by_chunks(lambda X: gaussians.mixture_scores(X * whitener, *options), X, axis=1)

        return scores

    def shared(self, setting: Setting) -> Scorer:
        """The rule for all tasks. Told the task, a mixture of cells keeps to that task's cells."""
        if setting.components is None:
            linear = self.linear(setting)
            return lambda X, _: linear(X)[0]
        quadratic = self.quadratic(setting)
        tasks, classes = divmod(self._pooling(setting.components).codes, len(self.view.classes))

        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            allowed = None
            if task is not None and setting.components == "cell":
                allowed = (tasks == task) | ~np.isin(classes, classes[tasks == task])
            return quadratic(self.rotate(X, setting.target), (setting.blend,), allowed)[0]

        return scores

    @functools.cached_property
    def between_tasks(self) -> np.ndarray | None:
        """The covariance of tasks' offsets from the class means, unless it is all noise."""
        training = self.training
        cells, classes = len(training.by_cell.codes), len(training.by_class.codes)
        if cells == classes:
            return None
        within_cells = training.within(training.by_cell)
        observed = training.within(training.by_class) - within_cells
        noise = within_cells * np.float32((cells - classes) / max(training.rows - cells, 1))
        weights = 1 / np.maximum(training.variances(), 1e-30)
        if weights @ observed.diagonal() <= TASKS_DIFFER * (weights @ noise.diagonal()):
            return None
        return (observed - noise) * np.float32(cells / (cells - classes) / training.rows)

    def transferred(self, setting: Setting) -> Scorer:
        """The transfer rule, which needs the task."""
        training, between = self.training, self.between_tasks
        if between is None:
            between = np.zeros((self.view.store.features,) * 2, np.float32)
        cells, class_means = training.by_cell, training.class_table(training.by_class.means)
        within = self._decompose(setting.target, cells)
        fitted = transfer.fit(within, setting.shrinkage, between, class_means)
        overall = training.class_table(training.by_class.counts)
        tasks, classes = divmod(cells.codes, len(self.view.classes))

        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            means, counts, own = class_means.copy(), np.zeros_like(overall), tasks == task
            means[classes[own]], counts[classes[own]] = cells.means[own], cells.counts[own]
            # The task's own class frequencies count for more as its rows do.
            with np.errstate(divide="ignore"):
                priors = np.log(counts + SMALL_TASK * (overall > 0).sum() * overall / overall.sum())
            return by_chunks(lambda X: transfer.scores(X, fitted, means, counts), X) + priors

        return scores

    def _pooling(self, components: str) -> Pooling:
        return self.training.by_cell if components == "cell" else self.training.by_class

    def _decompose(self, target: str, pooling: Pooling) -> gaussians.Axes:
        scale = self.training.variances() if target == "variance" else np.ones_like(self.view.scale)
        return gaussians.principal_axes(self.training.covariance(pooling), scale)

    def _rotate_components(self, target: str, components: str) -> gaussians.Components:
        rank = mixture_rank(self.view, components)
        own = self.training.components(self._pooling(components), rank)
        return gaussians.transform(own, self.axes(target).basis)
