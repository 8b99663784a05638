"""The pure functions: however the rows are cut, batched or padded, the result is the same."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import online, sharding
from jaxcl.online import Settings, Status

random = np.random.default_rng(0)
X = random.normal(size=(3, 64, 3)).astype("f4")
Y = (X[..., 0] > 0) + (X[..., 1] > 1).astype("i4")
SMALL, ALL = Settings(noises=(1e-4, 0.1), features=14), np.ones(Y.shape, bool)


def simulated(X=X, y=Y, valid=ALL, **options):
    """Return the run in NumPy, where looking at it compiles nothing."""
    return jax.device_get(online.simulate(X, y, 3, SMALL, valid, **options))


def test_streams_on_a_mesh_equal_one_stream_a_row_at_a_time():
    run, state = simulated(mesh=sharding.mesh()), online.init(3, 3, SMALL)
    assert_allclose(run.logits, simulated().logits, atol=1e-4)
    for at, (x, y) in enumerate(zip(X[2], Y[2], strict=True)):
        ahead = online.logits(state, x[None])[0]
        state, info = online.step(state, x, y)
        assert_allclose(info.logits, run.logits[2, at], atol=2e-3)
        assert_allclose(info.logits, ahead, atol=1e-4)
        assert info.prediction == run.predictions[2, at]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, online.init(3, 3, SMALL))
    assert run.predictions[:, 0].tolist() == [-1] * 3


@pytest.mark.parametrize("delay", [0, 5])
def test_padding_changes_nothing_and_a_state_goes_on(delay):
    valid = random.random(Y.shape) < 0.5
    start = jax.tree.map(lambda x: np.stack([x] * 3), online.init(3, 3, SMALL, delay=delay))
    first = simulated(
        np.where(valid[..., None], X, np.nan), np.where(valid, Y, 9), valid, state=start
    )
    second = simulated(valid=~valid, state=first.state)
    order = np.arange(3)[:, None], np.argsort(~valid, 1, stable=True)
    whole = simulated(X[order], Y[order], state=start)
    assert_allclose((first.logits + second.logits)[order], whole.logits, atol=2e-3)
    assert (second.status.tolist(), set(first.predictions[~valid].tolist())) == ([0] * 3, {-1})


def test_a_late_label_is_unknown_until_it_comes():
    start = jax.tree.map(lambda x: np.stack([x] * 3), online.init(3, 3, SMALL, delay=5))
    other = np.where(np.arange(64) == 40, (Y + 1) % 3, Y)
    a, b = (simulated(y=y, state=start).logits for y in (Y, other))
    assert_array_equal(a[:, :46], b[:, :46])
    assert (np.abs(a - b)[:, 46].max(1) > 1e-3).all()


def test_a_reversed_rule_is_marked_though_the_mixture_was_still_improving():
    rows = np.random.default_rng(5).normal(size=(20, 1280, 2)).astype("f4")
    y = (rows[..., 0] > 0) ^ (np.arange(1280) >= 1200)
    drifts = np.array(online.simulate(rows, y, 2).drifts)
    assert not drifts[:, :1200].any()
    assert drifts.any(1).sum() >= 18  # In one stream of 70, the members turn before the mixture.


def test_a_bad_row_is_flagged_and_skipped_in_its_own_stream():
    bad, y, valid = X.copy(), Y.copy(), ALL.copy()
    bad[0, 9, 1], y[1, 9], valid[:2, 9] = np.inf, 3, False
    run = simulated(bad, y)
    assert run.status.tolist() == [Status.NOT_FINITE, Status.BAD_CLASS, Status.OK]
    assert_array_equal(run.logits[:, 10:], simulated(valid=valid).logits[:, 10:])
    assert simulated(valid=~ALL).status.tolist() == [Status.EMPTY] * 3
    wild = Settings(noises=(np.nan, 0.1), features=14)
    assert online.simulate(X, Y, 3, wild, ALL).status.tolist() == [Status.DIVERGED] * 3


@pytest.mark.parametrize("delay", [0, 5])
def test_no_rank_is_promoted(delay):
    def loss(X):
        state, _ = online.step(online.init(3, 3, SMALL, delay=delay), X[0, 0], 1)
        return online.logits(state, X[0]).sum() + simulated(X, state=state).logits.sum()

    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(loss), X).shape == X.shape


def test_a_grown_state_keeps_what_it_learned_until_new_columns_need_new_tiles():
    state = jax.tree.map(lambda leaf: leaf[0], simulated().state)
    scores, wider = jax.jit(online.scores), np.pad(X[1], ((0, 0), (0, 2)))
    before = scores(state, X[1])
    roomy, retiled = (np.array(scores(online.grow(state, 5, 4, used), wider)) for used in (3, 5))
    assert_allclose(roomy[..., :3], before, atol=1e-4)
    tiles = len(SMALL.noises)
    assert not retiled[:, tiles].any()
    assert_array_equal(np.delete(retiled, tiles, 1), np.delete(roomy, tiles, 1))


@pytest.mark.usefixtures("x64")
def test_gradients_in_the_settings_and_the_features_match_finite_differences():
    @jax.jit
    @jax.value_and_grad
    def loss(given):
        run = online.simulate(given[1], Y[:1], 3, given[0])
        return -(run.logits * np.eye(3)[Y[:1]]).mean()

    point = jax.tree.map(
        np.float64, (Settings((0.01, 0.1), label_memories=0.5, features=14), X[:1])
    )
    leaves, structure = jax.tree.flatten(point)
    slopes = jax.device_get(jax.tree.leaves(loss(point)[1]))
    for at, (leaf, slope) in enumerate(zip(leaves, slopes, strict=True)):
        move = 1e-7 * leaf * random.normal(size=leaf.shape)
        up, down = (
            loss(structure.unflatten([*leaves[:at], leaf + step, *leaves[at + 1 :]]))[0]
            for step in (move, -move)
        )
        assert_allclose((slope * move).sum(), (up - down) / 2, rtol=1e-3, atol=1e-15)
    assert sum(not slope.any() for slope in slopes) == 1  # The threshold only marks drifts.


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: simulated(X[0]), "X must have"),
        (lambda: simulated(y=Y[:, 1:]), "y must have"),
        (lambda: simulated(state=online.init(3, 3, SMALL), delay=2), "delay is 2"),
        (lambda: online.simulate(X, Y, 3, Settings(), state=online.init(3, 3, SMALL)), "as many"),
        (lambda: online.step(simulated().state, X[0], Y[0]), "this takes one"),
        (lambda: online.step(online.init(3, 3, SMALL), X[0, 0, :2], 0), "x must have"),
        (lambda: online.init(3, 0), "classes"),
        (lambda: online.init(3, 3, Settings(bandwidths=(1, 2))), "bandwidths"),
        (lambda: online.init(3, 3, Settings(rate=None)), "rate must be.*not None"),
        (lambda: online.init(3, 3, Settings(np.ones((2, 1)), (1, 2, 3))), "bandwidths.*noises=2"),
    ],
)
def test_slips_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
