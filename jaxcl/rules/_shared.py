"""What several rules use: the shrunk covariance, priors, and linear scores."""

from jaxcl._core.arrays import (
    Tensor,
    add_diagonal,
    diagonal,
    divide,
    matmul,
    namespace,
    solve_lower,
)
from jaxcl._core.containers import container
from jaxcl.rules.fitted import ABSENT
from jaxcl.stats.moments import Moments, Pooling

TARGETS = ("identity", "variance")
LEAST_VARIANCE = 1e-6  # of the variance over all rows: for classes that are single points


@container
class Linear:
    """Scores that take one matrix product."""

    directions: Tensor  # (classes, features)
    offsets: Tensor  # (classes,)

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(rows, classes), whatever the task."""
        return matmul(X, self.directions.T) + self.offsets


def target_diagonal(moments: Moments, target: str) -> Tensor:
    """The diagonal to shrink toward a multiple of. With `"variance"` no column's unit matters."""
    xp, variances = namespace(moments.means), moments.variances
    return (
        xp.where(variances > 0, variances, 1) if target == "variance" else xp.ones_like(variances)
    )


def shrunk(moments: Moments, by: str, shrinkage: Tensor, target: str) -> Tensor:
    """`(1 - shrinkage) S + shrinkage * mean(diag(S) / T) * diag(T)`, with S pooled `by` this."""
    covariance, toward = moments.covariance(by), target_diagonal(moments, target)
    level, overall = ((each / toward).mean() for each in (diagonal(covariance), moments.variances))
    level = namespace(covariance).where(level > 0, level, LEAST_VARIANCE * overall)
    return add_diagonal((1 - shrinkage) * covariance, shrinkage * level * toward)


def mean_noise(moments: Moments, pooling: Pooling, whitener: Tensor) -> Tensor:
    """What each mean's own error adds to half a new row's squared distance from it, on average."""
    whitened = solve_lower(whitener, solve_lower(whitener, moments.covariance("class")).T)
    return divide(diagonal(whitened).sum() / 2, pooling.counts)


def log_priors(weights: Tensor) -> Tensor:
    """The log of each share along the last axis. What has no weight can never win."""
    xp, total = namespace(weights), weights.sum(-1, keepdims=True)
    logs = xp.log(xp.where(weights > 0, weights, 1)) - xp.log(xp.where(total > 0, total, 1))
    return xp.where(weights > 0, logs, ABSENT)
