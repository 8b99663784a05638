"""Budgets, the gate, priors, padding, pieces, statuses and batching. Most share one shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.common import awkward, highs
from jaxcl import ensemble, ist, sharding

USERS, STEPS, EXPERTS, WINDOW = 5, 60, 8, 12
SOFT = np.tanh(np.random.default_rng(0).normal(0.3, 1, (USERS, STEPS, EXPERTS))).astype(np.float32)
HARD = np.sign(SOFT)


def assert_optimal(weights, agreement, margin=0.3):
    for own, rows in zip(weights, agreement[:, -WINDOW:], strict=True):
        assert awkward.loss(rows, margin, own) == pytest.approx(
            highs.optimum(rows, margin), abs=1e-3
        )


def weighted(agreement, window, margin, row_weights, **options):
    """Simulate with row weights and snapshots, so that the tests of both share one program."""
    return ist.simulate(
        agreement, window, margin, row_weights=row_weights, weights_every=7, **options
    )


def test_scores_come_before_learning_and_start_from_equal_weights():
    run = ist.simulate(SOFT, WINDOW)
    before_last = ist.simulate(SOFT, WINDOW, valid=np.arange(STEPS) < STEPS - 1)
    assert_allclose(run.scores[:, 0], SOFT[:, 0].mean(1), atol=1e-6)
    assert_allclose(run.scores[:, -1], (SOFT[:, -1] * before_last.weights).sum(1), atol=1e-6)


def test_padding_and_pieces_change_nothing():
    whole, early = ist.simulate(HARD, WINDOW), np.arange(STEPS) < 7 * np.arange(USERS)[:, None]
    first = ist.simulate(np.where(early[..., None], HARD, np.nan), WINDOW, valid=early)
    second = ist.simulate(HARD, valid=~early, state=first.state)
    assert first.status.tolist() == [ist.Status.EMPTY, 0, 0, 0, 0]
    assert not second.status.any()
    assert_array_equal(second.weights, whole.weights)
    assert_array_equal(first.scores + second.scores, whole.scores)


def test_a_bad_user_is_flagged_and_disturbs_nobody():
    spoiled, prior = HARD.copy(), np.ones((USERS, EXPERTS))
    spoiled[0, 30:, 2], spoiled[1, 30:, 0], prior[2, 0] = np.nan, 7, -1
    run, clean = ist.simulate(spoiled, WINDOW, prior=prior), ist.simulate(HARD, WINDOW)
    flags = [ist.Status.NOT_FINITE, ist.Status.OUT_OF_RANGE, ist.Status.BAD_PRIOR, 0, 0]
    assert run.status.tolist() == flags
    assert_array_equal(run.weights[2:], clean.weights[2:])
    assert_array_equal(
        run.weights[:2], ist.simulate(HARD, WINDOW, valid=np.arange(STEPS) < 30).weights[:2]
    )
    assert ist.simulate(HARD, state=run.state).status.tolist() == flags
    assert len(ist.Status(3).message.splitlines()) == 2


@pytest.mark.parametrize("method", ["primal", "published"])
def test_idle_pivots_finish_what_a_budget_cut_off(method):
    run = ist.simulate(HARD, WINDOW, max_pivots=1, method=method)
    assert run.pivots.max() == 1
    assert not run.status.any()
    assert run.weights.min() >= 0
    assert_allclose(run.weights.sum(1), 1, atol=1e-5)
    state = run.state
    for _ in range(60):
        state = ist.settle(state, max_pivots=1)
    assert (run.objective - ist.objective(state)).max() > 0.01
    assert_optimal(ist.weights(state), HARD)


def test_a_prior_keeps_its_share_and_the_rest_is_optimal():
    prior = np.random.default_rng(0).dirichlet(np.ones(EXPERTS))
    run = ist.simulate(HARD, WINDOW, prior=3 * prior, prior_share=0.4)
    assert_allclose(run.scores[:, 0], HARD[:, 0] @ prior, atol=1e-6)
    assert (run.weights >= 0.4 * prior - 1e-6).all()
    for rows, objective in zip(HARD[:, -WINDOW:], run.objective, strict=True):
        assert objective == pytest.approx(
            0.6 * highs.optimum(rows, (0.3 - 0.4 * rows @ prior) / 0.6), abs=1e-3
        )


def test_all_users_can_start_from_the_offline_tableau():
    start = ist.init(EXPERTS, WINDOW, offline=SOFT[0])
    assert_optimal(ist.weights(start)[None], SOFT[:1])
    run = ist.simulate(HARD, valid=np.arange(STEPS) < 4, state=start)
    assert_optimal(run.weights, np.concatenate([SOFT[[0] * USERS], HARD[:, :4]], 1))


def test_the_gate_admits_the_rows_that_its_definition_does():
    thresholds = np.array([1, 2, 3, 4, 11])
    state, windows = None, [[] for _ in range(USERS)]
    for first in range(0, STEPS, 10):
        new = {"gate": ist.Gate(10, thresholds)} if state is None else {"state": state}
        weights = (
            np.full((USERS, EXPERTS), 1 / EXPERTS)
            if state is None
            else np.asarray(ist.weights(state))
        )
        for user, window in enumerate(windows):
            kept, batch = (
                np.reshape(window[-WINDOW:], (-1, EXPERTS)),
                SOFT[user, first : first + 10],
            )
            unfitted = batch[
                0.3 - batch @ weights[user]
                > awkward.loss(kept, 0.3, weights[user]) / max(len(kept), 1)
            ]
            window.extend(unfitted if len(unfitted) >= thresholds[user] else [])
        # Stopping in mid-batch must not matter.
        half = ist.simulate(
            SOFT, WINDOW, valid=np.isin(np.arange(STEPS), range(first, first + 3)), **new
        )
        state = ist.simulate(
            SOFT, valid=np.isin(np.arange(STEPS), range(first + 3, first + 10)), state=half.state
        ).state
    assert not windows[-1]
    assert_allclose(ist.weights(state)[-1], 1 / EXPERTS)
    for weights, window in zip(ist.weights(state)[:-1], windows[:-1], strict=True):
        assert_optimal(weights[None], np.array([window]))


def test_a_grid_of_margins_shares_and_thresholds_is_one_vmap():
    def weights(margin, share, threshold):
        return ist.simulate(
            SOFT, WINDOW, margin, prior_share=share, gate=ist.Gate(10, threshold)
        ).weights

    grid = [0.2, 0.4], [0.0, 0.5], [1, 3]
    assert_allclose(jax.vmap(weights)(*map(jnp.array, grid)), list(map(weights, *grid)), atol=1e-5)


def gradient_of_squares(rows, weights, margin=0.3):
    """Differentiate `sum(weights**2)` by hand, through the equations of the weights' vertex."""
    rows, used = rows.astype(float), np.flatnonzero(weights)
    tight = [at for at in range(STEPS - WINDOW, STEPS) if abs(rows[at] @ weights - margin) < 1e-5]
    inverse = np.linalg.inv(np.r_[rows[np.ix_(tight, used)], np.ones((1, len(used)))])
    gradient = np.zeros_like(rows)
    gradient[np.ix_(tight, used)] = -np.outer(2 * weights[used] @ inverse, weights[used])[:-1]
    return gradient


def test_peoples_own_shard_map():
    split = PartitionSpec("batch")
    spread = jax.shard_map(
        lambda rows: ist.simulate(rows, WINDOW).weights,
        mesh=sharding.mesh(),
        in_specs=split,
        out_specs=split,
    )

    @jax.jit
    def weights_and_gradient(rows):
        weights, pull_back = jax.vjp(spread, rows)
        return weights, *pull_back(2 * weights)

    assert_optimal(np.asarray(weights_and_gradient(HARD[:4])[0]), HARD[:4])
    alone = np.asarray(ist.simulate(SOFT, WINDOW).weights)
    expected = np.array(list(map(gradient_of_squares, SOFT[:4], alone)))
    assert expected.any()
    assert_allclose(weights_and_gradient(SOFT[:4])[1], expected, atol=1e-4)


def test_snapshots_are_the_weights_after_every_kth_step():
    snapshots = weighted(HARD, WINDOW, 0.3, 1).snapshots
    assert snapshots.shape == (USERS, STEPS // 7, EXPERTS)
    for index in range(STEPS // 7):
        run = ist.simulate(HARD, WINDOW, valid=np.arange(STEPS) < 7 * (index + 1))
        assert_array_equal(snapshots[:, index], run.weights)
    assert run.snapshots is None


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_row_weights_of_any_scale_multiply_the_losses(scale):
    weights = np.random.default_rng(0).choice([0, 0.01, 0.5, 1, 7], (USERS, STEPS))
    run = weighted(HARD, WINDOW, 0.7, scale * weights)
    assert not run.status.any()
    for user, last in enumerate(weights[:, -WINDOW:]):
        rows = last[:, None] * HARD[user, -WINDOW:]
        best = pytest.approx(highs.optimum(rows, 0.7 * last), abs=1e-3)
        assert awkward.loss(rows, 0.7 * last, run.weights[user]) == best
        assert float(run.objective[user]) / scale == best


def test_a_very_heavy_row_does_not_hide_the_others():
    """It is then a constraint, which a weight of 100 already makes it."""
    agreement, heavy = SOFT.copy(), np.arange(STEPS) == STEPS - 4
    agreement[:, heavy] = [1, 1, 1, 1, -1, -1, -1, -1]
    run = weighted(agreement, WINDOW, 0.7, np.where(heavy, 1e9, 1))
    weights = np.where(heavy, 100, 1)[-WINDOW:]
    for rows, found in zip(agreement[:, -WINDOW:], np.asarray(run.weights), strict=True):
        best = highs.optimum(rows * weights[:, None], 0.7 * weights)
        assert awkward.loss(rows, 0.7, found) == pytest.approx(best, abs=1e-4)
        assert rows[-4] @ found > 0.7 - 1e-4


def test_rows_without_a_weight_have_one_and_bad_weights_are_flagged():
    late = np.arange(STEPS) >= STEPS - 5
    weights = np.where(late, np.array([4, 4, -1, np.nan, np.inf])[:, None], 1)
    state = ist.simulate(SOFT, WINDOW, 0.9, valid=~late).state
    run = weighted(SOFT, None, 0.9, weights, valid=late, state=state)
    assert run.status.tolist() == [0, 0, *[ist.Status.BAD_WEIGHT] * 3]
    whole = weighted(SOFT, WINDOW, 0.9, weights)
    assert_allclose(run.weights, whole.weights, atol=1e-4)
    assert_array_equal(run.weights[2:], ist.weights(state)[2:])


def test_new_values_compile_nothing(compilations):
    ist.simulate(HARD, WINDOW, 0.3)
    compilations.clear()
    ist.simulate(SOFT, WINDOW, 0.5)
    assert not compilations


def test_a_users_state_is_under_24_kib():
    leaves = jax.tree.leaves(jax.eval_shape(lambda: ist.init(20, 100, gate=ist.Gate())))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) < 24 * 1024


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"agreement": HARD[0]}, "agreement"),
        ({"window": 0}, "window"),
        ({"margin": np.nan}, "margin"),
        ({"margin": np.ones(3)}, "margin"),
        ({"max_pivots": -1}, "max_pivots"),
        ({"valid": np.ones((2, 2))}, "valid"),
        ({"method": "best"}, "method"),
        ({"prior": np.ones(3)}, "prior"),
        ({"prior_share": 1.0}, "prior_share"),
        ({"row_weights": np.ones(3)}, "row_weights"),
        ({"weights_every": 0}, "weights_every"),
        ({"gate": ist.Gate(0)}, "gate.batch"),
    ],
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        ist.simulate(**{"agreement": HARD, **options})


@pytest.mark.parametrize("options", [{"window": 5}, {"method": "dual"}, {"prior_share": 0.5}])
def test_options_that_contradict_a_state_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ist.simulate(HARD, state=ist.init(EXPERTS, WINDOW), **options)


def test_one_user_has_one_prior_share():
    with pytest.raises(ValueError, match=r"prior_share must have shape \(\)"):
        ist.init(EXPERTS, WINDOW, prior_share=np.full(EXPERTS, 0.5))


def test_the_state_of_another_learner_is_refused_by_its_name():
    state = ensemble.init(EXPERTS, 2, settings=ensemble.Hedge())
    with pytest.raises(ValueError, match=r"an ist\.State, not ensemble\.State"):
        ist.simulate(HARD, state=state)


@pytest.mark.filterwarnings("error")
def test_a_step_takes_a_list():
    state = ist.init(EXPERTS, WINDOW)
    assert jax.eval_shape(lambda: ist.step(state, [1] * EXPERTS))[1].score.shape == ()
