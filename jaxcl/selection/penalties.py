"""Chooses ridge's penalty for each block of features by the marginal likelihood, with no folds.

With g the number of a block's weights that the rows determine, and s the residual variance, the
best penalty is `g * s / |weights|^2`. Both depend on the penalty, so the update is repeated. See
MacKay, "Bayesian Interpolation", 1992.
"""

import numpy as np

from jaxcl._core.arrays import add_diagonal, cholesky, invert_lower
from jaxcl.rules.covariances import normal_equations
from jaxcl.stats.moments import Moments

MOST_ROUNDS, CLOSE_ENOUGH = 8, 0.03  # Stop when g changes by less than this share.
# The first penalties determine at most this many weights for each row, since the rounds get
# nowhere from a fit that is nearly exact.
FIRST_FREEDOM = 0.1
STRIDE = 1.5  # The plain update creeps, so its factor is raised to this power.


def best_penalties(moments: Moments, block: np.ndarray, rows: int) -> np.ndarray:
    """Return each block's penalty for each unit of the rows' weight. `block` is each feature's."""
    scatter, products = normal_equations(moments)
    classes, traces = moments.by_class.weights.astype(float), np.bincount(block, scatter.diagonal())
    weight = classes.sum()
    squares = weight - classes @ classes / weight  # of the centred targets
    if not (squares > 0 and traces.any()):
        return np.ones(len(traces))
    traces = np.maximum(traces, 1e-6 * traces.max())
    penalty = traces * len(traces) / (FIRST_FREEDOM * rows)
    least = 1e-5 * traces / np.bincount(block)  # Less would be lost in float32's rounding.
    before: np.ndarray = np.zeros(len(traces))
    for _ in range(MOST_ROUNDS):
        diagonal = penalty[block].astype(np.float32)
        inverse = invert_lower(cholesky(add_diagonal(scatter, diagonal))[None])[0]
        directions = products @ inverse.T @ inverse
        freedom = np.bincount(block, 1 - diagonal * np.einsum("ij,ij->j", inverse, inverse))
        lengths = np.bincount(block, np.square(directions, dtype=float).sum(0))
        residual = squares - np.vdot(directions, products) - penalty @ lengths
        noise = max(residual, 1e-4 * squares) / max(rows - 1 - freedom.sum(), 1)
        ratio = np.maximum(freedom, 1e-3) * noise / np.maximum(lengths * penalty, 1e-30)
        penalty = np.clip(penalty * np.clip(ratio, 1 / 30, 30) ** STRIDE, least, 1e3 * traces)
        if np.abs(freedom - before).sum() < CLOSE_ENOUGH * freedom.sum():
            break
        before = freedom
    return penalty / weight
