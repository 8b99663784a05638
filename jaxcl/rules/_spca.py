"""Plain supervised PCA as a rule: OSCL's baseline, which labels the two sides +1 and -1."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcl import oscl
from jaxcl.rules.votes import PosedProblem, Votes


def fit(posed: PosedProblem, weights: Array, weighted: bool, placement: str, **_: Any) -> Votes:
    """Use the plain labels. If `weighted`, each task's weight multiplies its cells' labels."""
    problem = posed.problem
    plain = oscl.plain(problem)
    labels = _reweighted(problem, plain.labels, weights) if weighted else plain.labels
    chosen = replace(plain, labels=labels, task_weights=weights / weights.sum())
    return posed.votes(chosen, placement)


def _reweighted(problem: oscl.Problem, labels: Array, task_weights: Array) -> Array:
    """Keep each side's total, or the direction would turn toward the mean of all rows."""
    weights = task_weights[problem.owner.ravel()][problem.slots]
    rows = problem.counts.ravel()[problem.slots]
    result = jnp.zeros_like(labels)
    for side in (labels > 0, labels < 0):
        before, after = ((side * rows * each).sum(1, keepdims=True) for each in (1, weights))
        factors = jnp.where(after > 0, weights * before / jnp.where(after > 0, after, 1), 1)
        result += side * factors * labels
    return result


def describe(contrasts: str, **_: Any) -> str:
    """Put the options into words."""
    return f"plain SPCA, {contrasts}"
