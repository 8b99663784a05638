"""Every step's objective against HiGHS, solving the same window from nothing."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.common import awkward, highs
from jaxcl import ist

STEPS = 40


@functools.partial(jax.jit, static_argnames=("window", "method"))
def trajectory(agreement, margins, window, method):
    def step(state, row):
        state, _ = ist.step(state, *row)
        return state, ist.weights(state)

    start = ist.init(agreement.shape[1], window, method=method, dtype=agreement.dtype)
    state, weights = jax.lax.scan(step, start, (agreement, margins))
    return weights, ist.status(state)


def check_every_step(agreement, margin, window, method="primal", dtype=np.float32):
    agreement, margins = (
        agreement.astype(dtype),
        np.broadcast_to(margin, len(agreement)).astype(dtype),
    )
    weights, status = jax.device_get(trajectory(agreement, margins, window, method))
    assert status == 0
    assert weights.dtype == dtype
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-5)
    for step, found in enumerate(weights):
        rows = slice(max(step + 1 - window, 0), step + 1)
        best = highs.optimum(agreement[rows], margins[rows])
        allowed = 1e-3 * max(1, best) if dtype == np.float32 else 1e-8
        assert abs(awkward.loss(agreement[rows], margins[rows], found) - best) <= allowed


@pytest.mark.parametrize(
    ("method", "experts", "window", "dtype"),
    [
        *[
            (method, 8, 12, np.float32)
            for method in ("primal", "primal-greatest", "dual", "published")
        ],
        ("primal", 8, 12, np.float64),
        ("published", 30, 8, np.float64),
        ("primal", 30, 8, np.float32),
        ("primal", 1, 1, np.float32),
    ],
)
def test_awkward_streams(method, experts, window, dtype):
    with jax.enable_x64(dtype == np.float64):
        for stream in awkward.streams(np.random.default_rng(0), STEPS, experts).values():
            for margin in (0.0, 0.3):
                check_every_step(stream, margin, window, method, dtype)


@pytest.mark.parametrize("method", ["primal", "published"])
def test_faint_windows_are_solved_as_exactly_as_any(method):
    stream = awkward.streams(np.random.default_rng(0), STEPS, 8)["soft"]
    for scales in (1e-5, 1e-20, np.repeat([1e-5, 1, 1e-7], [8, 8, 24])):
        scales = np.broadcast_to(scales, STEPS)
        rows, margins = np.float32(stream * scales[:, None]), np.float32(0.3 * scales)
        weights, status = jax.device_get(trajectory(rows, margins, 12, method))
        assert status == 0
        for step, found in enumerate(weights):
            own = slice(max(step - 11, 0), step + 1)
            window = rows[own] / scales[own].max(), margins[own] / scales[own].max()
            assert awkward.loss(*window, found) == pytest.approx(highs.optimum(*window), abs=1e-3)


def test_a_vector_of_margins_says_how_to_give_one_a_user():
    with pytest.raises(ValueError, match=r"margin\[:, None\]"):
        ist.simulate(np.ones((2, 3, 1)), margin=np.ones(2))
    with pytest.warns(UserWarning, match=r"margin\[:, None\]"):
        jax.eval_shape(lambda: ist.simulate(np.ones((2, 2, 1)), margin=np.ones(2)))


@given(st.data(), st.sampled_from([("primal", 8, 12), ("published", 8, 12), ("primal", 30, 8)]))
def test_ties_and_a_margin_for_each_row(data, setting):
    method, experts, window = setting
    distinct = data.draw(st.integers(1, experts))
    agreement = data.draw(
        arrays(
            float, (STEPS, distinct), elements=st.sampled_from([-1, -0.5, 0, 1]), fill=st.nothing()
        )
    )
    margins = data.draw(arrays(float, STEPS, elements=st.sampled_from([0, 0.25, 0.5, 1])))
    check_every_step(agreement[:, np.arange(experts) % distinct], margins, window, method)


@pytest.mark.parametrize(
    ("users", "steps", "experts", "window"), [(2, 3000, 20, 100), (1, 30, 300, 1000)]
)
def test_long_streams_and_large_tableaus(users, steps, experts, window):
    agreement = np.where(
        np.random.default_rng(1).random((users, steps, experts)) < 0.6, 1, -1
    ).astype(np.int8)
    run = ist.simulate(agreement, window, history=False)
    assert run.scores is None
    assert not run.status.any()
    for rows, weights, objective in zip(
        agreement[:, -window:], run.weights, run.objective, strict=True
    ):
        best = pytest.approx(highs.optimum(rows, 0.3), rel=1e-3, abs=1e-3)
        assert awkward.loss(rows, 0.3, weights) == best
        assert float(objective) == best


@pytest.mark.parametrize("method", ["primal", "published"])
def test_faint_rows_are_fitted_beside_a_strong_one(method):
    """The strong row costs nothing at any weights, so the faint ones decide the optimum."""
    stream = awkward.streams(np.random.default_rng(0), STEPS, 8)["soft"]
    strong = np.arange(STEPS) % 7 == 0
    rows = np.float32(np.where(strong[:, None], 1, 1e-6 * stream))
    weights, status = jax.device_get(trajectory(rows, np.full(STEPS, 3e-7, "f"), 12, method))
    assert status == 0
    for step, found in enumerate(weights[1:], 1):
        own = slice(max(step - 11, 0), step + 1)
        faint = stream[own][~strong[own]]
        assert awkward.loss(faint, 0.3, found) == pytest.approx(highs.optimum(faint, 0.3), abs=1e-3)
