"""Run IST's program for accelerators on any device, and tally its masked work."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.common.users import MARGIN
from jaxcl import ist
from jaxcl.ist import _pace
from jaxcl.ist._notes import Wanted
from jaxcl.ist._rebuild import most_eliminations
from jaxcl.ist._turn import Phase, Progress
from jaxcl.ist._user import meet
from jaxcl.ist.methods import METHODS, Plan


class Work(NamedTuple):
    """What a batch did."""

    blocks: int  # of turns
    rounds: int  # of rebuilds, each for some of the users
    rebuilds: float  # masked or not, for each user
    useful: float  # the share of all masked pivots that were counted ones: not forced, no rebuild's
    state: ist.State


def run(state, agreement, max_pivots):
    """The work of `ist.simulate(agreement, state=state)`, for a state with an axis of users."""
    (users, steps, _), wanted = agreement.shape, Wanted(history=True)
    plan = Plan(METHODS[state.method], max_pivots, lockstep=True)

    @jax.vmap
    def start(state, agreement):
        state, rows = meet(state, agreement, jnp.full(steps, MARGIN))
        progress = Progress.start(state, Phase.OFFER)
        return (progress, wanted.blank(progress, steps)), rows, jnp.ones(steps, bool)

    together = jax.jit(functools.partial(_pace.together, plan, wanted))
    (progress, notes), tally = jax.device_get(together(*jax.jit(start)(state, agreement)))
    turns, at_work, at_rebuild = _pace.block_shape(plan, users, steps)
    masked = int(tally.turns) * at_work * (1 + max_pivots if plan.whole_rows else 1)
    masked += int(tally.rebuilds) * at_rebuild * most_eliminations(state.tableau)
    counts = int(tally.turns) // turns, int(tally.rebuilds), tally.rebuilds * at_rebuild / users
    return Work(*counts, notes.pivots.sum() / masked, progress.state)
