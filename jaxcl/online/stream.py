"""One stream: screen each row, predict it, and let the members and their mixture learn it."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.containers import container
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import select
from jaxcl.online._design import Design
from jaxcl.online._drift import Watch
from jaxcl.online._late import Late, shift
from jaxcl.online._members import Members
from jaxcl.online._mixture import Mixture, log_probabilities
from jaxcl.online._settings import Settings
from jaxcl.online._status import Status
from jaxcl.online.columns import Opinions
from jaxcl.online.tiles import TILINGS

BLOCK = 32  # rows. Longer blocks pay more for their Cholesky factor than they save.
NO_CLASS = -1


@container
class State:
    """One stream's learner, or with a leading axis many streams'. The fields are private."""

    design: Design
    members: Members
    mixture: Mixture
    watch: Watch
    late: Late | None
    status: Array

    @staticmethod
    def empty(design: Design, classes: int) -> "State":
        """Before any row, and with labels that come at once."""
        mixture = Mixture.empty(design.members, design.frequencies.dtype)
        members, watch = Members.empty(design, classes), Watch.start(mixture.weights)
        return State(design, members, mixture, watch, None, jnp.zeros((), jnp.int32))

    def delayed(self, delay: int) -> "State":
        """With labels that come this late from now on. A change lets those on their way arrive."""
        if delay == self.delay:
            return self
        late = Late.start(self.members, self.mixture.weights, delay) if delay else None
        return replace(self, late=late)

    @property
    def delay(self) -> int:
        """The rows by which each label is late."""
        return 0 if self.late is None else self.late.X.shape[-2]

    @property
    def columns(self) -> int:
        """How many a row has."""
        return self.design.frequencies.shape[-2]

    @property
    def classes(self) -> int:
        """How many there may be."""
        return self.members.columns.seen.shape[-1]

    @property
    def largest_sum(self) -> int:
        """No reduction for one row reads more numbers. It tells whether they can be one kernel."""
        members, width = self.design.members, 2 * len(self.design.amplitudes)
        return max(self.classes * max(self.columns + 1, TILINGS, members), width * members)


@container
class Rows:
    """Some rows of one stream."""

    X: Array  # (steps, columns)
    y: Array
    valid: Array


@container
class Answers:
    """What was said of each row before it was learned."""

    predictions: Array
    logits: Array
    drifts: Array


def follow(state: State, rows: Rows) -> tuple[State, Answers]:
    """Any number of rows."""
    if len(rows.y) == 0:
        logits = jnp.zeros((0, state.classes), rows.X.dtype)
        return state, Answers(jnp.zeros(0, jnp.int32), logits, rows.valid)
    return scan_in_pieces(block, state, rows, BLOCK)


def block(state: State, rows: Rows, *, gaps: bool = False) -> tuple[State, Answers]:
    """A few rows, which the filters take at once. With `gaps`, NaN is its column's mean."""
    design, late = state.design, state.late
    finite = (jnp.isfinite(rows.X) | (jnp.isnan(rows.X) & gaps)).all(1)
    readable = rows.valid & finite
    X = jnp.where(readable[:, None], rows.X, 0)
    matches = (rows.y[:, None] == jnp.arange(state.classes)) & readable[:, None]
    targets = matches.astype(X.dtype)

    members, opinions = state.members.follow(design, X, targets)
    if late is not None:
        late, opinions = late.follow(design, X, targets, rows.valid)
    # Weights that chase each row would be stale by the time that they are used.
    settings = replace(
        design.settings, mixing_noise=design.settings.mixing_noise / (1 + state.delay)
    )
    (mixture, watch), (weights, drifts) = fused(
        _mixed,
        opinions.scores[0].size,
        (state.mixture, state.watch),
        settings,
        opinions,
        targets,
    )
    if late is not None:
        kept, weights = shift(late.weights, weights, rows.valid)
        late = replace(late, weights=kept)

    logits = jax.vmap(log_probabilities)(weights, opinions)
    answered = readable & opinions.seen.any(1)
    faults = {
        Status.NOT_FINITE: rows.valid & ~finite,
        Status.BAD_CLASS: readable & ~matches.any(1),
        Status.DIVERGED: ~jnp.isfinite(logits),
    }
    raised = (jnp.int32(flag) * where.any() for flag, where in faults.items())
    flags = functools.reduce(jnp.bitwise_or, raised, state.status)
    return State(design, members, mixture, watch, late, flags), Answers(
        jnp.where(answered, logits.argmax(1).astype(jnp.int32), NO_CLASS),
        jnp.where(answered[:, None], logits, 0),
        drifts,
    )


def _mixed(
    known: tuple[Mixture, Watch], settings: Settings, opinions: Opinions, targets: Array
) -> tuple[tuple[Mixture, Watch], tuple[Array, Array]]:
    """The mixture's weights before each row, and whether the row marks a drift."""

    def turn(
        known: tuple[Mixture, Watch], row: tuple[Opinions, Array]
    ) -> tuple[tuple[Mixture, Watch], tuple[Array, Array]]:
        (mixture, watch), (opinions, target) = known, row
        telling = ((target > 0) & opinions.seen).any()  # No weights could foresee a new class.
        watch, drift = watch.learn(*lax.stop_gradient((settings, mixture.weights, *row)))
        learned = mixture.learn(opinions, target, jnp.asarray(settings.mixing_noise)), watch
        return select(telling, learned, known), (mixture.weights, drift & telling)

    return lax.scan(turn, known, (opinions, targets))


def logits(state: State, X: Array) -> Array:
    """(rows, classes), with nothing learned."""
    opinions = state.members.opinions(state.design, X)
    return jax.vmap(log_probabilities, (None, 0))(state.mixture.weights, opinions)


def status(state: State) -> Array:
    """One stream's flags."""
    return state.status | jnp.where(state.members.columns.rows == 0, jnp.int32(Status.EMPTY), 0)
