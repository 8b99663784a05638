"""The regression's formulas: how alike two rows are, and how their weights give probabilities."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.corrections._settings import Settings

TINY = 1e-12  # Keeps roots and logarithms of zero, and their gradients, finite.
TIP = 0.01  # The kernel's point is rounded within this distance, which hides float32's errors.
LARGEST = 1e15  # The square of a feature must be finite in float32.
FURTHEST = 1e4  # in scales. A value beyond this is cut, so that no square overflows.
KNEE = 2.0  # Beyond this many scales a value grows as its square root, so one column cannot rule.


@container
class Rows:
    """The rows that a person's learner keeps.

    Attributes:
        X: Their features (budget, features).
        shipped: The shipped model's probabilities (budget, classes).
        labels: The class that each was learned as, or -1 for an empty place.
        passed: Whether each was an answer that was let pass.
        ages: The number of labelled rows that have come since each.
    """

    X: Array
    shipped: Array
    labels: Array
    passed: Array
    ages: Array


def cleaned(x: Array, shipped: Array) -> tuple[Array, Array, Array]:
    """Return a row that is safe to compute with, and whether it was sound."""
    is_sound = ((shipped >= 0) & (shipped <= LARGEST)).all() & (shipped > TINY).any()
    shipped, is_finite = jnp.where(is_sound, shipped, 1), jnp.abs(x) <= LARGEST
    return jnp.where(is_finite, x, 0), shipped / shipped.sum(), is_sound & is_finite.all()


def scaled_to(settings: Settings, X: Array, used: Array, guess: float = 0) -> Settings:
    """Return the settings with the centres and scales of the rows that are `used`.

    A few rows show little of a scale. So with a `guess` it is at least `guess * centre / rows`, or
    1 if a column has held only zeros. With none, a constant column has scale 0 and is ignored.
    """
    shares = used.astype(X.dtype) / jnp.maximum(used.sum(), 1)
    first = matmul((jnp.arange(len(X)) == used.argmax()).astype(X.dtype), X)
    centres = first + matmul(shares, X - first[None])  # This is exact for a constant column.
    variances = matmul(shares, (X - centres[None]) ** 2)
    variances += (guess * centres * shares.max()) ** 2
    scales = jnp.sqrt(jnp.where(variances > 0, variances, 1)) * ((variances > 0) | (guess > 0))
    return replace(settings, centres=centres, scales=scales)


def point(settings: Settings, x: Array, shipped: Array) -> Array:
    """Place a row in the space in which distances are measured.

    The columns' squared differences are averaged, so that their number does not matter.
    """
    varies = settings.scales > 0
    z = (x - settings.centres) * (varies / jnp.where(varies, settings.scales, 1))
    z = jnp.clip(z, -FURTHEST, FURTHEST)
    z = z / jnp.sqrt(jnp.sqrt(1 + (z / KNEE) ** 2))
    columns = jnp.maximum(varies.sum(), 1).astype(z.dtype)
    answers = settings.shipped_relevance * jnp.sqrt(shipped + TINY)
    return jnp.concatenate([z * (settings.relevance / jnp.sqrt(columns)), answers])


points = jax.vmap(point, (None, 0, 0))


def similarity(squared_distances: Array) -> Array:
    """Return the kernel, `exp(-distance)`. Its point lets a correction stand among other rows."""
    return jnp.exp(TIP - jnp.sqrt(squared_distances + TIP**2))


def similarities(a: Array, b: Array) -> Array:
    """Return the kernel between each of some points and each of some others."""
    squares = (a**2).sum(1)[:, None] + (b**2).sum(1)[None] - 2 * matmul(a, b.T)
    return similarity(jnp.maximum(squares, 0))


def fading(settings: Settings, ages: Array) -> Array:
    """Return the factor by which a difference in age lessens the kernel."""
    return jnp.exp(-jnp.abs(ages) / settings.memory)


def noise_of(settings: Settings, passed: Array) -> Array:
    """Return the variance of each row's own noise."""
    return jnp.where(passed, settings.pass_noise, settings.noise)


def covariance(settings: Settings, rows: Rows) -> Array:
    """Return `K + noise`. An empty place has a 1 on the diagonal, and is otherwise zero.

    A person who overlooks a mistake overlooks its neighbours too. So the answers that were let pass
    share some of their noise, and no number of them can outweigh a correction.
    """
    places, used = points(settings, rows.X, rows.shipped), rows.labels >= 0
    kernel = similarities(places, places) * fading(settings, rows.ages[:, None] - rows.ages[None])
    kernel *= 1 + settings.pass_bias * (rows.passed[:, None] & rows.passed[None])
    eye = jnp.eye(len(used), dtype=kernel.dtype)
    noise = eye * noise_of(settings, rows.passed)[None]
    return jnp.where(used[:, None] & used[None], kernel + noise, eye)


def one_hot(rows: Rows, width: int) -> Array:
    """Return the rows' labels as a matrix (budget, width), with zeros for an empty place."""
    return (rows.labels[:, None] == jnp.arange(width)[None]).astype(rows.X.dtype)


def probabilities(
    settings: Settings, rows: Rows, known: Array, shipped: Array, weights: Array, nearness: Array
) -> Array:
    """Return one row's probabilities of the `known` classes, and zeros for the others.

    Args:
        settings: The learner's settings.
        rows: The rows that are kept.
        known: Which classes are shipped, or have been used.
        shipped: The shipped model's probabilities for this row.
        weights: The regression's weight for each kept row, `(K + noise)^-1 k`.
        nearness: The row's similarity to the nearest of them. At zero, nothing changes.
    """

    def widened(values: Array) -> Array:
        return jnp.concatenate([values, jnp.zeros(len(known) - len(values), values.dtype)])

    distance = -jnp.log(nearness + TINY)
    mistakes = _mean(rows, rows.labels != rows.shipped.argmax(1))
    # A model that is often wrong for this person has less say in the classes not yet shown.
    spared = widened(_spared(rows, shipped, weights, distance * (1 - mistakes)))
    # Rows that are all mistakes do not show where the mistakes end, so they reach less far.
    weights *= jnp.exp(-settings.caution * mistakes**2 * distance)
    theirs = matmul(weights, rows.shipped)
    left = shipped - theirs + settings.takeover * (theirs - weights.sum() * shipped)
    scores = widened(left) + matmul(weights, one_hot(rows, len(known)))
    # The scores share out whatever is not spared.
    shares = _positive(settings, scores, nearness) * known
    shares, shipped = (1 - spared) * shares / shares.sum(), widened(shipped)
    return spared * shipped + ((1 - spared) * shipped).sum() * shares / (shares.sum() + TINY)


def _positive(settings: Settings, scores: Array, nearness: Array) -> Array:
    """Make the scores positive and keep their order, by a soft floor and a power."""
    bend = (settings.softness * nearness) ** 2
    root = jnp.sqrt(scores**2 + bend + TINY)
    floored = jnp.where(scores > 0, root + scores, bend / (root + jnp.abs(scores))) / 2
    return jnp.exp((1 + settings.sharpness * nearness) * jnp.log(floored + TINY))


def _spared(rows: Rows, shipped: Array, weights: Array, distance: Array) -> Array:
    """Return the share of each class's shipped probability that the kept rows may not take away.

    Rows of walking do not tell what this person's stairs look like. So a class that they have
    hardly shown is spared, unless the row is right beside a kept one. Nor is it spared if it is the
    very mistake that they correct, in the row's neighbours or in much of all that they do.
    """
    labels, neighbours = one_hot(rows, len(shipped)), weights.clip(0)
    unshown = (1 - labels.sum(0) / empirical.ROWS_TO_SHOW).clip(0)
    nearby = matmul(neighbours, rows.shipped) / (neighbours.sum() + TINY)
    excess = (shipped - nearby).clip(0) / (shipped + TINY)
    trust = (1 - _mean(rows, rows.shipped * (1 - labels)) / empirical.HABITUAL_MISTAKE).clip(0)
    away = distance * excess**2 * trust / empirical.UNSHOWN_REACH
    return unshown * (1 - jnp.exp(-(away**2)))


def _mean(rows: Rows, values: Array) -> Array:
    """Average some values over the places that hold a row."""
    used = (rows.labels >= 0).astype(rows.X.dtype)
    return matmul(used, values.astype(used.dtype)) / jnp.maximum(used.sum(), 1)
