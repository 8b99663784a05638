"""A user at rest: a window and a basis, a seventh of the size of a state with its tableau."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._batching import batched
from jaxcl.ist._rebuild import basis_of, rebuild
from jaxcl.ist._state import State
from jaxcl.ist.methods import METHODS, Plan

KEPT = ("weights", "entered", "seen", "status")


class Recipe:
    """The first release's pickles of an ensemble look for its options' class here."""


def rest(state: State) -> dict[str, Array]:
    """All that is needed to go on, if every row has the same margin and none has a weight."""
    record = {name: getattr(state, name) for name in KEPT}
    record |= {"window": state.window.agreement, "basis": basis_of(state.tableau)}
    if state.queue is not None:
        record |= {"queue": state.queue.rows.agreement, "queued": state.queue.length}
    return record


def wake(new: State, record: Mapping[str, Array], margin: Array) -> State:
    """The user who came to this rest, given a new user with the same options."""
    margins = jnp.where(jnp.arange(new.size) < record["entered"], margin, new.window.margin)
    window = replace(new.window, agreement=record["window"], margin=margins)
    state = replace(new, window=window, **{name: record[name] for name in KEPT})
    method = METHODS[state.method]
    state = batched(
        lambda *own: rebuild(*own, Plan(method, None, lockstep=False)),
        jax.vmap(lambda *own: rebuild(*own, Plan(method, None, lockstep=True))),
        state.tableau.place.size,
        state,
        record["basis"],
    )
    if state.queue is None:
        return state
    margins = jnp.full_like(state.queue.rows.margin, margin)
    rows = replace(state.queue.rows, agreement=record["queue"], margin=margins)
    queue = replace(state.queue, rows=rows, length=record["queued"], mean_loss=state.mean_loss())
    return replace(state, queue=queue)
