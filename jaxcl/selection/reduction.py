"""A few directions in which a rule behaves much as it does in all, so that gradients are cheap."""

from dataclasses import replace

import numpy as np
import scipy

from jaxcl._core.arrays import cholesky, solve_lower
from jaxcl.rules.families import shrunk, target_diagonal
from jaxcl.stats.forms import Dense, Ragged
from jaxcl.stats.moments import Moments

MOST_DIRECTIONS, LEAST_DIRECTIONS = 64, 8
MOST_NUMBERS = 2**23  # in all of one turn's reduced scatters
SHRINKAGE = 0.1  # of the covariance that directions are ranked against


def leading_directions(moments: Moments, target: str) -> np.ndarray:
    """(features, directions): first those that tell cells apart, then those of most variance.

    They are orthonormal once columns are scaled by the target, which thus becomes the identity.
    """
    features, scale = moments.features, np.sqrt(target_diagonal(moments, target))
    affordable = max(int((MOST_NUMBERS / len(moments.multipliers)) ** 0.5), LEAST_DIRECTIONS)
    count = min(MOST_DIRECTIONS, affordable)
    if features <= count:
        return np.diag(1 / scale)
    cells = moments.by_cell
    offsets = np.sqrt(cells.weights / cells.weights.sum())[:, None] * (cells.means - moments.mean)
    total = moments.covariance("cell") + offsets.T @ offsets
    whitener = cholesky(shrunk(moments, "cell", SHRINKAGE, target))
    whitened = solve_lower(whitener, solve_lower(whitener, total).T)
    _, vectors = scipy.linalg.eigh(whitened, subset_by_index=(features - count, features - 1))
    directions = solve_lower(whitener, vectors.T, transposed=True)
    return np.linalg.qr((directions * scale).T)[0] / scale[:, None]


def reduced(moments: Moments, basis: np.ndarray) -> Moments:
    """The moments of `rows @ basis`, in one dense array."""
    assert isinstance(moments.scatters, Ragged)
    own_units = moments.scatters.gain[:, None] * basis
    matrices = np.zeros((len(moments.multipliers), *basis.shape[1:] * 2), np.float32)
    for group in np.flatnonzero(moments.multipliers):
        matrices[group] = moments.scatters.scatters[group].projected(own_units)
    return replace(moments, means=moments.means @ basis, scatters=Dense(matrices))
