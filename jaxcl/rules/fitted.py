"""A fitted rule, its logits, and what all rules do on the way from cells."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor, matmul, namespace
from jaxcl._core.containers import Flags, container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.stats import Cells
from jaxcl.stats.moments import of_cells

ABSENT = -1e30  # The logit of a class that is ruled out. Unlike -inf, zero times it is zero.
MOST = {"shrinkage": 1.0, "blend": 1.0}  # Other numeric settings need only be finite.


class Status(Flags):
    """Bit flags. Zero means that all is well; `message` says what to do about the rest."""

    OK = 0
    EMPTY = 1, "No row has any weight, so no class can be predicted. Add rows."
    NOT_FINITE = 2, "The statistics hold NaN or infinity, or overflow. Check or rescale the rows."
    BAD_WEIGHTS = 4, "Equal task weights were used. Give finite weights >= 0, not all zero."
    BAD_SETTINGS = 8, "A setting is out of range. None may be negative, nor a share above 1."


class Scorer(Protocol):
    """The part of a rule that is its own: a container of arrays."""

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(rows, classes) for standardised rows. Only those of the `allowed` classes matter."""


@container
class Rule:
    """All that prediction needs. `status`, which holds `Status` flags, is public."""

    scorer: Scorer
    present: Tensor  # (classes,) whether any weight was learned
    centre: Tensor  # (features,) rows are standardised as `(row - centre) * gain`
    gain: Tensor
    temperature: Tensor
    status: Tensor
    projection: Tensor | None = None  # (columns, count) of random ReLU features to append
    knee: Tensor | None = None  # the gap to the best score at which `softened` bends


def expanded(X: Tensor, projection: Tensor | None) -> Tensor:
    """Rows with their random features appended."""
    if projection is None:
        return X
    xp = namespace(X, projection)
    return xp.hstack([X, xp.maximum(matmul(X.astype(projection.dtype), projection), 0)])


def softened(scores: Tensor, knee: Tensor | None) -> Tensor:
    """Scores whose gaps to the best grow only as a logarithm, as they would with heavy tails."""
    if knee is None:
        return scores
    xp = namespace(scores)
    best = scores.max(-1, keepdims=True)
    return xp.where(
        best > ABSENT / 2, -knee * xp.log1p((xp.maximum(best, ABSENT) - scores) / knee), best
    )


def evaluate(rule: Rule, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
    """`logits` without checks, for arrays that are all NumPy's or all JAX's."""
    X = ((expanded(X, rule.projection) - rule.centre) * rule.gain).astype(rule.temperature.dtype)
    allowed = allowed & rule.present
    scores, xp = rule.scorer.scores(X, task, allowed), namespace(X)
    if rule.knee is not None:
        scores = softened(xp.where(allowed, scores, ABSENT), rule.knee)
    return xp.where(allowed, scores / rule.temperature, ABSENT)


@any_mesh
def logits(
    rule: Rule, X: ArrayLike, task: ArrayLike | None = None, *, allowed: ArrayLike | None = None
) -> Array:
    """Scores (rows, classes), of which the largest is the prediction.

    For the Gaussian rules their softmax is the posterior. A class with no weight has -1e30.

    Args:
        rule: From `discriminant`, `mixture`, `ridge` or `transfer`.
        X: (rows, features).
        task: Unknown, one task's number, or one for each row; a number out of range is unknown.
            The transfer rule and a mixture of cells adapt to it, and the others ignore it.
        allowed: (classes,) or (rows, classes): the classes to choose among. To keep to each task's
            own, pass `cells.weights[task] > 0`.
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
    return _logits(
        rule, X, task, broadcast("allowed", allowed, rows=len(X), classes=len(rule.present))
    )


@jax.jit
def _logits(rule: Rule, X: Array, task: Array | None, allowed: Array) -> Array:
    return evaluate(rule, X, task, allowed != 0)


@any_mesh
def from_cells(
    fit: Callable[..., Scorer],
    cells: Cells,
    task_weights: ArrayLike | None,
    numbers: dict[str, ArrayLike],
    **choices: Any,
) -> Rule:
    """Check the arguments, and call `fit(moments, **numbers, **choices)` in one program.

    The `numbers` are traced, and the `choices` static.
    """
    weights = jnp.ones(len(cells.means)) if task_weights is None else jnp.asarray(task_weights)
    check_shape("task_weights", weights, tasks=len(cells.means))
    for name, value in numbers.items():
        check_shape(name, value)
        if isinstance(value, Real) and not _in_range(name, float(value)):
            limits = "in [0, 1]" if name in MOST else "finite and not negative"
            raise ValueError(f"{name} must be {limits}, not {value!r}")
    weights, numbers = jax.tree.map(lambda x: jnp.asarray(x, cells.means.dtype), (weights, numbers))
    return _from_cells(fit, cells, weights, numbers, tuple(choices.items()))


def _in_range(name: str, value: Tensor) -> Tensor:
    return (value >= 0) & (value <= MOST.get(name, 1e38))


@functools.partial(jax.jit, static_argnames=("fit", "choices"))
def _from_cells(
    fit: Callable[..., Scorer],
    cells: Cells,
    weights: Array,
    numbers: dict[str, Array],
    choices: tuple[tuple[str, Any], ...],
) -> Rule:
    moments, centre = of_cells(cells)
    sound = (weights >= 0).all() & (weights.sum() > 0) & jnp.isfinite(weights.sum())
    moments = moments.weighted(jnp.where(sound, weights, 1)[moments.task])
    scorer, present = fit(moments, **numbers, **dict(choices)), moments.by_class.weights > 0
    checked = jax.tree.leaves((scorer, centre, moments.variances))
    finite = [jnp.isfinite(leaf).all() for leaf in checked]
    faults = {
        Status.EMPTY: ~present.any(),
        Status.NOT_FINITE: ~jnp.array(finite).all(),
        Status.BAD_WEIGHTS: ~sound,
        Status.BAD_SETTINGS: ~jnp.array([_in_range(*each) for each in numbers.items()]).all(),
    }
    status = sum(fault * jnp.int32(flag) for flag, fault in faults.items())
    return Rule(scorer, present, centre, jnp.ones_like(centre), jnp.ones((), centre.dtype), status)
