"""Windows of streamed rows, against HiGHS on each window by itself."""

import functools

import jax
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.common import awkward_programs, programs
from benchmarks.common.awkward_programs import STREAMS
from jaxcl import lp, runners, sharding
from jaxcl._core.batching import lockstep_everywhere

STEPS, WINDOW = 200, 24
FIXED, ROWS = awkward_programs.streams(STEPS, WINDOW)
NAMES = list(STREAMS)


def simulate(rows=ROWS, valid=True, state=None, lockstep=False):
    state = start() if state is None else state
    valid = np.broadcast_to(valid, rows.b.shape)
    with lockstep_everywhere(lockstep):
        return jax.device_get(lp.simulate(None, rows, valid=valid, state=state, snapshots_every=1))


@functools.cache
def start():
    return jax.device_get(jax.jit(jax.vmap(lambda each: lp.init(each.program(), WINDOW)))(FIXED))


@functools.cache
def whole(lockstep=False):
    return simulate(lockstep=lockstep)


@functools.cache
def solved(stream, step):
    """The program of one stream after one step, and its optimum."""
    program = awkward_programs.in_window(FIXED, ROWS, stream, step, WINDOW)
    return program, programs.optimum(program)


def check(run, stream, step, snapshot, program, optimum):
    assert run.statuses[stream, step] == programs.statuses(optimum), (stream, step)
    if np.isfinite(optimum):
        error = programs.error(program, optimum, run.snapshots[stream, snapshot])
        assert error < 1e-3, (stream, step)


@pytest.mark.parametrize("lockstep", [False, True], ids=["fused", "lockstep"])
@pytest.mark.parametrize("name", NAMES)
def test_every_window_is_solved(name, lockstep):
    run, stream = whole(lockstep), NAMES.index(name)
    for step in [*range(WINDOW), *range(WINDOW, STEPS, 7)]:
        check(run, stream, step, step, *solved(stream, step))


def test_a_stream_recovers_from_having_no_optimum():
    statuses = dict(zip(NAMES, whole().statuses, strict=True))
    assert statuses["CVaR"][0] == lp.Status.UNBOUNDED
    assert not statuses["CVaR"][WINDOW:].any()
    was, now = statuses["constraints"][:-1], statuses["constraints"][1:]
    assert ((was == lp.Status.INFEASIBLE) & (now == 0)).any()


def test_each_row_is_scored_before_it_enters():
    run = whole()
    terms = ROWS.a[:, 1:] * run.snapshots[:, :-1]
    assert (abs(run.scores[:, 1:] - terms.sum(2)) <= 1e-4 * abs(terms).sum(2) + 1e-6).all()


def test_a_stream_can_be_cut_anywhere():
    early = np.arange(STEPS) < 19 * np.arange(len(NAMES))[:, None]
    first = simulate(valid=early)
    second = simulate(valid=~early, state=first.state)
    assert_array_equal(first.scores + second.scores, whole().scores)
    assert_array_equal(second.x, whole().x)


@pytest.mark.parametrize("lockstep", [False, True], ids=["fused", "lockstep"])
def test_a_bad_row_is_skipped_and_touches_no_other_stream(lockstep):
    rows, valid = jax.tree.map(np.copy, ROWS), np.ones(ROWS.b.shape, bool)
    rows.a[0, 50, 1], rows.b[1, 50], rows.below[2, 50], valid[:3, 50] = nan, inf, -1, False
    run, expected = simulate(rows, lockstep=lockstep), simulate(valid=valid, lockstep=lockstep)
    assert run.status[:3].tolist() == [lp.Status.NOT_FINITE] * 2 + [lp.Status.NEGATIVE_SLOPE]
    assert_array_equal(run.status[3:], expected.status[3:])
    assert_array_equal(run.snapshots, expected.snapshots)


def test_steps_under_shard_map_follow_simulate():
    def follow(program, rows):
        return jax.lax.scan(lp.step, lp.init(program, WINDOW), rows)[1]

    mesh = sharding.mesh()
    split = jax.sharding.PartitionSpec(mesh.axis_names)
    sharded = jax.shard_map(jax.vmap(follow), mesh=mesh, in_specs=split, out_specs=split)
    info = jax.device_get(jax.jit(sharded)(FIXED.program(), ROWS))
    assert_array_equal(info.status, whole().statuses)
    assert_allclose(info.objective[:, -1], whole().objective, rtol=1e-4)
    assert_allclose(info.score[0, WINDOW:], whole().scores[0, WINDOW:], rtol=1e-3)


def test_100_000_rows_leave_no_drift(optimised):
    fixed, rows = awkward_programs.streams(100_000, WINDOW, seed=1)
    run = jax.device_get(lp.simulate(None, rows, state=start(), snapshots_every=10_000))
    assert not (run.status & ~(lp.Status.INFEASIBLE | lp.Status.UNBOUNDED)).any()
    for stream, snapshot in np.ndindex(run.snapshots.shape[:2]):
        step = 10_000 * snapshot + 9999
        program = awkward_programs.in_window(fixed, rows, stream, step, WINDOW)
        check(run, stream, step, snapshot, program, programs.optimum(program))


def test_the_runners_take_streams_of_rows():
    def stream(key):
        y = 3 + jax.random.normal(key, [STEPS])
        return lp.Rows(np.ones((STEPS, 1)), y, 0.75, 0.25)

    results = runners.simulate_users(stream, 5, chunk=3, program=lp.Program([0.0]), window=21)
    for user, (x, cost, _, status) in enumerate(zip(*results, strict=True)):
        y = np.asarray(stream(jax.random.fold_in(jax.random.key(0), user)).b)
        assert (x, status) == (pytest.approx(np.sort(y[-21:])[15]), 0)
        assert 0.25 < cost < 0.42  # At the true quantile it would be 0.318, on average.


def test_a_compact_state_keeps_its_window_when_its_program_changes():
    def go_on(fixed, valid, state):
        run = lp.simulate(fixed.program(), ROWS, valid=valid[None], state=state, snapshots_every=1)
        return jax.device_get(run)

    early = np.arange(STEPS) < WINDOW
    first = go_on(FIXED._replace(cost=FIXED.cost + 1, b=FIXED.b + 1), early, start())
    # Making room for the tableaus here lets the second call share the first one's program.
    state = jax.jit(jax.vmap(lp.State.expanded))(lp.compact(first.state))
    second = go_on(FIXED, ~early, state)
    assert not np.allclose(first.x, second.snapshots[:, 0])
    for stream in range(len(NAMES)):
        for step in (WINDOW - 1, WINDOW):  # before and after the first new row
            check(second, stream, step, step, *solved(stream, step))
