"""Choose task weights for a goal, by gradient through the optimal labels."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core import empirical
from jaxcl._core.arrays import divide
from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.descent import descend
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import varying_like
from jaxcl._core.shapes import check_shape
from jaxcl._core.streams import flags_of
from jaxcl.oscl._classifier import classifier, moments_on, side_errors
from jaxcl.oscl._labels import Fit, Status, moments, optimize
from jaxcl.oscl._problem import Problem

SHARPNESS = 100  # The smooth maximum heeds tasks whose errors are within about 1% of the worst.
STEEPEST = 0.05  # Across a cap the gradient jumps. This bound keeps Adam's next steps useful.
LEAST_ERROR = 1e-30  # An error of zero would have no logarithm.


@container
class Weighting:
    """Task weights and what they achieve, from `tune_weights` or `trade_off`.

    From `trade_off`, every field has a first axis with an entry for each share.

    Attributes:
        task_weights: (tasks,), which sum to one.
        errors: Each task's error (tasks,), as `task_errors` gives it.
        status: The `Status` flags of all contrasts together.
    """

    task_weights: Array
    errors: Array
    status: Array


@any_mesh
@functools.partial(jax.jit, static_argnames="known_task")
def task_errors(
    problem: Problem, fit: Fit, held_out: stats.Cells | None = None, *, known_task: bool = True
) -> Array:
    """Compute each task's error, averaged over the contrasts that its classes are in.

    With two classes this is the task's error. With more, the error of the vote rises and falls
    with it, but is larger.

    Args:
        problem: From `problem` or `population`.
        fit: The labels, from `optimize` or `plain`.
        held_out: Cells to measure the errors on. By default they are predicted from the problem.
        known_task: Whether the task will be known at prediction. The default is true.

    Returns:
        The errors (tasks,).
    """
    rule, owner = classifier(problem, fit), problem.side_owners
    if held_out is None:
        (means, variances), priors = moments(problem, fit.labels), problem.priors()
    else:
        means, variances, priors = moments_on(rule, held_out)

    # A known task faces only its own classes. An unknown one faces every class that was learned.
    one_owner = owner[..., :1] == owner[..., 1:]
    if known_task:
        faced = problem.valid[..., None] & one_owner
    else:
        faced = (problem.layout.side_counts(problem.counts).sum(1) > 0).all(-1)[:, None, None]
    # A side that is alone in its task counts as half of a contrast.
    weights = faced * jnp.where((priors == 1) | ~one_owner, (priors > 0) / 2, priors)

    errors = weights * side_errors(rule, means, variances, known_task)
    by_task = jnp.zeros(problem.tasks, errors.dtype).at[owner]
    return divide(by_task.add(errors), by_task.add(weights))


def _weighting(problem: Problem, weights: Array, threshold: str, held_out: Any) -> Weighting:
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
    """Find the task weights that best meet a goal.

    The search starts from equal weights, and its result is never worse than they are.

    Args:
        problem: From `problem` or `population`.
        goal: Minimise the `"worst"`, the default, or the `"mean"` of `task_errors`.
        caps: The largest error allowed for each task (tasks,), with `inf` for no cap. If no weights
            are found that meet the caps, the nearest are returned, with `Status.CAPS_UNMET`.
        held_out: Cells to measure the errors on. By default they are predicted from the problem.
            Every task needs a few hundred rows here, or the weights will fit their noise.
        threshold: `"task"`, the default, if the task will be known at prediction, or `"shared"`.
        optimizer: An optax optimiser for the weights' logarithms. The default is Adam, with a
            learning rate that decays.
        steps: The optimiser's number of steps. The default is 100.

    Returns:
        A `Weighting`. examples/hyper_weighting.py is a whole program that uses it.
    """
    check_choice("goal", goal, ("worst", "mean"))
    check_count("steps", steps)
    caps = jnp.array([jnp.inf] * problem.tasks if caps is None else caps, problem.gram.dtype)
    check_shape("caps", caps, tasks=problem.tasks)
    # The goal and its caps are traced, so that all goals share one compiled program.
    return _tune(problem, (goal == "worst", caps), held_out, threshold, optimizer, steps)


@functools.partial(jax.jit, static_argnames=("threshold", "optimizer", "steps"))
def _tune(
    problem: Problem, goal: tuple, held_out: Any, threshold: str, optimizer: Any, steps: int
) -> Weighting:
    worst, caps = goal

    def cost(logits: Array, _: Any) -> tuple[Array, tuple[Weighting, Array, Array]]:
        result = _weighting(problem, jax.nn.softmax(logits), threshold, held_out)
        logs = jnp.log(jnp.maximum(result.errors, LEAST_ERROR))
        excess = jax.nn.relu(logs - jnp.log(jnp.maximum(caps, LEAST_ERROR))).sum()
        sharpness = jnp.where(worst, SHARPNESS, 1)
        smooth = jax.nn.logsumexp(sharpness * logs) / sharpness
        exact = jnp.where(worst, logs.max(), smooth)
        return smooth + empirical.CAP_PENALTY * excess, (result, excess, exact)

    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.3, steps), 0.7)
    equal = varying_like(jnp.zeros_like(caps), problem, caps, held_out)
    blank = Weighting(equal, equal, jnp.int32(0)), equal[0], equal[0]
    results, excess, exact = descend(cost, equal, optimizer, steps, blank, steepest=STEEPEST)[2]

    # The best step is the one that exceeds the caps least, and then best meets the goal.
    # Errors that are NaN meet no caps.
    step = jnp.lexsort((exact, excess))[0]
    best = jax.tree.map(lambda leaf: leaf[step], results)
    faults = {Status.CAPS_UNMET: excess[step] != 0, Status.NOT_FINITE: jnp.isnan(exact[step])}
    return replace(best, status=best.status | flags_of(faults))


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
    """Compute the errors as weight moves from one task to another. Other tasks get no weight.

    Args:
        problem: From `problem` or `population`.
        shares: The first task's weights (points,), from 0 to 1. The second task gets the rest.
        first: The first task's number. The default is 0.
        second: The second task's number. The default is 1.
        held_out: Cells to measure the errors on. By default they are predicted from the problem.
        threshold: `"task"`, the default, if the task will be known at prediction, or `"shared"`.

    Returns:
        A `Weighting` whose fields have a first axis of points.
    """
    check_shape("shares", shares, points=None)
    if first == second or not {first, second} <= set(range(problem.tasks)):
        given = f"{first} and {second}"
        raise ValueError(f"first and second must be two of the {problem.tasks} tasks, not {given}")

    def point(share: Array) -> Weighting:
        weights = jnp.zeros(problem.tasks, share.dtype).at[first].set(share)
        return _weighting(problem, weights.at[second].set(1 - share), threshold, held_out)

    return jax.vmap(point)(jnp.asarray(shares, problem.gram.dtype))
