"""The pure learner: against a direct solve in float64, and under each kind of teaching."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy.spatial.distance import cdist

from jaxcl import corrections
from jaxcl.corrections import Settings, Status

SETTINGS, STEPS = Settings(budget=16, new_classes=1, scales=1.0), 64
HERE, FAR, SHIPPED = np.array([1.0, 0.0]), np.array([-60.0, 60.0]), np.array([0.8, 0.15, 0.05])


def stream(rows, seed=0):
    """A third of the rows repeat earlier ones exactly. Half are let pass, and 3 is a new class."""
    random = np.random.default_rng(seed)
    X, P = random.normal(size=(rows, 2)), random.dirichlet(np.ones(3), rows)
    same = random.integers(0, 20, len(X[::3]))
    X[::3], P[::3] = X[same], P[same]
    return X, P, np.where(random.random(rows) < 0.5, -1, random.integers(0, 4, rows))


def taught(X, y, state=None, shipped=SHIPPED):
    """Learn rows with the same shipped answer, in blocks of one shape."""
    state = corrections.init(2, 3, SETTINGS) if state is None else state
    for first in range(0, len(y), STEPS):
        at = np.arange(first, first + STEPS)
        rows = np.take(X, at, 0, mode="clip"), [shipped] * STEPS, np.take(y, at, mode="clip")
        state, _ = corrections.step(state, *rows, at < len(y))
    return state


def asked(state, x, shipped=SHIPPED):
    return np.asarray(corrections.predict(state, [x], [shipped])[0])


def around(x, rows, spread):
    return x + np.random.default_rng(0).normal(0, spread, (rows, 2))


def directly(state, X, P):
    """The formulas of the manual, in float64, for a state whose places are all taken."""
    given, rows = jax.tree.map(lambda leaf: np.asarray(leaf, float), (state.settings, state.rows))
    centres, scales = given.centres, given.scales
    if scales is None:
        centres = rows.X.mean(0)
        scales = np.hypot(rows.X.std(0), 0.5 * centres / len(rows.X))

    def place(X, P):
        Z = (X - centres) / scales
        return np.c_[Z / (1 + Z**2 / 4) ** 0.25 / 2**0.5, given.shipped_relevance * np.sqrt(P)]

    def kernel(points, ages):
        distances = np.hypot(cdist(points, place(rows.X, rows.shipped)), 0.01) - 0.01
        return np.exp(-distances - abs(ages[:, None] - rows.ages) / given.memory)

    K = kernel(place(rows.X, rows.shipped), rows.ages)
    K *= 1 + given.pass_bias * np.outer(rows.passed, rows.passed)
    K += np.diag(np.where(rows.passed, given.pass_noise, given.noise))
    k = kernel(place(X, P), np.zeros(len(X)))
    near, mistakes = k.max(1, keepdims=True), np.mean(rows.labels != rows.shipped.argmax(1))
    W = np.linalg.solve(K, k.T).T
    theirs = W.clip(0) @ rows.shipped / W.clip(0).sum(1, keepdims=True)
    trust = 1 - 3 * np.mean(rows.shipped * (rows.labels[:, None] != range(3)), 0)
    away = np.log(near) * (1 - mistakes) * trust.clip(0) * (1 - theirs / P).clip(0) ** 2 / 0.25
    unshown = [max(1 - np.sum(rows.labels == label) / 3, 0) for label in range(3)]
    spared = np.pad(unshown * (1 - np.exp(-(away**2))), [(0, 0), (0, 1)])
    W *= near ** (given.caution * mistakes**2)
    left = P - (1 - given.takeover) * W @ rows.shipped - given.takeover * W.sum(1)[:, None] * P
    scores = np.pad(left, [(0, 0), (0, 1)]) + W @ np.eye(4)[rows.labels.astype(int)]
    powers = (scores + np.hypot(scores, given.softness * near)) ** (1 + given.sharpness * near)
    kept, rest = spared * np.pad(P, [(0, 0), (0, 1)]), (1 - spared) * powers
    return kept + (1 - kept.sum(1, keepdims=True)) * rest / rest.sum(1, keepdims=True)


@pytest.mark.parametrize("has_rare_class", [False, True])
@pytest.mark.parametrize(("scales", "rows"), [(1.0, 100_000), (None, STEPS)])
def test_float32_agrees_with_a_direct_solve(scales, rows, has_rare_class):
    """No label comes in the second half, so the same corrections stay through every update."""
    X, P, y = stream(rows)
    if has_rare_class:
        P[:, 2], y[y == 2] = P[:, 2] / 10, 1
        P /= P.sum(1, keepdims=True)
    y[rows // 2 :] = -1
    state = corrections.init(2, 3, replace(SETTINGS, scales=scales, memory=50.0, noise=0.03))
    state, info = corrections.step(state, X, P, y)
    assert info.status == 0
    assert_allclose(info.probabilities.sum(1), 1, atol=1e-5)
    X, P, _ = stream(STEPS, 1)
    assert_allclose(corrections.predict(state, X, P), directly(state, X, P), atol=1e-3)


def test_a_correction_is_local_and_a_new_class_has_no_chance_until_it_is_used():
    assert_allclose(asked(taught([], []), HERE), [*SHIPPED, 0], atol=1e-6)
    state = taught([HERE], [1])
    assert (asked(state, HERE).argmax(), asked(state, -HERE).argmax()) == (1, 0)
    assert asked(state, HERE)[3] == 0
    assert_allclose(asked(state, FAR), [*SHIPPED, 0], atol=1e-3)
    assert asked(taught([HERE], [3]), HERE).argmax() == 3


@pytest.mark.parametrize("offset", [0, 0.3])
def test_a_right_correction_undoes_a_wrong_one(offset):
    passes = around(HERE, 40, 0.1)
    mended = taught([HERE, *passes, HERE + offset], [1, *[-1] * 40, 2])
    assert_allclose(asked(mended, HERE), asked(taught([HERE + offset], [2]), HERE), atol=1e-4)


def test_answers_that_were_let_pass_neither_entrench_a_mistake_nor_drop_a_correction():
    state = taught([*around(HERE, 500, 0.3), HERE], [*[-1] * 500, 1])
    assert asked(state, HERE).argmax() == 1
    assert asked(taught(around(HERE, 1000, 1.0), [-1] * 1000, state), HERE).argmax() == 1


def test_answers_that_were_let_pass_keep_a_correction_from_spreading():
    there = HERE + 0.3
    assert asked(taught([HERE], [1]), there).argmax() == 1
    passes = around(there + 0.1, 15, 0.15)
    assert asked(taught([*passes, HERE], [*[-1] * 15, 1]), there).argmax() == 0


def test_rows_of_one_class_do_not_swallow_a_class_that_was_never_shown():
    state = taught(around(HERE, 40, 0.3), [0] * 40, shipped=[1.0, 0.0, 0.0])
    shown = taught(around(FAR, 5, 3.0), [1] * 5, state, [0.0, 1.0, 0.0])
    often_wrong = taught(around(FAR, 6, 3.0), [2] * 6, state, [0.0, 1.0, 0.0])
    found = [asked(each, [1.0, 1.2], [0.35, 0.6, 0.05]) for each in (state, shown, often_wrong)]
    assert np.argmax(found, 1).tolist() == [1, 0, 0]


def test_a_class_that_is_corrected_nearby_is_not_spared():
    """The person has a name of their own for class 0, and agrees with the model about the rest."""
    state = taught(around(FAR, 40, 3.0), [2] * 40, shipped=[0.0, 0.0, 1.0])
    assert asked(taught([HERE], [1], state), [1.0, 0.6]).argmax() == 1


def test_a_slowly_moving_stream_is_remembered_from_its_start():
    path = HERE + np.linspace(0, [0, 2], STEPS)
    assert asked(taught(path, np.repeat([1, 2], STEPS // 2)), HERE).argmax() == 1


def test_a_rare_class_outlasts_a_long_run_of_another():
    assert asked(taught([HERE, *around(-3 * HERE, 60, 1.0)], [1, *[2] * 60]), HERE).argmax() == 1


@pytest.mark.parametrize(
    ("x", "shipped", "y", "flag"),
    [
        ([np.nan, 0], SHIPPED, 1, Status.BAD_ROW),
        ([np.inf, 0], SHIPPED, -1, Status.BAD_ROW),
        (HERE, [np.nan, 0, 1], 1, Status.BAD_ROW),
        (HERE, [-1, 1, 1], 1, Status.BAD_ROW),
        (HERE, [0, 0, 0], 1, Status.BAD_ROW),
        (HERE, SHIPPED, 4, Status.BAD_LABEL),
        (HERE, SHIPPED, -2, Status.BAD_LABEL),
    ],
)
def test_a_bad_row_is_flagged_and_changes_nothing(x, shipped, y, flag):
    before = taught(around(HERE, 20, 1.0), np.arange(20) % 3)
    after, info = corrections.step(before, x, shipped, y)
    assert info.status == flag
    assert_allclose(info.probabilities.sum(), 1, atol=1e-6)
    leaves = [jax.device_get(jax.tree.leaves(replace(x, status=0))) for x in (before, after)]
    assert_equal(*leaves)


def test_simulate_is_each_persons_steps_in_any_pieces():
    X, P, y = (np.stack(each) for each in zip(*map(stream, [STEPS] * 5, range(5)), strict=True))
    first = np.arange(STEPS) < 25
    early = corrections.simulate(X, P, y, SETTINGS, first)
    late = corrections.simulate(X, P, y, SETTINGS, ~first, early.state)
    _, alone = corrections.step(corrections.init(2, 3, SETTINGS), X[1], P[1], y[1], first | True)
    early, late, alone = jax.device_get((early, late, alone))
    assert_allclose((early.probabilities + late.probabilities)[1], alone.probabilities, atol=1e-4)
    assert_array_equal(np.maximum(early.predictions, late.predictions)[1], alone.predictions)
    with pytest.raises(ValueError, match="budget is 8"):
        corrections.simulate(X, P, y, replace(SETTINGS, budget=8), state=early.state)
    with pytest.raises(ValueError, match="scales must"):
        corrections.init(2, 3, Settings(scales=[1, 2, 3]))


def test_the_gradient_is_that_of_finite_differences():
    X, P, y = (each[None] for each in stream(STEPS))
    P[0, 5] = 0, 0, 1

    @jax.jit
    @jax.value_and_grad
    def loss(noise):
        run = corrections.simulate(X, P, y.clip(0), replace(SETTINGS, noise=noise))
        return (run.probabilities**2).sum()

    assert_allclose(loss(0.1)[1], (loss(0.101)[0] - loss(0.099)[0]) / 0.002, rtol=0.02)
