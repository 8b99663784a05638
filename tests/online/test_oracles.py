"""The filters against ridge regression, and against Kalman's equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import Ridge

from jaxcl import online
from jaxcl.online._design import _cosine
from jaxcl.online.filters import CEILING, Filter


def test_with_no_noise_and_fixed_scales_a_filter_is_ridge_regression():
    X = np.random.default_rng(0).normal(size=(520, 3)).astype("f4")
    y = (X[:, 0] * X[:, 1] > 0) + (X[:, 2] > 1).astype(int)
    settings = online.Settings(noises=0.0, variance=0.3, features=40, fixed_scales=True)
    state, _ = online.step(online.init(3, 3, settings), X[:500], y[:500])
    features, scores = jax.jit(lambda s: (online.features(s, X), online.scores(s, X)))(state)
    features = np.float64(features[0])
    ridge = Ridge(0.3, fit_intercept=False).fit(features[:500], np.eye(3)[y[:500]])
    assert_allclose(scores[:, 0], ridge.predict(features), atol=2e-4)


def kalman(features, targets, asked, noise, variance):
    """Row by row, with the walk's pull toward zero written out."""
    width, left = features.shape[1], np.exp(-noise / CEILING)
    W, P, scores = np.zeros((width, targets.shape[1])), np.eye(width), []
    for f, target, other in zip(features, targets, asked, strict=True):
        scores.append(other @ W)
        if target.any():
            W, P = np.sqrt(left) * W, left * P + CEILING * (1 - left) * np.eye(width)
            gain = P @ f / (f @ P @ f + variance)
            W, P = W + np.outer(gain, target - f @ W), P - np.outer(gain, f @ P)
    return W, P, scores


@pytest.mark.parametrize("block", [1, 30])
def test_blocks_follow_kalmans_equations(block):
    random = np.random.default_rng(1)
    features, asked = random.normal(size=(2, 90, 7)) / 7**0.5
    targets = np.eye(4, 3)[random.integers(4, size=90)]  # A quarter are to be passed over.
    blocks = [each.reshape(-1, block, each.shape[1]) for each in (features, targets, asked)]

    @jax.jit
    def follow(noise):
        start = Filter(jnp.zeros((7, 3)), jnp.eye(7))
        return jax.lax.scan(lambda f, rows: f.follow(*rows, noise, 0.1), start, blocks)

    for noise in (0.0, 0.01, 3.0):
        (found, scores), (W, P, expected) = (
            follow(noise),
            kalman(features, targets, asked, noise, 0.1),
        )
        assert_allclose(scores.reshape(90, 3), expected, atol=1e-4)
        assert_allclose(found.weights, W, atol=1e-4)
        assert_allclose(found.covariance, P, atol=1e-4 * P.max())


@pytest.mark.usefixtures("optimised")
def test_float32_holds_over_a_million_rows_with_a_constant_column_and_long_runs():
    rows, settings = 1_000_000, online.Settings(noises=(0.0, 0.3), features=14, fixed_scales=True)
    random = np.random.default_rng(2)
    y = np.where(np.arange(rows) // 200_000 == 2, 0, random.integers(2, size=rows))
    X = np.stack([random.normal(size=rows) + 2 * y - 1, np.ones(rows)], 1).astype("f4")
    state, info = online.step(online.init(2, 2, settings), X, y)
    assert (info.status, np.isfinite(info.logits).all()) == (0, True)
    assert (info.prediction == y)[-50_000:].mean() > 0.835  # No rule can pass 0.841.

    # The steadiest filter forgets as fast as float32 makes it, and so is over the long run.
    found = jax.jit(online.scores)(state, X[:1000])[:, 0, 1]
    assert np.abs(found - expit(2 * X[:1000, 0])).mean() < 0.02


def test_the_quick_cosine_is_the_cosine():
    phases = np.linspace(-20, 20, 2001, dtype="f4")
    assert_allclose(jax.jit(_cosine)(phases), np.cos(np.float64(phases)), atol=3e-6)
