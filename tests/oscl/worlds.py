"""Small Gaussian worlds of one shape, and OSCL's formulas for them in plain NumPy."""

from typing import NamedTuple

import jax
import numpy as np

from jaxcl import oscl, stats

TASKS, CLASSES, FEATURES = 3, 3, 12


class World(NamedTuple):
    means: np.ndarray
    covariances: np.ndarray
    counts: np.ndarray

    def draw(self, random, counts=None):
        """Rows, classes and tasks."""
        counts = np.broadcast_to(self.counts if counts is None else counts, self.counts.shape)
        task, y = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
        noise = np.einsum(
            "nij,nj->ni",
            np.linalg.cholesky(self.covariances)[task, y],
            random.normal(size=(len(y), self.means.shape[-1])),
        )
        return self.means[task, y] + noise, y, task

    def pair(self, first, second):
        """Theorem 1's G (tasks, 2, slots) and V (tasks, 2, slots, slots), in a pair's span."""
        means, covariances, counts = (
            each[:, [first, second]].reshape(-1, *each.shape[2:]) for each in self
        )
        noise = np.einsum("kij,lji->kl", covariances, covariances) / counts
        variance = means @ covariances @ means.T + noise[:, :, None] * np.eye(len(counts))
        return (means @ means.T).reshape(-1, 2, len(counts)), variance.reshape(
            -1, 2, len(counts), len(counts)
        )


def world(seed=0, *, equal=False, features=FEATURES):
    random = np.random.default_rng(seed)
    shape = (TASKS, CLASSES, features)
    means = (
        (random.normal(size=shape[1:]) + 0.7 * random.normal(size=shape)) * 1.3 / np.sqrt(features)
    )
    mixing = np.eye(features) + 0.5 * random.normal(size=(*shape, features)) / np.sqrt(features)
    covariances = mixing @ mixing.swapaxes(-1, -2) * random.uniform(0.5, 1.5, (*shape[:2], 1, 1))
    covariances = np.broadcast_to(covariances[0, 0], covariances.shape) if equal else covariances
    return World(means, covariances, random.integers(30, 90, shape[:2]))


def cells_of(X, y, task, mask=None):
    return stats.update(stats.init(TASKS, CLASSES, X.shape[1]), X, y, task, mask)


def optimize(problem, weights=(1,) * TASKS, **options):
    """Giving weights every time saves a program, and NumPy's results compile nothing."""
    return jax.device_get(oscl.optimize(problem, np.array(weights, float), **options))


def error(problem, labels):
    return np.asarray(oscl.error(problem, labels))
