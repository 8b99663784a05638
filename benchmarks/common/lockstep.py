"""Run IST's program for accelerators on any device, and count its masked work."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.common.users import MARGIN
from jaxcl import lp
from jaxcl.ist.methods import Method
from jaxcl.lp import _schedule


class Work(NamedTuple):
    """What a batch did."""

    blocks: int  # of ticks
    rounds: int  # of rebuilds, each for some of the users
    rebuilds: float  # masked or not, for each user
    useful: float  # the share of all masked pivots that were neither idle, forced nor a rebuild's
    state: lp.State


def run(state, agreement, max_pivots):
    """Count the work of `ist.simulate(agreement, state=state)`, for a state with an axis of users.

    The program's two outer loops run in Python here, so that their iterations can be counted.
    """
    users, steps, experts = agreement.shape
    plan = replace(Method.named(state.method, max_pivots, history=True), lockstep=True)
    ticks, active, rebuilt = _schedule.block_shape(plan, users, steps)

    @jax.jit
    @jax.vmap
    def start(state, agreement):
        rows = state.prior.hinges(agreement, jnp.full(steps, MARGIN), jnp.ones(steps))
        return *_schedule.start(plan, state.program, steps), (rows, jnp.ones(steps, bool))

    run_block = jax.jit(functools.partial(_schedule.run_block, plan))
    rebuild_round = jax.jit(functools.partial(_schedule.rebuild_round, rebuilt, steps))
    progress, records, stream = start(state, agreement)
    blocks = rounds = 0
    while (progress.position < steps).any():
        while _schedule.held_up(progress, steps).any():
            progress = rebuild_round(progress)
            rounds += 1
        progress, records = run_block((progress, records), stream)
        blocks += 1

    masked = blocks * ticks * active * (1 + max_pivots if plan.whole_rows else 1)
    masked += rounds * rebuilt * min(experts, state.size + 1)
    useful = int(records.pivots.sum()) / masked
    return Work(blocks, rounds, rounds * rebuilt / users, useful, jax.device_get(progress.state))
