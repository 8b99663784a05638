"""The Gaussian rules' mathematics, against SciPy on dense covariances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from jaxcl.rules import gaussians

FEATURES, BLEND = 5, 0.7


@pytest.mark.parametrize("rank", [FEATURES, 3])
def test_the_mixture_sums_blended_densities_by_class(rank):
    random = np.random.default_rng(0)
    counts, classes = np.array([3.0, 1, 2]), np.array([0, 1, 0])
    means, X = random.normal(size=(2, 3, FEATURES))
    factors = random.normal(size=(3, rank, FEATURES))

    logs = []
    for count, mean, factor in zip(counts, means, factors, strict=True):
        variances, axes = np.linalg.eigh(factor.T @ factor)
        if rank < FEATURES:
            variances = np.maximum(variances - variances[-rank], 0)
        covariance = (1 - BLEND) * np.eye(FEATURES) + BLEND * axes * variances @ axes.T
        logs.append(np.log(count) + multivariate_normal(mean, covariance).logpdf(X))

    parts = gaussians.Components(counts, classes, means, factors)
    mixture = gaussians.mixture(parts, np.ones(FEATURES))
    [scores] = gaussians.mixture_scores(X, mixture, np.array([BLEND]), np.ones(3, bool), 2)
    assert_allclose(scores[:, 0] - scores[:, 1], logsumexp(logs[::2], 0) - logs[1], atol=1e-4)
