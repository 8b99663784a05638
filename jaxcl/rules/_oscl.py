"""OSCL as a rule: classes vote, along directions whose labels minimise the predicted error."""

from typing import Any

import optax
from jax import Array

from jaxcl import oscl
from jaxcl.rules.votes import PosedProblem, Votes

# What runs before L-BFGS finishes the work, for each value of the estimator's `optimizer`.
OPTIMIZERS = {"lbfgs": None, "adam": optax.adam(0.02), "sgd": optax.sgd(0.3, momentum=0.5)}


def fit(posed: PosedProblem, weights: Array, known: bool, optimizer: str, **_: Any) -> Votes:
    """Optimise the labels for these task `weights`, and for a task that is `known` or not."""
    how = {"threshold": "task" if known else "shared", "optimizer": OPTIMIZERS[optimizer]}
    return posed.votes(oscl.optimize(posed.problem, weights, **how), "optimal")


def describe(span: str, contrasts: str, **_: Any) -> str:
    """Put the options into words."""
    return f"OSCL, span {span}, {contrasts}"
