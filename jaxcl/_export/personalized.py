"""Export of one person's learner from a `PersonalizedClassifier`. No other person's is read."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import corrections
from jaxcl._export.builder import ROWS, Graph
from jaxcl._export.file import Network
from jaxcl._export.learning import spare_classes, with_learning
from jaxcl._host import ids
from jaxcl.tables.answers import are_probabilities


def network(model: Any, user: Any = None, learn: bool = False) -> Network:
    """Return what `predict_proba` computes and, if the file is to `learn`, `partial_fit` too."""
    people, graph, rows = model.state_, Graph(), 1 if learn else ROWS
    [name], _ = ids.encode_owners(ids.plain(user, "user"), "user", 1, people.members.examples())
    state, classes = people.learner(name)
    room = state.classes + state.settings.new_classes - len(classes)
    spare = spare_classes(classes, room if learn else 0)
    columns = people.columns.headings
    X = graph.input("X", np.float32, (rows, state.features), ids.listing(columns))
    meaning = f"the shipped model's probabilities of {ids.listing(classes[: state.classes])}"
    row = X, graph.input("shipped", np.float32, (rows, state.classes), meaning)
    network, used = Network(graph, classes, {"numeric_columns": columns}), len(classes + spare)

    def filled(X: Array) -> Array:
        means = people.fillers(model.missing)
        return X if means is None else jnp.where(jnp.isnan(X), np.array([means], "f4"), X)

    def logits(X: Array, shipped: Array) -> Array:
        return jnp.log(corrections.predict(state, filled(X), shipped))[:, np.arange(used)]

    def step(before: Any, y: Array, X: Array, shipped: Array) -> tuple[Any, Array, Array]:
        after, info = corrections.step(before, filled(X)[0], shipped[0], y[0])
        is_readable = are_probabilities(shipped, shipped.sum(1))[0]
        return after, jnp.log(info.probabilities[None, :used]), is_readable

    if not learn:
        return network.predicting(logits, *row)
    return with_learning(network, spare, state, {"settings": state.settings}, (), step, *row)
