"""A smooth minimum, found with optax and differentiated implicitly.

The objective should be scaled so that its curvature is about one.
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

Objective = Callable[[Array, Any], Array]
Found = tuple[Array, Array, Array]

LBFGS_MEMORY = 6
MOST_TRIALS = 400
LONGEST_STEP = 0.5
SUFFICIENT_FALL = 1e-4  # Armijo's condition: the part of the linear prediction that must come true.


def tolerance(x: Array) -> float:
    """The gradient's norm at which a minimum is found. In float32 the loss is then exact."""
    return 1e-9 if x.dtype == jnp.float64 else 3e-4


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum()


def descend(objective: Callable[[Array], Array], x: Array, optimizer: Any, steps: int) -> Array:
    """Take steps of any optax optimiser, and return the best point seen."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(_: int, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        x, state, best = carry
        value, gradient = jax.value_and_grad(objective)(x)
        updates, state = optimizer.update(
            gradient, state, x, value=value, grad=gradient, value_fn=objective
        )
        return x + updates.astype(x.dtype), state, select(value < best[1], (x, value), best)

    start = (x, optimizer.init(x), (x, jnp.array(jnp.inf, x.dtype)))
    return lax.fori_loop(0, steps, step, varying_like(start, x))[2][0]


@container
class _Search:
    x: Array
    value: Array
    gradient: Array
    step: Array  # the next to try
    memory: Any
    trials: Array


def finish(objective: Objective, x: Array, parameters: Any, *, small: bool) -> Found:
    """L-BFGS with backtracking, until the gradient vanishes: the point, its value, and if it did.

    A `small` problem costs less to solve alone than to keep in step with a batch.
    """
    lbfgs = optax.scale_by_lbfgs(LBFGS_MEMORY)
    noise = 32 * jnp.finfo(x.dtype).eps  # Smaller changes of the value are rounding.

    def settled(search: _Search) -> Array:
        return _dot(search.gradient, search.gradient) < tolerance(search.x) ** 2

    def program(start: Found, parameters: Any, *, lockstep: bool = False) -> Found:
        x, value, _ = start

        def trial(search: _Search) -> _Search:
            x = search.x + search.step
            value, gradient = jax.value_and_grad(objective)(x, parameters)
            promised = SUFFICIENT_FALL * _dot(search.gradient, search.step)
            accepted = value <= search.value + promised + noise * (1 + jnp.abs(value))
            with jax.default_matmul_precision("highest"):
                uphill, memory = lbfgs.update(gradient, search.memory, x)
            # The loss is not convex. Where the memory points the wrong way, start it again.
            uphill, memory = select(
                _dot(uphill, gradient) > 0, (uphill, memory), (gradient, lbfgs.init(x))
            )
            step = -uphill * jnp.minimum(1, LONGEST_STEP / jnp.sqrt(_dot(uphill, uphill)))
            moved = _Search(x, value, gradient, step, memory, search.trials + 1)
            return select(
                accepted, moved, replace(search, step=search.step / 4, trials=moved.trials)
            )

        first = _Search(x, value, jnp.ones_like(x), jnp.zeros_like(x), lbfgs.init(x), jnp.int32(0))
        search = repeat(
            trial,
            varying_like(first, x, parameters),
            lambda search: ~settled(search) & (search.trials < MOST_TRIALS),
            lockstep=lockstep,
        )
        return search.x, search.value, settled(search)

    start = x, jnp.array(jnp.inf, x.dtype), jnp.bool(False)
    if not small:
        return program(start, parameters)
    return batched(program, functools.partial(program, lockstep=True), x.size, start, parameters)


def damping(x: Array) -> float:
    """Added to the Hessian, so that a flat direction gives a large gradient, yet a finite one."""
    return 1e-10 if x.dtype == jnp.float64 else 1e-5


def _solve(curve: Callable[[Array], Array], target: Array) -> tuple[Array, Array]:
    """Conjugate gradients on the damped Hessian: the solution, and the least curvature met."""
    scale = jnp.abs(target).max()
    target = target / jnp.where(scale > 0, scale, 1)
    enough = (tolerance(target) / 30) ** 2

    def turn(carry: Any) -> Any:
        solution, residual, direction, flattest, turns = carry
        curved, size = curve(direction) + damping(target) * direction, _dot(residual, residual)
        curvature = _dot(direction, curved)
        rate = jnp.where(curvature > 0, size / curvature, 0)
        residual -= rate * curved
        flattest = jnp.minimum(flattest, curvature / _dot(direction, direction))
        onward = residual + _dot(residual, residual) / size * direction
        return solution + rate * direction, residual, onward, flattest, turns + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        _, residual, _, flattest, turns = carry
        return (_dot(residual, residual) > enough) & (flattest > 0) & (turns < 4 * target.size + 20)

    start = (jnp.zeros_like(target), target, target, jnp.ones((), target.dtype), jnp.int32(0))
    solution, _, _, flattest, _ = lax.while_loop(
        unfinished, turn, varying_like(start, curve(target))
    )
    return solution * scale, flattest


def is_flat(objective: Callable[[Array], Array], x: Array) -> Array:
    """Whether the Hessian is so near singular that the damping shapes the implicit gradient."""
    _, curve = jax.linearize(jax.grad(objective), x)
    probe = jnp.cos(jnp.arange(x.size, dtype=x.dtype) ** 2)
    return ~(_solve(curve, varying_like(probe, x))[1] > 10 * damping(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(objective: Objective, x: Array, parameters: Any) -> Array:
    """Return a minimiser `x` of `objective(x, parameters)`, as a function of the parameters."""
    return x


@implicit.defjvp
def _implicit_jvp(objective: Objective, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, parameters = implicit(objective, *primals), primals[1]
    _, push = jax.jvp(lambda p: jax.grad(objective)(x, p), (parameters,), (tangents[1],))
    _, curve = jax.linearize(lambda x: jax.grad(objective)(x, parameters), x)
    return x, -lax.custom_linear_solve(
        curve, push, lambda *system: _solve(*system)[0], symmetric=True
    )
