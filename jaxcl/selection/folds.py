"""Weighted statistics in folds, and how they split into what is learned and what is judged.

A *part* is the rows of one cell that fell in one fold.
"""

import functools
from dataclasses import replace

import numpy as np

from jaxcl._core.codes import rows_by_code
from jaxcl._core.containers import container, static
from jaxcl.stats.moments import Moments
from jaxcl.stats.view import KeptRows, View

FEWEST_ROWS = 10  # With fewer, nothing is chosen, calibrated or forecast.
ENOUGH_ROWS = 4000  # Holding out more would hardly change a choice or a forecast.
ENOUGH_FREEDOM = 100  # degrees of freedom, to estimate the variance between parts
MOST_FEATURES_CACHED = 2048  # Past this, a fold's covariance is worked out again, to save memory.


@container
class Folds:
    """A view's parts under some task and class weights. The arrays have an entry for each part."""

    natural: Moments  # with only the weights that the rows came with
    fold: np.ndarray
    rows: np.ndarray
    form: str = static()  # of the stored covariances
    few: bool = static()  # whether the classes have only a few rows each
    kept: KeptRows | None = None
    emphasis: np.ndarray | None = None  # the task's weight times the class's

    @staticmethod
    def of(view: View) -> "Folds":
        """Take a view's folds, with no task or class weights."""
        return Folds(view.moments, view.fold, view.store.rows, view.store.form, view.few, view.kept)

    def emphasised(self, emphasis: np.ndarray | None) -> "Folds":
        """Return the same rows with other task and class weights."""
        return replace(self, emphasis=emphasis)

    @functools.cached_property
    def whole(self) -> Moments:
        """The weighted moments of all folds."""
        return self.natural if self.emphasis is None else self.natural.weighted(self.emphasis)

    @functools.cached_property
    def parts(self) -> np.ndarray:
        """The numbers of the parts that have any weight."""
        return np.flatnonzero(self.whole.weights > 0)

    def without(self, fold: int) -> Moments:
        """Return the weighted moments of all folds but one."""
        if self.natural.features <= MOST_FEATURES_CACHED:
            return self._without_each[fold]
        return self.whole.weighted(self.fold != fold)

    @functools.cached_property
    def _without_each(self) -> list[Moments]:
        """Moments remember their covariances, so keeping them saves each later trial that work."""
        return [self.whole.weighted(self.fold != fold) for fold in range(self.fold.max() + 1)]

    def effective_rows(self, parts: np.ndarray) -> float:
        """Return how many equal rows would say as much as these parts' weighted rows."""
        weights, counts = self.whole.weights[parts].astype(float), self.whole.counts[parts]
        return float(weights.sum() ** 2 / (weights**2 / counts).sum())

    def to_hold_out(self, *, exact: bool, every: bool) -> list[int]:
        """List the folds to hold out in turn: `every` one that can be, or just enough of them.

        Trials on `exact` surrogates also compare parts with each other, so they may need more.
        """
        sizes = np.bincount(self.fold[self.parts], self.rows[self.parts])
        usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()) & (sizes.sum() >= FEWEST_ROWS))
        needed = int(np.searchsorted(sizes[usable].cumsum(), ENOUGH_ROWS)) + 1
        if exact:
            cells = len(np.unique(self.natural.cell[self.parts]))
            needed = max(needed, 1 + -(-ENOUGH_FREEDOM // cells))
        return usable[: None if every else needed].tolist()


@container
class Splits:
    """Rules learn from `trained`, and are scored on `judged`.

    Usually those are the same rows, perhaps weighted differently, and the folds take turns at being
    held out. If they are `apart`, all of one is learned and all of the other is judged.
    """

    trained: Folds
    judged: Folds
    told: np.ndarray | None = None  # each judged task's number among the trained tasks, or -1
    apart: bool = static(default=False)
    thorough: bool = static(default=False)  # whether to judge every fold and task, however many

    def turns(self, *, exact: bool = False) -> list[tuple[int | None, np.ndarray]]:
        """List, for each turn, the fold that is not learned and the parts that are judged."""
        judged, parts = self.judged, self.judged.parts
        if self.apart:
            return [(None, parts)]
        folds = judged.to_hold_out(exact=exact, every=self.thorough or judged.kept is not None)
        return [(fold, parts[judged.fold[parts] == fold]) for fold in folds]

    def learned(self, fold: int | None) -> Moments:
        """Return the moments that rules are fitted to in the turn that holds out this fold."""
        return self.trained.whole if fold is None else self.trained.without(fold)

    def by_task(self, part: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Group judged rows by their part's task, and give each group the number a rule is told."""
        groups, told = rows_by_code(self.judged.natural.task[part]), self.told
        return [(task if told is None else int(told[task]), rows) for task, rows in groups]
