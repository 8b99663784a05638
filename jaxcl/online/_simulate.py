"""Many streams in one compiled program."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl import sharding
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import by_user_and_step, check_shape
from jaxcl.online._one import check_state, init
from jaxcl.online._settings import Settings, as_arrays
from jaxcl.online.stream import Rows, State, follow, status


@container
class Run:
    """The result of `simulate`."""

    predictions: Array  # (streams, steps), before each row was learned; -1 where there is none
    logits: Array  # (streams, steps, classes) likewise; zeros where there is no prediction
    drifts: Array  # (streams, steps), true at each row that marks one
    status: Array  # (streams,) `Status` flags
    state: State  # to go on from


@any_mesh_by_user
def simulate(
    X: ArrayLike,
    y: ArrayLike,
    classes: int,
    settings: Settings | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    mesh: Mesh | None = None,
    *,
    delay: int | None = None,
) -> Run:
    """Follow every stream, predicting each row before learning it.

    This is `OnlineClassifier` as a function. The logits are differentiable with respect to the
    settings and the features.

    Args:
        X: (streams, steps, features). A row that is not finite is flagged and skipped.
        y: (streams, steps) class numbers. A row with any other label is predicted, but it is
            flagged and not learned.
        classes: How many there may be.
        settings: By default `Settings()`. With a `state`, they replace that state's numbers.
        valid: (streams, steps), false for padding, which changes nothing.
        state: Where to go on from: an earlier run's, or one from `init` for all streams.
        mesh: Devices to share the streams among.
        delay: As in `init`. A `state` keeps its own.

    >>> X = jax.random.normal(jax.random.key(0), (3, 600, 2))
    >>> y = (X[..., 0] > 0) ^ (jnp.arange(600) >= 400)  # The rule turns round at row 400.
    >>> run = simulate(X, y, classes=2)
    >>> bool((run.predictions == y)[:, 500:].mean() > 0.85), (run.drifts.argmax(1) // 50).tolist()
    (True, [8, 8, 8])
    """
    X, y = as_float(X), jnp.asarray(y)
    check_shape("X", X, streams=None, steps=None, features=None)
    streams, steps, columns = X.shape
    check_shape("y", y, streams=streams, steps=steps)
    valid = jnp.asarray(True if valid is None else valid, bool)
    valid = by_user_and_step("valid", valid, streams, steps)
    if state is None:
        state, settings = init(columns, classes, settings, delay=delay or 0, dtype=X.dtype), None
    else:
        _check_sizes(state, streams, columns=columns, classes=classes, delay=delay)
        settings = settings and _renumbered(state, settings)
    return _simulate(state, settings, Rows(X.astype(state.watch.error.dtype), y, valid), mesh)


def _check_sizes(state: State, streams: int, **given: int | None) -> None:
    check_state(state)
    if state.status.shape not in [(), (streams,)]:
        raise ValueError(f"state holds streams of shape {state.status.shape}, but X has {streams}")
    for name, value in given.items():
        if value not in (None, own := getattr(state, name)):
            raise ValueError(f"{name} is {value!r}, but the state was made with {own!r}")


def _renumbered(state: State, settings: Settings) -> Settings:
    new, old = as_arrays(settings, state.watch.error.dtype), state.design.settings
    axes = state.status.ndim
    if jax.tree.map(jnp.shape, new) != jax.tree.map(lambda leaf: leaf.shape[axes:], old):
        raise ValueError(
            "settings must have the state's features, fixed_scales and seed, and as many noises "
            "and label_memories"
        )
    return new


@functools.partial(jax.jit, static_argnames="mesh")
def _simulate(state: State, settings: Settings | None, rows: Rows, mesh: Mesh | None) -> Run:
    def for_each_stream(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(rows.y), *leaf.shape)), tree)

    state = for_each_stream(state) if state.status.ndim == 0 else state
    if settings is not None:
        state = replace(state, design=replace(state.design, settings=for_each_stream(settings)))

    def stream(own: tuple[State, Rows]) -> Run:
        state, answers = follow(*own)
        return Run(answers.predictions, answers.logits, answers.drifts, status(state), state)

    return sharding.map_users(stream, mesh, (state, rows))
