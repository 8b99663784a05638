"""Export of one user's weights from a `PersonalizedEnsemble`. No other user's state is read."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._export.builder import ROWS, Graph, typed
from jaxcl._export.file import Network
from jaxcl._host.ids import listing
from jaxcl.ensemble import contrasts


def network(model: Any, user: Any = None) -> Network:
    """Return what `predict_proba` computes for this user."""
    state, classes, graph = model.state_, model.classes_.tolist(), Graph()
    weights, kind = model.weights(user), state.kind
    weights = np.c_[weights, model.bias(user)] if kind.signed else weights
    experts = state.columns.headings
    choices = f"its class's position or -1; or else for each, {len(classes)} probabilities"
    X = graph.input("X", np.float32, (ROWS, "votes"), f"for each of {listing(experts)}, {choices}")

    def logits(votes: Array, width: Array) -> Array:
        if len(classes) == 1:
            return jnp.zeros_like(votes[:, 0])
        shares = contrasts.capped(jnp.where(jnp.isnan(votes), 0, votes))
        chosen = votes == jnp.where(width == 1, np.arange(len(classes)), np.nan)
        signs = state.contrasts.signs
        outputs = contrasts.outputs(shares * (width > 1) + chosen, signs, kind.signed)
        return contrasts.logits(kind.odds(outputs, weights), contrasts.membership(signs))

    # The width of X shows whether an expert gives one class's position, or all the probabilities.
    columns = graph.op("Gather", graph.op("Shape", X), [1])
    width = graph.op("Div", columns, [len(experts)], shape=[1])
    # This is the shape (rows, experts, width). Were it made by Concat, onnxruntime would rewrite it
    # into a form that fails when there are no rows.
    shape = graph.op("Add", graph.op("Mul", width, [0, 0, 1]), [0, len(experts), 0])
    # JAX is told that it is the wider form. ONNX broadcasts the other to that.
    votes = graph.op("Reshape", X, shape, shape=(ROWS, len(experts), len(classes)))
    width = graph.cast(typed(width, None, np.int64), np.int32)
    return Network(graph, classes, {"experts": experts}).predicting(logits, votes, width)
