"""A rule's error over all classes, smoothed so that it has a gradient."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.arrays import cholesky, divide, matmul
from jaxcl._core.checks import check_count
from jaxcl._core.meshes import any_mesh
from jaxcl._core.shapes import check_shape
from jaxcl.rules.fitted import ABSENT, Rule, evaluate
from jaxcl.stats import Cells, covariances

# The step at a margin of zero is spread over this share of the margins' standard deviation. That
# is like adding logistic noise to them, so the draws are narrowed by as much.
SMOOTHING = 0.1
NARROWING = (1 + (math.pi * SMOOTHING) ** 2 / 3) ** -0.5


def smooth_mistakes(scores: Array, label: Array, weights: Array, smoothing: float) -> Array:
    """Say how nearly wrong each row's scores (rows, classes) are, from 0 for right to 1 for wrong.

    A row's *margin* is its own class's lead over the best rival. The step at a margin of zero is
    smoothed in proportion to the spread of all margins, so the scores' scale does not matter. The
    rows' `weights` (rows,) count in that spread.
    """
    is_own = jnp.arange(scores.shape[1]) == jnp.reshape(label, (-1, 1))
    own, rival = jnp.where(is_own, scores, 0).sum(1), jnp.where(is_own, ABSENT, scores).max(1)
    contested = ~(jnp.minimum(own, rival) <= ABSENT / 2)  # A NaN stays one, and is never right.
    margins = jnp.where(contested, own - rival, 0)
    shares = divide(weights * contested, (weights * contested).sum())
    mean = (shares * margins).sum()
    # One row has no spread, and then its own margin sets the scale.
    variance = (shares * (margins - mean) ** 2).sum() + (mean / 100) ** 2
    width = smoothing * jnp.sqrt(jnp.where(variance > 0, variance, 1))
    return jnp.where(contested, jax.nn.sigmoid(-margins / width), own <= ABSENT / 2)


@any_mesh
def error(
    rule: Rule, other_cells: Cells, key: Array, *, known_task: bool = False, draws: int = 512
) -> Array:
    """Estimate each task's error on rows that have the statistics of `other_cells`.

    It draws Gaussian rows with each cell's mean and covariance, and counts mistakes with a smooth
    step, so it is differentiable in the rule and in the cells. Use it to descend, and not as a
    forecast: real rows have heavier tails, so it is too low. That is worst for a mixture, and on
    the cells that the rule was fitted to.

    Args:
        rule: A fitted rule.
        other_cells: Statistics of any number of tasks, with the rule's classes and features.
        key: A random key. The same key gives the same draws.
        known_task: Whether the rule is told each row's task. By default it is not.
        draws: How many rows to draw for each cell, in mirrored pairs. The default is 512.

    Returns:
        The errors (tasks,) over all classes. A task's classes count by their weights, and a task
        with no weight has the error 0. If the rule or the cells are not finite, the error is NaN.

    Example:
        >>> import jax
        >>> from jaxcl import rules, stats
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> cells = stats.update(stats.init(tasks=1, classes=2, features=1), X, y, task=0)
        >>> rules.error(rules.discriminant(cells), cells, jax.random.key(0)).round(2).tolist()
        [0.0]
    """
    check_count("draws", draws, least=2)
    classes, features = len(rule.present), len(rule.centre)
    check_shape("other_cells", other_cells.means, tasks=None, classes=classes, features=features)
    return _error(rule, other_cells, key, bool(known_task), -(-draws // 2))


@functools.partial(jax.jit, static_argnames=("known_task", "pairs"))
def _error(rule: Rule, cells: Cells, key: Array, known_task: bool, pairs: int) -> Array:
    tasks, classes, features = cells.means.shape
    roots = NARROWING * jax.vmap(_root)(covariances(cells).reshape(-1, features, features))

    @jax.checkpoint  # The gradient keeps one cell's draws at a time.
    def of_cell(cell: Array) -> Array:
        task, label = jnp.divmod(cell, classes)
        noise = jax.random.normal(jax.random.fold_in(key, cell), (pairs, features), roots.dtype)
        offsets = matmul(noise, roots[cell // (tasks * classes // len(roots))].T)
        X = cells.means[task, label] + jnp.concatenate([offsets, -offsets])
        scores = evaluate(rule, X, task if known_task else None, rule.present)
        return smooth_mistakes(scores, label, jnp.ones(len(X), scores.dtype), SMOOTHING).mean()

    errors = lax.map(of_cell, jnp.arange(tasks * classes)).reshape(tasks, classes)
    return divide((cells.weights * errors).sum(1), cells.weights.sum(1))


def _root(covariance: Array) -> Array:
    """Return a Cholesky factor, having put the columns that vary far less than the others last.

    A column passes its correlations on to all later ones, and those of a nearly constant column
    swing at the least change of a row. The order is coarse, so that a small step seldom changes it.
    """
    variances = covariance.diagonal()
    order = jnp.argsort(-jnp.ceil(jnp.log10(divide(variances, variances.max()) + 1e-30)))
    return cholesky(covariance[order][:, order])[order.argsort()] * (variances > 0)[:, None]
