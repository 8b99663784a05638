"""The synthetic data of the two papers. All is pure JAX, so a sweep can draw it.

An *agreement* is +1 where an expert is right about a row, and -1 where it is wrong.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.meshes import any_mesh

__all__ = ["agreements", "gaussian_cells", "related_means", "shifted_users"]

# The ranges from which experts' accuracies are drawn.
OFFLINE_ACCURACY = (0.55, 0.80)
USER_ACCURACY = (0.50, 0.80)
BROKEN_ACCURACY = (0.20, 0.50)


@any_mesh
def agreements(key: Array, accuracies: ArrayLike, steps: int) -> Array:
    """Draw the agreements of experts that err independently.

    Args:
        key: A JAX random key.
        accuracies: Each expert's chance of being right (..., experts).
        steps: The number of rows.

    Returns:
        Agreements (..., steps, experts), as int8.

    Example:
        >>> agreements(jax.random.key(0), jnp.array([1.0, 0.0]), steps=2).tolist()
        [[1, -1], [1, -1]]
    """
    accuracies = jnp.asarray(accuracies)[..., None, :]
    shape = (*accuracies.shape[:-2], steps, accuracies.shape[-1])
    return jnp.where(jax.random.uniform(key, shape) < accuracies, 1, -1).astype(jnp.int8)


class SimulatedUsers(NamedTuple):
    """The result of `shifted_users`. It unpacks as a tuple."""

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
) -> SimulatedUsers:
    """Draw users for whom the experts are not as good as they were offline, as in the IST paper.

    Offline, each expert's accuracy is uniform between 0.55 and 0.8. For each user it is drawn
    again, between 0.5 and 0.8.

    Args:
        key: A JAX random key.
        users: The number of users.
        steps: The number of rows for each user.
        experts: The number of experts. The default is 20.
        broken: The share of the experts that are worse than chance for each user, with accuracies
            between 0.2 and 0.5. The default is 0.
        offline_rows: The number of offline rows. The default is 1,000.

    Returns:
        A named tuple of the `offline` agreements (offline rows, experts), the users' `agreement`
        (users, steps, experts), and the users' true `accuracies` (users, experts).

    Example:
        >>> shifted_users(jax.random.key(0), users=3, steps=50).agreement.shape
        (3, 50, 20)
    """
    keys = jax.random.split(key, 6)

    def draw(key: Array, shape: tuple[int, ...], limits: tuple[float, float]) -> Array:
        return jax.random.uniform(key, shape, minval=limits[0], maxval=limits[1])

    shape = (users, experts)
    is_broken = jax.random.uniform(keys[0], shape).argsort(1) < round(broken * experts)
    poor, usual = draw(keys[1], shape, BROKEN_ACCURACY), draw(keys[2], shape, USER_ACCURACY)
    accuracies = jnp.where(is_broken, poor, usual)
    offline = agreements(keys[3], draw(keys[4], (experts,), OFFLINE_ACCURACY), offline_rows)
    return SimulatedUsers(offline, agreements(keys[5], accuracies, steps), accuracies)


@any_mesh
def related_means(relatedness: ArrayLike, features: int) -> Array:
    """Make the class means of related tasks, as in the OSCL paper.

    With relatedness beta, a task's first class has the mean `beta * first axis + sqrt(1 - beta^2) *
    last axis`, and its second class has the opposite mean.

    Args:
        relatedness: Each task's beta (tasks,), from -1 to 1.
        features: The number of features.

    Returns:
        Means (tasks, 2, features) of unit length.

    Example:
        >>> related_means([1.0, 0.0], features=3)[:, 0].tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    beta = jnp.asarray(relatedness, float)
    mean = jnp.zeros((len(beta), features), beta.dtype)
    mean = mean.at[:, 0].set(beta).at[:, -1].add(jnp.sqrt(1 - beta**2))
    return jnp.stack([mean, -mean], 1)


@any_mesh
def gaussian_cells(key: Array, means: Array, rows: ArrayLike, most_rows: int) -> stats.Cells:
    """Draw Gaussian rows with the identity for covariance, and return their statistics.

    Args:
        key: A JAX random key.
        means: Each cell's mean (tasks, classes, features).
        rows: Each cell's number of rows: one number, or (tasks, classes). JAX may trace it.
        most_rows: A plain integer that is at least as large as any of `rows`.

    Returns:
        The `stats.Cells` of those rows.
    """
    tasks, classes, features = means.shape
    shape = (tasks, classes, most_rows)
    X = means[:, :, None] + jax.random.normal(key, (*shape, features), means.dtype)
    task, y, rank = jnp.indices(shape)
    mask = rank < jnp.broadcast_to(jnp.asarray(rows), shape[:2])[..., None]
    cells = stats.init(tasks, classes, features, dtype=means.dtype)
    return stats.update(cells, X.reshape(-1, features), y.ravel(), task.ravel(), mask.ravel())
