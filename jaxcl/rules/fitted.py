"""A fitted rule: how it turns rows into logits, and how the public functions make one from cells.

A `Rule` holds what all rules share: the scaling of rows, the classes that were learned and the
temperature. Its `scorer` is the part that differs from rule to rule.
"""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, matmul, namespace
from jaxcl._core.checks import check_choice
from jaxcl._core.containers import Flags, container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.features.encoding import with_random_features
from jaxcl.rules.covariances import TARGETS
from jaxcl.stats import Cells
from jaxcl.stats.moments import of_cells

ABSENT = -1e30  # The logit of a class that is ruled out. Unlike -inf, zero times it is zero.
NUMBERS_PER_PASS = 2**20  # So many intermediate numbers stay in a core's cache.
FEWEST_ROWS_PER_PASS, MOST_ROWS_PER_PASS = 256, 8192

SHARES = ("shrinkage", "blend")  # These lie in [0, 1]. Other settings are finite and not negative.


class Status(Flags):
    """What went wrong in fitting a rule, as bit flags. Zero means that all is well.

    Example:
        >>> from jaxcl import rules, stats
        >>> rule = rules.ridge(stats.init(tasks=1, classes=2, features=2))
        >>> rules.Status(int(rule.status)).message
        'No row has any weight, so no class can be predicted. Add rows.'
    """

    OK = 0
    EMPTY = 1, "No row has any weight, so no class can be predicted. Add rows."
    NOT_FINITE = 2, "The statistics hold NaN or infinity, or overflow. Check or rescale the rows."
    BAD_WEIGHTS = 4, "Equal task weights were used. Give finite weights >= 0, not all zero."
    BAD_SETTINGS = 8, "A setting is out of range. None may be negative, nor a share above 1."


class Scorer(Protocol):
    """The arrays that one kind of rule has fitted, in a container.

    A scorer that projects each row onto many vectors calls them `directions` (..., features), so
    that `passes` can bound its memory.
    """

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Score standardised rows (rows, classes). Only the `allowed` classes' scores matter."""


@container
class Linear:
    """The scorer of a linear rule: one matrix product and an offset."""

    directions: Tensor  # (classes, features)
    offsets: Tensor  # (classes,)

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Score rows (rows, classes). The task makes no difference."""
        return matmul(X, self.directions.T) + self.offsets


@container
class Rule:
    """A fitted classifier: a pytree of arrays to pass to `logits`, `error` or `jaxcl.save`.

    Attributes:
        status: An integer that holds `Status` flags. The other fields are private.
    """

    scorer: Scorer
    present: Tensor  # (classes,) whether the class has any weight
    centre: Tensor  # (features,) rows are standardised as `(row - centre) * gain`
    gain: Tensor
    temperature: Tensor  # what the scores are divided by
    status: Tensor
    projection: Tensor | None = None  # (columns, count) of random ReLU features to append
    knee: Tensor | None = None  # the gap to the best score at which `softened` bends


def log_priors(weights: Tensor) -> Tensor:
    """Return the log of each weight's share along the last axis, or `ABSENT` for a zero."""
    xp, total = namespace(weights), weights.sum(-1, keepdims=True)
    logs = xp.log(xp.where(weights > 0, weights, 1)) - xp.log(xp.where(total > 0, total, 1))
    return xp.where(weights > 0, logs, ABSENT)


def softened(scores: Tensor, knee: Tensor | None) -> Tensor:
    """Shrink gaps to the best score that pass the `knee` to a logarithm, as heavy tails would."""
    if knee is None:
        return scores
    xp, best = namespace(scores), scores.max(-1, keepdims=True)
    gaps = xp.maximum(best, ABSENT) - scores
    return xp.where(best > ABSENT / 2, -knee * xp.log1p(gaps / knee), best)


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of logits (rows, classes), in float64."""
    shares = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True)


def passes(scorer: Any, rows: np.ndarray, classes: int) -> list[np.ndarray]:
    """Split rows, or their positions, into pieces small enough to score at once."""
    directions = getattr(scorer, "directions", None)
    per_row = classes if directions is None else directions.size // directions.shape[-1]
    length = max(FEWEST_ROWS_PER_PASS, min(NUMBERS_PER_PASS // max(per_row, 1), MOST_ROWS_PER_PASS))
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def evaluate(rule: Rule, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
    """Compute `logits` without checks or compiling, on arrays that are all NumPy's or all JAX's."""
    X = with_random_features(X, rule.projection)
    X = ((X - rule.centre) * rule.gain).astype(rule.temperature.dtype)
    allowed = allowed & rule.present
    scores, xp = rule.scorer.scores(X, task, allowed), namespace(X)
    if rule.knee is not None:
        scores = softened(xp.where(allowed, scores, ABSENT), rule.knee)
    return xp.where(allowed, scores / rule.temperature, ABSENT)


_compiled_evaluate = jax.jit(evaluate)


@any_mesh
def logits(
    rule: Rule, X: ArrayLike, task: ArrayLike | None = None, *, allowed: ArrayLike | None = None
) -> Array:
    """Score rows with a fitted rule. The class with the largest logit is the prediction.

    Args:
        rule: From `discriminant`, `mixture`, `ridge` or `transfer`.
        X: The rows (rows, features).
        task: One task's number, or one for each row (rows,). None, the default, or a number out of
            range means that the task is unknown. The transfer rule and a mixture of cells adapt to
            the task, and the other rules ignore it.
        allowed: Booleans (classes,) or (rows, classes): the classes to choose among, by default
            all. To keep to each task's own classes, pass `cells.weights[task] > 0`.

    Returns:
        The logits (rows, classes). For the Gaussian rules their softmax is the posterior. A class
        that has no weight, or is not allowed, gets -1e30.

    Example:
        >>> from jaxcl import rules, stats
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> cells = stats.update(stats.init(tasks=1, classes=2, features=1), X, y, task=0)
        >>> rules.logits(rules.discriminant(cells), [[2.0], [3.0]]).argmax(1).tolist()
        [0, 1]
    """
    X = jnp.asarray(X)
    columns = rule.centre.shape[-1] if rule.projection is None else len(rule.projection)
    check_shape("X", X, rows=None, features=columns)
    if task is not None:
        task = jnp.asarray(task)
        if not jnp.issubdtype(task.dtype, jnp.integer):
            raise ValueError(f"task must hold integers, not {task.dtype}")
        task = broadcast("task", task, rows=len(X)) if task.ndim else task
        task = task.astype(jnp.int32)  # Cells' numbers would overflow a narrower type.
    allowed = True if allowed is None else allowed
    allowed = broadcast("allowed", allowed, rows=len(X), classes=len(rule.present))
    return _compiled_evaluate(rule, X, task, allowed.astype(bool))


@any_mesh
def from_cells(
    fit: Callable[..., Scorer],
    cells: Cells,
    task_weights: ArrayLike | None,
    numbers: dict[str, ArrayLike],
    **choices: Any,
) -> Rule:
    """Fit a rule by `fit(moments, **numbers, **choices)`. Numbers are traced, choices static."""
    check_choice("target", choices["target"], TARGETS)
    weights = jnp.ones(len(cells.means)) if task_weights is None else jnp.asarray(task_weights)
    check_shape("task_weights", weights, tasks=len(cells.means))
    for name, value in numbers.items():
        check_shape(name, value)
        if isinstance(value, Real) and not _in_range(name, float(value)):
            limits = "in [0, 1]" if name in SHARES else "finite and not negative"
            raise ValueError(f"{name} must be {limits}, not {value!r}")
    weights, numbers = jax.tree.map(lambda x: jnp.asarray(x, cells.means.dtype), (weights, numbers))
    return _fit(fit, cells, weights, numbers, tuple(choices.items()))


def _in_range(name: str, value: Tensor) -> Tensor:
    return (value >= 0) & (value <= (1 if name in SHARES else 1e38))


@functools.partial(jax.jit, static_argnames=("fit", "choices"))
def _fit(fit: Callable, cells: Cells, weights: Array, numbers: dict, choices: tuple) -> Rule:
    moments, centre = of_cells(cells)
    usable = (weights >= 0).all() & (weights.sum() > 0) & jnp.isfinite(weights.sum())
    moments = moments.weighted(jnp.where(usable, weights, 1)[moments.task])
    scorer, present = fit(moments, **numbers, **dict(choices)), moments.by_class.weights > 0
    leaves = jax.tree.leaves((scorer, centre, moments.variances))
    faults = {
        Status.EMPTY: ~present.any(),
        Status.NOT_FINITE: ~jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all(),
        Status.BAD_WEIGHTS: ~usable,
        Status.BAD_SETTINGS: ~jnp.array([_in_range(*each) for each in numbers.items()]).all(),
    }
    status = sum(fault * jnp.int32(flag) for flag, fault in faults.items())
    return Rule(scorer, present, centre, jnp.ones_like(centre), jnp.ones((), centre.dtype), status)
