"""Start, run and grow a stream. The public functions check their arguments and call `_stream`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core import streams
from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import as_float, float_type
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.online._design import Design, Settings
from jaxcl.online._stream import Run, State, StepInfo, empty_state, mixed_logits, run_stream

# Tilings cut only the columns that they were drawn for. They are drawn again, and the tiles learn
# afresh, once this many times as many columns are in use.
RETILED_AT = 1.2

_empty_state = jax.jit(empty_state, static_argnums=(1, 2))
_logits = jax.jit(mixed_logits)


@first_state
def init(
    columns: int,
    classes: int,
    settings: Settings | None = None,
    *,
    delay: int = 0,
    dtype: DTypeLike | None = None,
) -> State:
    """Make the state of a stream that has had no rows.

    Args:
        columns: The number of columns in a row.
        classes: The most classes that there will be. Those that never come change nothing.
        settings: The learner's settings. The default is `Settings()`.
        delay: The number of rows by which labels are late: each row is predicted without the
            labels of this many rows before it. The default is 0.
        dtype: float32 or float64. The default is JAX's.

    Returns:
        A state for `step`, or for all the streams of `simulate` to start from.
    """
    check_count("columns", columns)
    check_count("classes", classes)
    check_count("delay", delay, least=0)
    dtype = float_type(dtype)
    settings = _checked_settings(settings, dtype)
    return _empty_state(Design.draw(settings, int(columns)), int(classes), int(delay))


def _checked_settings(settings: Settings | None, dtype: DTypeLike) -> Settings:
    """Return the settings as arrays, with a bandwidth for each filter."""
    vectors = dict.fromkeys(["noises", "bandwidths", "label_memories"])
    own = streams.traced_settings(settings, Settings, dtype, ranges=False, **vectors)
    check_count("the number of noises", own.noises.size)
    return replace(own, bandwidths=broadcast("bandwidths", own.bandwidths, noises=own.noises.size))


@any_mesh
def step(
    state: State, x: ArrayLike, y: ArrayLike, valid: ArrayLike = True
) -> tuple[State, StepInfo]:
    """Predict a row and then learn it, or do so for each of several rows in turn.

    Args:
        state: One stream's state.
        x: One row (columns,), or several (rows, columns).
        y: The class number of the row, or of each row (rows,).
        valid: False for padding, which changes nothing: one value, or one for each row.

    Returns:
        The new state, and an info whose `prediction`, `logits` and `drift` are for the row or for
        each row, as in `Run`. Its `status` holds the stream's `Status` flags.

    Example:
        >>> state = init(columns=2, classes=3)
        >>> state, info = step(state, jnp.array([0.5, 1.0]), 2)
        >>> state, info = step(state, jnp.array([0.4, 1.1]), 2)
        >>> int(info.prediction)
        2
    """
    streams.check_state(state, State)
    x = jnp.asarray(x, state.design.frequencies.dtype)
    return _step(state, x, jnp.asarray(y), jnp.asarray(valid, bool))


@jax.jit
def _step(state: State, x: Array, y: Array, valid: Array) -> tuple[State, StepInfo]:
    run = run_stream(state, streams.as_rows(x, y, valid, columns=state.columns))
    own = slice(None) if y.ndim else 0
    return run.state, StepInfo(run.predictions[own], run.logits[own], run.drifts[own], run.status)


@any_mesh
def logits(state: State, X: ArrayLike) -> Array:
    """Score rows without learning them.

    Every label that the stream has been given is used, even if the state has a `delay`.

    Args:
        state: One stream's state.
        X: The rows (rows, columns).

    Returns:
        Log-probabilities (rows, classes).
    """
    return _logits(state, _checked_rows(state, X))


@any_mesh
def scores(state: State, X: ArrayLike) -> Array:
    """Return each member's scores, before they are mixed.

    With no noise and `fixed_scales`, a filter's scores are those of ridge regression from its
    `features` to one-hot classes, with the penalty `variance`.

    Args:
        state: One stream's state.
        X: The rows (rows, columns).

    Returns:
        Scores (rows, members, classes). The members are the filters, the tiles, the logistic
        regression and the averages of the labels, in that order.
    """
    X = _checked_rows(state, X)
    return state.members.opinions(state.design, X).scores


@any_mesh
def features(state: State, X: ArrayLike) -> Array:
    """Return the Fourier features that each filter sees, at the columns' present scales.

    Args:
        state: One stream's state.
        X: The rows (rows, columns).

    Returns:
        Features (filters, rows, features).
    """
    X, design = _checked_rows(state, X), state.design
    _, weighted = jax.vmap(state.members.columns.prepare, (None, 0))(design.settings, X)
    return design.features(weighted)


def _checked_rows(state: State, X: ArrayLike) -> Array:
    streams.check_state(state, State)
    X = jnp.asarray(X, state.design.frequencies.dtype)
    check_shape("X", X, rows=None, columns=state.columns)
    return X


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
    """Run many streams in one compiled program, predicting each row before learning it.

    This is `OnlineClassifier` as a function. The logits are differentiable with respect to the
    settings and to `X`.

    Args:
        X: The rows (streams, steps, features). A row with NaN or infinity is flagged and skipped.
        y: Their class numbers (streams, steps). A row whose label is no class is predicted, but it
            is flagged and not learned.
        classes: The most classes that there will be.
        settings: The learner's settings. The default is `Settings()`, or those of `state`. If both
            are given, these replace the state's.
        valid: (streams, steps), false for padding, which changes nothing. By default all is valid.
        state: The state to go on from: an earlier run's, or one from `init` for all streams.
        mesh: Devices to share the streams among, from `sharding.mesh`. By default one is used.
        delay: The number of rows by which labels are late. The default is 0, or that of `state`.

    Returns:
        A `Run`.

    Example:
        In three streams, the rule is reversed at row 400:

        >>> X = jax.random.normal(jax.random.key(0), (3, 600, 2))
        >>> y = (X[..., 0] > 0) ^ (jnp.arange(600) >= 400)
        >>> run = simulate(X, y, classes=2)
        >>> bool((run.predictions == y)[:, 500:].mean() > 0.85)
        True
        >>> (run.drifts.argmax(1) // 50 * 50).tolist()  # Each drift is marked within 50 rows.
        [400, 400, 400]
    """
    X, y = as_float(X), jnp.asarray(y)
    check_shape("X", X, streams=None, steps=None, features=None)
    count, steps, columns = X.shape
    check_shape("y", y, streams=count, steps=steps)
    valid = streams.valid_steps(valid, count, steps)
    if state is None:
        state = init(columns, classes, settings, delay=delay or 0, dtype=X.dtype)
    else:
        streams.check_state(state, State, count, columns=columns, classes=classes, delay=delay)
        state = state if settings is None else _with_settings(state, settings)
    return streams.run_users(run_stream, state, (X.astype(state.watch.error.dtype), y, valid), mesh)


def _with_settings(state: State, settings: Settings) -> State:
    settings = _checked_settings(settings, state.watch.error.dtype)
    new = streams.replicate(settings, state.status.shape)
    fit = jax.tree.map(jnp.shape, new) == jax.tree.map(jnp.shape, state.design.settings)
    sizes = "features, fixed_scales and seed, and as many noises and label_memories"
    require(fit, f"settings must have the state's {sizes}")
    return replace(state, design=replace(state.design, settings=new))


def grow(state: State, columns: int, classes: int, used: int = 0) -> State:
    """Return one stream's state with room for this many columns and classes, as NumPy arrays.

    Args:
        state: A state that uses no more than that.
        columns: The new number of columns. The old ones come first.
        classes: The new number of classes.
        used: How many of the columns hold data, if that number has risen.
    """
    settings, dtype = state.design.settings, state.design.frequencies.dtype
    blank = jax.device_get(init(columns, classes, settings, delay=state.delay, dtype=dtype))
    state, tiles = jax.tree.map(_in_corner, state, blank), blank.members.tiles
    if used <= RETILED_AT * (state.design.tilings.columns.max() + 1):
        return state
    tilings = replace(blank.design.tilings, columns=blank.design.tilings.columns % used)
    late = state.late and replace(state.late, members=replace(state.late.members, tiles=tiles))
    design, members = replace(state.design, tilings=tilings), replace(state.members, tiles=tiles)
    return replace(state, design=design, members=members, late=late)


def _in_corner(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    new = np.array(new)
    corner = tuple(map(slice, np.minimum(np.shape(old), new.shape)))
    new[corner] = np.asarray(old)[corner]
    return new
