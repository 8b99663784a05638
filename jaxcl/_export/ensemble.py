"""Export of one user's weights from a `PersonalizedEnsemble`. No other user's state is read."""

from typing import Any

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._export.graph import Input, Network, Value
from jaxcl._host.ids import listing
from jaxcl.ensemble import contrasts


def network(model: Any, user: Any = None) -> Network:
    """Record what `predict_proba` gives for this user."""
    weights, classes = model.weights(user), model.classes_.tolist()
    experts = list(getattr(model, "feature_names_in_", range(model.n_features_in_)))
    choices = f"its class's position or -1; or else for each, {len(classes)} probabilities"
    X = Input("X", np.float32, "votes", f"for each of {listing(experts)}, {choices}")
    logits = X.columns([-1])  # With only one class, every row gets a logit of zero.
    if len(classes) > 1:
        signs, kind = model.state_.contrasts.signs, model.state_.kind
        outputs = _shares(X, len(experts), len(classes)) @ signs[:-1]  # (rows, experts, contrasts)
        scores = (outputs * weights.T).sum(1) + model.bias(user)
        logits = contrasts.logits(scores * kind.settings.sharpness, contrasts.membership(signs))
    return Network([X], logits, classes, {"experts": experts})


def _shares(X: Value, experts: int, classes: int) -> Tensor:
    """Return each expert's share for each class: (rows, experts, classes).

    The width of `X` shows whether an expert gives one class's position, or all the probabilities.
    """
    width = Value("Div", Value("Gather", Value("Shape", X), [1]), experts)
    # This is the shape (rows, experts, width). Were it made by Concat, onnxruntime would rewrite it
    # into a form that fails when there are no rows.
    shape = Value("Add", Value("Mul", width, [0, 0, 1]), [0, experts, 0])
    votes: Tensor = Value("Reshape", X, shape)
    shares = np.where(np.isnan(votes), 0, votes)
    shares = shares / np.maximum(shares.sum(2, keepdims=True), 1)
    chosen = (votes == np.arange(classes)).astype(np.float32)
    return np.where(width.astype(np.float32) == 1, chosen, shares)
