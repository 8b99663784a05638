"""OSCL's loss for one pair in float64 NumPy, with its analytic gradient, for SciPy's BFGS."""

import numpy as np
import scipy.optimize
from scipy.special import log_ndtr

SIDES = np.array([1, -1])


def log_loss(u, gram, variance, weights):
    """The log of the weighted error at each task's best threshold, and its gradient.

    Args:
        u: (slots,) the coefficients.
        gram: (tasks, 2, slots).
        variance: (tasks, 2, slots, slots).
        weights: (tasks,), summing to one.
    """
    half = variance @ u
    means, deviations = gram @ u, np.sqrt(half @ u)
    gap, (first, second) = means[:, 0] - means[:, 1], deviations.T
    signs, gap, odds = np.sign(gap)[:, None] * SIDES, np.abs(gap), 2 * np.log(first / second)
    offset = (gap**2 + first**2 * odds) / (
        second * gap + first * np.sqrt(gap**2 + (first**2 - second**2) * odds)
    )
    z = np.stack([(gap - second * offset) / first, offset], 1)
    logs = log_ndtr(-z)
    value = logs.max() + np.log(weights @ np.exp(logs - logs.max()).mean(1))
    density = np.exp(-(z**2) / 2 - value) / np.sqrt(2 * np.pi)
    pull = (weights[:, None] / 2 * density / deviations).ravel()
    from_spread = (pull * (z / deviations).ravel()) @ half.reshape(-1, u.size)
    gradient = from_spread - (pull * signs.ravel()) @ gram.reshape(-1, u.size)
    return value, gradient


def minimise(gram, variance, weights):
    """The least loss that BFGS finds, from the closed form for all tasks pooled."""
    start = np.linalg.solve(variance.mean((0, 1)), weights @ (gram[:, 0] - gram[:, 1]))
    result = scipy.optimize.minimize(
        log_loss, start / np.linalg.norm(start), (gram, variance, weights), "BFGS", jac=True
    )
    return np.exp(result.fun)


def whitened(gram, variance):
    """The same problem in coordinates where the mean variance is the identity."""
    basis = np.linalg.inv(np.linalg.cholesky(variance.mean((0, 1)))).T
    return gram @ basis, basis.T @ variance @ basis
