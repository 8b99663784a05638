"""Put a user's state to rest as a window and a basis, and wake it again.

At rest a state has no tableau, and so takes a seventh of the memory. The tableau can be rebuilt
from the window and the basis.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcl.ist._state import State

KEPT = ("weights", "entered", "seen", "status")  # These fields of a state are kept as they are.


def rest(state: State) -> dict[str, Array]:
    """Return the arrays that `wake` needs. All rows must have one margin, and no row weights."""
    record = {name: getattr(state, name) for name in KEPT}
    record |= {"window": state.window.agreement, "basis": state.tableau.basis()}
    if state.queue is not None:
        record |= {"queue": state.queue.rows.agreement, "queued": state.queue.length}
    return record


def wake(new: State, record: Mapping[str, Any], margin: Array) -> State:
    """Return the state that was put to rest.

    Pass the result only to `simulate` or `settle`, which rebuild its tableau. Do not differentiate
    through it.

    Args:
        new: The state of a new user with the same options.
        record: What `rest` returned.
        margin: The margin that all the rows had.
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
