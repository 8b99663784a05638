"""A tableau from a window and a basis alone, which sheds all the rounding error of the past."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcl._core import matmul
from jaxcl._kernel import first, gather, largest, repeat, take
from jaxcl.ist._tableau import (
    Pivot,
    Tableau,
    break_ties,
    exchange,
    pivot_at,
    reprice,
    slack_tableau,
    tolerances,
)


def basis_of(tableau: Tableau) -> Array:
    """For each variable: 0 if it is non-basic, else the side of zero that it lies on, 1 or -1."""
    sides = jnp.where(tableau.values < 0, -1, 1).astype(jnp.int8)
    return tableau.read(sides, tableau.place.size)


def empty_tableau(experts: int, window: int, dtype: DTypeLike) -> Tableau:
    """The tableau of an empty window, with all the weight on the first expert."""
    slack = slack_tableau(jnp.zeros((window, experts), dtype), jnp.full(window, -1, dtype))
    slack = replace(slack, norms=slack.norms + 1)
    return exchange(slack, pivot_at(slack, jnp.int32(0), jnp.int32(0)))


def rebuild(agreement: Array, margins: Array, basis: Array) -> Tableau:
    """Gauss-Jordan elimination with partial pivoting. It stops short of a singular basis."""
    experts = agreement.shape[1]

    def look(tableau: Tableau) -> tuple[Tableau, Pivot, Array]:
        is_real = jnp.arange(tableau.values.size) <= agreement.shape[0]
        must_leave = (gather(basis, tableau.basic) == 0) & is_real
        may_enter = (gather(basis, tableau.nonbasic) != 0) & (tableau.nonbasic < experts)
        row = first(must_leave)
        sizes = jnp.where(may_enter, jnp.abs(take(tableau.edges, row, axis=1)), 0)
        column = largest(sizes)
        found = take(must_leave, row) & (take(sizes, column) > tolerances(sizes).pivot / 10)
        return tableau, pivot_at(tableau, column, row), found

    start = look(slack_tableau(agreement, margins))
    tableau = repeat(lambda turn: look(exchange(*turn[:2])), start, lambda turn: turn[2])[0]
    tableau = _refine(tableau, agreement, margins)
    norms = 1 + matmul(tableau.edges**2, jnp.ones_like(tableau.values))
    return reprice(break_ties(replace(tableau, norms=norms), gather(basis, tableau.basic) < 0))


def _refine(tableau: Tableau, agreement: Array, margins: Array) -> Tableau:
    """One step of iterative refinement: move back whatever should be zero and is not."""
    weights = tableau.read(tableau.values, tableau.experts)
    residuals = matmul(agreement, weights) - margins
    actual = jnp.concatenate([weights, residuals, weights.sum(keepdims=True) - 1])
    values = gather(actual, tableau.basic) - matmul(gather(actual, tableau.nonbasic), tableau.edges)
    return replace(tableau, values=jnp.where(tableau.basic == tableau.excess, 1, values))
