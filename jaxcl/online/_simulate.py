"""Many streams in one compiled program."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import check_shape
from jaxcl._core.streams import check_state, per_step, replicate, run_users
from jaxcl.online._one import init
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
    valid = per_step("valid", True if valid is None else valid, streams, steps, bool)
    if state is None:
        state = init(columns, classes, settings, delay=delay or 0, dtype=X.dtype)
    else:
        check_state(state, State, streams, columns=columns, classes=classes, delay=delay)
        if settings is not None:
            settings = replicate(_renumbered(state, settings), state.status.shape)
            state = replace(state, design=replace(state.design, settings=settings))
    return run_users(_run_stream, state, Rows(X.astype(state.watch.error.dtype), y, valid), mesh)


def _renumbered(state: State, settings: Settings) -> Settings:
    new, old = as_arrays(settings, state.watch.error.dtype), state.design.settings
    axes = state.status.ndim
    if jax.tree.map(jnp.shape, new) != jax.tree.map(lambda leaf: leaf.shape[axes:], old):
        raise ValueError(
            "settings must have the state's features, fixed_scales and seed, and as many noises "
            "and label_memories"
        )
    return new


def _run_stream(state: State, rows: Rows) -> Run:
    state, answers = follow(state, rows)
    return Run(answers.predictions, answers.logits, answers.drifts, status(state), state)
