"""Cross-validation without rows: stand-ins drawn from a held-out fold's statistics.

Given a fold's mean and scatter, a Gaussian row of it is the mean plus the scatter's square root
times part of a random unit vector. A stand-in therefore matches the fold in its first two moments,
and where the fold has one row it is that row.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special

from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators.continual._scatter import Scatter, principal_rows
from jaxcl.estimators.continual._view import Training, View


@dataclass(frozen=True)
class StandIns:
    """Equally weighted stand-ins for one fold's rows, in the view's units."""

    X: np.ndarray
    label: np.ndarray
    task: np.ndarray
    rows: int  # how many real rows they stand for


def folds(view: View, *, enough_rows: int, draws: int, seed: int) -> Iterator[tuple[Training, StandIns]]:
    """Hold out fold after fold, until `enough_rows` have been; with about `draws` stand-ins in all."""
    sizes = np.bincount(view.fold, view.counts)
    usable = np.flatnonzero((sizes > 0) & (sizes < sizes.sum()))
    usable = usable[: np.searchsorted(sizes[usable].cumsum(), enough_rows) + 1]
    for fold in usable.tolist():
        share = sizes[fold] / sizes[usable].sum()
        yield Training(view, view.fold != fold), _draw(view, fold, int(np.ceil(draws * share)), seed)


def _draw(view: View, fold: int, draws: int, seed: int) -> StandIns:
    parts = np.flatnonzero(view.fold == fold)
    counts = view.counts[parts]
    chosen = np.searchsorted(counts.cumsum(), (np.arange(draws) + 0.5) * counts.sum() / draws)
    numbers: dict[object, int] = {}
    group = np.array([numbers.setdefault(view.store.group(view.keys[part]), len(numbers)) for part in parts])
    freedom = np.bincount(group, counts - 1)

    random = np.random.default_rng([seed, fold])
    X = view.means[parts[chosen]]
    for number, rows in rows_by_code(group[chosen]):
        if freedom[number] > 0:
            scatter = view.scatter(parts[chosen[rows[0]]])
            spread = np.sqrt(1 - 1 / counts[chosen[rows], None])
            X[rows] += spread * _deviations(scatter, view.gain, int(freedom[number]), len(rows), random)
    return StandIns(X, view.label[parts[chosen]], view.task[parts[chosen]], int(counts.sum()))


def _deviations(scatter: Scatter, gain: np.ndarray, freedom: int, draws: int, random: np.random.Generator) -> np.ndarray:
    """Draws with covariance `scatter / freedom`, which depend on the matrix and not on its factor."""
    features = len(gain)
    noise = random.standard_normal((draws, features), np.float32)
    if scatter.full is not None:
        matrix = scatter.full.astype(float) * gain[:, None] * gain
        matrix[np.diag_indices(features)] += 1e-5 * matrix.diagonal() + 1e-7 * matrix.trace() / features + 1e-30
        root, rank = scipy.linalg.cholesky(matrix, check_finite=False).astype(np.float32), min(features, freedom)
        along, length = noise, (noise**2).sum(1) * rank / features
    else:
        root = scatter.factor * gain
        root = principal_rows(root, freedom) @ root
        sizes = np.linalg.norm(root, axis=1)
        real = sizes > 1e-3 * sizes.max(initial=0)
        root, rank = root[real], int(real.sum())
        along = noise @ (root.T / sizes[real])
        length = (along**2).sum(1)
    length += scipy.special.chdtri(max(freedom - rank, 1e-9), random.uniform(1e-12, 1, draws))
    deviations = along @ root / np.sqrt(np.maximum(length, 1e-30))[:, None]
    if scatter.diagonal is not None:
        deviations += random.standard_normal(noise.shape) * np.sqrt(scatter.diagonal / freedom) * gain
    return deviations
