"""The discriminant and mixture rules.

Both whiten by the pooled covariance, shrunk toward a diagonal. The discriminant then takes the
nearest class mean. The mixture gives each *component*, a class or a cell, the covariance
`(1 - blend) * identity + blend * its own`, and sums their densities by class.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import container, einsum, matmul

LEAST_VARIANCE = 1e-6  # of a column's scale squared: for classes that are single points


@container
class Axes:
    """The pooled covariance's principal axes, in which any shrinkage is a rescaling."""

    basis: Array  # (features, features)
    variances: Array  # (features,)

    def stretch(self, shrinkage: Array | float) -> Array:
        """What to multiply each coordinate by to whiten it."""
        mean = jnp.maximum(self.variances.mean(), LEAST_VARIANCE)
        return lax.rsqrt((1 - shrinkage) * self.variances + shrinkage * mean)


@container
class Components:
    """Gaussians, each belonging to a class. Padding has a count of zero."""

    counts: Array  # (components,)
    classes: Array  # (components,)
    means: Array  # (components, features)
    factors: Array  # (components, rank, features): `factor' factor` is the covariance


@container
class Mixture:
    """Whitened components, with orthogonal factors."""

    components: Components
    variances: Array  # (components, rank) along those factors


@jax.jit
def principal_axes(pooled: Array, target: Array) -> Axes:
    """Axes for shrinking `pooled` toward a multiple of the diagonal `target`."""
    scale = lax.rsqrt(jnp.where(target > 0, target, 1))
    variances, vectors = jnp.linalg.eigh(pooled * scale[:, None] * scale)
    return Axes(scale[:, None] * vectors, jnp.maximum(variances, 0))


@jax.jit
def transform(components: Components, basis: Array) -> Components:
    """The components in other coordinates."""
    means, factors = matmul(components.means, basis), matmul(components.factors, basis)
    return Components(components.counts, components.classes, means, factors)


def log_priors(counts: Array) -> Array:
    """Up to a constant. Padding can never win."""
    return jnp.where(counts > 0, jnp.log(jnp.maximum(counts, 1)), -jnp.inf)


@jax.jit
def discriminants(
    axes: Axes, means: Array, counts: Array, shrinkages: Array
) -> tuple[Array, Array]:
    """The directions (features, shrinkages * classes) and offsets of linear scores."""
    means = matmul(means, axes.basis)
    directions = means * axes.stretch(shrinkages[:, None, None]) ** 2
    offsets = log_priors(counts) - (means * directions).sum(-1) / 2
    return matmul(axes.basis, directions.reshape(offsets.size, -1).T), offsets.ravel()


@jax.jit
def linear_scores(X: Array, directions: Array, offsets: Array) -> Array:
    """Log posteriors (rows, classes), up to a constant for each row."""
    return matmul(X, directions) + offsets


@jax.jit
def mixture(components: Components, stretch: Array) -> Mixture:
    """Whiten components that are in the axes' coordinates."""
    factors = components.factors * stretch
    variances, vectors = jnp.linalg.eigh(einsum("jad,jbd->jab", factors, factors))
    variances = jnp.maximum(variances, 0)
    if factors.shape[1] < factors.shape[2]:
        # As in probabilistic PCA: a direction counts only for what it has over those left out.
        above = variances - variances[:, :1]
        vectors *= jnp.sqrt(above / jnp.maximum(variances, 1e-30))[:, None]
        variances = above
    factors = einsum("jab,jad->jbd", vectors, factors)
    whitened = Components(
        components.counts, components.classes, components.means * stretch, factors
    )
    return Mixture(whitened, variances)


@functools.partial(jax.jit, static_argnames="classes")
def mixture_scores(
    X: Array, mixture: Mixture, blends: Array, allowed: Array, classes: int
) -> Array:
    """Log posteriors (blends, rows, classes) of whitened rows, from the `allowed` components."""
    parts = mixture.components
    count, rank, features = parts.factors.shape
    along = matmul(X, parts.factors.reshape(-1, features).T).reshape(len(X), count, rank)
    along = (along - einsum("jrd,jd->jr", parts.factors, parts.means)) ** 2
    # The row's own squared length is the same for all components, and left out.
    distances = (parts.means**2).sum(1) - 2 * matmul(X, parts.means.T)

    odds = (blends / (1 - blends))[:, None, None]
    explained = einsum("njr,bjr->bnj", along, odds / (1 + odds * mixture.variances))
    volumes = jnp.log1p(odds * mixture.variances).sum(-1)[:, None]
    logs = log_priors(parts.counts * allowed) - ((1 + odds) * (distances - explained) + volumes) / 2

    logs = jnp.moveaxis(logs, -1, 0)
    peaks = jax.ops.segment_max(logs, parts.classes, classes)
    peaks = jnp.where(jnp.isfinite(peaks), peaks, 0)
    sums = jax.ops.segment_sum(jnp.exp(logs - peaks[parts.classes]), parts.classes, classes)
    return jnp.moveaxis(peaks + jnp.log(sums), 0, -1)
