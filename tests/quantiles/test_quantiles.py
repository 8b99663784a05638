"""The quantile learner, against HiGHS, published scores, and series whose true quantiles are known.

Nearly every test goes through `run`, whose one shape is compiled once for each kind of window.
"""

import functools
import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy import stats
from scipy.optimize import linprog
from scipy.signal import lfilter
from sklearn.metrics import mean_pinball_loss

import jaxcl
from jaxcl import quantiles
from jaxcl.quantiles import Settings, Status
from jaxcl.quantiles._location_scale import Ridge
from tests.quantiles.awkward import FORECASTS, STEPS, awkward, ordinary

AT_ONCE, LEVELS = 2, np.arange(1, 10) / 10
both_windows = pytest.mark.parametrize("window", ["auto", 56])


def run(series, window="auto", valid=True, state=None):
    """Simulate pairs of forecasts and outcomes, `AT_ONCE` at a time."""
    X, y = (np.array(each, "f4") for each in zip(*series, strict=True))
    valid, runs = np.broadcast_to(valid, y.shape), []
    if state is None:
        state = jax.tree.map(lambda leaf: np.stack([leaf] * len(y)), first_state(window))
    for start in range(0, len(y), AT_ONCE):
        some = np.arange(start, start + AT_ONCE) % len(y)
        options = {"valid": valid[some], "state": of_series(state, some)}
        runs.append(quantiles.simulate(X[some], y[some], LEVELS, **options))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(y)], *runs)


@functools.cache
def first_state(window):
    return jax.device_get(quantiles.init(FORECASTS, LEVELS, Settings(window)))


@functools.cache
def run_awkward(window):
    return run(list(awkward().values()), window)


def of_series(state, number):
    return jax.tree.map(lambda leaf: leaf[number], state)


def assert_same(first, second):
    jax.tree.map(assert_array_equal, first, second)


def crps(Q, y):
    return 2 * quantiles.pinball(Q, y, LEVELS).mean()


def coverage(Q, y):
    return np.mean((Q[..., 0] <= y) & (y <= Q[..., -1]))


def test_an_integer_window_is_the_regression_that_highs_finds():
    X, y = (values.astype("f4").astype(float) for values in ordinary())
    found, A = run([(X, y)], 56).quantiles[0], np.c_[np.ones(STEPS), X]

    def by_highs(step, level):
        past = slice(max(step - 56, 0), step)
        dual = linprog(-y[past], A_eq=A[past].T, b_eq=0 * A[0], bounds=(level - 1, level))
        return -dual.eqlin.marginals @ A[step]

    steps = [7, 11, 30, 55, 56, 57, 240, 241, 300, STEPS - 1]
    expected = np.sort([[by_highs(step, level) for level in LEVELS] for step in steps])
    # About one fit in a thousand has two vertices that float32 cannot tell apart by their loss.
    assert np.sum(np.abs(found[steps] - expected) > 2e-3) <= 1


def test_the_published_scores_on_the_prices_of_2023(data_folder):
    with np.load(data_folder / "forecasts" / "epex.npz") as prices:
        X, y = prices["forecasts"][:, -STEPS:], prices["y"][:, -STEPS:]
    plain, default = (run(list(zip(X, y, strict=True)), window) for window in (56, "auto"))
    assert not (plain.status | default.status).any()
    assert crps(plain.quantiles[:, -365:], y[:, -365:]) == pytest.approx(9.986, abs=0.02)
    assert crps(default.quantiles[:, -365:], y[:, -365:]) < 9.5


@pytest.mark.parametrize(
    "noise", [stats.norm(), stats.t(3), stats.expon()], ids=lambda n: n.dist.name
)
def test_the_default_nears_the_true_quantiles(noise):
    """In the first eight series the noise is steady. In the next eight it swings sevenfold."""
    X = np.stack([ordinary(seed)[0] for seed in range(16)])
    centre, steady, swinging = 1 + X @ [0.7, 0.3, 0, 0], np.s_[:8, 56:], np.s_[8:16, 56:]
    width = np.exp(np.outer(np.arange(16) >= 8, np.sin(np.arange(STEPS) / 60)))
    y = centre + width * noise.rvs(centre.shape, np.random.default_rng(0))
    truth = centre[..., None] + width[..., None] * noise.ppf(LEVELS)
    default = run(list(zip(X, y, strict=True))).quantiles
    for part in (steady, swinging):
        assert crps(default[part], y[part]) < 1.08 * crps(truth[part], y[part])
        assert 0.76 < coverage(default[part], y[part]) < 0.84
    assert_allclose((y[steady][..., None] <= default[steady]).mean((0, 1)), LEVELS, atol=0.03)


def test_the_width_follows_a_season_whose_errors_grow_with_it():
    size = 100 * np.exp(0.5 * np.sin(np.arange(STEPS) * np.pi / 6))
    y = size * (1 + 0.05 * np.random.default_rng(0).normal(size=(2, STEPS)))
    Q = run([(np.tile(size[:, None], FORECASTS), own) for own in y]).quantiles[:, 240:]
    widths, size = (Q[..., -1] - Q[..., 0]).mean(0), size[240:]
    assert widths[size > 150].mean() > 1.7 * widths[size < 70].mean()  # The truth is 2.5 times.


@both_windows
def test_no_row_depends_on_its_own_outcome_or_on_later_rows(window):
    (X, y), step = ordinary(), np.arange(STEPS)
    other = X * np.where(step > 100, 7, 1)[:, None], y * np.where(step >= 100, 1e4, 1)
    Q = run([(X, y), other], window).quantiles
    assert (Q[0] != Q[1]).any(1).argmax() == 101


def test_the_first_rows_have_sensible_intervals():
    series = [ordinary(seed) for seed in range(24)]
    Q, y = run(series, valid=np.arange(STEPS) < 112).quantiles, np.stack([y for _, y in series])
    assert 0.72 < coverage(Q[:, 1:12], y[:, 1:12]) < 0.88
    assert crps(Q[:, 1:12], y[:, 1:12]) < 1.5 * crps(Q[:, 100:112], y[:, 100:112])


def test_the_default_has_no_unit_and_no_origin():
    X, y = ordinary()
    changes = [(1, 0), (1e-25, 0), (1e25, 0), (1, 1000), (3, -150)]
    Q = run([(unit * X + origin, unit * y + origin) for unit, origin in changes]).quantiles
    for own, (unit, origin) in zip(Q.astype(float), changes, strict=True):
        differences = np.abs((own - origin) / unit - Q[0])
        assert np.quantile(differences, 0.99) < 0.005
        assert differences.max() < 0.1  # where rounding settles a near tie in the regression


@both_windows
def test_awkward_series_have_finite_ordered_quantiles(window):
    result = run_awkward(window)
    for name, Q, status in zip(awkward(), result.quantiles, result.status, strict=True):
        assert np.isfinite(Q).all(), name
        assert (np.diff(Q) >= 0).all(), name
        assert status == Status.OK, name


def test_the_default_is_hardly_ever_worse_than_the_plain_regression():
    default, plain = (run_awkward(window).quantiles for window in ("auto", 56))
    for number, (name, (_, y)) in enumerate(awkward().items()):
        losses = [crps(Q[number, 56:], y[56:]) for Q in (default, plain)]
        assert losses[0] < 1.05 * losses[1] + 1e-3, name


def test_one_wild_number_is_soon_forgotten():
    series = [ordinary()]
    for row, size, in_outcome in itertools.product([0, 1, 70], [5e3, 1e12], [False, True]):
        series.append(ordinary())
        X, y = series[-1]
        (y if in_outcome else X[:, 1])[row] = size
    Q, y = run(series).quantiles[:, 80:200], series[0][1][80:200]
    assert_array_less([crps(own, y) / crps(Q[0], y) for own in Q], 1.1)


@both_windows
def test_a_biased_forecast_can_go_missing_and_come_back(window):
    X, y = ordinary()
    X[:, 3] += 100
    gaps = X.copy()
    gaps[100:400, 3] = np.nan
    whole, gapped = run([(X, y), (gaps, y)], window).quantiles
    for rows in (slice(100, 120), slice(120, 400), slice(400, 420)):
        assert crps(gapped[rows], y[rows]) < 1.2 * crps(whole[rows], y[rows])


def test_a_wild_forecast_does_not_spoil_a_gap_that_follows_it():
    X, y = ordinary()
    X[205:240, 0] = np.nan
    wild = X.copy()
    wild[200, 0] *= 100
    calm, spoiled = run([(X, y), (wild, y)]).quantiles[:, 205:260]
    assert crps(spoiled, y[205:260]) < 1.1 * crps(calm, y[205:260])


@both_windows
def test_rows_with_no_forecast_follow_the_outcomes_and_leave_the_regression_alone(window):
    X, y = ordinary()
    blank = (np.arange(STEPS) >= 100) & (np.arange(STEPS) < 400)
    valid = np.stack([np.ones(STEPS, bool), ~blank])
    Q = run([(np.where(blank[:, None], np.nan, X), y), (X, y)], window, valid).quantiles
    assert 0.7 < coverage(Q[0, blank], y[blank]) < 0.9
    assert_array_equal(Q[0, 400:], Q[1, 400:])


@both_windows
def test_a_row_that_is_not_finite_is_flagged_and_teaches_nothing(window):
    series, valid = [ordinary() for _ in range(6)], np.ones((6, STEPS), bool)
    valid[0, 90] = valid[5] = False
    series[1][1][90], series[2][1][90], series[3][0][90, 1] = np.nan, -np.inf, np.inf
    result = run(series, window, valid)
    assert result.status.tolist() == [0, *[Status.NOT_FINITE] * 3, 0, Status.EMPTY]
    assert_array_equal(result.quantiles[1, 90], result.quantiles[4, 90])
    assert np.isfinite(result.quantiles).all()
    for bad in (1, 2, 3):
        assert_same(replace(of_series(result.state, bad), status=0), of_series(result.state, 0))


@both_windows
def test_cutting_padding_and_saving_change_no_bit(window, tmp_path):
    series, before = list(awkward().values()), np.arange(STEPS) < 171
    whole, first = run_awkward(window), run(series, window, before)
    jaxcl.save(first.state, tmp_path / "state.jaxcl")
    # The rest is moved to the start of the next call, and so meets other edges of blocks.
    rest = [(np.roll(X, -171, 0), np.roll(y, -171)) for X, y in series]
    state = jax.device_get(jaxcl.load(tmp_path / "state.jaxcl"))
    second = run(rest, window, np.roll(~before, -171), state)
    assert_array_equal(first.quantiles + np.roll(second.quantiles, 171, 1), whole.quantiles)
    assert_same(second.state, whole.state)


@both_windows
def test_predict_gives_what_simulate_would(window):
    X, y = ordinary()
    X[200, 2] = np.nan
    result = run([(X, y)] * 2, window, np.arange(STEPS) < [[200], [201]])
    state, expected = of_series(result.state, 0), result.quantiles[1, 200]
    assert state.rows == 200
    assert_allclose(quantiles.predict(state, X[200:201])[0], expected, rtol=1e-6)


def test_late_outcomes_are_not_used_and_the_intervals_allow_for_them():
    steps, random = 3000, np.random.default_rng(0)
    X = random.normal(size=(steps, 1))
    y = X[:, 0] + lfilter([1], [1, -0.9], random.normal(size=steps))
    state = quantiles.init(1, [0.9, 0.1], delay=4)
    last, info = jax.device_get(quantiles.step(state, X, y))
    upper, lower = info.quantiles.T
    assert 0.77 < coverage(np.c_[lower, upper], y) < 0.83
    five_steps_on = np.sqrt((0.81 ** np.arange(5)).sum())
    assert np.mean(upper - lower) == pytest.approx(2 * 1.2816 * five_steps_on, rel=0.15)

    other = np.asarray(quantiles.step(state, X, y + (np.arange(steps) == 100))[1].quantiles)
    assert np.flatnonzero((other != info.quantiles).any(1))[0] == 105
    sooner = last.delayed(1)
    assert (sooner.delay, sooner.rows) == (1, steps)
    assert_array_equal(sooner.forecasters.coefficients, last.forecasters.coefficients[[-1, -1]])


def test_the_gradient_is_that_of_finite_differences():
    X, y = (values[None, :40] for values in ordinary())
    levels, change = np.array([0.23, 0.71]), np.random.default_rng(0).normal(size=X.shape)

    def total(moves):
        settings = Settings(memory=20 + moves[0], centre_penalty=5 + moves[1])
        moved = X + moves[2] * change, y + moves[3] * change[..., 0]
        return quantiles.simulate(*moved, levels, settings).quantiles.sum()

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(total))
        slopes = [(float(both(s)[0]) - float(both(-s)[0])) / 2e-6 for s in 1e-6 * np.eye(4)]
        assert_allclose(both(np.zeros(4))[1], slopes, rtol=1e-3)


def test_the_ridge_regression_is_that_of_its_faded_rows():
    random = np.random.default_rng(0)
    A, b, weights = random.normal(size=(50, 3)), random.normal(size=50), random.random(50)
    ridge, learn = Ridge(np.zeros(3, "f4"), np.zeros((3, 3), "f4")), jax.jit(Ridge.learn)
    for row, target, weight in zip(A, b, weights, strict=True):
        miss = weight * (target - row @ np.asarray(ridge.weights))
        ridge = learn(ridge, row, miss, weight, 10.0, 2.0)
    faded = A.T * weights * 0.9 ** np.arange(50)[::-1]
    assert_allclose(ridge.weights, np.linalg.solve(faded @ A + 2 * np.eye(3), faded @ b), atol=1e-5)


def test_pinball_is_scikit_learns():
    X, y = ordinary()
    levels = [0.1, 0.3, 0.5, 0.95]
    expected = [mean_pinball_loss(y, x, alpha=level) for x, level in zip(X.T, levels, strict=True)]
    assert_allclose(quantiles.pinball(X, y, levels).mean(0), expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"levels": [0.5, 1.0]}, r"must be in \(0, 1\), not 1.0"),
        ({"levels": [np.nan]}, "not nan"),
        ({"levels": []}, "at least one"),
        ({"settings": Settings(window=0)}, "window must be"),
        ({"settings": Settings(memory=0.5)}, "memory must be"),
        ({"delay": -1}, "delay must be"),
        ({"y": np.ones((2, 4))}, "y must have shape"),
        ({"state": True, "levels": LEVELS / 2}, "levels must be the state's own"),
        ({"state": True, "settings": Settings(56)}, "window is 56"),
        ({"state": True, "delay": 2}, "delay is 2"),
    ],
)
def test_a_bad_argument_is_named(options, complaint):
    given = {"X": np.ones((2, 3, FORECASTS)), "y": np.ones((2, 3)), "levels": LEVELS} | options
    if "state" in options:
        given["state"] = first_state("auto")
    with pytest.raises(ValueError, match=complaint):
        quantiles.simulate(**given)
