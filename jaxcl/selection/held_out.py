"""The turns of a cross-validation: what is learned in each, and the rows that it is judged on.

Those are real rows if any were kept. Otherwise they are *surrogates*: made-up Gaussian rows with
the fold's means and covariances, on which a linear score has the same mean and variance as on the
real rows. *Exact* surrogates match those moments as a sample, and not only on average, so each
part's mean quadratic score is the real one too.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy
from numpy.random import Generator

from jaxcl._core.containers import container
from jaxcl.selection.folds import Folds, Splits
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.scatter import MOST_FACTOR_ROWS, Scatter, principal_rows

# How many surrogates to draw in all. A few real rows are noisier than even the fewer draws.
DRAWS, FEW_DRAWS, FEW_ROWS = 4000, 1000, 200
MOST_KEPT_ROWS = 16_000
MOST_SCORES = 2**22  # of one candidate: rows * classes
MOST_TASKS_JUDGED = 32
# A rule is hardly worse for losing this share of its rows, so fine turns aim at it.
SHARE_LEFT_OUT, MOST_TURNS = 0.05, 10

MOST_EXACT_NUMBERS = 2**26  # rows * features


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
    """Hold out folds in turn, and judge on their kept rows, or else on surrogates.

    Surrogates are `exact` if that is asked for and possible.
    """
    judged, every = splits.judged, splits.turns(exact=exact)
    if judged.kept is not None:
        kept, _ = kept_rows(judged, _affordable(judged, MOST_KEPT_ROWS))
        for fold, parts in every:
            if (own := np.isin(kept.part, parts)).any():
                yield splits.learned(fold), kept.take(own)
        return
    draws = _affordable(judged, DRAWS if judged.rows[judged.parts].sum() > FEW_ROWS else FEW_DRAWS)
    weight = sum(float(judged.whole.weights[parts].sum(dtype=float)) for _, parts in every)
    make = _matched if exact and can_be_exact(judged) else _sampled
    for fold, parts in every:
        random = np.random.default_rng(fold or 0)
        yield splits.learned(fold), make(judged, parts, draws / weight, random)


def fine_turns(splits: Splits) -> Iterator[tuple[Moments, HeldOut]]:
    """Hold out a few kept rows in turn, so that each rule is nearly the final one.

    Where single rows cannot be taken out of the statistics, hold out whole folds.
    """
    judged, trained, kept = splits.judged, splits.trained, splits.judged.kept
    if splits.apart or kept is None or kept.without is None or not splits.turns():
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
    index = index[np.linspace(0, len(index) - 1, min(most, len(index))).astype(int)]
    return HeldOut(kept.X, kept.part, weight).take(index), index


def of_some_tasks(rows: HeldOut, splits: Splits) -> HeldOut:
    """Keep the rows of a few evenly spaced tasks, since each known task is scored separately."""
    task = splits.judged.natural.task[rows.part]
    tasks = np.unique(task)
    step = 1 if splits.thorough else -(-len(tasks) // MOST_TASKS_JUDGED)
    return rows.take(np.isin(task, tasks[::step]))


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
    weight = np.repeat(weights / sizes, sizes)
    return HeldOut(np.concatenate(samples), np.repeat(parts, sizes), weight)


def _root(moments: Moments, group: int, rank: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a group's scatter as `root' root` plus, if it has one, the diagonal `spreads ** 2`."""
    assert isinstance(moments.scatters, Ragged)
    scatter, gain = moments.scatters.scatters[group], moments.scatters.gain
    spreads = None if scatter.diagonal is None else np.sqrt(scatter.diagonal) * gain
    return _canonical_root(scatter, gain, rank), spreads


def _canonical_root(scatter: Scatter, gain: np.ndarray, rank: int) -> np.ndarray:
    """Factorise the scatter in a way that does not depend on the order in which rows came."""
    features = len(gain)
    if scatter.full is None:
        root = scatter.factor * gain
        root = principal_rows(root, rank) @ root
    else:
        matrix = scatter.full * gain[:, None] * gain
        if rank >= features > MOST_FACTOR_ROWS:  # Cholesky is ten times as fast as eigenvectors.
            jitter = 1e-5 * (matrix.diagonal() + matrix.trace() / features) + 1e-30
            matrix[np.diag_indices(features)] += jitter
            root = scipy.linalg.cholesky(matrix.astype(float), check_finite=False)
            return root.astype(np.float32)
        values, vectors = np.linalg.eigh(matrix)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T[::-1][:rank]
    # An eigenvector's sign is arbitrary, so a fixed irregular direction decides it.
    return root * np.sign(root @ np.cos(np.arange(features, dtype=np.float32) ** 2))[:, None]


def _with_noise(rows: np.ndarray, spreads: np.ndarray | None, random: Generator) -> np.ndarray:
    if spreads is None:
        return rows
    return rows + random.standard_normal(rows.shape, np.float32) * spreads
