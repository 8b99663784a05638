"""A smooth minimum, found with optax, finished by Newton's method, and differentiated implicitly.

The objective should be scaled so that its curvature is about one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl._core import container, select, varying_like

Objective = Callable[[Array, Any], Array]

NEWTON_ROUNDS = 60
CONJUGATE_STEPS = 6  # for each Newton step; few, because the objective is preconditioned
FIRST_RADIUS = 0.2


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
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=objective)
        return x + updates.astype(x.dtype), state, select(value < best[1], (x, value), best)

    start = (x, optimizer.init(x), (x, jnp.array(jnp.inf, x.dtype)))
    return lax.fori_loop(0, steps, step, varying_like(start, x))[2][0]


def _trust_step(curve: Callable[[Array], Array], gradient: Array, radius: Array) -> tuple[Array, Array]:
    """Steihaug's conjugate gradients: a step within the radius, and the fall that it predicts."""

    def turn(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, residual, direction, live = carry
        curved, size = curve(direction), _dot(residual, residual)
        curvature, along, length = _dot(direction, curved), _dot(step, direction), _dot(direction, direction)
        room = jnp.maximum(radius**2 - _dot(step, step), 0)
        to_edge = (jnp.sqrt(along**2 + length * room) - along) / length
        inside = size < to_edge * curvature
        live &= size > 0
        rate = jnp.where(live, jnp.where(inside, size / curvature, to_edge), 0)
        residual -= rate * curved
        direction_next = residual + jnp.where(live, _dot(residual, residual) / size, 0) * direction
        return step + rate * direction, residual, direction_next, live & inside

    start = varying_like((jnp.zeros_like(gradient), -gradient, -gradient, jnp.bool(True)), gradient)
    step, residual, *_ = lax.fori_loop(0, CONJUGATE_STEPS, turn, start)
    return step, _dot(step, residual - gradient) / 2


@container
class _Search:
    x: Array
    value: Array
    gradient: Array
    radius: Array
    rounds: Array


def finish(objective: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """Trust-region Newton steps until the gradient vanishes: the point, and whether it did."""
    noise = 32 * jnp.finfo(x.dtype).eps  # Smaller changes of the value are rounding.

    def settled(search: _Search) -> Array:
        return _dot(search.gradient, search.gradient) < tolerance(x) ** 2

    def turn(search: _Search) -> _Search:
        _, curve = jax.linearize(jax.grad(objective), search.x)
        step, expected = _trust_step(curve, search.gradient, search.radius)
        value, gradient = jax.value_and_grad(objective)(search.x + step)
        slack = noise * (1 + jnp.abs(value))
        quality = (search.value - value + slack) / (expected + slack)
        length = jnp.sqrt(_dot(step, step))
        radius = jnp.where(quality > 0.25, jnp.maximum(search.radius, 2 * length), length / 4)
        old = search.x, search.value, search.gradient
        point = select(quality > 0, (search.x + step, value, gradient), old)
        return _Search(*point, jnp.minimum(radius, 1), search.rounds + 1)

    start = _Search(x, *jax.value_and_grad(objective)(x), jnp.array(FIRST_RADIUS, x.dtype), jnp.int32(0))
    search = lax.while_loop(
        lambda search: ~settled(search) & (search.rounds < NEWTON_ROUNDS) & jnp.isfinite(search.value),
        turn,
        varying_like(start, start),
    )
    return search.x, settled(search)


def damping(x: Array) -> float:
    """Added to the Hessian, so that a flat direction gives a large gradient and not an endless one."""
    return 1e-10 if x.dtype == jnp.float64 else 1e-5


def _solve(curve: Callable[[Array], Array], target: Array) -> tuple[Array, Array]:
    """Conjugate gradients on the damped Hessian: the solution, and the least curvature met."""
    scale = jnp.abs(target).max()
    target = target / jnp.where(scale > 0, scale, 1)
    enough = (tolerance(target) / 30) ** 2

    def turn(carry: tuple[Array, ...]) -> tuple[Array, ...]:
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
    solution, _, _, flattest, _ = lax.while_loop(unfinished, turn, varying_like(start, curve(target)))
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
    return x, -lax.custom_linear_solve(curve, push, lambda *system: _solve(*system)[0], symmetric=True)
