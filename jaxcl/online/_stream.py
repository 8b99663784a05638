"""The state of one stream, and the step that predicts and learns a block of its rows.

A block goes through three stages. The members score and learn every row. The mixture then learns
from those scores, row by row, while the drift watch looks on. Last, each row's scores are mixed
with the weights that the mixture had just before that row.

Nothing here checks its arguments: `_functions` does that.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.containers import Flags, container
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import select
from jaxcl._core.streams import flags_of
from jaxcl.online._design import Design
from jaxcl.online._drift import DriftWatch
from jaxcl.online._members import LateLabels, StreamMembers, shift
from jaxcl.online._mixture import MixtureWeights, log_probabilities
from jaxcl.online._settings import Settings
from jaxcl.online.columns import Opinions
from jaxcl.online.tiles import TILINGS

BLOCK = 32  # Rows learned at once. A longer block pays more for its Cholesky factor than it saves.


class Status(Flags):
    """What has gone wrong in a stream, as bit flags. Zero means that all is well.

    Example:
        >>> print(Status(2).message)
        A row was not learned, as its label is no class. Number the classes from 0.
    """

    OK = 0
    NOT_FINITE = 1, "A row with NaN or infinity was skipped. Fill its gaps, or set `valid` false."
    BAD_CLASS = 2, "A row was not learned, as its label is no class. Number the classes from 0."
    EMPTY = 4, "No row has been learned. Check `valid` and the labels."
    DIVERGED = 8, "The scores are not finite. Check the settings, or use float64."


@container
class State:
    """All that one stream has learned or, with a first axis on every array, that many have.

    Get one from `init` or from a `Run`. It can be saved with `jaxcl.save`. Its fields are private.
    """

    design: Design
    members: StreamMembers
    mixture: MixtureWeights
    watch: DriftWatch
    late: LateLabels | None  # None if labels come at once
    status: Array

    @staticmethod
    def empty(design: Design, classes: int, delay: int) -> "State":
        """Return the state of a stream that has had no rows."""
        settings, dtype = design.settings, design.frequencies.dtype
        count = len(settings.noises) + 2 + len(settings.label_memories)  # 2: tiles, regression
        mixture, zero = MixtureWeights.equal(count, dtype), jnp.zeros((), dtype)
        watch = DriftWatch(mixture.weights, zero, zero, jnp.zeros(3, dtype))
        members = StreamMembers.empty(design, classes)
        return State(design, members, mixture, watch, None, jnp.int32(0)).delayed(delay)

    def delayed(self, delay: int) -> "State":
        """Make labels come `delay` rows late from now on. Any that are on their way arrive now."""
        if delay == self.delay:
            return self
        weights = jnp.tile(self.mixture.weights, (delay, 1))
        X, targets = (jnp.zeros((delay, n), weights.dtype) for n in (self.columns, self.classes))
        return replace(self, late=LateLabels(self.members, X, targets, weights) if delay else None)

    @property
    def delay(self) -> int:
        """The number of rows by which each label is late."""
        return 0 if self.late is None else self.late.X.shape[-2]

    @property
    def columns(self) -> int:
        """The number of columns in a row."""
        return self.design.frequencies.shape[-2]

    @property
    def classes(self) -> int:
        """The number of classes that there is room for."""
        return self.members.columns.seen.shape[-1]

    @property
    def largest_sum(self) -> int:
        """The most numbers that any sum reads for one row, which `fused` needs to know."""
        members, width = len(self.mixture.weights), 2 * len(self.design.amplitudes)
        return max(self.classes * max(self.columns + 1, TILINGS, members), width * members)


@container
class StepInfo:
    """What was said of some rows just before each was learned. `Run` explains the fields."""

    prediction: Array
    logits: Array
    drift: Array
    status: Any = None  # It is the whole stream's, so only `learn_rows` fills it in.


def learn_rows(state: State, X: Array, y: Array, valid: Array) -> tuple[State, StepInfo]:
    """Predict and learn any number of rows, a block at a time."""
    if len(y) == 0:
        info = StepInfo(jnp.zeros(0, jnp.int32), jnp.zeros((0, state.classes), X.dtype), valid)
    else:
        rows = X, y, valid
        state, info = scan_in_pieces(lambda at, rows: learn_block(at, *rows), state, rows, BLOCK)
    empty = flags_of({Status.EMPTY: state.members.columns.rows == 0})
    return state, replace(info, status=state.status | empty)


def learn_block(
    state: State, X: Array, y: Array, valid: Array, *, gaps: bool = False
) -> tuple[State, StepInfo]:
    """Predict and learn from one to `BLOCK` rows, in order.

    Args:
        state: One stream's state.
        X: The rows (rows, columns), in the state's dtype.
        y: Their class numbers (rows,).
        valid: (rows,), false for padding.
        gaps: Whether a NaN stands for its column's mean. Otherwise its row is flagged and skipped.

    Returns:
        The new state, and each row's `prediction`, `logits` and `drift`.
    """
    design, late = state.design, state.late
    finite = (jnp.isfinite(X) | (jnp.isnan(X) & gaps)).all(1)
    readable = valid & finite
    X = jnp.where(readable[:, None], X, 0)
    matches = (y[:, None] == jnp.arange(state.classes)[None]) & readable[:, None]
    targets = matches.astype(X.dtype)

    members, opinions = state.members.follow(design, X, targets)
    if late is not None:
        late, opinions = late.follow(design, X, targets, valid)

    # With late labels, weights that chased every row would be stale by the time they are used.
    noise = design.settings.mixing_noise / (1 + state.delay)
    given = (state.mixture, state.watch), replace(design.settings, mixing_noise=noise)
    size = opinions.scores[0].size
    (mixture, watch), (weights, drifts) = fused(_learn_mixture, size, *given, opinions, targets)
    if late is not None:
        waiting, weights = shift(late.weights, weights, valid)
        late = replace(late, weights=waiting)

    logits = jax.vmap(log_probabilities)(weights, opinions)
    faults = {
        Status.NOT_FINITE: valid & ~finite,
        Status.BAD_CLASS: readable & ~matches.any(1),
        Status.DIVERGED: ~jnp.isfinite(logits),
    }
    state = State(design, members, mixture, watch, late, state.status | flags_of(faults))
    answered = readable & opinions.seen.any(1)
    predictions = jnp.where(answered, logits.argmax(1).astype(jnp.int32), -1)
    return state, StepInfo(predictions, jnp.where(answered[:, None], logits, 0), drifts)


def _learn_mixture(start: Any, settings: Settings, opinions: Opinions, targets: Array) -> Any:
    """Take the mixture and the drift watch, the pair `start`, through some rows.

    Returns the new pair and, for each row, the weights before it and whether it marks a drift.
    """

    def step(before: tuple[MixtureWeights, DriftWatch], row: tuple[Opinions, Array]) -> Any:
        (mixture, watch), (opinions, target) = before, row
        # No weights could have foreseen a new class, so its first row teaches them nothing.
        teaches = ((target > 0) & opinions.seen).any()
        watch, drift = watch.learn(*lax.stop_gradient((settings, mixture.weights, *row)))
        after = mixture.learn(opinions, target, settings.mixing_noise), watch
        return select(teaches, after, before), (mixture.weights, drift & teaches)

    return lax.scan(step, start, (opinions, targets))


def mixed_logits(state: State, X: Array) -> Array:
    """Return the log-probabilities (rows, classes) of rows, without learning them."""
    opinions = state.members.opinions(state.design, X)
    return jax.vmap(log_probabilities, (None, 0))(state.mixture.weights, opinions)
