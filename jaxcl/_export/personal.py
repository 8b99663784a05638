"""One user's ensemble. Nothing is read from any other user."""

from typing import Any

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._export.graph import Input, Network, Value
from jaxcl._host import ids
from jaxcl.ensemble import contrasts
from jaxcl.estimators.ensemble_state import NOBODY, Population


def network(population: Population, user: Any) -> Network:
    """It gives what `predict_proba` does for this user."""
    user, classes, experts = ids.plain(user, "user"), population.classes, population.recipe.experts
    ids.check_kinds("user", [user], population.some_users())
    names = list(population.columns.names or range(experts))
    X = Input(
        "X",
        np.float32,
        "votes",
        f"for each of {ids.listing(names)}, its class's position or -1; or else for each, "
        f"{len(classes)} probabilities",
    )
    if len(classes) == 1:
        return Network([X], X.same_for_all(np.zeros(1)), classes, {"experts": names})
    signs = population.contrasts.signs
    [weights] = population.weights([population.users.get(user, NOBODY)], population.contrasts)
    outputs = _shares(X, experts, len(classes)) @ signs[:-1]  # (rows, experts, contrasts)
    scores = (outputs * weights[:, :experts].T).sum(1) + weights[:, experts:].sum(1)
    logits = contrasts.logits(scores * float(population.sharpness), contrasts.membership(signs))
    return Network([X], logits, classes, {"experts": names})


def _shares(X: Value, experts: int, classes: int) -> Tensor:
    """(rows, experts, classes), from one number for each expert or from one for each class."""
    width = Value("Div", Value("Gather", Value("Shape", X), [1]), experts)
    # onnxruntime would rewrite a Concat here, into a shape that fails when there are no rows.
    shape = Value("Add", Value("Mul", width, [0, 0, 1]), [0, experts, 0])
    votes: Tensor = Value("Reshape", X, shape)
    shares = np.where(np.isnan(votes), 0, votes)
    shares = shares / np.maximum(shares.sum(2, keepdims=True), 1)
    chosen = (votes == np.arange(classes)).astype(np.float32)
    return np.where(width.astype(np.float32) == 1, chosen, shares)
