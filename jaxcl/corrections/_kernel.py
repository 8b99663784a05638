"""The regression's formulas: how alike two rows are, and how a score becomes probabilities."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.corrections._settings import Settings

TINY = 1e-12  # Keeps roots and logarithms of zero, and their gradients, finite.
FURTHEST = 1e4  # in scales. A value beyond this is cut, so that no square overflows.
KNEE = 2.0  # Beyond this many scales, a value grows only as its square root.


@container
class Rows:
    """Rows that have been learned.

    Attributes:
        X: Their features (rows, features).
        shipped: The shipped model's probabilities (rows, classes).
        labels: The class that each was learned as, or -1 for an empty place.
        passed: Whether each was an answer that was let pass.
        ages: The number of labelled rows that have come since each.
    """

    X: Array
    shipped: Array
    labels: Array
    passed: Array
    ages: Array


def scaled_to(settings: Settings, X: Array, used: Array) -> Settings:
    """Return the settings with the centres and scales of the rows that are `used`."""
    shares = used.astype(X.dtype) / jnp.maximum(used.sum(), 1)
    first = matmul((jnp.arange(len(X)) == used.argmax()).astype(X.dtype), X)
    centres = first + matmul(shares, X - first)  # This is exact for a constant column.
    variances = matmul(shares, (X - centres) ** 2)
    scales = jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0)
    return replace(settings, centres=centres, scales=scales)


def points(settings: Settings, X: Array, shipped: Array) -> Array:
    """Place rows in the space in which their distances are measured."""
    varies = settings.scales > 0
    Z = (X - settings.centres) * (varies / jnp.where(varies, settings.scales, 1))
    Z = jnp.clip(Z, -FURTHEST, FURTHEST)
    Z = Z / jnp.sqrt(jnp.sqrt(1 + (Z / KNEE) ** 2))
    columns = jnp.maximum(varies.sum(), 1).astype(Z.dtype)
    answers = settings.shipped_relevance * jnp.sqrt(shipped + TINY)
    return jnp.concatenate([Z * (settings.relevance / jnp.sqrt(columns)), answers], -1)


def similarity(squared_distances: Array) -> Array:
    """Return the kernel, which is 1 at a distance of zero."""
    return jnp.exp(-squared_distances)


def similarities(a: Array, b: Array) -> Array:
    """Return the kernel between each of some points and each of some others."""
    squares = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * matmul(a, b.T)
    return similarity(jnp.maximum(squares, 0))


def fading(settings: Settings, ages: Array) -> Array:
    """Return the factor by which a difference in age lessens the kernel."""
    return jnp.exp(-jnp.abs(ages) / settings.memory)


def noise_of(settings: Settings, passed: Array) -> Array:
    """Return the variance of each row's own noise."""
    return jnp.where(passed, settings.pass_noise, settings.noise)


def covariance(settings: Settings, rows: Rows) -> Array:
    """Return `K + noise`. An empty place has a 1 on the diagonal, and is otherwise zero."""
    places, used = points(settings, rows.X, rows.shipped), rows.labels >= 0
    kernel = similarities(places, places) * fading(settings, rows.ages[:, None] - rows.ages)
    kernel *= 1 + settings.pass_bias * (rows.passed[:, None] & rows.passed)
    eye = jnp.eye(len(used), dtype=kernel.dtype)
    return jnp.where(used[:, None] & used, kernel + eye * noise_of(settings, rows.passed), eye)


def widened(shipped: Array, width: int) -> Array:
    """Give the shipped probabilities a column of zeros for each new class."""
    zeros = jnp.zeros((*shipped.shape[:-1], width - shipped.shape[-1]), shipped.dtype)
    return jnp.concatenate([shipped, zeros], -1)


def errors(rows: Rows, width: int) -> Array:
    """Return `Y - P` (rows, width), which is zero for an empty place."""
    return (rows.labels[:, None] == jnp.arange(width)) - widened(rows.shipped, width)


def probabilities(
    settings: Settings, rows: Rows, known: Array, shipped: Array, error: Array, nearness: Array
) -> Array:
    """Return one row's probabilities, from the shipped ones and the `error` that is predicted.

    `nearness` is the row's similarity to the nearest of the `rows`. At zero, nothing changes.
    """
    # Rows that are all mistakes say nothing of where the mistakes end, so they reach less far.
    used = rows.labels >= 0
    mistakes = (used & (rows.labels != rows.shipped.argmax(1))).sum() / jnp.maximum(used.sum(), 1)
    trust = jnp.exp(settings.caution * mistakes.astype(error.dtype) ** 2 * jnp.log(nearness + TINY))
    scores = widened(shipped, len(known)) + trust * error
    # A score may be negative. A soft floor and a power mend that, and keep the scores' order.
    bend = (settings.softness * nearness) ** 2
    root = jnp.sqrt(scores**2 + bend + TINY**2)
    positive = jnp.where(scores > 0, root + scores, bend / (root + jnp.abs(scores))) / 2
    powers = jnp.exp((1 + settings.sharpness * nearness) * jnp.log(positive + TINY)) * known
    return powers / powers.sum()
