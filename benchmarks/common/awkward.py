"""Streams of agreements that are hard on a simplex method."""

import numpy as np


def streams(random, steps, experts):
    """For each kind, agreements (steps, experts)."""
    shape, half = (steps, experts), experts // 2

    def hard(low, high):
        return np.where(random.random(shape) < random.uniform(low, high, experts), 1.0, -1.0)

    def faint(*shape):
        return np.where(random.random(shape) < 0.5, 1e-7, 1.0)

    plain, common = hard(0.5, 0.8), random.normal(0.5, 1, (steps, 1))
    return {
        "plain": plain,
        "weak": hard(0.45, 0.62),
        "mostly wrong": hard(0.3, 0.5),
        "identical rows": np.tile(plain[:1], (steps, 1)),
        "five distinct rows": plain[random.integers(0, 5, steps)],
        "duplicate experts": plain[:, random.integers(0, max(half // 2, 1), experts)],
        "opposite experts": np.hstack([plain[:, : experts - half], -plain[:, :half]]),
        "one always right": np.hstack([plain[:, 1:], np.ones((steps, 1))]),
        "all always wrong": -np.ones(shape),
        "abstentions": plain * (random.random(shape) < 0.3),
        "soft": np.tanh(random.normal(0.3, 1, shape)),
        "faint entries": plain * faint(steps, experts),
        "faint rows": plain * faint(steps, 1),
        "faint experts": plain * faint(experts),
        "nearly equal": np.tanh(common + 0.01 * random.normal(size=shape)),
        "correlated": np.sign(common + 0.3 * random.normal(size=shape)),
    }


def loss(agreement, margin, weights):
    """The objective, in float64."""
    return np.maximum(margin - np.asarray(agreement, float) @ np.asarray(weights, float), 0).sum()
