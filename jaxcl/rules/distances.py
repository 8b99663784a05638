"""How far a row lies from each class, by a covariance half pooled and half the class's own.

The pooled one alone gives the Mahalanobis distance of Lee, Lee, Lee and Shin, "A Simple Unified
Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks", 2018.
"""

from jaxcl._core.arrays import Tensor, cholesky, eigh, matmul, namespace, solve_lower
from jaxcl._core.containers import container
from jaxcl.rules._shared import shrunk
from jaxcl.stats.moments import Moments


@container
class Distances:
    """Woodbury's identity, after whitening by the pooled covariance."""

    whitener: Tensor  # its lower Cholesky factor
    means: Tensor  # (classes, features)
    directions: Tensor  # (classes, rank, features) along which a class's own spread excuses a row

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(rows, classes): the squared distances, for each feature."""
        (classes, rank, features), X = self.directions.shape, solve_lower(self.whitener, X)
        squares = (
            (X**2).sum(1, keepdims=True) - 2 * matmul(X, self.means.T) + (self.means**2).sum(1)
        )
        along = matmul(X, self.directions.reshape(classes * rank, features).T)
        along = along.reshape(len(X), classes, rank) - (self.directions * self.means[:, None]).sum(
            2
        )
        return namespace(X).maximum(squares - (along**2).sum(2), 0) * (2 if rank else 1) / features


def fit(moments: Moments, shrinkage: Tensor, rank: int) -> Distances:
    """Each class's own covariance keeps `rank` directions. With 0, only the pooled one is used."""
    whitener = cholesky(shrunk(moments, "class", shrinkage, "identity"))
    means = solve_lower(whitener, moments.by_class.means)
    if rank == 0:
        return Distances(whitener, means, means[:, None][:, :0])
    factors = solve_lower(whitener, moments.factors("class", rank))
    variances, vectors = eigh(matmul(factors, factors.mT))
    directions = matmul(vectors.mT, factors) / (1 + abs(variances[..., None])) ** 0.5
    return Distances(whitener, means, directions)
