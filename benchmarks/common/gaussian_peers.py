"""Nearest class mean, streaming LDA and per-class Gaussians, in NumPy, at many shrinkages."""

import numpy as np

SHRINKAGES = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)  # toward the mean variance
PEERS = ("nearest class mean", "streaming LDA", "per-class Gaussians")


def _spectrum(centred):
    """Variances and axes (features, rank) of some rows; only as many as can be other than zero."""
    if len(centred) < centred.shape[1]:
        squares, vectors = np.linalg.eigh(centred @ centred.T)
        real = squares > 1e-6 * squares[-1]
        return squares[real] / len(centred), centred.T @ (vectors[:, real] / np.sqrt(squares[real]))
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.maximum(variances, 0), axes


def _shrunk(variances, features):
    """(shrinkages, rank) along the axes, and (shrinkages,) across them."""
    shares = np.float32(SHRINKAGES)
    floor = shares * variances.sum() / features
    return (1 - shares[:, None]) * variances + floor[:, None], floor


def predictions(X, y, X_test):
    """For each peer, its predictions (settings, test rows)."""
    X, X_test = X - X.mean(0), X_test - X.mean(0)
    classes, label, counts = np.unique(y, return_inverse=True, return_counts=True)
    features, priors = X.shape[1], np.log(counts)
    means = np.stack([X[label == number].mean(0) for number in range(len(classes))])
    nearest = X_test @ means.T - (means**2).sum(1) / 2

    variances, axes = _spectrum(X - means[label])
    linear = []
    for along, floor in zip(*_shrunk(variances, features), strict=True):
        directions = means / floor + (means @ axes * (1 / along - 1 / floor)) @ axes.T
        linear.append(X_test @ directions.T - (means * directions).sum(1) / 2 + priors)

    quadratic = []
    for number, mean in enumerate(means):
        variances, axes = _spectrum(X[label == number] - mean)
        along, floor = _shrunk(variances, features)
        offsets = X_test - mean
        distances = (offsets**2).sum(1)[:, None] / floor + (offsets @ axes) ** 2 @ (
            1 / along.T - 1 / floor
        )
        volumes = np.log(along).sum(1) + (features - len(variances)) * np.log(floor)
        quadratic.append(priors[number] - (distances + volumes).T / 2)
    scores = nearest[None], np.stack(linear), np.stack(quadratic, -1)
    return {peer: classes[each.argmax(-1)] for peer, each in zip(PEERS, scores, strict=True)}
