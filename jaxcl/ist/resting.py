"""A user at rest: a window and a basis, a seventh of the size of a state with its tableau."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcl.ist._state import State

KEPT = ("weights", "entered", "seen", "status")


class Recipe:
    """The first release's pickles of an ensemble look for its options' class here."""


def rest(state: State) -> dict[str, Array]:
    """All that is needed to go on, if every row has the same margin and none has a weight."""
    record = {name: getattr(state, name) for name in KEPT}
    record |= {"window": state.window.agreement, "basis": state.tableau.basis()}
    if state.queue is not None:
        record |= {"queue": state.queue.rows.agreement, "queued": state.queue.length}
    return record


def wake(new: State, record: Mapping[str, Any], margin: Array) -> State:
    """The user who came to this rest, given a new user with the same options.

    The tableau is rebuilt by the next `simulate` or `settle`, which can do that anyway. Nothing
    else may be done with this state, nor may it be differentiated.
    """
    margins = jnp.where(jnp.arange(new.size) < record["entered"], margin, new.window.margin)
    window = replace(new.window, agreement=record["window"], margin=margins)
    tableau = new.tableau.with_basis(record["basis"])
    state = replace(new, window=window, tableau=tableau, needs_rebuild=True)
    state = replace(state, **{name: record[name] for name in KEPT})
    if state.queue is None:
        return state
    margins = jnp.full_like(state.queue.rows.margin, margin)
    rows = replace(state.queue.rows, agreement=record["queue"], margin=margins)
    queue = replace(state.queue, rows=rows, length=record["queued"], mean_loss=state.mean_loss())
    return replace(state, queue=queue)
