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
ISOTROPIC_SHARE = 0.9
COMMON_SHARE = 0.5  # of B: the part of a task's offset that all its classes have in common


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
    common, own = COMMON_SHARE * transfer.between, (1 - COMMON_SHARE) * transfer.between
    offsets = matmul(task_means, transfer.basis) - transfer.class_means
    evidence = counts[:, None] / (1 + counts[:, None] * own)
    common_doubt = common / (1 + common * evidence.sum(0))
    shift, trust = common_doubt * (evidence * offsets).sum(0), own * evidence
    means = transfer.class_means + shift + trust * (offsets - shift)
    doubt = (1 - trust) * own + (1 - trust) ** 2 * common_doubt
    precisions, Z = 1 / (1 + doubt), matmul(X, transfer.basis)
    constants = (precisions * means**2 + jnp.log1p(doubt)).sum(1)
    return matmul(Z, (precisions * means).T) - (matmul(Z**2, precisions.T) + constants) / 2
