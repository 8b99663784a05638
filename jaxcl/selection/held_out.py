"""The turns of a cross-validation: what is learned in each, and the rows that it is judged on.

Statistics are kept in *parts*. A part is the rows of one cell that fell in one fold.

A rule is judged on real rows if any were kept. Otherwise it is judged on *surrogates*: made-up
Gaussian rows with the fold's means and covariances, on which a linear score has the same mean and
variance as on the real rows. *Exact* surrogates match those moments as a sample, and not only on
average, so each part's mean quadratic score is the real one too.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy
from numpy.random import Generator

from jaxcl._core.arrays import add_diagonal
from jaxcl._core.codes import rows_by_code
from jaxcl._core.containers import container, static
from jaxcl._core.padding import thinned
from jaxcl.stats.moments import Moments, Ragged
from jaxcl.stats.scatter import MOST_FACTOR_ROWS, principal_rows
from jaxcl.stats.view import KeptRows, View

# How many surrogates to draw in all. A few real rows are noisier than even the fewer draws.
DRAWS, FEW_DRAWS, FEW_ROWS = 4000, 1000, 200
MOST_KEPT_ROWS = 16_000
MOST_SCORES = 2**22  # of one candidate: rows * classes
# A rule is hardly worse for losing this share of its rows, so fine turns aim at it.
SHARE_LEFT_OUT, MOST_TURNS = 0.05, 10
MOST_EXACT_NUMBERS = 2**26  # in exact surrogates: rows * features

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

    @functools.cached_property
    def whole(self) -> Moments:
        """The weighted moments of all folds."""
        return self.natural if self.emphasis is None else self.natural.weighted(self.emphasis)

    @functools.cached_property
    def parts(self) -> np.ndarray:
        """The numbers of the parts that have any weight."""
        return np.flatnonzero(self.whole.weights > 0)

    @functools.cached_property
    def without(self) -> Callable[[int], Moments]:
        """A function from a fold to the weighted moments of all other folds.

        Moments remember their covariances, so keeping them saves each later trial that work.
        """
        whole, folds = self.whole, self.fold
        keep = functools.lru_cache(None if whole.features <= MOST_FEATURES_CACHED else 0)
        return keep(lambda fold: whole.weighted(folds != fold))

    def effective_rows(self, parts: np.ndarray) -> float:
        """Return how many equal rows would say as much as these parts' weighted rows."""
        weights, counts = self.whole.weights[parts].astype(float), self.whole.counts[parts]
        return float(weights.sum() ** 2 / (weights**2 / counts).sum())


@container
class Splits:
    """Rules learn from `trained`, and are scored on `judged`.

    Usually those are the same rows, perhaps weighted differently, and the folds take turns at being
    held out. If they are `apart`, all of one is learned and all of the other is judged.
    """

    trained: Folds
    judged: Folds
    known: bool = static(default=False)  # whether a rule is told each row's task
    all_classes: bool = static(default=False)  # whether a known task may get classes not its own
    told: np.ndarray | None = None  # each judged task's number among the trained tasks, or -1
    apart: bool = static(default=False)
    thorough: bool = static(default=False)  # whether to judge every fold and task, however many
    rows: "HeldOut | None" = None  # the only rows to judge by, if they have been made already

    def by_task(self, part: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Group judged rows by their part's task.

        Yields:
            The task's number as a rule is told it, the rows, and the classes that they may get.
        """
        moments = self.trained.natural
        for task, rows in rows_by_code(self.judged.natural.task[part]):
            told = task if self.told is None else int(self.told[task])
            own = np.bincount(moments.label[moments.task == told], minlength=moments.classes) > 0
            yield told, rows, own | (told < 0 or self.all_classes)

    def held_out_parts(self, exact: bool = False) -> dict[int | None, np.ndarray]:
        """Map each fold to hold out to its parts. If the splits are apart, the one key is None.

        Just enough folds are held out. Trials on `exact` surrogates also compare parts with each
        other, so they may need more.
        """
        judged, parts = self.judged, self.judged.parts
        if self.apart:
            return {None: parts}
        sizes = np.bincount(judged.fold[parts], judged.rows[parts])
        usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()) & (sizes.sum() >= FEWEST_ROWS))
        needed = int(np.searchsorted(sizes[usable].cumsum(), ENOUGH_ROWS)) + 1
        if exact:
            cells = len(np.unique(judged.natural.cell[parts]))
            needed = max(needed, 1 + int(np.ceil(ENOUGH_FREEDOM / cells)))
        folds = usable if self.thorough or judged.kept is not None else usable[:needed]
        return {fold: parts[judged.fold[parts] == fold] for fold in folds.tolist()}


@container
class HeldOut:
    """Rows to judge a rule by, in the moments' units: surrogates, or real rows that were kept."""

    X: np.ndarray
    part: np.ndarray  # the part that each row stands for
    weight: np.ndarray  # of the real rows that each stands for

    def take(self, rows: np.ndarray) -> "HeldOut":
        """Return some of the rows."""
        return HeldOut(self.X[rows], self.part[rows], self.weight[rows])


def turns(splits: Splits, *, exact: bool = False) -> Iterator[tuple[Moments, HeldOut]]:
    """Hold out folds in turn, and yield what is learned with the rows to judge it by.

    Those are the fold's share of the splits' own `rows` or of the kept rows. With neither they are
    surrogates, which are `exact` if asked and possible.
    """
    trained, judged, held_out = splits.trained, splits.judged, splits.held_out_parts(exact)
    most = _affordable(judged, MOST_KEPT_ROWS)
    ready = splits.rows or (judged.kept and kept_rows(judged, most)[0])
    draws = _affordable(judged, DRAWS if judged.rows[judged.parts].sum() > FEW_ROWS else FEW_DRAWS)
    weight = sum(float(judged.whole.weights[parts].sum(dtype=float)) for parts in held_out.values())
    make = _matched if exact and can_be_exact(judged) else _sampled
    for fold, parts in held_out.items():
        if ready:
            rows = ready.take(np.isin(ready.part, parts))
        else:
            rows = make(judged, parts, draws / weight, np.random.default_rng(fold or 0))
        if len(rows.X):
            yield trained.whole if fold is None else trained.without(fold), rows


def fine_turns(splits: Splits) -> Iterator[tuple[Moments, HeldOut]]:
    """Hold out a few kept rows in turn, so that each rule is nearly the final one.

    Where single rows cannot be taken out of the statistics, hold out whole folds.
    """
    judged, trained, kept = splits.judged, splits.trained, splits.judged.kept
    if splits.apart or splits.rows or not (kept and kept.without and splits.held_out_parts()):
        yield from turns(splits)
        return
    rows, index = kept_rows(judged, _affordable(judged, MOST_KEPT_ROWS))
    share = kept.own_weight[index].sum() / judged.natural.weights.sum()
    most = MOST_TURNS if len(index) >= DRAWS else 2 * MOST_TURNS
    count = min(max(int(np.ceil(share / SHARE_LEFT_OUT)), 2), most, len(index))
    for turn in range(count):
        own = np.arange(turn, len(index), count)
        moments, parts = kept.without(kept.number[index[own]])
        moments = moments if trained.emphasis is None else moments.weighted(trained.emphasis[parts])
        yield replace(moments, evened=trained.natural.evened), rows.take(own)


def kept_rows(folds: Folds, most: int) -> tuple[HeldOut, np.ndarray]:
    """Pick at most so many kept rows that have weight. Return them, and their places in `kept`."""
    kept = folds.kept
    assert kept is not None
    weight = kept.weight * (1 if folds.emphasis is None else folds.emphasis[kept.part])
    index = np.flatnonzero(weight > 0)
    index = thinned(index, most)
    return HeldOut(kept.X, kept.part, weight).take(index), index


def _affordable(folds: Folds, rows: int) -> int:
    return max(min(rows, MOST_SCORES // folds.natural.classes), FEW_DRAWS)


def can_be_exact(folds: Folds) -> bool:
    """Tell whether each part has its own covariance, and exact surrogates would fit in memory."""
    features = folds.natural.features
    numbers = int(np.minimum(folds.rows[folds.parts], features + 1).sum()) * features
    return folds.natural.own_scatters and numbers <= MOST_EXACT_NUMBERS


def evenly(weights: np.ndarray, count: int) -> np.ndarray:
    """Pick `count` positions, each in proportion to its weight, with no randomness."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) * weights.sum() / count)


def _sampled(folds: Folds, parts: np.ndarray, per_weight: float, random: Generator) -> HeldOut:
    """Draw `per_weight` rows for each unit of these parts' weight, in mirrored pairs."""
    moments, weights = folds.natural, folds.whole.weights[parts].astype(float)
    draws = int(np.ceil(per_weight * weights.sum() / 2))
    chosen = parts[evenly(weights, draws)]
    ranks, spare = (np.bincount(moments.group, each) for each in (folds.rows - 1, moments.spare))

    offsets, group = np.zeros((draws, moments.features), np.float32), moments.group[chosen]
    for number in np.unique(group[spare[group] > 0]):
        rows = np.flatnonzero(group == number)
        root, spreads = _root(moments, number, int(ranks[number]))
        deviations = random.standard_normal((len(rows), len(root)), np.float32) @ root
        share = (1 - 1 / moments.counts[chosen[rows], None]) / spare[number]
        offsets[rows] = np.sqrt(share) * _with_noise(deviations, spreads, random)
    X = np.vstack([moments.means[chosen] + offsets, moments.means[chosen] - offsets])
    return HeldOut(X, np.tile(chosen, 2), np.full(2 * draws, weights.sum() / draws / 2))


def _matched(folds: Folds, parts: np.ndarray, per_weight: float, random: Generator) -> HeldOut:
    """Make, for each part, randomly rotated samples that have exactly its mean and covariance."""
    moments, weights, samples = folds.natural, folds.whole.weights[parts].astype(float), []
    for part, wanted in zip(parts, per_weight * weights, strict=True):
        rows = int(folds.rows[part])
        root, spreads = _root(moments, moments.group[part], rows - 1)
        size = min(rows, max(len(root) + 1, int(wanted)))
        repeats = max(1, round(wanted / size)) if rows > 1 else 1
        noise = random.standard_normal((repeats, size, len(root)), np.float32)
        rotation, triangle = np.linalg.qr(noise - noise.mean(1, keepdims=True))
        rotation *= np.sign(triangle.diagonal(axis1=1, axis2=2))[:, None]
        deviations = size**0.5 * rotation.reshape(repeats * size, len(root)) @ root
        deviations = _with_noise(deviations, spreads, random)
        samples.append(moments.means[part] + deviations / np.sqrt(moments.weights[part]))
    sizes = list(map(len, samples))
    return HeldOut(np.vstack(samples), parts.repeat(sizes), (weights / sizes).repeat(sizes))


def _root(moments: Moments, group: int, rank: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a group's scatter as `root' root` plus, if it has one, the diagonal `spreads ** 2`.

    The root is one that does not depend on the order in which the rows came.
    """
    assert isinstance(moments.scatters, Ragged)
    scatter, gain = moments.scatters.scatters[group], moments.scatters.gain
    spreads = None if scatter.diagonal is None else np.sqrt(scatter.diagonal) * gain
    if scatter.full is None:
        root = scatter.factor * gain
        root = principal_rows(root, rank) @ root
    else:
        matrix = scatter.full * gain[:, None] * gain
        if rank >= len(gain) > MOST_FACTOR_ROWS:  # Cholesky is ten times as fast as eigenvectors.
            jitter = 1e-5 * (matrix.diagonal() + matrix.trace() / len(gain)) + 1e-30
            matrix = add_diagonal(matrix, jitter).astype(float)
            return scipy.linalg.cholesky(matrix, check_finite=False).astype(np.float32), spreads
        values, vectors = np.linalg.eigh(matrix)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T[::-1][:rank]
    # An eigenvector's sign is arbitrary, so a fixed irregular direction decides it.
    signs = np.sign(root @ np.cos(np.arange(len(gain), dtype=np.float32) ** 2))
    return root * signs[:, None], spreads


def _with_noise(rows: np.ndarray, spreads: np.ndarray | None, random: Generator) -> np.ndarray:
    noise = 0 if spreads is None else random.standard_normal(rows.shape, np.float32) * spreads
    return rows + noise
