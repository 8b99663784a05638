"""The transfer rule against the random-effects model, with dense matrices in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal, skew

from jaxcl import ContinualClassifier
from tests.estimators.samples import FEATURES

CLASSES = 3
# Rows for each task and class. The last two tasks are small, and the very last lacks a class.
COUNTS = np.array([[90, 60, 40], [50, 80, 30], [70, 40, 60], [5, 1, 3], [4, 0, 2]])
ISOTROPIC_SHARE, COMMON_SHARE = 0.9, 0.5  # as in docs/mathematics.md
PRIOR_ROWS = 20  # for each class: how much all tasks' class frequencies count beside a task's own


def sample(shift, outlier):
    """Correlated columns of unlike units, whose means each task moves by about `shift`."""
    random = np.random.default_rng(0)
    task, y = np.divmod(np.repeat(np.arange(COUNTS.size), COUNTS.ravel()), CLASSES)
    common, own = (random.normal(size=(len(COUNTS), each, FEATURES)) for each in (1, CLASSES))
    means = 0.6 * random.normal(size=(CLASSES, FEATURES)) + shift * (common + own)
    mixing = np.eye(FEATURES) + 0.3 * random.normal(size=(FEATURES, FEATURES))
    X = means[task, y] + random.normal(size=(len(y), FEATURES)) @ mixing
    X[0, :3] += outlier  # It spoils spans more than their variances, but is not wild.
    return 7 + X * np.logspace(-1, 1, FEATURES), y, task


def scatter_within(X, group):
    centred = X - np.array([X[group == each].mean(0) for each in group])
    return centred.T @ centred


def covariances(X, y, task, shrinkage, target):
    """The shrunk covariance within a cell, and the covariance B of the tasks' offsets."""
    rows, cells = len(X), np.count_nonzero(COUNTS)
    in_cells = scatter_within(X, task * CLASSES + y)
    pooled = in_cells / (rows - cells)
    scales = {"span": X.var(0) * (4 + skew(X) ** 2), "variance": X.var(0)}[target]
    diagonal = np.diag(scales) * np.mean(pooled.diagonal() / scales)
    within = (1 - shrinkage) * pooled + shrinkage * diagonal

    # As in a one-way analysis of variance, the mean square between cells estimates
    # Sigma + (rows in a cell) B, unless it is hardly more than Sigma.
    mean_square = (scatter_within(X, y) - in_cells) / (cells - CLASSES)
    if (mean_square.diagonal() / X.var(0)).sum() <= 1.5 * (pooled.diagonal() / X.var(0)).sum():
        return within, np.zeros_like(within)
    root = np.linalg.cholesky(within)
    whitened = np.linalg.solve(root, np.linalg.solve(root, mean_square - pooled).T) * cells / rows
    values, vectors = np.linalg.eigh(whitened)
    between = root @ vectors @ np.diag(values.clip(0)) @ vectors.T @ root.T
    isotropic = within * np.trace(np.linalg.solve(within, between)) / FEATURES
    return within, (1 - ISOTROPIC_SHARE) * between + ISOTROPIC_SHARE * isotropic


def log_posteriors(queries, X, y, own, within, between):
    """Condition all classes' offsets at once on each of a task's `own` rows."""
    class_means = np.array([X[y == label].mean(0) for label in range(CLASSES)])
    prior = np.kron(COMMON_SHARE + (1 - COMMON_SHARE) * np.eye(CLASSES), between)
    design = np.kron(np.eye(CLASSES)[y[own]], np.eye(FEATURES))
    observed = design @ prior @ design.T + np.kron(np.eye(own.sum()), within)
    gain = np.linalg.solve(observed, design @ prior).T
    offsets = (gain @ (X[own] - class_means[y[own]]).ravel()).reshape(CLASSES, FEATURES)
    posterior = (prior - gain @ design @ prior).reshape(CLASSES, FEATURES, CLASSES, FEATURES)

    densities = [
        multivariate_normal(mean, within + posterior[label, :, label]).logpdf(queries)
        for label, mean in enumerate(class_means + offsets)
    ]
    frequencies = np.bincount(y) / len(y)
    counts = np.bincount(y[own], minlength=CLASSES) + PRIOR_ROWS * CLASSES * frequencies
    return np.transpose(densities) + np.log(counts)


def without_temperature(logs):
    centred = logs - logs.mean(1, keepdims=True)
    return centred / centred.std()


@pytest.mark.parametrize(
    ("shift", "outlier", "shrinkage", "task_classes"),
    [(0.5, 0, 0.05, "all"), (0.5, 0, 0.6, "own"), (0.5, 15, 0.9, "all"), (0, 0, 0.3, "all")],
    ids=["little shrinkage", "own classes", "an outlier", "tasks that do not differ"],
)
def test_probabilities_are_those_of_the_joint_posterior(shift, outlier, shrinkage, task_classes):
    X, y, task = sample(shift, outlier)
    model = ContinualClassifier("transfer", shrinkage=shrinkage, task_classes=task_classes)
    target = "span" if "span" in model.fit(X, y, task).describe_rule() else "variance"
    within, between = covariances(X, y, task, shrinkage, target)
    assert between.any() == (shift > 0)
    queries = X[1::15]
    for known in (1, 3, 4):
        allowed = (COUNTS[known] > 0) | (task_classes == "all")
        expected = log_posteriors(queries, X, y, task == known, within, between)[:, allowed]
        found = model.predict_proba(queries, known)
        assert_array_equal(found[:, ~allowed], 0)
        assert_allclose(
            without_temperature(np.log(found[:, allowed])), without_temperature(expected), atol=2e-4
        )
