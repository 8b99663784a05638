"""Start and run a series. The public functions check their arguments and call `_stream`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core import streams
from jaxcl._core.arrays import Tensor
from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import as_float, float_type
from jaxcl._core.shapes import check_shape
from jaxcl.quantiles._settings import Settings
from jaxcl.quantiles._stream import Run, State, StepInfo, empty_state, predict_rows, run_series

_empty_state = jax.jit(empty_state, static_argnums=(2, 3))
_predict = jax.jit(predict_rows)


@first_state
def init(
    forecasts: int,
    levels: ArrayLike,
    settings: Settings | None = None,
    *,
    delay: int = 0,
    dtype: DTypeLike | None = None,
) -> State:
    """Make the state of a series that has had no rows.

    Args:
        forecasts: The number of point forecasts in a row.
        levels: The levels (levels,) of the quantiles, each in (0, 1), in any order.
        settings: The learner's settings. The default is `Settings()`.
        delay: The number of rows by which outcomes are late: each row is predicted without the
            outcomes of this many rows before it. The default is 0.
        dtype: float32 or float64. The default is JAX's.

    Returns:
        A state for `step` and `predict`, or for all the series of `simulate` to start from.
    """
    check_count("forecasts", forecasts)
    check_count("delay", delay, least=0)
    dtype = float_type(dtype)
    settings = streams.traced_settings(settings, Settings, dtype)
    return _empty_state(settings, _checked_levels(levels, dtype), int(forecasts), int(delay))


@any_mesh
def step(
    state: State, x: ArrayLike, y: ArrayLike, valid: ArrayLike = True
) -> tuple[State, StepInfo]:
    """Predict a row and then learn it, or do so for each of several rows in turn.

    Args:
        state: One series' state.
        x: One row of forecasts (forecasts,), or several (rows, forecasts). NaN is a missing one.
        y: The outcome of the row, or of each row (rows,).
        valid: False for padding, which changes nothing: one value, or one for each row.

    Returns:
        The new state, and an info. Its `quantiles` are (levels,) for one row, and (rows, levels)
        for several. Its `status` holds the series' `Status` flags.
    """
    streams.check_state(state, State)
    dtype = state.levels.dtype
    return _step(state, jnp.asarray(x, dtype), jnp.asarray(y, dtype), jnp.asarray(valid, bool))


@jax.jit
def _step(state: State, x: Array, y: Array, valid: Array) -> tuple[State, StepInfo]:
    run = run_series(state, streams.as_rows(x, y, valid, forecasts=state.forecasts))
    return run.state, StepInfo(run.quantiles.reshape(*y.shape, len(state.levels)), run.status)


@any_mesh
def predict(state: State, X: ArrayLike) -> Array:
    """Return the quantiles of rows without learning them. Each is taken to be the next row.

    Every outcome that the series has been given is used, even if the state has a `delay`. A state
    with no rows knows no errors, so its quantiles only show how far the forecasts disagree.

    Args:
        state: One series' state.
        X: The forecasts (rows, forecasts). NaN is a missing one.

    Returns:
        The quantiles (rows, levels).

    Example:
        >>> predict(init(forecasts=2, levels=[0.25, 0.5, 0.75]), [[99.0, 101.0]]).round().tolist()
        [[98.0, 100.0, 102.0]]
    """
    streams.check_state(state, State)
    X = jnp.asarray(X, state.levels.dtype)
    check_shape("X", X, rows=None, forecasts=state.forecasts)
    return _predict(state, X)


@any_mesh_by_user
def simulate(
    X: ArrayLike,
    y: ArrayLike,
    levels: ArrayLike,
    settings: Settings | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    mesh: Mesh | None = None,
    *,
    delay: int | None = None,
) -> Run:
    """Run many series in one compiled program, predicting each row before learning it.

    This is `QuantileEnsemble` as a function. The quantiles are differentiable with respect to the
    forecasts, the outcomes and the settings.

    Args:
        X: The point forecasts (series, steps, forecasts). NaN is a missing one.
        y: The outcomes (series, steps). A row whose outcome is not finite, or that has an infinite
            forecast, is predicted, but it is flagged and not learned.
        levels: The levels (levels,) of the quantiles, each in (0, 1), in any order. With a `state`,
            they must be its own.
        settings: The learner's settings. The default is `Settings()`, or those of `state`. If both
            are given, these replace the state's.
        valid: (series, steps), false for padding, which changes nothing. By default all is valid.
        state: The state to go on from: an earlier run's, or one from `init` for all series.
        mesh: Devices to share the series among, from `sharding.mesh`. By default one is used.
        delay: The number of rows by which outcomes are late. The default is 0, or that of `state`.

    Returns:
        A `Run`.
    """
    X, y = as_float(X), as_float(y)
    check_shape("X", X, series=None, steps=None, forecasts=None)
    series, steps, forecasts = X.shape
    check_shape("y", y, series=series, steps=steps)
    valid = streams.valid_steps(valid, series, steps)
    if state is None:
        state = init(forecasts, levels, settings, delay=delay or 0, dtype=X.dtype)
    else:
        streams.check_state(state, State, series, forecasts=forecasts, delay=delay)
        state = _continued(state, levels, settings)
    dtype = state.levels.dtype
    return streams.run_users(run_series, state, (X.astype(dtype), y.astype(dtype), valid), mesh)


def _continued(state: State, levels: ArrayLike, settings: Settings | None) -> State:
    """Check that a state has these levels, and give it these settings."""
    own, given = state.levels, _checked_levels(levels, state.levels.dtype)
    check_shape("levels", given, levels=own.shape[-1])
    if streams.is_readable((own, given)):
        require((np.asarray(own) == given).all(), "levels must be the state's own")
    if settings is None:
        return state
    settings = streams.traced_settings(settings, Settings, own.dtype)
    streams.check_unchanged("window", settings.window, state.settings.window)
    return replace(state, settings=streams.replicate(settings, state.status.shape))


def _checked_levels(levels: ArrayLike, dtype: DTypeLike) -> Tensor:
    array = np.asarray(levels, dtype) if streams.is_readable(levels) else jnp.asarray(levels, dtype)
    check_shape("levels", array, levels=None)
    require(len(array) > 0, "levels must hold at least one level")
    for level in array if streams.is_readable(levels) else ():
        require(0 < level < 1, f"each level must be in (0, 1), not {level}")
    return array
