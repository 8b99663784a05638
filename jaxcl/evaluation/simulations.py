"""The two papers' synthetic data, as pure JAX, so that a sweep can draw it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.meshes import any_mesh

__all__ = ["agreements", "gaussian_cells", "related_means", "shifted_users"]

OFFLINE_ACCURACY = (0.55, 0.80)
USER_ACCURACY = (0.50, 0.80)
BROKEN_ACCURACY = (0.20, 0.50)


@any_mesh
def agreements(key: Array, accuracies: ArrayLike, steps: int) -> Array:
    """Agreements (..., steps, experts), as int8, of independent experts with these accuracies."""
    accuracies = jnp.asarray(accuracies)[..., None, :]
    shape = (*accuracies.shape[:-2], steps, accuracies.shape[-1])
    return jnp.where(jax.random.uniform(key, shape) < accuracies, 1, -1).astype(jnp.int8)


class Users(NamedTuple):
    """Simulated users of one set of experts."""

    offline: Array  # (offline rows, experts) agreements
    agreement: Array  # (users, steps, experts)
    accuracies: Array  # (users, experts)


@any_mesh
def shifted_users(
    key: Array,
    users: int,
    steps: int,
    experts: int = 20,
    *,
    broken: float = 0.0,
    offline_rows: int = 1000,
) -> Users:
    """Accuracies from U(0.55, 0.8) offline, drawn again from U(0.5, 0.8) for each user.

    For each user a share of them, `broken`, has accuracies from U(0.2, 0.5) instead.
    """
    keys = jax.random.split(key, 6)

    def draw(key: Array, shape: tuple[int, ...], limits: tuple[float, float]) -> Array:
        return jax.random.uniform(key, shape, minval=limits[0], maxval=limits[1])

    shape = (users, experts)
    is_broken = jax.random.uniform(keys[0], shape).argsort(1) < round(broken * experts)
    accuracies = jnp.where(
        is_broken, draw(keys[1], shape, BROKEN_ACCURACY), draw(keys[2], shape, USER_ACCURACY)
    )
    offline = agreements(keys[3], draw(keys[4], (experts,), OFFLINE_ACCURACY), offline_rows)
    return Users(offline, agreements(keys[5], accuracies, steps), accuracies)


@any_mesh
def related_means(relatedness: ArrayLike, features: int) -> Array:
    """Means (tasks, 2, features), opposite for the two classes, for each task's relatedness.

    With relatedness beta a mean is `beta * first axis + sqrt(1 - beta^2) * last axis`.
    """
    beta = jnp.asarray(relatedness, float)
    mean = jnp.zeros((len(beta), features), beta.dtype)
    mean = mean.at[:, 0].set(beta).at[:, -1].add(jnp.sqrt(1 - beta**2))
    return jnp.stack([mean, -mean], 1)


@any_mesh
def gaussian_cells(key: Array, means: Array, rows: ArrayLike, most_rows: int) -> stats.Cells:
    """The statistics of rows drawn about `means` (tasks, classes, features) with unit covariance.

    `rows`, the size of each cell, may be traced; the static `most_rows` bounds it.
    """
    tasks, classes, features = means.shape
    shape = (tasks, classes, most_rows)
    X = means[:, :, None] + jax.random.normal(key, (*shape, features), means.dtype)
    task, y, rank = jnp.indices(shape)
    mask = rank < jnp.broadcast_to(jnp.asarray(rows), shape[:2])[..., None]
    cells = stats.init(tasks, classes, features, dtype=means.dtype)
    return stats.update(cells, X.reshape(-1, features), y.ravel(), task.ravel(), mask.ravel())
