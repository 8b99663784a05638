"""The linear discriminant: the nearest class mean, after whitening by the pooled covariance."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, cholesky, solve_lower
from jaxcl.rules.covariances import TARGETS, mean_noise, shrunk
from jaxcl.rules.fitted import Linear, Rule, from_cells, log_priors
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

SHRINKAGES = (0.3, 1.0, 0.9, 0.6, 0.1, 0.03, 0.01, 1e-3, 1e-4)


def discriminant(
    cells: Cells,
    task_weights: ArrayLike | None = None,
    shrinkage: ArrayLike = 0.1,
    *,
    target: str = "identity",
) -> Rule:
    """Fit Gaussian classes that share one covariance.

    With m a class's mean and P the shrunk covariance within classes, a row x has the logit

        m' P^-1 x - m' P^-1 m / 2 + log(the class's share of the weight).

    It equals scikit-learn's `LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)`. See
    Hastie, Tibshirani and Friedman, "The Elements of Statistical Learning", section 4.3.

    The two differ for few-shot learning: with under ten rows a class and under about two rows a
    column, P gains a guess at the spread that the rows cannot show. That keeps logits moderate.

    Args:
        cells: The statistics, in any covariance form.
        task_weights: A weight for each task (tasks,), which multiplies the weights of its rows. By
            default all are 1. If tasks share one stored covariance, these weights move only the
            means and the priors.
        shrinkage: How far the covariance moves toward a diagonal, in [0, 1]. The default is 0.1.
        target: That diagonal: a multiple of the `"identity"` (the default), or of each column's
            `"variance"`, which suits columns of unlike units.

    Returns:
        A `Rule`, to pass to `logits`.

    Example:
        >>> from jaxcl import rules, stats
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> cells = stats.update(stats.init(tasks=1, classes=2, features=1), X, y, task=0)
        >>> rule = rules.discriminant(cells, shrinkage=0.3)
        >>> rules.logits(rule, [[2.0], [3.0]]).argmax(1).tolist()
        [0, 1]
    """
    return from_cells(fit, cells, task_weights, {"shrinkage": shrinkage}, target=target)


def fit(moments: Moments, shrinkage: Tensor, target: str) -> Linear:
    """Solve for the directions `P^-1 m` through a Cholesky factor."""
    factor, classes = cholesky(shrunk(moments, "class", shrinkage, target)), moments.by_class
    means = solve_lower(factor, classes.means)
    offsets = log_priors(classes.weights) - (means**2).sum(1) / 2
    if moments.evened:
        offsets += mean_noise(moments, classes, factor)
    return Linear(solve_lower(factor, means, transposed=True), offsets)


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """List both targets, each at the `shrinkage` given or at a range of shrinkages."""
    shrinkages = SHRINKAGES if shrinkage is None else (shrinkage,)
    return [{"shrinkage": each, "target": target} for target in TARGETS for each in shrinkages]


def describe(shrinkage: float, target: str) -> str:
    """Put the settings into words."""
    return f"discriminant, shrinkage {shrinkage:g} toward {TARGETS[target]}"
