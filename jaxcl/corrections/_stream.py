"""The state of one person, and the step that predicts a row and then learns it.

A step has no loop of unknown length, no sort and no factorisation, so it can be exported. Nothing
here checks its arguments: `_functions` does that.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.containers import Flags, container
from jaxcl._core.operations import matmul, select, varying_like
from jaxcl._core.streams import flags_of
from jaxcl.corrections import _kernel as kernel
from jaxcl.corrections._kernel import Rows
from jaxcl.corrections._settings import Settings

PASS_AGE = 2.0**-10  # An answer that was let pass ages the others only enough to keep their order.
ITERATIONS = 24  # of conjugate gradients


class Status(Flags):
    """What has gone wrong for a person, as bit flags. Zero means that all is well.

    Example:
        >>> print(Status(2).message)
        A row was not learned: its label is no class. Raise `new_classes`.
    """

    OK = 0
    BAD_ROW = 1, "A row was not learned: it holds NaN, a number beyond 1e15, or no probabilities."
    BAD_LABEL = 2, "A row was not learned: its label is no class. Raise `new_classes`."


@container
class State:
    """All that one person has taught or, with a first axis on every array, that many have.

    Get one from `init` or from a `Run`. It can be saved with `jaxcl.save`. It holds real rows, so
    treat it as the person's data. Its fields are private, but for `status`.
    """

    settings: Settings
    rows: Rows
    inverse: Array | None  # of `kernel.covariance`, unless the scales are the person's own
    known: Array  # which classes are shipped, or have been used
    status: Array

    @property
    def features(self) -> int:
        """The number of features in a row."""
        return self.rows.X.shape[-1]

    @property
    def classes(self) -> int:
        """The number of the shipped model's classes."""
        return self.rows.shipped.shape[-1]


@container
class StepInfo:
    """The answers for some rows, made just before each was learned, and the person's status."""

    predictions: Array
    probabilities: Array
    status: Array


@container
class Run:
    """The result of `simulate`.

    Attributes:
        predictions: The class (users, steps) given for each row before it was learned, or -1 for
            padding.
        probabilities: (users, steps, classes + new classes), or zeros for padding.
        status: Each person's `Status` flags (users,).
        state: Every person's last state. Pass it to `simulate` to go on.
    """

    predictions: Array
    probabilities: Array
    status: Array
    state: State


def empty_state(settings: Settings, features: int, classes: int) -> State:
    """Return the state of a person who has had no rows."""
    budget, dtype = settings.budget, settings.noise.dtype
    X, shipped, ages = (jnp.zeros((budget, *n), dtype) for n in ([features], [classes], []))
    rows = Rows(X, shipped, jnp.full(budget, -1, jnp.int32), jnp.zeros(budget, bool), ages)
    inverse = None if settings.scales is None else jnp.eye(budget, dtype=dtype)
    known = jnp.arange(classes + settings.new_classes) < classes
    return State(settings, rows, inverse, known, jnp.int32(0))


def with_settings(state: State, settings: Settings) -> State:
    """Return the state that has the same rows under other settings."""
    if settings.scales is None:
        return replace(state, settings=settings, inverse=None)
    inverse = jnp.linalg.inv(kernel.covariance(settings, state.rows))
    return replace(state, settings=settings, inverse=(inverse + inverse.T) / 2)


def run_person(state: State, rows: tuple[Array, Array, Array, Array]) -> Run:
    """Predict and learn any number of one person's `(X, shipped, y, valid)`."""
    state, answers = lax.scan(lambda s, row: step_row(s, *row), varying_like(state, rows), rows)
    return Run(*answers, state.status, state)


def predict_row(state: State, x: Array, shipped: Array) -> Array:
    """Return the probabilities of one row."""
    return _answer(state, *kernel.cleaned(x, shipped))[0]


def step_row(
    state: State, x: Array, shipped: Array, y: Array, valid: Array
) -> tuple[State, tuple[Array, Array]]:
    """Predict one row and then learn it. Return the new state, the class and the probabilities."""
    settings, rows, classes = state.settings, state.rows, jnp.arange(len(state.known))
    x, shipped, sound = kernel.cleaned(x, shipped)
    probabilities, alike = _answer(state, x, shipped, sound)
    prediction, passed = probabilities.argmax().astype(jnp.int32), y == -1
    label, is_label = jnp.where(passed, prediction, y), (y >= -1) & (y < len(classes))
    # An answer that only earlier rows brought about is no news. Learned, it would feed on itself.
    is_echo = passed & (prediction != shipped.argmax())
    place = _place(state, alike, passed, label, prediction)
    place &= valid & sound & is_label & ~is_echo
    learned = place.any()

    ages, inverse = rows.ages + learned * jnp.where(passed, PASS_AGE, 1), state.inverse
    if inverse is not None:
        column = alike * kernel.fading(settings, ages)
        column *= 1 + settings.pass_bias * (passed & rows.passed)
        inverse = _exchanged(inverse, place, column, settings, passed)
    new = Rows(x, shipped, label, passed, jnp.zeros((), x.dtype))
    rows = jax.vmap(select, (0, None, 0))(place, new, replace(rows, ages=ages))
    faults = {Status.BAD_ROW: valid & ~sound, Status.BAD_LABEL: valid & ~is_label}
    known = state.known | (learned & (classes == label))
    state = State(settings, rows, inverse, known, state.status | flags_of(faults))
    return state, (jnp.where(valid, prediction, -1), jnp.where(valid, probabilities, 0))


def _answer(state: State, x: Array, shipped: Array, sound: Array) -> tuple[Array, Array]:
    """Return a row's probabilities, and its similarity to each kept row."""
    settings, rows, used = state.settings, state.rows, state.rows.labels >= 0
    if state.inverse is None:
        settings = kernel.scaled_to(settings, rows.X, used, empirical.SCALE_OF_ONE_ROW)
    kept, here = kernel.points(settings, rows.X, rows.shipped), kernel.point(settings, x, shipped)
    alike = kernel.similarity(((kept - here[None]) ** 2).sum(1)) * (sound & used)
    column = alike * kernel.fading(settings, rows.ages)
    if state.inverse is None:
        weights = _solved(kernel.covariance(settings, rows), column)
    else:
        weights = matmul(state.inverse, column)
    return kernel.probabilities(settings, rows, state.known, shipped, weights, column.max()), alike


def _solved(matrix: Array, target: Array) -> Array:
    """Solve by conjugate gradients. Scales that move with each row leave no inverse to update."""

    def improve(carry: Any, _: None) -> tuple[Any, None]:
        solution, residual, direction = carry
        image, size = matmul(matrix, direction), (residual**2).sum()
        stride = size / ((direction * image).sum() + kernel.TINY)
        residual -= stride * image
        turn = (residual**2).sum() / (size + kernel.TINY)
        return (solution + stride * direction, residual, residual + turn * direction), None

    return lax.scan(improve, (0 * target, target, target), length=ITERATIONS)[0][0]


def _place(state: State, alike: Array, passed: Array, label: Array, prediction: Array) -> Array:
    """Mark the place that a new row takes, if any.

    A row that repeats another replaces it, but only with a label that is news. Otherwise a slowly
    moving stream would keep only its last row. A correction also replaces a nearby correction that
    caused the mistake, and so undoes it. Any other row takes an empty place, or else that of an old
    row of a common class. Answers that were let pass can claim a quarter of the places.
    """
    rows, places = state.rows, jnp.arange(len(alike))
    may_go = rows.passed == (4 * rows.passed.sum() + passed > len(places))
    members = kernel.one_hot(rows, len(state.known)) * may_go[:, None]
    staleness = matmul(members, members.sum(0)) * (rows.ages + PASS_AGE)
    stalest = places == jnp.where(rows.labels < 0, kernel.LARGEST, staleness).argmax()
    nearest, is_correction = places == alike.argmax(), label != prediction
    causes = is_correction & (rows.labels == prediction) & (rows.labels != rows.shipped.argmax(1))
    reach = jnp.where((nearest & causes).any(), empirical.UNDOING_REACH, empirical.SAME_PLACE)
    is_near = alike.max() >= kernel.similarity(reach**2 * (state.settings.relevance**2).mean())
    is_news = ~passed & (is_correction | rows.passed | (rows.labels != label))
    return jnp.where(is_near, nearest & is_news, stalest)


def _exchanged(
    inverse: Array, place: Array, column: Array, settings: Settings, passed: Array
) -> Array:
    """Take the row at a place out of the inverse and put another in, by two rank-one updates.

    `column` is the new row's covariance with the others. If no place is marked, nothing changes.
    """
    unit, column = place.astype(column.dtype), jnp.where(place, 0, column)
    old, weights = matmul(inverse, unit), matmul(inverse, column)
    old /= jnp.sqrt(jnp.where(place.any(), (old * unit).sum(), 1))
    weights = jnp.where(place, 0, weights - old * (old * column).sum())
    unexplained = jnp.maximum(1 + settings.pass_bias * passed - (column * weights).sum(), 0)
    new = place.any() * (weights - unit) / jnp.sqrt(unexplained + kernel.noise_of(settings, passed))
    # As one product. Written as two outer ones, XLA works both vectors out again for each entry.
    return inverse + matmul(jnp.stack([-old, new], 1), jnp.stack([old, new]))
