"""The transfer rule, for a known task with few rows.

A task's offsets from the class means are random effects, with a covariance B estimated over all
tasks. With Sigma the covariance within a cell, a class mean moves toward the task's by
`B (B + Sigma / n)^-1`, and what stays uncertain about it widens the prediction.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core import container, matmul
from jaxcl.rules.gaussians import Axes

# A few tasks span a few directions, and a new task's offsets have others too.
ISOTROPIC_SHARE = 0.5


@container
class Transfer:
    """Coordinates in which Sigma is the identity and B is diagonal."""

    basis: Array  # (features, features)
    between: Array  # (features,) the diagonal of B
    class_means: Array  # (classes, features), in those coordinates


@jax.jit
def fit(within: Axes, shrinkage: float, between: Array, class_means: Array) -> Transfer:
    """Diagonalise both covariances."""
    whitener = within.basis * within.stretch(shrinkage)
    variances, vectors = jnp.linalg.eigh(matmul(whitener.T, matmul(between, whitener)))
    variances = jnp.maximum(variances, 0)
    basis = matmul(whitener, vectors)
    variances = (1 - ISOTROPIC_SHARE) * variances + ISOTROPIC_SHARE * variances.mean()
    return Transfer(basis, variances, matmul(class_means, basis))


@jax.jit
def scores(X: Array, transfer: Transfer, task_means: Array, counts: Array) -> Array:
    """Log densities (rows, classes) for one task, from its means (classes, features) and counts."""
    doubt = transfer.between / (1 + counts[:, None] * transfer.between)
    offsets = matmul(task_means, transfer.basis) - transfer.class_means
    means = transfer.class_means + counts[:, None] * doubt * offsets
    precisions, Z = 1 / (1 + doubt), matmul(X, transfer.basis)
    constants = (precisions * means**2 + jnp.log1p(doubt)).sum(1)
    return matmul(Z, (precisions * means).T) - (matmul(Z**2, precisions.T) + constants) / 2
