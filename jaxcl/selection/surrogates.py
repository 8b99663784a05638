"""Surrogates: made-up Gaussian rows that stand in for a fold whose real rows were not kept.

They have the fold's means and covariances, so a linear score has the same mean and variance on them
as on the real rows. *Exact* surrogates match those moments as a sample, and not only on average, so
each part's mean quadratic score is the real one too.
"""

import numpy as np
import scipy
from numpy.random import Generator

from jaxcl._core.containers import container
from jaxcl.selection.folds import Folds
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.scatter import MOST_FACTOR_ROWS, Scatter, principal_rows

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


def can_be_exact(folds: Folds) -> bool:
    """Tell whether each part has its own covariance, and exact surrogates would fit in memory."""
    features = folds.natural.features
    numbers = int(np.minimum(folds.rows[folds.parts], features + 1).sum()) * features
    return folds.natural.own_scatters and numbers <= MOST_EXACT_NUMBERS


def evenly(weights: np.ndarray, count: int) -> np.ndarray:
    """Pick `count` positions, each in proportion to its weight, with no randomness."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) * weights.sum() / count)


def sampled(folds: Folds, parts: np.ndarray, per_weight: float, random: Generator) -> HeldOut:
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


def exact(folds: Folds, parts: np.ndarray, per_weight: float, random: Generator) -> HeldOut:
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
