"""Cross-validation on kept rows or, with none, on surrogates made from a fold's statistics.

Surrogates have the fold's mean and covariance, so a linear score has on them the mean and variance
that it has on the real rows. *Exact* ones match the moments as a sample, not only in expectation,
so each part's mean quadratic score is the real one too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy

from jaxcl.selection.folds import Folds, Splits
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.scatter import MOST_FACTOR_ROWS, Scatter, principal_rows

DRAWS, FEW_DRAWS, FEW_ROWS = 4000, 1000, 200  # Few rows are noisier than few draws.
MOST_EXACT_NUMBERS = 2**26
MOST_SCORES = 2**22  # of one candidate: surrogates * classes
MOST_TASKS_JUDGED = 32
MOST_KEPT = 16_000
LEFT_OUT, MOST_TURNS = 0.05, 10  # A rule is hardly worse for losing this share of its rows.


@dataclass(frozen=True)
class Surrogates:
    """Made-up rows, or kept ones, in the moments' units."""

    X: np.ndarray
    part: np.ndarray  # the part that each stands in for
    weight: np.ndarray  # of the real rows that each stands for

    def of_some_tasks(self, splits: Splits) -> "Surrogates":
        """Those of evenly spaced tasks, for when each task needs a classifier of its own."""
        if splits.thorough:
            return self
        task = splits.judged.natural.task[self.part]
        tasks = np.unique(task)
        kept = np.isin(task, tasks[:: -(-len(tasks) // MOST_TASKS_JUDGED)])
        return Surrogates(self.X[kept], self.part[kept], self.weight[kept])


def can_be_exact(folds: Folds) -> bool:
    """Exact surrogates need each part's own covariance, and up to a row for each feature."""
    features = folds.natural.features
    numbers = int(np.minimum(folds.rows[folds.parts], features + 1).sum()) * features
    return folds.natural.own_scatters and numbers <= MOST_EXACT_NUMBERS


def turns(splits: Splits, *, exact: bool = False) -> Iterator[tuple[Moments, Surrogates]]:
    """For each of the splits' turns, what is learned and the rows to judge it by."""
    judged, every = splits.judged, splits.turns(exact=exact)
    if judged.kept is not None:
        kept = judged.kept_rows(_affordable(judged, MOST_KEPT))
        for fold, parts in every:
            if (own := kept.take(np.isin(kept.part, parts))).count:
                yield splits.learned(fold), Surrogates(own.X, own.part, own.weight)
        return
    draws = DRAWS if judged.rows[judged.parts].sum() > FEW_ROWS else FEW_DRAWS
    draws = _affordable(judged, draws)
    weight = sum(float(judged.whole.weights[parts].sum(dtype=float)) for _, parts in every)
    make = _matched if exact and can_be_exact(judged) else _sampled
    for fold, parts in every:
        random = np.random.default_rng(fold or 0)
        yield splits.learned(fold), make(judged, parts, draws / weight, random)


def fine_turns(splits: Splits) -> Iterator[tuple[Moments, Surrogates]]:
    """As `turns`, but where it can, it leaves out only some kept rows and not their whole fold."""
    judged, trained = splits.judged, splits.trained
    if splits.apart or judged.kept is None or judged.kept.without is None or not splits.turns():
        yield from turns(splits)
        return
    kept = judged.kept_rows(_affordable(judged, MOST_KEPT))
    share = kept.own_weight.sum() / judged.natural.weights.sum()
    count = int(np.ceil(share / LEFT_OUT))
    count = min(max(count, 2), MOST_TURNS * (1 + (kept.count < 4 * FEW_DRAWS)), kept.count)
    for turn in range(count):
        own = kept.take(np.arange(turn, kept.count, count))
        moments, parts = judged.kept.without(own.number)
        moments = moments if trained.emphasis is None else moments.weighted(trained.emphasis[parts])
        moments = replace(moments, evened=trained.natural.evened)
        yield moments, Surrogates(own.X, own.part, own.weight)


def _affordable(folds: Folds, rows: int) -> int:
    return max(min(rows, MOST_SCORES // folds.natural.classes), FEW_DRAWS)


def _stored(moments: Moments, part: int) -> tuple[Scatter, np.ndarray]:
    """The scatter that a part's rows went into, and the gain that standardises its columns."""
    assert isinstance(moments.scatters, Ragged)
    return moments.scatters.scatters[moments.group[part]], moments.scatters.gain


def _root(scatter: Scatter, gain: np.ndarray, rank: int) -> np.ndarray:
    """Rows whose outer products sum to the scatter, and which depend on nothing but that sum."""
    features = len(gain)
    if scatter.full is None:
        root = scatter.factor * gain
        root = principal_rows(root, rank) @ root
    else:
        matrix = scatter.full * gain[:, None] * gain
        if rank >= features > MOST_FACTOR_ROWS:  # Ten times as fast as the general way.
            jitter = 1e-5 * (matrix.diagonal() + matrix.trace() / features) + 1e-30
            matrix[np.diag_indices(features)] += jitter
            root = scipy.linalg.cholesky(matrix.astype(float), check_finite=False)
            return root.astype(np.float32)
        values, vectors = np.linalg.eigh(matrix)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T[::-1][:rank]
    return root * np.sign(root @ np.cos(np.arange(features, dtype=np.float32) ** 2))[:, None]


def _diagonal_noise(
    scatter: Scatter, gain: np.ndarray, draws: int, random: np.random.Generator
) -> np.ndarray | int:
    if scatter.diagonal is None:
        return 0
    return random.standard_normal((draws, len(gain)), np.float32) * np.sqrt(scatter.diagonal) * gain


def _sampled(
    folds: Folds, parts: np.ndarray, per_weight: float, random: np.random.Generator
) -> Surrogates:
    """Gaussian draws in mirrored pairs, spread over the parts in proportion to their weights."""
    moments, weights = folds.natural, folds.whole.weights[parts].astype(float)
    draws = int(np.ceil(per_weight * weights.sum() / 2))
    places = (np.arange(draws) + 0.5) * weights.sum() / draws
    chosen = parts[np.searchsorted(weights.cumsum(), places)]
    ranks, spare = (np.bincount(moments.group, each) for each in (folds.rows - 1, moments.spare))

    offsets, group = np.zeros((draws, moments.features), np.float32), moments.group[chosen]
    for number in np.unique(group[spare[group] > 0]):
        rows = np.flatnonzero(group == number)
        scatter, gain = _stored(moments, chosen[rows[0]])
        root = _root(scatter, gain, int(ranks[number]))
        deviations = random.standard_normal((len(rows), len(root)), np.float32) @ root
        deviations += _diagonal_noise(scatter, gain, len(rows), random)
        share = (1 - 1 / moments.counts[chosen[rows], None]) / spare[number]
        offsets[rows] = np.sqrt(share) * deviations
    X = np.vstack([moments.means[chosen] + offsets, moments.means[chosen] - offsets])
    return Surrogates(X, np.tile(chosen, 2), np.full(2 * draws, weights.sum() / draws / 2))


def _matched(
    folds: Folds, parts: np.ndarray, per_weight: float, random: np.random.Generator
) -> Surrogates:
    """For each part, samples with just its mean and covariance, turned at random."""
    moments, weights, samples = folds.natural, folds.whole.weights[parts].astype(float), []
    for part, wanted in zip(parts, per_weight * weights, strict=True):
        rows, (scatter, gain) = int(folds.rows[part]), _stored(moments, part)
        root = _root(scatter, gain, rows - 1)
        size = min(rows, max(len(root) + 1, int(wanted)))
        repeats = max(1, round(wanted / size)) if rows > 1 else 1
        noise = random.standard_normal((repeats, size, len(root)), np.float32)
        turn, triangle = np.linalg.qr(noise - noise.mean(1, keepdims=True))
        turn *= np.sign(triangle.diagonal(axis1=1, axis2=2))[:, None]
        deviations = size**0.5 * turn.reshape(repeats * size, len(root)) @ root
        deviations += _diagonal_noise(scatter, gain, repeats * size, random)
        samples.append(moments.means[part] + deviations / np.sqrt(moments.weights[part]))
    sizes = list(map(len, samples))
    return Surrogates(
        np.concatenate(samples), np.repeat(parts, sizes), np.repeat(weights / sizes, sizes)
    )
