"""Find the minimum of a smooth function with L-BFGS, and differentiate it implicitly.

At a minimum x of f(x, p) the gradient in x is zero, so a change in p moves the minimum by

    dx = -(Hessian of f in x)^-1 (change of that gradient with p).

This takes no memory of the steps that found it. The tolerances here suppose that f has been scaled
to have a curvature of about one.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl._core.batching import batched
from jaxcl._core.containers import container
from jaxcl._core.loops import repeat
from jaxcl._core.operations import select, varying_like

Objective = Callable[[Array, Any], Array]  # of a point and some parameters
Minimum = tuple[Array, Array, Array]  # the point, its value, and whether the search converged

LBFGS_MEMORY = 6
MOST_TRIALS = 400
LONGEST_STEP = 0.5
SUFFICIENT_FALL = 1e-4  # Armijo's rule: a step must gain this share of what its slope promises.
# A minimum is found when the gradient is this short. In float32 the value is then exact.
TOLERANCE = {"float32": 3e-4, "float64": 1e-9}
# This is added to the Hessian, so that a flat direction gives a large gradient, but a finite one.
DAMPING = {"float32": 1e-5, "float64": 1e-10}


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum()


@container
class _LineSearch:
    x: Array
    value: Array
    gradient: Array
    step: Array  # the next one to try
    memory: Any  # L-BFGS's state
    trials: Array

    def converged(self) -> Array:
        return _dot(self.gradient, self.gradient) < TOLERANCE[self.x.dtype.name] ** 2


def minimize(objective: Objective, x: Array, parameters: Any, *, small: bool) -> Minimum:
    """Run L-BFGS with backtracking from `x`, until the gradient vanishes.

    Each trial evaluates the objective once, so a batch of searches never waits for a line search.
    A `small` problem is solved alone on a CPU, which is cheaper than in step with others.
    """
    lbfgs = optax.scale_by_lbfgs(LBFGS_MEMORY)
    rounding = 32 * jnp.finfo(x.dtype).eps

    def trial(parameters: Any, search: _LineSearch) -> _LineSearch:
        x, trials = search.x + search.step, search.trials + 1
        value, gradient = jax.value_and_grad(objective)(x, parameters)
        promised = SUFFICIENT_FALL * _dot(search.gradient, search.step)
        accepted = value <= search.value + promised + rounding * (1 + jnp.abs(value))
        with jax.default_matmul_precision("highest"):
            uphill, memory = lbfgs.update(gradient, search.memory, x)
        # The loss is not convex. Where the memory points the wrong way, it starts again.
        restarted = gradient, lbfgs.init(x)
        uphill, memory = select(_dot(uphill, gradient) > 0, (uphill, memory), restarted)
        step = -uphill * jnp.minimum(1, LONGEST_STEP / jnp.sqrt(_dot(uphill, uphill)))
        moved = _LineSearch(x, value, gradient, step, memory, trials)
        return select(accepted, moved, replace(search, step=search.step / 4, trials=trials))

    def unfinished(search: _LineSearch) -> Array:
        return ~search.converged() & (search.trials < MOST_TRIALS)

    def run(start: Minimum, parameters: Any, *, lockstep: bool = False) -> Minimum:
        # The first trial takes no step, and only evaluates the start.
        x, value, _ = start
        gradient, step = jnp.ones_like(x), jnp.zeros_like(x)
        first = _LineSearch(x, value, gradient, step, lbfgs.init(x), jnp.int32(0))
        first = varying_like(first, x, parameters)
        last = repeat(functools.partial(trial, parameters), first, unfinished, lockstep=lockstep)
        return last.x, last.value, last.converged()

    start = x, jnp.array(jnp.inf, x.dtype), jnp.bool(False)
    if not small:
        return run(start, parameters)
    return batched(run, functools.partial(run, lockstep=True), x.size, start, parameters)


def _solve(hessian: Callable[[Array], Array], target: Array) -> tuple[Array, Array]:
    """Solve with the damped Hessian by conjugate gradients. Also return the least curvature met.

    Unlike JAX's `cg`, this stops at a direction that curves down, and takes targets near 1e-30.
    """
    scale = jnp.abs(target).max()
    target = target / jnp.where(scale > 0, scale, 1)
    enough, damping = (TOLERANCE[target.dtype.name] / 30) ** 2, DAMPING[target.dtype.name]

    def step(carry: Any) -> Any:
        solution, residual, direction, flattest, steps = carry
        curved, size = hessian(direction) + damping * direction, _dot(residual, residual)
        curvature = _dot(direction, curved)
        rate = jnp.where(curvature > 0, size / curvature, 0)
        residual -= rate * curved
        flattest = jnp.minimum(flattest, curvature / _dot(direction, direction))
        onward = residual + _dot(residual, residual) / size * direction
        return solution + rate * direction, residual, onward, flattest, steps + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        _, residual, _, flattest, steps = carry
        return (_dot(residual, residual) > enough) & (flattest > 0) & (steps < 4 * target.size + 20)

    start = jnp.zeros_like(target), target, target, jnp.ones((), target.dtype), jnp.int32(0)
    start = varying_like(start, hessian(target))
    solution, _, _, flattest, _ = lax.while_loop(unfinished, step, start)
    return solution * scale, flattest


def is_flat(objective: Objective, x: Array, parameters: Any) -> Array:
    """Return whether the Hessian is so nearly singular that the damping shapes the gradient."""
    _, hessian = jax.linearize(lambda x: jax.grad(objective)(x, parameters), x)
    probe = jnp.cos(jnp.arange(x.size, dtype=x.dtype) ** 2)  # It has some of every direction.
    return ~(_solve(hessian, varying_like(probe, x))[1] > 10 * DAMPING[x.dtype.name])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(objective: Objective, x: Array, parameters: Any) -> Array:
    """Return the minimum `x` unchanged, but with its derivative with respect to the parameters."""
    return x


@implicit.defjvp
def _implicit_jvp(objective: Objective, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, parameters = implicit(objective, *primals), primals[1]
    _, change = jax.jvp(lambda p: jax.grad(objective)(x, p), (parameters,), (tangents[1],))
    _, hessian = jax.linearize(lambda x: jax.grad(objective)(x, parameters), x)
    return x, -lax.custom_linear_solve(hessian, change, lambda *x: _solve(*x)[0], symmetric=True)
