"""The formulas that stand in for folds in the kernel rule, against fitting again."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from jaxcl import stats
from jaxcl.selection.kernel_search import LeaveOut, best_penalties
from jaxcl.stats.moments import of_cells
from tests.estimators.samples import blobs

ROWS, BLOCK = 150, 1 * (np.arange(36) >= 6)  # six useful columns, and thirty of noise
USEFUL, Y, _ = blobs(ROWS)
X = np.c_[USEFUL, np.random.default_rng(0).normal(size=(ROWS, 30))] / 2


def moments_and_rows(weights):
    cells = stats.update(stats.init(1, 3, 36), X, Y, 0, weights=weights)
    moments, centre = jax.device_get(jax.jit(of_cells)(cells))
    return moments, X - centre


def test_rows_are_scored_as_by_a_ridge_that_never_learned_them():
    weights, penalty = np.random.default_rng(0).uniform(0.5, 2, ROWS), np.float32([0.3, 4])[BLOCK]
    moments, rows = moments_and_rows(weights)
    ridge, scaled = LeaveOut(moments, penalty), rows / penalty**0.5
    for count, together in [(40, True), (1, False)]:
        oracle = Ridge(1.0).fit(scaled[count:], np.eye(3)[Y[count:]], weights[count:])
        found = ridge.of_rows(rows[:40], Y[:40], weights[:40], together=together)
        assert_allclose(found[:count], oracle.predict(scaled[:count]), atol=0.01)


def test_the_penalties_come_near_the_greatest_marginal_likelihood():
    moments, rows = moments_and_rows(np.ones(ROWS))
    targets = np.eye(3)[Y] - np.eye(3)[Y].mean(0)

    def likelihood(penalties):
        covariance = np.eye(ROWS) + rows / (ROWS * penalties[BLOCK]) @ rows.T
        residual = np.trace(targets.T @ np.linalg.solve(covariance, targets))
        return -(ROWS - 1) * np.log(residual) - np.linalg.slogdet(covariance)[1]

    found, grid = best_penalties(moments, BLOCK, ROWS), np.logspace(-4, 2, 13)
    assert found[1] > 10 * found[0]
    assert likelihood(found) > max(likelihood(np.array([a, b])) for a in grid for b in grid) - 1
