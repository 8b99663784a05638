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
from jaxcl.estimators.continual._scatter import MOST_FACTOR_ROWS, Scatter, principal_rows
from jaxcl.estimators.continual._view import Training, View

FEWEST_ROWS = 10  # With fewer, nothing is chosen, calibrated or forecast.
ENOUGH_ROWS = 4000  # Holding out more would hardly change a choice or a forecast.
ENOUGH_FREEDOM = 100  # for the variance between parts, where that is wanted
DRAWS = 4000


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
    usable = usable[:needed]
    for fold in usable.tolist():
        parts, random = np.flatnonzero(view.fold == fold), np.random.default_rng(fold)
        make = _matched if exact else _sampled
        yield (
            Training(view, view.fold != fold),
            make(view, parts, DRAWS / sizes[usable].sum(), random),
        )


def _root(scatter: Scatter, gain: np.ndarray, freedom: int) -> np.ndarray:
    """Rows whose outer products sum to the scatter, and which depend on nothing but that sum."""
    features = len(gain)
    if scatter.full is None:
        root = scatter.factor * gain
        root = principal_rows(root, freedom) @ root
    else:
        matrix = scatter.full * gain[:, None] * gain
        if freedom >= features > MOST_FACTOR_ROWS:  # Ten times as fast as the general way.
            matrix[np.diag_indices(features)] += (
                1e-5 * (matrix.diagonal() + matrix.trace() / features) + 1e-30
            )
            return scipy.linalg.cholesky(matrix.astype(float), check_finite=False).astype(
                np.float32
            )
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
    """Gaussian draws, spread over the parts in proportion to their rows."""
    counts = view.counts[parts]
    draws = int(np.ceil(per_row * counts.sum()))
    chosen = np.searchsorted(counts.cumsum(), (np.arange(draws) + 0.5) * counts.sum() / draws)
    numbers: dict[object, int] = {}
    group = np.array(
        [numbers.setdefault(view.store.group(view.keys[part]), len(numbers)) for part in parts]
    )
    freedom = np.bincount(group, counts - 1).astype(int)

    X = view.means[parts[chosen]]
    for number, rows in rows_by_code(group[chosen]):
        if freedom[number] > 0:
            scatter = view.scatter(parts[chosen[rows[0]]])
            root = _root(scatter, view.gain, freedom[number])
            deviations = random.standard_normal((len(rows), len(root)), np.float32) @ root
            deviations += _diagonal_noise(scatter, view.gain, len(rows), random)
            X[rows] += np.sqrt((1 - 1 / counts[chosen[rows], None]) / freedom[number]) * deviations
    return StandIns(X, parts[chosen], np.full(draws, counts.sum() / draws))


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
