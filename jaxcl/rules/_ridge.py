"""Ridge regression onto one-hot classes."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, add_diagonal, cholesky, divide, matmul, solve_lower
from jaxcl.rules.covariances import TARGETS, normal_equations, target_diagonal
from jaxcl.rules.fitted import Linear, Rule, from_cells
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

PENALTIES = (0.1, 10.0, 3.0, 1.0, 0.3, 0.03, 0.01, 1e-3, 1e-4)  # times the columns' mean scatter


def ridge(
    cells: Cells,
    task_weights: ArrayLike | None = None,
    penalty: ArrayLike = 1.0,
    *,
    target: str = "identity",
) -> Rule:
    """Fit least squares to each class's indicator t, with an intercept b that is not penalised.

        minimise  sum over rows of weight * (t - v' x - b)^2  +  penalty * v' T v

    The logits are the fitted values, as from scikit-learn's `Ridge(alpha=penalty)`. They lie near
    0 and 1, so divide them by a temperature before a softmax. See Hastie, Tibshirani and Friedman,
    "The Elements of Statistical Learning", sections 3.4 and 4.2.

    Args:
        cells: The statistics, in any covariance form.
        task_weights: A weight for each task (tasks,), which multiplies the weights of its rows. By
            default all are 1. Their scale matters, since the penalty does not scale with them.
        penalty: A number that is not negative. The default is 1.
        target: The matrix T: the `"identity"` (the default), or the diagonal of the columns'
            `"variance"`, which suits columns of unlike units.

    Returns:
        A `Rule`, to pass to `logits`.

    Example:
        >>> from jaxcl import rules, stats
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> cells = stats.update(stats.init(tasks=1, classes=2, features=1), X, y, task=0)
        >>> rules.logits(rules.ridge(cells), [[2.0], [3.0]]).argmax(1).tolist()
        [0, 1]
    """
    return from_cells(fit, cells, task_weights, {"penalty": penalty}, target=target)


def fit(moments: Moments, penalty: Tensor, target: str) -> Linear:
    """Solve the normal equations. The `penalty` is one number, or one for each feature."""
    classes, (scatter, products) = moments.by_class, normal_equations(moments)
    factor = cholesky(add_diagonal(scatter, penalty * target_diagonal(moments, target)))
    directions = solve_lower(factor, solve_lower(factor, products), transposed=True)
    shares = divide(classes.weights, classes.weights.sum())
    return Linear(directions, shares - matmul(directions, moments.mean))


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """List both targets, at penalties in proportion to the scatter. Ridge has no shrinkage."""
    found = []
    for target in TARGETS:
        variance = (moments.variances / target_diagonal(moments, target)).mean()
        unit = float(moments.weights.sum() * variance)
        found += [{"penalty": float(f"{x * unit:.3g}"), "target": target} for x in PENALTIES]
    return found


def describe(penalty: float, target: str) -> str:
    """Put the settings into words."""
    return f"ridge, penalty {penalty:g} in units of {TARGETS[target]}"
