"""The linear discriminant: the nearest class mean, after whitening by the pooled covariance."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, cholesky, solve_lower
from jaxcl._core.checks import check_choice
from jaxcl.rules._shared import TARGETS, Linear, log_priors, mean_noise, shrunk
from jaxcl.rules.fitted import Rule, from_cells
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
    """Gaussian classes that share one covariance.

    With m a class's mean and P the shrunk covariance within classes, a row x has the logit

        m' P^-1 x - m' P^-1 m / 2 + log(the class's share of the weight).

    It is scikit-learn's `LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)`. See
    Hastie, Tibshirani and Friedman, "The Elements of Statistical Learning", section 4.3.

    Args:
        cells: The statistics, in any covariance form.
        task_weights: (tasks,): each multiplies its task's rows' weights. A covariance that tasks
            share cannot be weighted by task, so there they move only the means and the priors.
        shrinkage: In [0, 1]: how far the covariance moves toward a diagonal of the same trace.
        target: That diagonal is a multiple of the `"identity"`, or of each column's `"variance"`,
            which suits columns of unlike units.
    """
    check_choice("target", target, TARGETS)
    return from_cells(fit, cells, task_weights, {"shrinkage": shrinkage}, target=target)


def fit(moments: Moments, shrinkage: Tensor, target: str) -> Linear:
    """The directions `P^-1 m`, through a Cholesky factor."""
    factor, classes = cholesky(shrunk(moments, "class", shrinkage, target)), moments.by_class
    whitened = solve_lower(factor, classes.means)
    offsets = log_priors(classes.weights) - (whitened**2).sum(1) / 2
    if moments.evened:
        offsets += mean_noise(moments, classes, factor)
    return Linear(solve_lower(factor, whitened, transposed=True), offsets)


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """Both targets, at the `shrinkage` given or at a range of them."""
    shrinkages = SHRINKAGES if shrinkage is None else (shrinkage,)
    return [{"shrinkage": each, "target": target} for target in TARGETS for each in shrinkages]
