import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import sharding, stats

random = np.random.default_rng(0)
X = (1e4 + random.normal(size=(701, 4))).astype(np.float32)
Y, TASK = random.choice(3, 701, p=[0.8, 0.2, 0]), random.integers(0, 2, 701)


def check(cells, form):
    covariances, cells = jax.device_get((stats.covariances(cells), cells))
    rows = [[X[(task == TASK) & (y == Y)].astype(float) for y in range(2)] for task in range(2)]
    assert cells.counts.tolist() == [[*map(len, each), 0] for each in rows]
    assert_allclose(
        cells.means[:, :2], [[cell.mean(0) for cell in each] for each in rows], atol=2e-3
    )
    scatter = np.array([[np.cov(cell.T) * (len(cell) - 1) for cell in each] for each in rows])
    axes = {"cell": (), "task": (1,), "shared": (0, 1)}[form]
    freedom = (cells.counts[:, :2] - 1).sum(axes, keepdims=True)[..., None, None]
    assert_allclose(covariances[:, :2], scatter.sum(axes, keepdims=True) / freedom, atol=1e-3)


@pytest.mark.parametrize("form", ["cell", "task", "shared"])
def test_batches_merges_and_devices_all_equal_numpy(form):
    empty = stats.init(2, 3, 4, covariance=form)
    check(stats.update(empty, X, Y, TASK), form)
    check(stats.update(empty, X, Y, TASK, mesh=sharding.mesh()), form)
    cells = empty
    for rows in np.split(random.permutation(701), [0, 1, 351]):
        cells = stats.update(cells, X[rows], Y[rows], TASK[rows])
    check(cells, form)
    early = np.arange(701) < 300
    check(stats.merge(*(stats.update(empty, X, Y, TASK, mask) for mask in (early, ~early))), form)


def test_bad_rows_are_counted_and_padding_is_not():
    before = stats.update(stats.init(2, 3, 4), X, Y, TASK)
    bad = np.array([[np.nan] * 4, [np.inf] * 4, [0] * 4, [0] * 4, [np.nan] * 4])
    after = stats.update(
        before, bad, np.array([0, 0, 3, 0, 0]), np.array([0, 0, 0, -1, 0]), np.arange(5) < 4
    )
    assert after.rejected == 4
    jax.tree.map(
        assert_array_equal,
        (after.counts, after.means, after.scatter),
        (before.counts, before.means, before.scatter),
    )


def test_bad_arguments_are_named():
    cells = stats.init(2, 3, 4)
    for named, call in {
        "features=4": lambda: stats.update(cells, X[:, :3], Y, TASK),
        "y must hold integers": lambda: stats.update(cells, X, Y + 0.5, TASK),
        "task must": lambda: stats.update(cells, X, Y, TASK[:5]),
        "classes": lambda: stats.init(1, 0, 1),
        "same tasks": lambda: stats.merge(cells, stats.init(1, 3, 4)),
    }.items():
        with pytest.raises(ValueError, match=named):
            call()


@pytest.mark.parametrize("scale", [1e-25, 1.0])
def test_weighted_rows_and_decay_equal_numpy(scale):
    weights, early = scale * random.uniform(0, 3, 701), np.arange(701) < 300
    cells = stats.update(stats.init(2, 3, 4), X, Y, TASK, early, weights=weights)
    cells = stats.update(
        stats.decay(cells, 0.25), X, Y, TASK, ~early, weights=weights, mesh=sharding.mesh()
    )
    covariances, cells = jax.device_get((stats.covariances(cells), cells))
    weights = np.where(early, 0.25, 1) * weights
    for task, y in np.ndindex(2, 2):
        own = (task == TASK) & (y == Y)
        assert cells.counts[task, y] == own.sum()
        assert cells.weights[task, y] == pytest.approx(weights[own].sum(), rel=1e-5, abs=0)
        assert_allclose(cells.means[task, y], np.average(X[own], 0, weights[own]), atol=2e-3)
        expected = np.cov(X[own].T, aweights=weights[own])
        assert_allclose(covariances[task, y], expected, atol=1e-3)


def test_a_bad_weight_rejects_its_row_and_a_zero_weight_teaches_nothing():
    before = stats.update(stats.init(2, 3, 4), X, Y, TASK)
    weights = np.array([-1, np.nan, np.inf, 0, 0])
    after = stats.update(before, 0 * X[:5], np.array([0, 0, 0, 0, 2]), 0, weights=weights)
    assert (after.rejected, after.counts.sum()) == (3, 703)
    assert_array_equal(after.means, before.means)
    assert_array_equal(stats.covariances(after), stats.covariances(before))
    with pytest.raises(ValueError, match="not negative"):
        stats.decay(before, np.float32(-0.5))


def test_a_cell_that_has_all_but_faded_leaves_gradients_finite():
    old = stats.decay(stats.update(stats.init(2, 3, 4), X - 1e4, Y, TASK), 0.9**500)

    def summary(factor):
        cells = stats.update(stats.decay(old, factor), X - 1e4, Y, 0)
        return cells.means.sum() + stats.covariances(cells).sum()

    assert float(jax.jit(jax.grad(summary))(0.9)) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, np.float16])
def test_a_narrow_type_stalls_no_sum(dtype):
    rows = (1 + np.random.default_rng(0).normal(size=(4000, 2))).astype(dtype)
    cells = stats.update(stats.init(1, 1, 2, dtype=dtype), rows, np.zeros(4000, int), 0)
    assert_allclose(cells.means[0, 0], rows.astype(float).mean(0), atol=1e-5)
