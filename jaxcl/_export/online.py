"""Export of an `OnlineClassifier`, as it stands or to go on learning."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import online
from jaxcl._export.builder import ROWS
from jaxcl._export.file import Network
from jaxcl._export.learning import spare_classes, with_learning
from jaxcl._export.lowering import call
from jaxcl._export.table import FileInputs
from jaxcl.rules.fitted import ABSENT

SPARE_CLASSES = 4  # Each adds 35 kB to the state.


def network(model: Any, learn: bool = False) -> Network:
    """Return what `predict_proba` computes and, if the file is to `learn`, `partial_fit` too."""
    learned = model.state_
    count = len(learned.classes)
    spare = spare_classes(learned.classes, SPARE_CLASSES if learn else 0)
    state = learned.detached(room := count + len(spare))
    numbers = np.array([*learned.numbers_of(learned.classes), *range(count, room)])
    inputs, X = _centred(learned, state, 1 if learn else ROWS)
    network = Network(inputs.graph, learned.classes, inputs.metadata())
    if not learn:
        return network.predicting(lambda X: online.logits(state, X)[:, numbers], X)

    def step(before: online.State, y: Array, X: Array, is_readable: Array) -> tuple[Any, ...]:
        after, _ = online.learn_block(before, X, jnp.asarray(numbers)[y], y >= 0, gaps=True)
        is_used = before.seen | (np.arange(room) < count)
        logits = jnp.where(is_used, online.logits(before, X), ABSENT)
        return after, logits[:, numbers], is_readable & (y[0] >= 0)

    options = ascii((learned.settings, learned.encoding.indicators))
    layout = learned.origin, learned.places, numbers, options
    row = X, inputs.are_readable(model.missing == "impute")
    return with_learning(network, spare, state, {"design": state.design}, layout, step, *row)


def _centred(learned: Any, state: Any, rows: Any) -> tuple[FileInputs, Any]:
    """Return the inputs, and their rows as the stream takes them, in which a gap is NaN."""
    places = learned.places
    origin, spread = learned.origin[places], state.scales.deviation[places]
    inputs = FileInputs(learned, origin, spread, origin[None], learned.spellings, rows)
    # A column that has been constant must still seem so once it is rounded as the file's input is.
    origin = np.where(spread > 0, origin, origin.astype(inputs.kind))

    def placed(cells: Array) -> Array:
        spare = jnp.zeros((cells.shape[0], state.columns - len(places)))
        return jnp.hstack([learned.in_stream_order(inputs.features(cells, origin)), spare])

    return inputs, call(inputs.graph, placed, inputs.cells(learned.sums.are_gaps))
