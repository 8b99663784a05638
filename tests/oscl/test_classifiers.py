"""Layouts, scenarios, prediction and held-out errors."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import oscl, sharding
from jaxcl.oscl import _contrast
from tests.oscl.worlds import CLASSES, FEATURES, TASKS, cells_of, error, optimize, world

TRUTH = world()
ROWS = TRUTH.draw(np.random.default_rng(0))
FRESH = TRUTH.draw(np.random.default_rng(1), 4000)


@pytest.mark.parametrize("options", [{}, {"span": "all"}, {"contrasts": "one-vs-all"}])
def test_held_out_errors_are_those_of_the_scores(options):
    problem, fresh = oscl.problem(cells_of(*ROWS), **options), cells_of(*FRESH)
    fit = optimize(problem, diagnose=True)
    assert not fit.status.any()
    classifier, (X, y, task) = jax.device_get(oscl.classifier(problem, fit)), FRESH
    for known in (True, False):
        columns = task if known else np.full(len(y), -1)
        margins = (
            X @ classifier.directions.T - classifier.thresholds.T[columns]
        ) * classifier.orientation.T[columns]
        other = y == 1 if "contrasts" not in options else y > 0
        counted = [
            (
                (margins[(task == t) & (y == 0), 0] < 0).mean()
                + (margins[(task == t) & other, 0] > 0).mean()
            )
            / 2
            for t in range(TASKS)
        ]
        found = np.asarray(oscl.evaluate(classifier, fresh, known_task=known))
        assert_allclose(found[0], counted, atol=0.012)

    scores = np.asarray(oscl.scores(classifier, X, task))
    if "contrasts" in options:
        own = scores[np.arange(len(y)), y]
        assert (own.mean(), own.std()) == pytest.approx((0, 1), abs=0.15)
    else:
        wins = scores >= 0
        scores = np.column_stack(
            [wins[:, :2].sum(1), 1 - wins[:, 0] + wins[:, 2], 2 - wins[:, 1:].sum(1)]
        )
    assert_array_equal(oscl.predict(classifier, X, task), scores.argmax(1))


def test_a_wider_span_is_no_worse_and_plain_spca_no_better():
    narrow, wide = oscl.population(*TRUTH), oscl.population(*TRUTH, span="all")
    plain, pair = (error(narrow, fit(narrow).labels).mean(1) for fit in (oscl.plain, optimize))
    every = error(wide, optimize(wide, diagnose=True).labels).mean(1)  # It is compiled already.
    assert (every < pair).all()
    assert (pair < plain).all()


def test_tasks_that_lack_classes():
    X, y, task = FRESH
    has = np.array([[1, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
    problem = oscl.population(3 * TRUTH.means, TRUTH.covariances, TRUTH.counts * has)
    cell_index, valid = jax.device_get(jax.jit(lambda p: (p.cell_index, p.valid))(problem))
    assert cell_index.tolist() == [
        [0, 1, -1, -1, -1, -1],
        [0, -1, -1, 5, -1, -1],
        [1, -1, -1, 5, -1, -1],
    ]
    assert np.argwhere(valid).tolist() == [[0, 0]]
    fit = optimize(problem, np.array([1.0, 0, 0]))
    assert not fit.status.any()
    assert not fit.labels[cell_index < 0].any()
    assert not error(problem, fit.labels)[~valid].any()
    classifier, X = oscl.classifier(problem, optimize(problem)), X + 2 * TRUTH.means[task, y]
    assert (np.asarray(oscl.predict(classifier, X)) == y)[has[task, y]].mean() > 0.9
    assert has[task, oscl.predict(classifier, X, task)][task < 2].all()


@pytest.mark.parametrize(
    ("form", "span"), [("task", "pair"), ("shared", "pair"), ("shared", "all")]
)
def test_a_pooled_covariance_is_that_covariance_in_every_cell(form, span):
    pooled = TRUTH.covariances[: TASKS if form == "task" else 1, :1]
    small = oscl.population(TRUTH.means, pooled, TRUTH.counts, span)
    large = oscl.population(
        TRUTH.means, np.broadcast_to(pooled, TRUTH.covariances.shape), TRUTH.counts, span
    )
    labels = optimize(large, diagnose=span == "all").labels  # as the tests above compile it
    assert_allclose(error(small, labels), error(large, labels), rtol=1e-4)


def test_sweeps_chunks_and_shards_equal_a_loop(monkeypatch):
    problem, weights = (
        oscl.population(*TRUTH),
        np.random.default_rng(0).dirichlet(np.ones(TASKS), 4),
    )
    expected = [optimize(problem, each).labels for each in weights]

    def sweep(weights):
        fits = jax.vmap(oscl.optimize, (None, 0))(problem, weights)
        return fits.labels, jax.vmap(oscl.classifier, (None, 0))(problem, fits).thresholds

    monkeypatch.setattr(_contrast, "NUMBERS_PER_CHUNK", 1200)
    chunked, plain_map = [], jax.lax.map

    def counted_map(*arguments, **options):
        chunked.append("batch_size" in options)
        return plain_map(*arguments, **options)

    monkeypatch.setattr(jax.lax, "map", counted_map)
    split = PartitionSpec("batch")
    labels, _ = jax.jit(
        jax.shard_map(sweep, mesh=sharding.mesh(), in_specs=split, out_specs=split)
    )(weights)
    assert sum(chunked) == 2  # Both functions were traced anew, in chunks.
    assert_allclose(labels, expected, atol=2e-3)


@pytest.mark.parametrize("weights", [[-1, 1, 1], [0, 0, 0], [np.nan, 1, 1]])
def test_bad_weights_are_flagged(weights):
    fit = optimize(oscl.population(*TRUTH), np.array(weights, float))
    assert (fit.status == oscl.Status.BAD_WEIGHTS).all()
    assert np.isfinite(fit.labels).all()


def test_bad_statistics_are_flagged():
    fit = optimize(oscl.population(TRUTH.means * np.nan, *TRUTH[1:]))
    assert (fit.status == oscl.Status.NOT_FINITE).all()


def test_bad_arguments_are_named():
    problem = oscl.population(*TRUTH)
    for named, call in {
        "span": lambda: oscl.problem(cells_of(*ROWS), span="some"),
        "half": lambda: oscl.problem(cells_of(*ROWS), correction="halves"),
        "covariances": lambda: oscl.population(TRUTH.means, np.eye(FEATURES + 1), TRUTH.counts),
        "counts": lambda: oscl.population(*TRUTH[:2], np.ones(CLASSES)),
        "task_weights": lambda: oscl.optimize(problem, np.ones(TASKS + 1)),
        "threshold": lambda: optimize(problem, threshold="best"),
        "labels": lambda: error(problem, np.ones((2, 2))),
        "goal": lambda: oscl.tune_weights(problem, "best"),
    }.items():
        with pytest.raises(ValueError, match=named):
            call()


def test_cells_of_one_row_get_a_shared_threshold_between_them():
    random, (task, y) = np.random.default_rng(0), np.divmod(np.arange(TASKS * CLASSES), CLASSES)
    means, fresh = 30 * np.eye(CLASSES, FEATURES), np.arange(300) % CLASSES
    problem = oscl.problem(cells_of(means[y] + random.normal(size=(len(y), FEATURES)), y, task))
    classifier = oscl.classifier(problem, optimize(problem, threshold="shared"))
    assert_array_equal(
        oscl.predict(classifier, means[fresh] + random.normal(size=(300, FEATURES))), fresh
    )
