"""Ridge regression onto one-hot classes."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, add_diagonal, cholesky, divide, matmul, solve_lower
from jaxcl._core.checks import check_choice
from jaxcl.rules._shared import TARGETS, Linear, target_diagonal
from jaxcl.rules.fitted import Rule, from_cells
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

PENALTIES = (0.1, 10.0, 3.0, 1.0, 0.3, 0.03, 0.01, 1e-3, 1e-4)  # of a column's mean scatter


def ridge(
    cells: Cells,
    task_weights: ArrayLike | None = None,
    penalty: ArrayLike = 1.0,
    *,
    target: str = "identity",
) -> Rule:
    """Least squares for each class's indicator t, with an intercept b that is not penalised.

        minimise  sum over rows of weight * (t - v' x - b)^2  +  penalty * v' T v

    The logits are the fitted values, as from scikit-learn's `Ridge(alpha=penalty)`. They lie near
    0 and 1, so divide them by a temperature before a softmax. See Hastie, Tibshirani and Friedman,
    "The Elements of Statistical Learning", sections 3.4 and 4.2.

    Args:
        cells: The statistics, in any covariance form.
        task_weights: As in `discriminant`. Their scale matters, since the penalty is fixed.
        penalty: Not negative.
        target: T is the `"identity"`, or the diagonal of the columns' `"variance"`.
    """
    check_choice("target", target, TARGETS)
    return from_cells(fit, cells, task_weights, {"penalty": penalty}, target=target)


def normal_equations(moments: Moments) -> tuple[Tensor, Tensor]:
    """The centred rows' products with themselves, and with the targets (classes, features)."""
    offsets = moments.by_class.means - moments.mean
    products = moments.by_class.weights[:, None] * offsets
    return moments.scatter("class") + matmul(products.T, offsets), products


def fit(moments: Moments, penalty: Tensor, target: str) -> Linear:
    """The penalty may differ by feature."""
    classes, (scatter, products) = moments.by_class, normal_equations(moments)
    factor = cholesky(add_diagonal(scatter, penalty * target_diagonal(moments, target)))
    directions = solve_lower(factor, solve_lower(factor, products), transposed=True)
    shares = divide(classes.weights, classes.weights.sum())
    return Linear(directions, shares - matmul(directions, moments.mean))


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """Both targets, at penalties in proportion to the scatter. It has no shrinkage to fix."""

    def unit(target: str) -> float:
        mean = (moments.variances / target_diagonal(moments, target)).mean()
        return float(moments.weights.sum() * mean)

    return [
        {"penalty": float(f"{share * unit(target):.3g}"), "target": target}
        for target in TARGETS
        for share in PENALTIES
    ]
