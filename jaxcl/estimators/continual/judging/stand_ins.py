"""Cross-validation without rows: stand-ins made from a held-out fold's statistics.

Stand-ins have the fold's mean and covariance, so a linear score has on them the mean and variance
that it has on the real rows. *Exact* ones match the moments as a sample, not only in expectation,
so each part's mean quadratic score is the real one too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import scipy.linalg

from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators.continual.storage.scatter import MOST_FACTOR_ROWS, Scatter, principal_rows
from jaxcl.estimators.continual.storage.view import Training, View

FEWEST_ROWS = 10  # With fewer, nothing is chosen, calibrated or forecast.
ENOUGH_ROWS = 4000  # Holding out more would hardly change a choice or a forecast.
ENOUGH_FREEDOM = 100  # for the variance between parts, where that is wanted
DRAWS, FEW_DRAWS, FEW_ROWS = 4000, 1000, 200  # Few rows are noisier than few draws.


@dataclass(frozen=True)
class StandIns:
    """Made-up rows, in a view's units."""

    X: np.ndarray
    part: np.ndarray  # the part that each stands in for
    weight: np.ndarray  # the real rows that each stands for

    def where(self, rows: np.ndarray) -> "StandIns":
        """Some of them."""
        return StandIns(*(getattr(self, field.name)[rows] for field in fields(self)))


def held_out_folds(view: View, *, exact: bool = False) -> Iterator[tuple[Training, StandIns]]:
    """Hold out fold after fold, until there is enough to judge by."""
    sizes = np.bincount(view.fold, view.counts)
    usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()) & (sizes.sum() >= FEWEST_ROWS))
    needed = int(np.searchsorted(sizes[usable].cumsum(), ENOUGH_ROWS)) + 1
    if exact:
        needed = max(needed, 1 + -(-ENOUGH_FREEDOM // len(np.unique(view.cell))))
    usable, draws = usable[:needed], DRAWS if sizes.sum() > FEW_ROWS else FEW_DRAWS
    for fold in usable.tolist():
        parts, random = np.flatnonzero(view.fold == fold), np.random.default_rng(fold)
        make = _matched if exact else _sampled
        stand_ins = make(view, parts, draws / sizes[usable].sum(), random)
        yield Training(view, view.fold != fold), stand_ins


def _root(scatter: Scatter, gain: np.ndarray, freedom: int) -> np.ndarray:
    """Rows whose outer products sum to the scatter, and which depend on nothing but that sum."""
    features = len(gain)
    if scatter.full is None:
        root = scatter.factor * gain
        root = principal_rows(root, freedom) @ root
    else:
        matrix = scatter.full * gain[:, None] * gain
        if freedom >= features > MOST_FACTOR_ROWS:  # Ten times as fast as the general way.
            jitter = 1e-5 * (matrix.diagonal() + matrix.trace() / features) + 1e-30
            matrix[np.diag_indices(features)] += jitter
            root = scipy.linalg.cholesky(matrix.astype(float), check_finite=False)
            return root.astype(np.float32)
        values, vectors = np.linalg.eigh(matrix)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T[::-1][:freedom]
    return root * np.sign(root @ np.cos(np.arange(features, dtype=np.float32) ** 2))[:, None]


def _diagonal_noise(
    scatter: Scatter, gain: np.ndarray, draws: int, random: np.random.Generator
) -> np.ndarray | int:
    if scatter.diagonal is None:
        return 0
    return random.standard_normal((draws, len(gain)), np.float32) * np.sqrt(scatter.diagonal) * gain


def _sampled(
    view: View, parts: np.ndarray, per_row: float, random: np.random.Generator
) -> StandIns:
    """Gaussian draws in mirrored pairs, spread over the parts in proportion to their rows."""
    counts = view.counts[parts]
    draws = int(np.ceil(per_row * counts.sum() / 2))
    chosen = np.searchsorted(counts.cumsum(), (np.arange(draws) + 0.5) * counts.sum() / draws)
    numbers: dict[object, int] = {}
    group = np.array(
        [numbers.setdefault(view.store.group(view.keys[part]), len(numbers)) for part in parts]
    )
    freedom = np.bincount(group, counts - 1).astype(int)

    offsets = np.zeros((draws, view.store.features), np.float32)
    for number, rows in rows_by_code(group[chosen]):
        if freedom[number] > 0:
            scatter = view.scatter(parts[chosen[rows[0]]])
            root = _root(scatter, view.gain, freedom[number])
            deviations = random.standard_normal((len(rows), len(root)), np.float32) @ root
            deviations += _diagonal_noise(scatter, view.gain, len(rows), random)
            share = (1 - 1 / counts[chosen[rows], None]) / freedom[number]
            offsets[rows] = np.sqrt(share) * deviations
    means = view.means[parts[chosen]]
    X = np.vstack([means + offsets, means - offsets])
    return StandIns(X, np.tile(parts[chosen], 2), np.full(2 * draws, counts.sum() / draws / 2))


def _matched(
    view: View, parts: np.ndarray, per_row: float, random: np.random.Generator
) -> StandIns:
    """For each part, samples with just its mean and covariance, turned at random."""
    samples, sizes = [], []
    for part in parts:
        rows, scatter = int(view.counts[part]), view.scatter(part)
        root = _root(scatter, view.gain, rows - 1)
        size = min(rows, max(len(root) + 1, int(per_row * rows)))
        repeats = max(1, round(per_row * rows / size)) if rows > 1 else 1
        noise = random.standard_normal((repeats, size, len(root)), np.float32)
        turn, triangle = np.linalg.qr(noise - noise.mean(1, keepdims=True))
        turn *= np.sign(triangle.diagonal(axis1=1, axis2=2))[:, None]
        deviations = np.sqrt(size) * turn.reshape(repeats * size, len(root)) @ root
        deviations += _diagonal_noise(scatter, view.gain, repeats * size, random)
        samples.append((view.means[part] + deviations / np.sqrt(rows)).astype(np.float32))
        sizes.append(repeats * size)
    return StandIns(
        np.concatenate(samples),
        np.repeat(parts, sizes),
        np.repeat(view.counts[parts] / sizes, sizes),
    )


def exact_size(view: View) -> int:
    """About how many numbers the exact stand-ins of all folds hold."""
    return int(np.minimum(view.counts, view.store.features + 1).sum()) * view.store.features
