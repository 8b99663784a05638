"""The state of one series, and the three passes that predict and learn a block of its rows.

The first pass fills the gaps among the forecasts. The second runs the simplex for each level, and
keeps its coefficients after every row. The third predicts each row, and then learns it.

Late outcomes need no queue of rows. Every row is learned at once, and is predicted by the
forecaster as it was `delay` rows earlier.

Nothing here checks its arguments: `_functions` does that.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import lp
from jaxcl._core.checks import check_count
from jaxcl._core.containers import Flags, container
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import select, varying_like
from jaxcl._core.streams import flags_of, replicate
from jaxcl.quantiles._forecaster import Forecaster, fitted_levels, regressors
from jaxcl.quantiles._gaps import LARGEST, Offsets
from jaxcl.quantiles._location_scale import mean_forecast
from jaxcl.quantiles._mixture import AUTO_WINDOW, Mixture
from jaxcl.quantiles._settings import Settings

BLOCK = 256  # Every row's coefficients are held in memory, for at most this many rows at once.


class Status(Flags):
    """What has gone wrong in a series, as bit flags. Zero means that all is well.

    Example:
        >>> print(Status(2).message)
        No row has been learned. Check `valid` and the outcomes.
    """

    OK = 0
    NOT_FINITE = 1, "A row was not learned: its outcome is NaN, or a number in it is beyond 1e30."
    EMPTY = 2, "No row has been learned. Check `valid` and the outcomes."
    UNSOLVED = 4, "A regression was not solved exactly. Drop a redundant forecast, or use float64."


@container
class State:
    """All that one series has learned or, with a first axis on every array, that many have.

    Get one from `init` or from a `Run`. It can be saved with `jaxcl.save`. Its fields are private,
    but for `levels` and `status`.
    """

    settings: Settings
    levels: Array
    offsets: Offsets
    regressions: lp.State  # with a first axis of levels
    forecasters: Forecaster  # with a first axis of `delay + 1`, the oldest first
    status: Array

    def delayed(self, delay: int) -> "State":
        """Make outcomes come `delay` rows late from now on. Any on their way arrive now."""
        check_count("delay", delay, least=0)
        if delay == self.delay:
            return self
        newest, axis = jnp.full(delay + 1, self.delay), self.status.ndim
        copies = jax.tree.map(lambda leaf: jnp.take(leaf, newest, axis), self.forecasters)
        return replace(self, forecasters=copies)

    @property
    def delay(self) -> int:
        """The number of rows by which each outcome is late."""
        return self.forecasters.rows.shape[-1] - 1

    @property
    def forecasts(self) -> int:
        """The number of forecasts in a row."""
        return self.offsets.means.shape[-1]

    @property
    def rows(self) -> Array:
        """The number of rows that have been learned."""
        return self.forecasters.rows[..., -1]


@container
class StepInfo:
    """The quantiles of some rows, made just before each was learned, and the series' status."""

    quantiles: Array
    status: Array


@container
class Run:
    """The result of `simulate`.

    Attributes:
        quantiles: The quantiles (series, steps, levels) of each row, made before it was learned.
            A higher level never has a lower value. They are zeros for padding.
        status: Each series' `Status` flags (series,).
        state: Every series' last state. Pass it to `simulate` to go on.
    """

    quantiles: Array
    status: Array
    state: State


def empty_state(settings: Settings, levels: Array, forecasts: int, delay: int) -> State:
    """Return the state of a series that has had no rows."""
    dtype, auto = levels.dtype, settings.window == "auto"
    row, zero = jnp.zeros(forecasts, dtype), jnp.zeros((), dtype)
    no_cost = jnp.zeros_like(regressors(settings, row))
    window = AUTO_WINDOW if auto else int(settings.window)
    regressions = replicate(lp.init(lp.Program(no_cost), window, dtype=dtype), levels.shape)
    mixture = Mixture.empty(forecasts, len(levels), dtype) if auto else None
    first = Forecaster(regressions.x, jnp.int32(0), zero, zero, mixture)
    offsets, forecasters = Offsets(jnp.int32(0), row, row), replicate(first, (delay + 1,))
    return State(settings, levels, offsets, regressions, forecasters, jnp.int32(0))


def run_series(state: State, rows: tuple[Array, Array, Array]) -> Run:
    """Predict and learn any number of one series' `(X, y, valid)`, a block at a time."""
    quantiles = jnp.zeros((0, len(state.levels)), state.levels.dtype)
    if len(rows[0]) > 0:
        state, quantiles = scan_in_pieces(_learn_block, varying_like(state, rows), rows, BLOCK)
    return Run(quantiles, state.status | flags_of({Status.EMPTY: state.rows == 0}), state)


def predict_rows(state: State, X: Array) -> Array:
    """Return the quantiles (rows, levels) of rows, with every outcome that has been given."""
    X, present = jax.vmap(state.offsets.filled)(X)
    predict = partial(_at(state.forecasters, -1).predict, state.settings, state.levels)
    return _uncrossed(jax.vmap(predict)(X, ~present.any(1))[0], state.levels)


def _learn_block(state: State, rows: tuple[Array, Array, Array]) -> tuple[State, Array]:
    X, y, valid = rows
    settings, levels = state.settings, state.levels
    finite = (jnp.abs(y) <= LARGEST) & ~(jnp.abs(X) > LARGEST).any(1)
    learned = valid & finite
    y = jnp.where(learned, y, 0)

    def fill(offsets: Offsets, row: tuple) -> tuple[Offsets, tuple[Array, Array, Array]]:
        x, learned = row
        x, present = offsets.filled(x)
        taught = select(learned & present.any(), offsets.learn(settings, x, present), offsets)
        return taught, (x, jnp.where(present, x, x + offsets.wobble()), ~present.any())

    offsets, filled = lax.scan(fill, state.offsets, (X, learned))
    X, wobbled, blank = filled
    regressions = _regress(state, wobbled, y, learned & ~blank)

    def predict_then_learn(queue: Forecaster, row: tuple[Array, ...]) -> tuple[Forecaster, Array]:
        x, blank, y, valid, learned, coefficients = row
        quantiles, said = _at(queue, 0).predict(settings, levels, x, blank)
        newest = _at(queue, -1)
        taught = replace(newest.learn(settings, levels, said, blank, y), coefficients=coefficients)
        pushed = jax.tree.map(_push, queue, select(learned, taught, newest))
        return select(valid, pushed, queue), jnp.where(valid, quantiles, 0)

    each_row = X, blank, y, valid, learned, regressions.snapshots.swapaxes(0, 1)
    forecasters, quantiles = lax.scan(predict_then_learn, state.forecasters, each_row)
    faults = {Status.NOT_FINITE: valid & ~finite, Status.UNSOLVED: regressions.statuses != 0}
    status = state.status | flags_of(faults)
    state = State(settings, levels, offsets, regressions.state, forecasters, status)
    return state, _uncrossed(quantiles, levels)


def _regress(state: State, X: Array, y: Array, valid: Array) -> lp.Run:
    """Slide each level's window along the rows."""
    a = jax.vmap(regressors, (None, 0))(state.settings, X)
    levels = fitted_levels(state.settings, state.levels, a.shape[1])[:, None]
    errors = y - jax.vmap(mean_forecast)(X)
    rows = lp.Rows(replicate(a, state.levels.shape), errors[None], levels, 1 - levels)
    return lp.simulate(None, rows, valid=valid[None], state=state.regressions, snapshots_every=1)


def _at(queue: Forecaster, place: int) -> Forecaster:
    return jax.tree.map(lambda leaf: leaf[place], queue)


def _push(queue: Array, new: Array) -> Array:
    return jnp.concatenate([queue[1:], new[None]])


def _uncrossed(quantiles: Array, levels: Array) -> Array:
    """Sort each row's quantiles into the order of their levels, which never raises the loss."""
    return jnp.sort(quantiles)[:, (levels[:, None] > levels[None]).sum(1)]
