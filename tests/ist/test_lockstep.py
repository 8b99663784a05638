"""The accelerators' program, run on the CPU against HiGHS and against the CPU's own."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.common import awkward, highs, lockstep
from jaxcl import ist
from jaxcl._core.batching import lockstep_everywhere

STEPS, EXPERTS, WINDOW, EVERY = 300, 8, 12, 10  # Every user passes a rebuild.
random = np.random.default_rng(0)
AWKWARD = np.array(list(awkward.streams(random, STEPS, EXPERTS).values()), np.float32)
SOFT = np.tanh(random.normal(0, 1, AWKWARD.shape)).astype(np.float32)
RAGGED = np.arange(STEPS) >= random.integers(0, 30, (len(SOFT), 1))


def simulate(agreement, **options):
    with lockstep_everywhere(True):
        return jax.device_get(ist.simulate(agreement, WINDOW, weights_every=EVERY, **options))


@pytest.mark.parametrize(("method", "weighted"), [("primal", False), ("published", True)])
def test_awkward_streams_out_of_step(method, weighted):
    weights = random.uniform(0.1, 3, RAGGED.shape) if weighted else np.ones(RAGGED.shape)
    run = simulate(AWKWARD, valid=RAGGED, method=method, row_weights=weights if weighted else None)
    assert not run.status.any()
    for user, snapshot in np.ndindex(run.snapshots.shape[:2]):
        if len(kept := np.flatnonzero(RAGGED[user, : (snapshot + 1) * EVERY])[-WINDOW:]):
            rows, margins = (AWKWARD[user].T * weights[user]).T[kept], 0.3 * weights[user, kept]
            assert awkward.loss(rows, margins, run.snapshots[user, snapshot]) == pytest.approx(
                highs.optimum(rows, margins), rel=1e-3, abs=1e-3
            )


@pytest.mark.parametrize(
    "options", [{"max_pivots": 2}, {"max_pivots": 9, "gate": ist.Gate(5, 2)}], ids=["rows", "gate"]
)
def test_budgets_and_the_gate_take_the_cpus_path(options):
    run = simulate(SOFT, margin=0.9, valid=RAGGED, **options)
    expected = ist.simulate(SOFT, WINDOW, 0.9, valid=RAGGED, weights_every=EVERY, **options)
    assert run.pivots.any()
    # Rounding can change a path.
    assert (run.pivots == expected.pivots).mean() > 0.98
    assert np.isclose(run.scores, expected.scores, atol=1e-4).mean() > 0.98
    assert_allclose(np.median(abs(run.snapshots - expected.snapshots).max(2)), 0, atol=1e-5)


@pytest.mark.parametrize("max_pivots", [None, 2])
def test_no_result_depends_on_the_batch_or_on_where_a_stream_was_cut(max_pivots):
    early = np.arange(STEPS) < 17 * np.arange(len(AWKWARD))[:, None]
    whole = simulate(AWKWARD, max_pivots=max_pivots)
    first = simulate(AWKWARD, max_pivots=max_pivots, valid=early)
    state = jax.tree.map(lambda leaf: leaf[::-1], first.state)
    second = simulate(AWKWARD[::-1], max_pivots=max_pivots, valid=~early[::-1], state=state)
    assert_array_equal(first.scores + second.scores[::-1], whole.scores)
    assert_array_equal(second.weights[::-1], whole.weights)


def test_users_out_of_step_share_few_rebuilds():
    had = np.arange(STEPS) < 16 * np.arange(len(SOFT))[:, None]
    state = ist.simulate(SOFT, WINDOW, 0.9, 2, had, weights_every=EVERY).state
    work = lockstep.run(state, SOFT, 2)
    assert_array_equal(work.state.entered, had.sum(1) + STEPS)
    # Each user needs one or two. To rebuild the batch whenever one does would take 19 each.
    assert 1 <= work.rebuilds <= 3


def test_faint_streams_reach_the_optimum():
    run = simulate(1e-5 * SOFT, margin=3e-6, valid=RAGGED, method="primal")
    for rows, weights in zip(SOFT[:, -WINDOW:], run.weights, strict=True):
        assert awkward.loss(rows, 0.3, weights) == pytest.approx(highs.optimum(rows, 0.3), abs=1e-3)
