"""Start and run a person. The public functions check their arguments and call `_stream`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core import streams
from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import as_float, float_type
from jaxcl._core.shapes import check_shape
from jaxcl.corrections import _stream
from jaxcl.corrections._settings import Settings
from jaxcl.corrections._stream import Run, State, StepInfo

BY_COLUMN = "centres", "scales", "relevance"

_empty_state = jax.jit(_stream.empty_state, static_argnums=(1, 2))
_predict = jax.jit(jax.vmap(_stream.predict_row, (None, 0, 0)))


@first_state
def init(
    features: int, classes: int, settings: Settings | None = None, *, dtype: DTypeLike | None = None
) -> State:
    """Make the state of a person who has had no rows, and so gets the shipped model's answers.

    Args:
        features: The number of features in a row.
        classes: The number of the shipped model's classes.
        settings: The learner's settings. The default is `Settings()`.
        dtype: float32 or float64. The default is JAX's.

    Returns:
        A state for `step` and `predict`, or for all the people of `simulate` to start from.
    """
    check_count("features", features)
    check_count("classes", classes)
    settings = checked_settings(settings, features, float_type(dtype))
    return _empty_state(settings, int(features), int(classes))


@any_mesh
def step(
    state: State, x: ArrayLike, shipped: ArrayLike, y: ArrayLike, valid: ArrayLike = True
) -> tuple[State, StepInfo]:
    """Predict a row and then learn it, or do so for each of several rows in turn.

    Args:
        state: One person's state.
        x: One row of features (features,), or several (rows, features).
        shipped: The shipped model's probabilities for it (classes,), or for each (rows, classes).
        y: The class of the row, or of each row (rows,). It is -1 if the answer was let pass.
        valid: False for padding, which changes nothing: one value, or one for each row.

    Returns:
        The new state, and an info with the `predictions` and `probabilities` from before each row
        was learned, and the person's `status`.

    Example:
        >>> state, info = step(init(features=2, classes=2), [3.0, 4.0], [0.8, 0.2], y=1)
        >>> int(info.predictions), int(predict(state, [[3.1, 4.0]], [[0.8, 0.2]]).argmax())
        (0, 1)
    """
    streams.check_state(state, State)
    x, shipped = (jnp.asarray(each, state.rows.X.dtype) for each in (x, shipped))
    return _step(state, x, shipped, _labels(y), jnp.asarray(valid, bool))


@jax.jit
def _step(state: State, x: Array, shipped: Array, y: Array, valid: Array) -> tuple[State, StepInfo]:
    X, labels, valids = streams.as_rows(x, y, valid, features=state.features)
    check_shape("shipped", shipped, **({"rows": len(X)} if y.ndim else {}), classes=state.classes)
    if y.ndim == 0:
        state, answers = _stream.step_row(state, x, shipped, y, valid)
        return state, StepInfo(*answers, state.status)
    run = _stream.run_person(state, (X, shipped, labels, valids))
    return run.state, StepInfo(run.predictions, run.probabilities, run.status)


@any_mesh
def predict(state: State, X: ArrayLike, shipped: ArrayLike) -> Array:
    """Return the probabilities of rows without learning them.

    Args:
        state: One person's state.
        X: The features (rows, features). A row with NaN gets the shipped model's answer.
        shipped: The shipped model's probabilities (rows, classes).

    Returns:
        The probabilities (rows, classes + new classes). A new class has 0 until it has been used.
    """
    streams.check_state(state, State)
    X, shipped = (jnp.asarray(each, state.rows.X.dtype) for each in (X, shipped))
    check_shape("X", X, rows=None, features=state.features)
    check_shape("shipped", shipped, rows=X.shape[0], classes=state.classes)
    return _predict(state, X, shipped)


@any_mesh_by_user
def simulate(
    X: ArrayLike,
    shipped: ArrayLike,
    y: ArrayLike,
    settings: Settings | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    mesh: Mesh | None = None,
) -> Run:
    """Run many people in one compiled program, predicting each row before learning it.

    This is `PersonalizedClassifier` as a function. The probabilities are differentiable with
    respect to the features, the shipped probabilities and the settings.

    Args:
        X: The features (users, steps, features).
        shipped: The shipped model's probabilities (users, steps, classes). A row that has NaN here
            or among its features is flagged, and not learned.
        y: The classes (users, steps), with -1 where an answer was let pass. Numbers from `classes`
            up are classes that a person adds.
        settings: The learner's settings. The default is `Settings()`, or those of `state`. If both
            are given, these replace the state's.
        valid: (users, steps), false for padding, which changes nothing. By default all is valid.
        state: The state to go on from: an earlier run's, or one from `init` for all people.
        mesh: Devices to share the people among, from `sharding.mesh`. By default one is used.

    Returns:
        A `Run`.
    """
    X, shipped, y, valid = checked_people(X, shipped, y, valid)
    (users, _, features), classes = X.shape, shipped.shape[2]
    if state is None:
        state = init(features, classes, settings, dtype=X.dtype)
    else:
        streams.check_state(state, State, users, features=features, classes=classes)
        state = state if settings is None else _continued(state, settings)
    dtype = state.rows.X.dtype
    rows = X.astype(dtype), shipped.astype(dtype), y, valid
    return streams.run_users(_stream.run_person, state, rows, mesh, group=4)


def checked_people(
    X: ArrayLike, shipped: ArrayLike, y: ArrayLike, valid: ArrayLike | None
) -> tuple[Array, Array, Array, Array]:
    """Return the rows of many people as arrays, if their shapes agree."""
    X, shipped, y = as_float(X), as_float(shipped), _labels(y)
    check_shape("X", X, users=None, steps=None, features=None)
    users, steps = X.shape[:2]
    check_shape("shipped", shipped, users=users, steps=steps, classes=None)
    check_shape("y", y, users=users, steps=steps)
    valid = streams.valid_steps(valid, users, steps)
    return X, shipped, y, valid


def checked_settings(settings: Settings | None, features: int, dtype: DTypeLike) -> Settings:
    """Return the settings as arrays, with an entry for each column where there can be one."""
    return streams.traced_settings(settings, Settings, dtype, **dict.fromkeys(BY_COLUMN, features))


def _labels(y: ArrayLike) -> Array:
    y = jnp.asarray(y)
    require(y.dtype.kind in "iub" or y.size == 0, f"y must hold whole numbers, not {y.dtype}")
    return y.astype(jnp.int32)


def _continued(state: State, settings: Settings) -> State:
    settings = checked_settings(settings, state.features, state.rows.X.dtype)
    for name in "budget", "new_classes":
        streams.check_unchanged(name, getattr(settings, name), getattr(state.settings, name))
    change = jax.vmap(_stream.with_settings, (0, None))
    return (change if state.status.ndim else _stream.with_settings)(state, settings)
