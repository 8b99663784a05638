"""Hyper-weighting: task weights chosen by gradient, through the optimal labels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import select, varying_like
from jaxcl._core.shapes import check_shape
from jaxcl.oscl._classifier import classifier, moments_on, side_errors
from jaxcl.oscl._contrast import problem_priors
from jaxcl.oscl._error import moments
from jaxcl.oscl._labels import Fit, optimize
from jaxcl.oscl._problem import Problem, pairs, side_counts
from jaxcl.oscl._status import Status

GOALS = ("worst", "mean")
SHARPNESS = 100  # The smooth maximum heeds tasks whose errors are within about 1% of the worst.
PENALTY = 10  # Exceeding a cap by 1% costs as much as 10% more of the goal.
LEAST_ERROR = 1e-30


@container
class Weighting:
    """Task weights, and what they achieve."""

    task_weights: Array  # (..., tasks)
    errors: Array  # (..., tasks), as `task_errors` gives them
    status: Array  # (...) `Status` flags, of all contrasts together


@any_mesh
@functools.partial(jax.jit, static_argnames="known_task")
def task_errors(
    problem: Problem, fit: Fit, held_out: stats.Cells | None = None, *, known_task: bool = True
) -> Array:
    """Each task's error (tasks,), averaged over the contrasts that its classes are in.

    It is the error predicted from the problem, or that on `held_out` cells. With two classes it
    is the task's error; with more, the vote's error rises and falls with it but is larger.
    """
    rule, layout = classifier(problem, fit), problem.layout
    rows = side_counts(layout, problem.counts)
    if held_out is None:
        (means, variances), priors = moments(problem, fit.labels), problem_priors(problem)[0]
    else:
        means, variances, priors = moments_on(rule, held_out)
    if layout.one_vs_all:
        owner = jnp.broadcast_to(problem.owner[:, :1], rows.shape)
    else:
        owner = problem.owner[:, pairs(problem.counts.shape[1])].swapaxes(0, 1)

    # A known task faces only its own classes; an unknown one, every class that was learned.
    if known_task:
        faced = ((rows > 0).all(-1) & (owner[..., 0] == owner[..., 1]))[..., None]
    else:
        faced = (rows.sum(1) > 0).all(-1)[:, None, None]
    alone = (priors == 1) | (owner[..., :1] != owner[..., 1:])
    weights = faced * jnp.where(alone, (priors > 0) / 2, priors)

    def by_task(values: Array) -> Array:
        return jax.ops.segment_sum(values.ravel(), owner.ravel(), problem.tasks)

    totals = by_task(weights)
    errors = by_task(weights * side_errors(rule, means, variances, known_task))
    return errors / jnp.where(totals > 0, totals, 1)


def _weighting(
    problem: Problem, weights: Array, threshold: str, held_out: stats.Cells | None
) -> Weighting:
    fit = optimize(problem, weights, threshold=threshold)
    errors = task_errors(problem, fit, held_out, known_task=threshold == "task")
    return Weighting(fit.task_weights, errors, jnp.bitwise_or.reduce(fit.status))


@any_mesh
def tune_weights(
    problem: Problem,
    goal: str = "worst",
    *,
    caps: ArrayLike | None = None,
    held_out: stats.Cells | None = None,
    threshold: str = "task",
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
) -> Weighting:
    """Find task weights for a goal. The result is never worse than equal weights, the start.

    Args:
        problem: From `problem` or `population`.
        goal: Minimise the `"worst"` or the `"mean"` of `task_errors`.
        caps: (tasks,): the most error allowed, and `inf` for no cap. If no weighting is found
            that meets them, the result is the nearest one, with `Status.CAPS_UNMET`.
        held_out: Cells to measure the errors on, in place of the problem's own predictions.
            They need a few hundred rows of every task, or the weights will chase their noise.
        threshold: As in `optimize`.
        optimizer: Any optax optimiser of the weights' logarithms; by default a decaying Adam.
        steps: Its number of steps.
    """
    check_choice("goal", goal, GOALS)
    check_count("steps", steps)
    limits = jnp.full(problem.tasks, jnp.inf) if caps is None else jnp.asarray(caps)
    check_shape("caps", limits, tasks=problem.tasks)
    limits = jnp.array(limits, problem.gram.dtype)
    return _tune(problem, goal == "worst", limits, held_out, threshold, optimizer, steps)


@functools.partial(jax.jit, static_argnames=("threshold", "optimizer", "steps"))
def _tune(
    problem: Problem,
    worst: Array,
    limits: Array,
    held_out: stats.Cells | None,
    threshold: str,
    optimizer: Any,
    steps: int,
) -> Weighting:
    descent = optax.with_extra_args_support(
        optimizer or optax.adam(optax.cosine_decay_schedule(0.3, steps), 0.7)
    )

    def cost(logits: Array) -> tuple[Array, tuple[Weighting, Array, Array]]:
        result = _weighting(problem, jax.nn.softmax(logits), threshold, held_out)
        logs = jnp.log(jnp.maximum(result.errors, LEAST_ERROR))
        excess = jax.nn.relu(logs - jnp.log(jnp.maximum(limits, LEAST_ERROR))).sum()
        sharpness = jnp.where(worst, SHARPNESS, 1)
        smooth = jax.nn.logsumexp(sharpness * logs) / sharpness
        exact = jnp.where(worst, logs.max(), smooth)
        return smooth + PENALTY * excess, (result, excess, exact)

    def step(_: int, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        logits, state, best = carry
        (value, found), gradient = jax.value_and_grad(cost, has_aux=True)(logits)
        better = (found[1] < best[1]) | ((found[1] == best[1]) & (found[2] < best[2]))
        # Across a cap the gradient jumps. Bounding it keeps an adaptive optimiser's step useful.
        gradient /= jnp.maximum(1, jnp.abs(gradient).max() / 0.05)
        updates, state = descent.update(
            gradient,
            state,
            logits,
            value=value,
            grad=gradient,
            value_fn=lambda logits: cost(logits)[0],
        )
        return logits + updates.astype(logits.dtype), state, select(better, found, best)

    logits, never = jnp.zeros_like(limits), jnp.array(jnp.inf, limits.dtype)
    nothing = Weighting(jax.nn.softmax(logits), logits + jnp.nan, jnp.int32(Status.NOT_FINITE))
    start = varying_like(
        (logits, descent.init(logits), (nothing, never, never)), problem, limits, held_out
    )
    best, excess, _ = lax.fori_loop(0, steps, step, start)[2]
    unmet = jnp.where(excess > 0, jnp.int32(Status.CAPS_UNMET), 0)
    return Weighting(best.task_weights, best.errors, best.status | unmet)


@any_mesh
@functools.partial(jax.jit, static_argnames=("first", "second", "threshold"))
def trade_off(
    problem: Problem,
    shares: ArrayLike,
    first: int = 0,
    second: int = 1,
    *,
    held_out: stats.Cells | None = None,
    threshold: str = "task",
) -> Weighting:
    """The errors as the `first` task takes each of these `shares` (points,), the `second` the rest.

    Other tasks have no weight. The options are those of `tune_weights`.
    """
    check_shape("shares", shares, points=None)
    if first == second or not {first, second} <= set(range(problem.tasks)):
        raise ValueError(
            f"first and second must be two of the {problem.tasks} tasks, not {first} and {second}"
        )

    def point(share: Array) -> Weighting:
        weights = jnp.zeros(problem.tasks, problem.gram.dtype)
        weights = weights.at[first].set(share).at[second].set(1 - share)
        return _weighting(problem, weights, threshold, held_out)

    return jax.vmap(point)(jnp.asarray(shares, problem.gram.dtype))
