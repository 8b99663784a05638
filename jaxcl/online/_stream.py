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
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.batching import fused
from jaxcl._core.containers import Flags, container
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.operations import matmul
from jaxcl._core.streams import flags_of
from jaxcl.ensemble import Regression
from jaxcl.online._design import Design
from jaxcl.online._mixture import DriftWatch, MixtureWeights, learn_mixture, log_probabilities
from jaxcl.online.columns import ColumnModels, Opinions, Relevance, Scales
from jaxcl.online.filters import SLOTS, TILINGS, Filter, Tiles

BLOCK = 32  # Rows learned at once. A longer block pays more for its Cholesky factor than it saves.
FROM_ORIGIN = (".scales.mean", ".scales.low", ".scales.high", ".late.X")  # what `shifted` moves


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
class StreamMembers:
    """The members of the mixture, each of which gives a score to every class.

    In order, they are the Kalman filters, the tiles, the logistic regression, and the averages of
    the latest labels. None depends on the mixture, so all learn a block of rows before it is mixed.
    """

    filters: Filter  # with a first axis of filters
    tiles: Tiles
    columns: ColumnModels

    def opinions(self, design: Design, X: Array) -> Opinions:
        """Score the rows X (rows, columns) without learning them."""
        Z, weighted = jax.vmap(self.columns.prepare, (None, 0))(design.settings, X)
        filtered = matmul(design.features(weighted), self.filters.weights)
        tiled = self.tiles.scores(design.tilings.slots(Z))
        return _joined(filtered, tiled, jax.vmap(self.columns.opinions)(Z))

    def follow(
        self, design: Design, X: Array, targets: Array, asked: Array | None = None
    ) -> tuple["StreamMembers", Opinions]:
        """Learn a block of rows in order. Just before row i is learned, score it, or `asked[i]`.

        `targets` (rows, classes) are one-hot, times each row's weight. At 0 it is not learned.
        """
        settings, blocks = design.settings, (X,) if asked is None else (X, asked)
        size = self.columns.regression.coefficients.size
        columns, (prepared, opinions) = fused(
            ColumnModels.follow, size, self.columns, settings, blocks, targets
        )
        slots = [design.tilings.slots(Z) for Z, _ in prepared]
        tiles, tiled = self.tiles.follow(slots[0], targets, slots[-1], settings.tile_noise)
        features = [design.features(weighted) for _, weighted in prepared]

        def follow_one(own: Filter, learned: Array, asked: Array, noise: Array) -> tuple:
            noise = own.safe_noise(noise, settings.variance, self.columns.rows)
            return own.follow(learned, targets, asked, noise, settings.variance)

        each_filter = self.filters, features[0], features[-1], settings.noises
        filters, filtered = jax.vmap(follow_one)(*each_filter)
        return StreamMembers(filters, tiles, columns), _joined(filtered, tiled, opinions)


def _joined(filtered: Array, tiled: Array, others: Opinions) -> Opinions:
    scores = jnp.concatenate([filtered.swapaxes(0, 1), tiled[:, None], others.scores], 1)
    return replace(others, scores=scores)


@container
class LateLabels:
    """The members as they were `delay` rows ago, and the rows since then, oldest first.

    The last label says much about the next row and little about the fiftieth. So if labels are
    late, the mixture must learn from members that are as far behind as they will be in use.
    """

    members: StreamMembers
    X: Array  # (delay, columns)
    targets: Array  # (delay, classes), all zeros where there is nothing to learn
    weights: Array  # (delay, members) the mixture's weights before each of those rows


def _shift(queue: Array, new: Array, valid: Array) -> tuple[Array, Array]:
    """Push each valid row of `new` on a queue. Return the queue, and what each row pushed out."""
    joined = jnp.concatenate([queue, new[jnp.argsort(~valid, stable=True)]])
    waiting = jax.lax.dynamic_slice_in_dim(joined, valid.sum(), len(queue))
    return waiting, joined[jnp.cumsum(valid) - valid]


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

    def delayed(self, delay: int) -> "State":
        """Make labels come `delay` rows late from now on. Any that are on their way arrive now."""
        if delay == self.delay:
            return self
        weights = jnp.tile(self.mixture.weights, (delay, 1))
        X, targets = (jnp.zeros((delay, n), weights.dtype) for n in (self.columns, self.classes))
        return replace(self, late=LateLabels(self.members, X, targets, weights) if delay else None)

    def shifted(self, offsets: Any) -> "State":
        """Return the state for rows from which `offsets` (columns,) will be subtracted."""

        def shift(path: Any, leaf: Any) -> Any:
            return leaf - offsets if jax.tree_util.keystr(path).endswith(FROM_ORIGIN) else leaf

        return jax.tree.map_with_path(shift, self)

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
        return self.seen.shape[-1]

    @property
    def seen(self) -> Array:
        """Whether any row has had each class."""
        return self.members.columns.seen

    @property
    def scales(self) -> Scales:
        """Each column's mean, standard deviation and recent range."""
        return self.members.columns.scales

    @property
    def largest_sum(self) -> int:
        """The most numbers that any sum reads for one row, which `fused` needs to know."""
        members, width = len(self.mixture.weights), 2 * len(self.design.amplitudes)
        return max(self.classes * max(self.columns + 1, TILINGS, members), width * members)


def empty_state(design: Design, classes: int, delay: int) -> State:
    """Return the state of a stream that has had no rows."""
    columns, dtype = len(design.frequencies), design.frequencies.dtype
    noises, memories = len(design.settings.noises), len(design.settings.label_memories)
    width, slots = 2 * len(design.amplitudes), TILINGS * SLOTS

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, dtype)

    covariances = jnp.tile(jnp.eye(width, dtype=dtype), (noises, 1, 1))
    filters = Filter(zeros(noises, width, classes), covariances)
    tiles = Tiles(zeros(slots, classes), jnp.ones(slots, dtype))
    scales = Scales(*zeros(4, columns))
    means = zeros(classes, 2, columns), zeros(2, columns)
    relevance = Relevance(zeros(classes), *means, zeros(columns))
    regression = jax.vmap(Regression().init)(zeros(classes, 1 + columns))
    seen, labels = jnp.zeros(classes, bool), zeros(memories, classes)
    models = ColumnModels(jnp.int32(0), seen, scales, relevance, regression, labels)
    members = StreamMembers(filters, tiles, models)

    count = noises + 2 + memories  # The two others are the tiles and the regression.
    weights = jnp.full(count, empirical.FIRST_SUM / count, dtype)
    mixture = MixtureWeights(weights, empirical.FIRST_VARIANCE * jnp.eye(count, dtype=dtype))
    watch = DriftWatch(weights, zeros(), zeros(), zeros(3))
    return State(design, members, mixture, watch, None, jnp.int32(0)).delayed(delay)


@container
class StepInfo:
    """What was said of some rows just before each was learned. `Run` explains the fields."""

    prediction: Array
    logits: Array
    drift: Array
    status: Any = None  # It is the whole stream's, so only `step` fills it in.


@container
class Run:
    """The result of `simulate`.

    Attributes:
        predictions: The class (streams, steps) predicted for each row before it was learned. It is
            -1 for padding, for a skipped row, and until a stream has had a label.
        logits: The log-probabilities (streams, steps, classes) behind those predictions. They are
            zeros where the prediction is -1.
        drifts: (streams, steps), true at each row that marks a drift.
        status: Each stream's `Status` flags (streams,).
        state: Every stream's last state. Pass it to `simulate` to go on.
    """

    predictions: Array
    logits: Array
    drifts: Array
    status: Array
    state: State


def run_stream(state: State, rows: tuple[Array, Array, Array]) -> Run:
    """Predict and learn any number of one stream's `(X, y, valid)`, a block at a time."""
    X, y, valid = rows
    info = StepInfo(jnp.zeros(0, jnp.int32), jnp.zeros((0, state.classes), X.dtype), valid)
    if len(y) > 0:
        state, info = scan_in_pieces(lambda at, rows: learn_block(at, *rows), state, rows, BLOCK)
    empty = flags_of({Status.EMPTY: state.members.columns.rows == 0})
    return Run(info.prediction, info.logits, info.drift, state.status | empty, state)


def learn_block(
    state: State, X: Array, y: Array, valid: Array, *, gaps: bool = False, weight: Any = 1
) -> tuple[State, StepInfo]:
    """Predict and learn from one to `BLOCK` rows, in order.

    Args:
        state: One stream's state.
        X: The rows (rows, columns), in the state's dtype.
        y: Their class numbers (rows,).
        valid: (rows,), false for padding.
        gaps: Whether a NaN stands for its column's mean. Otherwise its row is flagged and skipped.
        weight: How much each of these rows counts: one number.

    Returns:
        The new state, and each row's `prediction`, `logits` and `drift`.
    """
    design, late = state.design, state.late
    finite = (jnp.isfinite(X) | (jnp.isnan(X) & gaps)).all(1)
    readable = valid & finite
    X = jnp.where(readable[:, None], X, 0)
    matches = (y[:, None] == jnp.arange(state.classes)[None]) & readable[:, None]
    targets = weight * matches.astype(X.dtype)

    members, opinions = state.members.follow(design, X, targets)
    if late is not None:
        # The late members score each new row, and then learn the old one whose label comes with it.
        waiting_rows, due_rows = _shift(late.X, X, valid)
        waiting_targets, due = _shift(late.targets, targets, valid)
        behind, opinions = late.members.follow(design, due_rows, due * valid[:, None], asked=X)

    # With late labels, weights that chased every row would be stale by the time they are used.
    noise = design.settings.mixing_noise / (1 + state.delay)
    given = (state.mixture, state.watch), replace(design.settings, mixing_noise=noise)
    size = opinions.scores[0].size
    (mixture, watch), (weights, drifts) = fused(learn_mixture, size, *given, opinions, targets)
    if late is not None:
        waiting_weights, weights = _shift(late.weights, weights, valid)
        late = LateLabels(behind, waiting_rows, waiting_targets, waiting_weights)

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


def mixed_logits(state: State, X: Array) -> Array:
    """Return the log-probabilities (rows, classes) of rows, without learning them."""
    opinions = state.members.opinions(state.design, X)
    return jax.vmap(log_probabilities, (None, 0))(state.mixture.weights, opinions)
