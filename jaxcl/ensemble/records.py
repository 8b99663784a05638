"""A learner's state between two rows, as a *record*: a flat dict of arrays that holds no tableau.

A record's arrays have the names of the fields that they come from, and its `weights` are the whole
learner's. The tableaus are rebuilt for every row. A result therefore cannot depend on where a
stream was cut into batches, or saved.

A user's record does not hold the prior. That is read from their *start*, which is the record that
they began with.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import ist
from jaxcl.ensemble._committee import AveragedState, Settings, offline_start
from jaxcl.ensemble._learner import Learner, Row, Tableau, parts_of

Record = Mapping[str, Any]

# The arrays that are made of the experts' votes, and all whose last axis begins with the experts.
FROM_VOTES = ("window", "queue", "pull", "coefficients", "means")
BY_EXPERT = (*FROM_VOTES, "weights", "averages", "basis")
COUNTS = ("entered", "seen", "status")  # the integers of an `ist.State`
NEW = -1  # in `rearranged`, an expert that had no position before


def blank(learner: Learner, settings: Settings, equal: np.ndarray, signed: bool) -> Record:
    """Return the record of a user who has had no rows, and whose prior is some `equal` weights.

    It is `learner.init` at rest, written in NumPy. So loading a model and predicting with it never
    start JAX, and a server may fork afterwards. The learner is a `Tableau`, or the committee of
    these settings.
    """
    [tableau], experts = parts_of(learner, Tableau), len(equal)
    tableaus, zeros = np.size(tableau.margin), functools.partial(np.zeros, dtype=np.float32)
    # The basic variables are the first expert's weight, and the slack of each row.
    basis = np.r_[1, np.zeros(experts - 1), np.ones(tableau.window), 0].astype(np.int8)
    weights = np.pad(equal, (0, int(signed))).astype(np.float32)
    record: dict[str, np.ndarray] = {name: np.zeros((), np.int32) for name in COUNTS}
    record |= {"basis": np.tile(basis, (tableaus, 1)), "window": zeros((tableau.window, experts))}
    if tableau.gate:
        record |= {"queue": zeros((tableau.gate.batch, experts)), "queued": record["seen"]}
    if learner is not tableau:
        members = tableaus + np.size(settings.rates) + signed * np.size(settings.signed_rates)
        record |= {"averages": np.tile(weights[:experts], (tableaus, 1)), "losses": zeros(members)}
        record |= {"pull": zeros(experts), "squares": zeros(())}
    if signed:
        shares = np.array(settings.signed_prior_shares, np.float32)
        record |= {"coefficients": np.outer(shares, weights), "surprise": zeros(len(shares))}
        record |= {} if settings.rehearsal is None else before_rehearsal(equal)
        weights *= 1 - (1 - shares).sum() / members  # Each member has an equal say.
    return record | {"weights": weights}


def before_rehearsal(prior: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that `Rehearsed` starts with, for a prior (..., experts)."""
    means = np.stack([np.insert(np.sign(prior), prior.shape[-1], side, -1) for side in (1, -1)], -2)
    return {"means": means.astype(np.float32), "counts": np.zeros(means.shape[:-1], np.float32)}


@functools.partial(jax.jit, static_argnames="signed")
def from_offline_rows(learner: Learner, rows: Array, settings: Settings, signed: bool) -> Record:
    """Return the record of the state that `offline_start` makes from these agreements."""
    return _rest(learner, offline_start(learner, rows, settings, signed))


def taught(learner: Learner, record: Record, start: Record, agreement: Array) -> Record:
    """Return a record after it has learned one more row."""
    state, _ = learner.step(_wake(learner, record, start), Row(agreement))
    return _rest(learner, state)


def solved(learner: Learner, record: Record, start: Record) -> Record:
    """Take the tableaus to their optima after the window was edited, and restart their averages."""

    def solve(part: Any) -> Any:
        if isinstance(part, AveragedState):
            inner = ist.settle(part.inner)
            return replace(part, inner=inner, averages=ist.weights(inner))
        return ist.settle(part) if _is_tableau(part) else part

    state = _wake(learner, record, start)
    state = jax.tree.map(solve, state, is_leaf=lambda x: isinstance(x, AveragedState | ist.State))
    return _rest(learner, state)


def with_abstentions(record: Record, experts: Sequence[int]) -> Record:
    """Return a NumPy record in which these experts never voted. It must then be `solved`."""
    erased = {name: record[name].copy() for name in FROM_VOTES if name in record}
    for values in erased.values():
        values[..., experts] = 0
    return {**record, **erased}


def rearranged(record: Record, order: Sequence[int]) -> Record:
    """Return a NumPy record with other experts. `order` gives each one's old position, or `NEW`.

    A new expert has no weight, and has abstained so far. Only differences in `pull` matter, so it
    gets the others' mean pull, which speaks neither for it nor against it.
    """
    result, experts = dict(record), record["window"].shape[-1]
    for name in record.keys() & BY_EXPERT:
        values = record[name]
        new = values.mean(-1, keepdims=True) if name == "pull" else 0
        arranged = np.where(np.equal(order, NEW), new, values[..., order])
        result[name] = np.concatenate([arranged, values[..., experts:]], -1)
    return result


def _is_tableau(part: Any) -> bool:
    return isinstance(part, ist.State)


def _rest(learner: Learner, state: Any) -> Record:
    """Return a state's record. Without its tableaus, a state takes a seventh of the memory."""
    record: dict[str, Array] = {}
    for path, part in jax.tree.leaves_with_path(state, _is_tableau):
        if _is_tableau(part):  # Its members share their rows, and differ in bases and flags.
            record |= {"window": part.window()[0], "entered": part.entered[0]}
            record |= {"seen": part.seen[0], "status": jnp.bitwise_or.reduce(part.status)}
            record["basis"] = jax.vmap(ist.State.basis)(part)
            if part.queue is not None:
                record |= {"queue": part.queue.rows.a[0], "queued": part.queue.length[0]}
        elif path[-1].name != "prior":
            record[path[-1].name] = part
    return record | {"weights": learner.weights(state)}


def _wake(learner: Learner, record: Record, start: Record) -> Any:
    """Return the state that was put to rest. The next step rebuilds its tableaus."""
    # Once a signed learner has begun, only its unsigned members read the prior. Their averages
    # began at it.
    prior = jnp.pad(start["averages"][0], (0, 1)) if "surprise" in start else start["weights"]

    def part(path: Any, new: Any) -> Any:
        if not _is_tableau(new):
            return record.get(path[-1].name, new)
        margins = parts_of(learner, Tableau)[0].members(prior)[0].ravel()
        last_good = record.get("averages", record["weights"][None])
        return jax.vmap(member)(new, record["basis"], last_good, margins)

    def member(new: ist.State, basis: Array, weights: Array, margin: Array) -> ist.State:
        def hinges(agreement: Array) -> Any:
            return new.prior.hinges(agreement, margin, jnp.ones(len(agreement)), in_kernel=True)

        state = new.with_window(hinges(record["window"]), record["entered"], basis, weights)
        queue = new.queue and replace(
            new.queue, rows=hinges(record["queue"]), length=record["queued"]
        )
        return replace(state, queue=queue, seen=record["seen"], status=record["status"])

    return jax.tree.map_with_path(part, learner.init(prior), is_leaf=_is_tableau)
