"""Statistics kept in folds, and the ways to split them into what is learned and what is judged."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxcl.stats.moments import Moments

FEWEST_ROWS = 10  # With fewer, nothing is chosen, calibrated or forecast.
ENOUGH_ROWS = 4000  # Holding out more would hardly change a choice or a forecast.
ENOUGH_FREEDOM = 100  # for the variance between parts, where that is wanted
MOST_FEATURES_KEPT = 2048  # Past this, a fold's covariance is found again, to save memory.


@dataclass(frozen=True)
class Kept:
    """Real rows, in the moments' units: a fair sample of each cell's."""

    X: np.ndarray
    part: np.ndarray
    weight: np.ndarray  # of all the rows that each stands for
    own_weight: np.ndarray  # with which it was learned
    number: np.ndarray  # by which `without` knows it
    # The moments without some of them, and the parts that are left; if they can be taken out.
    without: Callable[[np.ndarray], tuple[Moments, np.ndarray]] | None

    @property
    def count(self) -> int:
        """How many there are."""
        return len(self.part)

    def take(self, rows: np.ndarray) -> "Kept":
        """Some of them."""
        arrays = self.X, self.part, self.weight, self.own_weight, self.number
        X, part, weight, own_weight, number = (each[rows] for each in arrays)
        return Kept(X, part, weight, own_weight, number, self.without)


@dataclass(frozen=True)
class Folds:
    """One entry for each part: the rows of one cell that fell in one fold."""

    natural: Moments  # with the weights that the rows came with
    fold: np.ndarray
    rows: np.ndarray
    form: str  # of the storage
    emphasis: np.ndarray | None = None  # what each part's weights are multiplied by
    few: bool = False  # whether there are only `few_rows`
    kept: Kept | None = None

    @functools.cached_property
    def modelled(self) -> "Folds":
        """The same statistics, to be judged by surrogates."""
        return self if self.kept is None else replace(self, kept=None)

    def kept_rows(self, most: int) -> Kept:
        """At most so many of the kept rows that have any weight, as weighted."""
        assert self.kept is not None
        emphasis = 1 if self.emphasis is None else self.emphasis[self.kept.part]
        kept = replace(self.kept, weight=self.kept.weight * emphasis)
        rows = np.flatnonzero(kept.weight > 0)
        return kept.take(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)])

    def emphasised(self, emphasis: np.ndarray | None) -> "Folds":
        """The same rows with other task and class weights."""
        return replace(self, emphasis=emphasis)

    @functools.cached_property
    def whole(self) -> Moments:
        """All folds, as weighted."""
        return self.natural if self.emphasis is None else self.natural.weighted(self.emphasis)

    @functools.cached_property
    def parts(self) -> np.ndarray:
        """The parts that have any weight."""
        return np.flatnonzero(self.whole.weights > 0)

    def without(self, fold: int) -> Moments:
        """All folds but one."""
        moments = self._kept.get(fold) or self.whole.weighted(self.fold != fold)
        if self.natural.features <= MOST_FEATURES_KEPT:
            self._kept[fold] = moments
        return moments

    @functools.cached_property
    def _kept(self) -> dict[int, Moments]:
        return {}

    def effective_rows(self, parts: np.ndarray) -> float:
        """How many equal rows would say as much as some parts' weighted ones."""
        weights, counts = self.whole.weights[parts].astype(float), self.whole.counts[parts]
        return float(weights.sum() ** 2 / (weights**2 / counts).sum())

    def task_rows(self, task: int) -> np.ndarray:
        """One task's rows of each class."""
        own = self.natural.task == task
        return np.bincount(self.natural.label[own], self.rows[own], self.natural.classes)

    def held_out(self, *, exact: bool, every: bool) -> list[int]:
        """The folds to hold out in turn: `every` one that can be, or just enough to judge by."""
        sizes = np.bincount(self.fold[self.parts], self.rows[self.parts])
        usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()) & (sizes.sum() >= FEWEST_ROWS))
        needed = int(np.searchsorted(sizes[usable].cumsum(), ENOUGH_ROWS)) + 1
        if exact:
            cells = len(np.unique(self.natural.cell[self.parts]))
            needed = max(needed, 1 + -(-ENOUGH_FREEDOM // cells))
        return usable[: None if every else needed].tolist()


@dataclass(frozen=True)
class Splits:
    """Rules learn from `trained`, and are scored on `judged`.

    Those are the same rows, perhaps weighted differently, and take turns by fold; unless they are
    `apart`, and then all of one is learned and all of the other judged.
    """

    trained: Folds
    judged: Folds
    told: np.ndarray | None = None  # each judged task's number among the trained, or -1
    apart: bool = False
    thorough: bool = False  # whether to judge every fold and task, however many there are

    def turns(self, *, exact: bool = False) -> list[tuple[int | None, np.ndarray]]:
        """For each turn, the fold that is not learned, and the parts that are judged."""
        parts = self.judged.parts
        if self.apart:
            return [(None, parts)]
        folds = self.judged.held_out(
            exact=exact, every=self.thorough or self.judged.kept is not None
        )
        return [(fold, parts[self.judged.fold[parts] == fold]) for fold in folds]

    def learned(self, fold: int | None) -> Moments:
        """What rules are fitted to in a turn."""
        return self.trained.whole if fold is None else self.trained.without(fold)

    def by_task(self, part: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each trained task's number, with the positions of its own among these judged parts."""
        task = self.judged.natural.task[part]
        for each in np.unique(task).tolist():
            yield each if self.told is None else int(self.told[each]), np.flatnonzero(task == each)
