"""Export of an `OnlineClassifier`, as it stands or to go on learning."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import online
from jaxcl._core.codes import positions
from jaxcl._core.operations import select
from jaxcl._core.padding import padded
from jaxcl._export.builder import ROWS
from jaxcl._export.file import Network
from jaxcl._export.learning import spare_classes, with_learning
from jaxcl._export.lowering import call
from jaxcl._export.table import FileInputs
from jaxcl.online.columns import HELD_BACK, Scales
from jaxcl.rules.fitted import ABSENT

SPARE_CLASSES = 4  # Each adds 35 kB to the state.


def network(model: Any, learn: bool = False) -> Network:
    """Return what `predict_proba` computes and, if the file is to `learn`, `partial_fit` too."""
    learned = model.state_
    count, spare = len(learned.classes), spare_classes(learned.classes, learn * SPARE_CLASSES)
    state = online.grow(learned.stream.state, learned.stream.columns, room := count + len(spare))
    numbers = np.array([*map(learned.numbers.get, learned.classes), *range(count, room)])
    inputs, X = _centred(learned, state, 1 if learn else ROWS)
    network = Network(inputs.graph, learned.classes, inputs.metadata())
    if not learn:
        return network.predicting(lambda X: online.logits(state, X)[:, numbers], X)

    def step(changing: Any, y: Array, X: Array, is_readable: Array) -> tuple[Any, Array, Array]:
        before = replace(changing, design=state.design, status=state.status)
        before = before if learned.opening is None else _opened(before, X[0], learned)
        after, _ = online.learn_block(before, X, jnp.asarray(numbers)[y], y >= 0, gaps=True)
        is_used = before.members.columns.seen | (np.arange(room) < count)
        logits = jnp.where(is_used, online.logits(before, X), ABSENT)
        return _changing(after), logits[:, numbers], is_readable & (y[0] >= 0)

    words = ascii((learned.settings, learned.encoding.indicators))
    fixed = state.design, learned.origin, learned.places, numbers, words
    is_readable = inputs.are_readable(model.missing == "impute")
    return with_learning(network, spare, _changing(state), fixed, step, X, is_readable)


def _changing(state: Any) -> Any:
    return replace(state, design=None, status=None)


def _opened(state: online.State, x: Array, learned: Any) -> online.State:
    """At the third row, take the first two to have lain on the median of all three.

    The estimator does that by moving its origin, which in a file is fixed.
    """
    columns, earlier = state.members.columns, np.nan_to_num(learned.opening - learned.origin)
    scales, reach = columns.scales, padded(abs(earlier).max(0, initial=0), len(x))
    x = jnp.where(jnp.isnan(x), scales.mean, x)
    median = jnp.clip(x, scales.low - reach, scales.high + reach)
    scales = select(columns.rows == HELD_BACK, Scales(median, 0 * median, median, median), scales)
    return replace(state, members=replace(state.members, columns=replace(columns, scales=scales)))


def _centred(learned: Any, state: Any, rows: Any) -> tuple[FileInputs, Any]:
    """Return the inputs, and their rows as the stream takes them, in which a gap is NaN."""
    places, width = learned.places, learned.columns.width
    origin, spread = learned.origin[places], state.members.columns.scales.deviation[places]
    usual = np.where(np.arange(len(origin)) < width, np.nan, 0)
    inputs = FileInputs(learned, usual, origin, spread, origin[None], learned.spellings, rows)
    # A column that has been constant must still seem so once it is rounded as the file's input is.
    origin = np.where(spread > 0, origin, origin.astype(inputs.kind))
    feature = positions(places.tolist())

    def placed(cells: Array) -> Array:
        spare = jnp.zeros((cells.shape[0], state.columns - len(places)))
        features = jnp.hstack([inputs.features(cells, origin), spare])
        return features[:, np.array([feature.get(at, at) for at in range(state.columns)])]

    return inputs, call(inputs.graph, placed, inputs.cells(learned.sums.are_gaps))
