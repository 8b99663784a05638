"""A learner at rest between rows, as a flat record of arrays that holds no tableau.

The tableaus are rebuilt for every row, so a result cannot depend on where a stream was cut, saved
or batched. A record's arrays are named as the fields of the learners' states are.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import ist
from jaxcl.ensemble import offline
from jaxcl.ensemble._committee import AveragedState
from jaxcl.ensemble._learner import Learner, Row
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._tableau import Tableau, parts_of
from jaxcl.ist import resting

Record = Mapping[str, Array]


def _is_tableau(part: Any) -> bool:
    return isinstance(part, ist.State)


def _rest(learner: Learner, state: Any) -> Record:
    record: dict[str, Array] = {}
    for path, part in jax.tree.leaves_with_path(state, _is_tableau):
        if _is_tableau(part):  # Its members differ only in their bases and their flags.
            each = jax.vmap(resting.rest)(part)
            record |= {name: values[0] for name, values in each.items()}
            record |= {"basis": each["basis"], "status": jnp.bitwise_or.reduce(each["status"])}
        elif path[-1].name != "prior":
            record[path[-1].name] = part
    return record | {"weights": learner.weights(state)}


def _wake(learner: Learner, record: Record, prior: Array) -> Any:
    def part(path: Any, new: Any) -> Any:
        if not _is_tableau(new):
            return record.get(path[-1].name, new)
        margins = parts_of(learner, Tableau)[0].members(prior)[0].ravel()
        last_good = record.get("averages", record["weights"][None])

        def member(new: ist.State, basis: Array, weights: Array, margin: Array) -> ist.State:
            return resting.wake(new, {**record, "basis": basis, "weights": weights}, margin)

        return jax.vmap(member)(new, record["basis"], last_good, margins)

    return jax.tree.map_with_path(part, learner.init(prior), is_leaf=_is_tableau)


@functools.partial(jax.jit, static_argnames="signed")
def first(learner: Learner, agreement: Array, settings: Settings, signed: bool) -> Record:
    """The record of `offline.start`."""
    return _rest(learner, offline.start(learner, agreement, settings, signed))


def taught(learner: Learner, record: Record, prior: Array, agreement: Array) -> Record:
    """The record after one more row."""
    return _rest(learner, learner.step(_wake(learner, record, prior), Row(agreement))[0])


def solved(learner: Learner, record: Record, prior: Array) -> Record:
    """A record whose window was edited, with its tableaus at their optima and averaged afresh."""

    def solve(part: Any) -> Any:
        if isinstance(part, AveragedState):
            inner = ist.settle(part.inner)
            return replace(part, inner=inner, averages=ist.weights(inner))
        return ist.settle(part) if _is_tableau(part) else part

    state = _wake(learner, record, prior)
    return _rest(
        learner,
        jax.tree.map(
            solve, state, is_leaf=lambda part: isinstance(part, AveragedState | ist.State)
        ),
    )
