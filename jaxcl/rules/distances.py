"""How far a row lies from each class, for `novelty`.

The distance uses a covariance that is half the pooled one and half the class's own. The pooled
one alone gives the Mahalanobis distance of Lee, Lee, Lee and Shin, "A Simple Unified
Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks", 2018.
"""

from jaxcl._core.arrays import Tensor, cholesky, eigh, matmul, namespace, solve_lower
from jaxcl._core.containers import container
from jaxcl.rules.covariances import shrunk
from jaxcl.stats.moments import Moments


@container
class Distances:
    """A scorer of distances. It whitens by the pooled covariance, and uses Woodbury's identity."""

    whitener: Tensor  # the lower Cholesky factor of the pooled covariance
    means: Tensor  # (classes, features) whitened
    directions: Tensor  # (classes, rank, features) along which each class spreads the most

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Return the squared distances (rows, classes), divided by the number of features."""
        (classes, rank, features), X = self.directions.shape, solve_lower(self.whitener, X)
        squares = (X**2).sum(1)[:, None] - 2 * matmul(X, self.means.T) + (self.means**2).sum(1)
        centres = (self.directions * self.means[:, None]).sum(2)
        along = matmul(X, self.directions.reshape(classes * rank, features).T)
        along = along.reshape(len(X), classes, rank) - centres
        return namespace(X).maximum(squares - (along**2).sum(2), 0) * (2 if rank else 1) / features


def fit(moments: Moments, shrinkage: Tensor, rank: int) -> Distances:
    """Keep `rank` directions of each class's own covariance. With 0, use only the pooled one."""
    whitener = cholesky(shrunk(moments, "class", shrinkage, "identity"))
    means = solve_lower(whitener, moments.by_class.means)
    if rank == 0:
        return Distances(whitener, means, means[:, None][:, :0])
    factors = solve_lower(whitener, moments.factors("class", rank))
    variances, vectors = eigh(matmul(factors, factors.mT))
    directions = matmul(vectors.mT, factors) / (1 + abs(variances[..., None])) ** 0.5
    return Distances(whitener, means, directions)
