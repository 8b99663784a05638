"""Covariances that several rules, and the search among them, work out from moments."""

import numpy as np

from jaxcl._core import arrays, empirical
from jaxcl._core.arrays import Tensor, diagonal, divide, matmul, namespace, solve_lower
from jaxcl.stats.moments import Moments, Pooling

# The diagonals to shrink toward, and what `describe_rule` calls each. The estimator divides columns
# by their spans first, so there the identity stands for the spans.
TARGETS = {"identity": "each column's span", "variance": "each column's variance"}
# If every class is a single point, the estimator takes this share of all rows' variance for theirs.
LEAST_VARIANCE = 1e-6
# A GPU's division is not exact, so there a single point seems to spread by a few rounding steps.
ROUNDING_STEPS = 8
# Rows show their spread once classes have this many each, or once they outnumber columns so much.
ENOUGH_ROWS_A_CLASS, ENOUGH_ROWS_A_COLUMN = 10, 2


def target_diagonal(moments: Moments, target: str) -> Tensor:
    """Return the diagonal (features,) that a target names. With `"variance"`, units cancel."""
    xp, variances = namespace(moments.means), moments.variances
    if target == "variance":
        return xp.where(variances > 0, variances, 1)
    return xp.ones_like(variances)


def shrunk(moments: Moments, by: str, shrinkage: Tensor, target: str) -> Tensor:
    """Shrink S, the covariance pooled within each `"class"` or `"cell"`, toward a diagonal T.

    The result is `(1 - shrinkage) S + (shrinkage * mean(diag(S) / T) + u) * diag(T)`, where u is
    the `_unseen_variance`. That is zero unless the classes or cells have only a few rows each.
    """
    covariance, toward = moments.covariance(by), target_diagonal(moments, target)
    level = shrinkage * (diagonal(covariance) / toward).mean()
    level += _unseen_variance(moments, by, toward)
    return arrays.add_diagonal((1 - shrinkage) * covariance, level * toward)


def _unseen_variance(moments: Moments, by: str, toward: Tensor) -> Tensor:
    """Guess the variance that classes or cells of a few rows cannot show, in units of `toward`.

    A cell is taken to vary as a class does. A class is taken to vary so much that, in n columns,
    its mean leads another's by a logit of about 2 sqrt(n). The guess fades as more rows come.
    """
    xp, variances, pooling = namespace(toward), moments.variances, moments.pooling(by)
    steps = 0 if xp is np else ROUNDING_STEPS  # Else one far class would hide the others' spread.
    rounding = (steps * xp.finfo(variances.dtype).eps) ** 2 * variances
    has_spread = (diagonal(moments.covariance(by)) > rounding).any()
    if moments.unbiased:  # This is the estimator, which chooses a shrinkage and a temperature.
        return ~has_spread * (LEAST_VARIANCE * (variances / toward).mean())
    columns = xp.maximum((variances > 0).sum(), 1).astype(variances.dtype)
    guess = (variances / toward).sum() / (2 * xp.sqrt(columns))
    if by == "cell":
        guess = (diagonal(moments.covariance("class")) / toward).mean()
        guess += _unseen_variance(moments, "class", toward)
    freedom, groups = xp.maximum(pooling.counts - 1, 0).sum(), (pooling.counts > 0).sum()
    enough = xp.minimum((ENOUGH_ROWS_A_CLASS - 1) * groups, ENOUGH_ROWS_A_COLUMN * columns)
    return guess * xp.maximum(1 - has_spread * divide(freedom, enough), 0)


def estimated_shrinkage(moments: Moments) -> float:
    """Return how far to shrink the pooled covariance toward the identity, without any folds.

    This is the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero, "Shrinkage
    Algorithms for MMSE Covariance Estimation", 2010.
    """
    scatter, features = moments.scatter("class"), np.count_nonzero(moments.variances)
    trace, counts = float(scatter.trace()), moments.by_class.counts
    squares = sum(float(np.square(row / trace).sum()) for row in scatter) if trace > 0 else 0
    if features < 2 or squares <= 1 / features:
        return 1.0
    freedom, rest = float(np.maximum(counts - 1, 0).sum()), 1 - 2 / features
    share = (rest * squares + 1) / max((freedom + rest) * (squares - 1 / features), 1)
    return min(float(f"{share:.2g}"), 1.0)


def whitened(factor: Tensor, covariance: Tensor) -> Tensor:
    """Return a covariance in the coordinates that a lower Cholesky factor whitens."""
    return solve_lower(factor, solve_lower(factor, covariance).T)


def mean_noise(moments: Moments, pooling: Pooling, factor: Tensor) -> Tensor:
    """Return what each mean's sampling error adds, on average, to half a squared distance."""
    trace = diagonal(whitened(factor, moments.covariance("class"))).sum()
    return divide(trace / 2, pooling.counts)


def normal_equations(moments: Moments) -> tuple[Tensor, Tensor]:
    """Return X'X (features, features) and Y'X (classes, features), for centred X and one-hot Y."""
    offsets = moments.by_class.means - moments.mean
    products = moments.by_class.weights[:, None] * offsets
    return moments.scatter("class") + matmul(products.T, offsets), products


def between_tasks(moments: Moments) -> tuple[Tensor, Tensor, Tensor]:
    """Measure how cells' means scatter about their classes' means.

    Returns:
        That scatter (features, features), the part of it that sampling alone would give, and the
        divisor that turns their difference into a covariance.
    """
    cells, classes = moments.by_cell.typical.sum(), moments.by_class.typical.sum()
    weight, within = moments.weights.sum(), moments.scatter("cell")
    noise = within * divide(cells - classes, weight - cells)
    return moments.scatter("class") - within, noise, weight * divide(cells - classes, cells)


def tasks_differ(moments: Moments) -> Tensor:
    """Tell whether tasks share a class, and their means differ by more than sampling explains."""
    observed, noise, _ = between_tasks(moments)
    excess = diagonal(observed) - empirical.TASKS_DIFFER * diagonal(noise)
    shared = (moments.by_cell.weights > 0).sum() > (moments.by_class.weights > 0).sum()
    return shared & ((divide(1, moments.variances) * excess).sum() > 0)
