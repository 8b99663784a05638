"""The public functions of one stream."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, first_state
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import check_shape
from jaxcl.online import stream
from jaxcl.online._design import Design
from jaxcl.online._settings import Settings, as_arrays
from jaxcl.online.stream import Rows, State


@container
class Info:
    """What `step` said of its rows before it learned them, as in `Run`."""

    prediction: Array
    logits: Array
    drift: Array
    status: Array


@first_state
def init(
    columns: int,
    classes: int,
    settings: Settings | None = None,
    *,
    delay: int = 0,
    dtype: DTypeLike | None = None,
) -> State:
    """A stream that has had no rows.

    Args:
        columns: How many a row has.
        classes: How many there may be. Those that never come change nothing.
        settings: By default `Settings()`.
        delay: Each row is predicted without the labels of this many rows before it.
        dtype: float32 or float64; by default JAX's.
    """
    check_count("columns", columns)
    check_count("classes", classes)
    check_count("delay", delay, least=0)
    dtype = as_float(jnp.zeros(0, dtype or float)).dtype
    numbers = as_arrays(Settings() if settings is None else settings, dtype)
    return _init(Design.draw(numbers, int(columns)), int(classes), int(delay))


@functools.partial(jax.jit, static_argnames=("classes", "delay"))
def _init(design: Design, classes: int, delay: int) -> State:
    return State.empty(design, classes).delayed(delay)


@any_mesh
def step(state: State, x: ArrayLike, y: ArrayLike, valid: ArrayLike = True) -> tuple[State, Info]:
    """Predict a row and then learn it; or, with a first axis, each of a block of rows in turn.

    >>> state = init(columns=2, classes=3)
    >>> state, info = step(state, jnp.array([0.5, 1.0]), 2)
    >>> state, info = step(state, jnp.array([0.4, 1.1]), 2)
    >>> int(info.prediction)
    2
    """
    one = jnp.ndim(x) < 2
    X = _rows(state, x, one)
    axes = {} if one else {"rows": len(X)}
    check_shape("y", jnp.asarray(y), **axes)
    check_shape("valid", jnp.asarray(valid), **(axes if jnp.ndim(valid) else {}))
    return _step(state, X, jnp.asarray(y), jnp.asarray(valid, bool))


@jax.jit
def _step(state: State, X: Array, y: Array, valid: Array) -> tuple[State, Info]:
    rows = Rows(jnp.atleast_2d(X), y.ravel(), jnp.broadcast_to(valid, y.size))
    state, answers = stream.follow(state, rows)
    answers = answers if y.ndim else jax.tree.map(lambda leaf: leaf[0], answers)
    return state, Info(answers.predictions, answers.logits, answers.drifts, stream.status(state))


@any_mesh
def logits(state: State, X: ArrayLike) -> Array:
    """(rows, classes) for rows that are not learned. It uses every label given, late or not."""
    return _logits(state, _rows(state, X))


_logits = jax.jit(stream.logits)


@any_mesh
def scores(state: State, X: ArrayLike) -> Array:
    """What the members say of some rows: (rows, members, classes). The filters come first.

    A filter with no noise, under `fixed_scales`, gives the scores of ridge regression from its
    `features` to one-hot classes, with the penalty `variance`.
    """
    return state.members.opinions(state.design, _rows(state, X)).scores


@any_mesh
def features(state: State, X: ArrayLike) -> Array:
    """Each filter's features of some rows, at the present scales: (filters, rows, features)."""
    X, design = _rows(state, X), state.design
    return design.features(jax.vmap(state.members.columns.read, (None, 0))(design.settings, X)[1])


def check_state(state: Any) -> None:
    """Refuse another kind of state."""
    if not isinstance(state, State):
        raise ValueError(f"state must be an online.State, not {type(state).__name__}")


def _rows(state: State, X: ArrayLike, one: bool = False) -> Array:
    check_state(state)
    if state.status.ndim:
        raise ValueError(f"state holds streams of shape {state.status.shape}, but this takes one")
    X = jnp.asarray(X, state.design.frequencies.dtype)
    check_shape("x" if one else "X", X, **({} if one else {"rows": None}), columns=state.columns)
    return X
