"""Run the simplex's program for accelerators on any device, and count its masked work."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.common.users import MARGIN
from jaxcl import lp
from jaxcl.ist.methods import Method
from jaxcl.lp import _schedule
from jaxcl.lp.primal import Plan


class Work(NamedTuple):
    """What a batch did."""

    blocks: int  # of ticks
    rounds: int  # of rebuilds, each for some of the users
    rebuilds: float  # masked or not, for each user
    useful: float  # the share of all masked pivots that were neither idle, forced nor a rebuild's
    state: lp.State


def run(state, agreement, max_pivots):
    """Count the work of `ist.simulate(agreement, state=state)`. The state has an axis of users."""
    ones = jnp.ones(agreement.shape[1])
    rows = jax.vmap(lambda user, own: user.prior.hinges(own, MARGIN * ones, ones))(state, agreement)
    return _count(Method.named(state.method, max_pivots, history=True), state.program, rows)


def run_programs(state, rows):
    """Count the work of `lp.simulate(None, rows, state=state)`. Each field has its full shape."""
    return _count(Plan(None, long_steps=True, history=True), state, rows)


def _count(plan, state, rows):
    """The program's two outer loops run in Python here, so that their turns can be counted."""
    (users, steps, variables), plan = rows.a.shape, replace(plan, lockstep=True)
    ticks, active, rebuilt = _schedule.block_shape(plan, users, steps)
    start = jax.jit(jax.vmap(functools.partial(_schedule.start, plan, steps=steps)))

    run_block = jax.jit(functools.partial(_schedule.run_block, plan))
    rebuild_round = jax.jit(functools.partial(_schedule.rebuild_round, rebuilt, steps))
    (progress, records), stream = start(state), (rows, jnp.ones((users, steps), bool))
    blocks = rounds = 0
    while (progress.position < steps).any():
        while _schedule.held_up(progress, steps).any():
            progress = rebuild_round(progress)
            rounds += 1
        progress, records = run_block((progress, records), stream)
        blocks += 1

    masked = blocks * ticks * active * (1 + plan.max_pivots if plan.whole_rows else 1)
    masked += rounds * rebuilt * min(variables, state.rows.b.shape[1])
    useful = int(records.pivots.sum()) / masked
    return Work(blocks, rounds, rounds * rebuilt / users, useful, jax.device_get(progress.state))
