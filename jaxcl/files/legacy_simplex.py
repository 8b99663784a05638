"""Read an `ist.State` of formats 1 to 3. Its window and basis are kept, but not its tableau."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl import ist


def simplex_state(fields: dict[str, Any]) -> ist.State:
    """Return today's state, given an old one's fields. Its inner containers are dicts of theirs."""
    convert: Any = functools.partial(_one_user, fields.pop("method"))
    fields.pop("rested", None)
    for _ in range(np.ndim(fields["status"])):
        convert = jax.vmap(convert)
    with jax.enable_x64(fields["weights"].dtype == np.float64):
        return jax.device_get(jax.jit(convert)(fields))


def _one_user(method: str, old: dict[str, Any]) -> ist.State:
    weights, prior, queue = old["weights"], old["prior"], old["queue"]
    gate = queue and ist.Gate(queue["rows"]["margin"].size, queue["threshold"])
    window = old["window"]["margin"].size
    state = ist.init(weights.size, window, method=method, gate=gate, dtype=weights.dtype)

    def hinges(rows: dict[str, Any]) -> Any:
        weight = jnp.ones_like(rows["margin"]) if rows.get("weight") is None else rows["weight"]
        return prior.hinges(rows["agreement"], rows["margin"], weight)

    place, values = old["tableau"]["place"], old["tableau"]["values"]
    basis = jnp.where(place < 0, 0, jnp.where(values[place] < 0, -1, 1)).astype(jnp.int8)
    state = replace(state, prior=prior, seen=old["seen"], status=old["status"])
    state = state.with_window(hinges(old["window"]), old["entered"], basis, weights)
    queue = state.queue and replace(state.queue, rows=hinges(queue["rows"]), length=queue["length"])
    return replace(state, program=state.program.expanded(), queue=queue)
