"""What every rule function must do. One that is registered and exported is checked unasked."""

import dataclasses
import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcl import rules, sharding, stats
from jaxcl.rules import registry
from jaxcl.stats.moments import of_cells
from tests.estimators.samples import FEATURES, blobs

TASKS, CLASSES, ROWS = 3, 3, 90
RULES = {name: getattr(rules, name) for name in registry.FAMILIES if name in rules.__all__}
RULES["mixture of cells, low rank"] = functools.partial(
    rules.mixture, components="cell", rank=3, target="variance"
)
every_rule = pytest.mark.parametrize("name", RULES)

X, Y, TASK = blobs(ROWS, tasks=TASKS, shift=1.0)
QUERIES = blobs(7, 1, tasks=TASKS)[0]
TOLD = np.array([0, 1, 2, 0, 1, -1, 9])
ROW_WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, ROWS)
TASK_WEIGHTS = np.array([1.0, 0.5, 2.0])


def cells_of(X=X, row_weights=ROW_WEIGHTS, mask=None):
    empty = stats.init(TASKS, CLASSES, FEATURES)
    return stats.update(empty, X, Y, TASK, mask, weights=row_weights)


def numbers_of(name):
    """The rule's traced settings, at their defaults."""
    parameters = inspect.signature(RULES[name]).parameters.values()
    return {each.name: each.default for each in parameters if isinstance(each.default, float)}


def answers(name, cells, task_weights, numbers):
    rule = RULES[name](cells, task_weights=task_weights, **numbers)
    queries = QUERIES.copy()  # JAX remembers the float type that it once gave an array.
    return jax.nn.log_softmax(rules.logits(rule, queries, TOLD))


@jax.jit
def back_to_rows(by_cells, X, row_weights, mask):
    """The first link of the chain rule. It is the same for every rule, so it is compiled once."""
    return jax.vjp(functools.partial(cells_of, mask=mask), X, row_weights)[1](by_cells)


@functools.cache
def loss_and_gradient(name):
    def loss(*arguments):
        logs = answers(name, *arguments)
        return (logs * np.cos(np.arange(logs.size)).reshape(logs.shape)).sum()

    compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2), allow_int=True))

    def compute(arguments, mask):
        # A Python number and a NumPy number would each compile a program of their own.
        X, row_weights, *others = jax.tree.map(np.array, arguments)
        value, (by_cells, *by_others) = compiled(cells_of(X, row_weights, mask), *others)
        return jax.device_get((value, (*back_to_rows(by_cells, X, row_weights, mask), *by_others)))

    return compute


@every_rule
def test_jit_equals_numpy_at_once(name):
    """The estimator's way: the same source, run eagerly on NumPy arrays."""
    cells, parameters = cells_of(), inspect.signature(RULES[name]).parameters
    settings = {
        key: parameters[key].default for key in parameters.keys() - {"cells", "task_weights"}
    }
    moments, centre = jax.device_get(jax.jit(of_cells)(cells))
    weighted = moments.weighted(TASK_WEIGHTS[moments.task])
    scorer = registry.module(name.split()[0]).fit(weighted, **settings)
    eager = scorer.scores(np.float32(QUERIES - centre), TOLD, np.ones(CLASSES, bool))
    assert type(eager) is np.ndarray
    assert eager.dtype == np.float32
    compiled = rules.logits(RULES[name](cells, task_weights=TASK_WEIGHTS), QUERIES, TOLD)
    assert_allclose(compiled, eager, atol=1e-3)


@every_rule
def test_jit_and_vmap_equal_a_loop_and_trace_once(name):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def batched(*arguments):
        return jax.vmap(functools.partial(answers, name))(*arguments)

    for scale in (1.0, 2.0):
        points = [
            (
                cells_of(X * size),
                TASK_WEIGHTS**size,
                {k: v / size for k, v in numbers_of(name).items()},
            )
            for size in (scale, 3.0)
        ]
        together = batched(*jax.tree.map(lambda *leaves: np.array(leaves), *points))
        assert together.dtype == np.float32
        assert_allclose(together, [answers(name, *point) for point in points], atol=1e-3)


@pytest.mark.usefixtures("x64")
@every_rule
@pytest.mark.parametrize("columns", ["plain", "dead and repeated"])
def test_gradients_match_finite_differences(name, columns):
    rows, random = X.copy(), np.random.default_rng(0)
    directions = jax.tree.map(
        lambda leaf: random.normal(size=np.shape(leaf)),
        arguments := (rows, ROW_WEIGHTS, TASK_WEIGHTS, numbers_of(name)),
    )
    if columns != "plain":
        rows[:, :2], rows[:, 2] = [0.0, 0.37], rows[:, 3]
        # A dead column has no variance to be scaled by, so there it cannot be woken smoothly.
        directions[0][:, :2] *= "low rank" not in name
    compute, everything = loss_and_gradient(name), np.ones(ROWS, bool)
    _, gradient = compute(arguments, everything)
    leaves, structure = jax.tree.flatten(arguments)
    pairs = zip(jax.tree.leaves(directions), jax.tree.leaves(gradient), strict=True)
    for index, (direction, slope) in enumerate(pairs):
        moved = [
            [*leaves[:index], leaves[index] + step * direction, *leaves[index + 1 :]]
            for step in (1e-6, -1e-6)
        ]
        after, before = (compute(structure.unflatten(each), everything)[0] for each in moved)
        assert_allclose((slope * direction).sum(), (after - before) / 2e-6, rtol=1e-4, atol=1e-5)


@every_rule
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradients_are_finite_on_awkward_statistics(name, dtype):
    cell = TASK * CLASSES + Y
    firsts = np.isin(np.arange(ROWS), np.unique(cell, return_index=True)[1])
    spoiled = X.copy()
    spoiled[:, :2], spoiled[:, 2] = [0.0, 0.37], X[:, 3]
    cases = {
        "dead and repeated columns": (spoiled, cell >= 0, TASK_WEIGHTS),
        "one row in every cell": (spoiled, firsts, TASK_WEIGHTS),
        "a one-row cell and an empty one": (X, (cell > 1) | (firsts & (cell == 0)), TASK_WEIGHTS),
        "a task with no weight": (X, cell >= 0, np.array([1.0, 0, 1])),
        "a task with almost no weight": (X, cell >= 0, np.array([1.0, 1e-25, 1])),
        "one row in every class": (spoiled, firsts & (TASK == 0), TASK_WEIGHTS),
        "few distinct rows": (X[np.arange(ROWS) % 4], cell >= 0, TASK_WEIGHTS),
        "nearly dead columns": (np.where(X > 2.5, X, -1), cell >= 0, TASK_WEIGHTS),
        "identical rows": (0 * X, cell >= 0, TASK_WEIGHTS),
    }
    with jax.enable_x64(dtype == np.float64):
        for case, (rows, mask, task_weights) in cases.items():
            arguments = rows, ROW_WEIGHTS, task_weights, numbers_of(name)
            found = jax.tree.leaves(loss_and_gradient(name)(arguments, mask))
            assert all(np.isfinite(leaf).all() for leaf in found), case


@every_rule
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_logits_are_moderate_with_one_row_a_class_or_a_cell(name, unit):
    of_class, of_cell = (np.unique(x, return_index=True)[1] for x in (Y, TASK * CLASSES + Y))
    rows, twin = X.copy(), np.flatnonzero(Y == 0)[1]
    rows[twin] = rows[of_class[0]] + 1e-3
    for learned in (of_class, of_cell, [*of_class, twin]):
        rule = RULES[name](cells_of(unit * rows, mask=np.isin(np.arange(ROWS), learned)))
        logits = np.asarray(rules.logits(rule, unit * QUERIES, TOLD))
        assert rule.status == rules.Status.OK
        assert np.ptp(logits, axis=1).max() < 100
        if name != "ridge":  # Its penalty has units.
            assert np.ptp(logits, axis=1).mean() > 1


@every_rule
def test_a_spread_that_is_only_rounding_counts_as_none(name):
    """A GPU leaves such a spread in cells of one row."""
    exact = cells_of(mask=np.isin(np.arange(ROWS), np.unique(Y, return_index=True)[1]))
    noise = 1e-14 * exact.weights[..., None, None] * np.eye(FEATURES, dtype=np.float32)
    rounded = dataclasses.replace(exact, scatter=exact.scatter + noise)
    assert_allclose(answers(name, rounded, None, {}), answers(name, exact, None, {}), rtol=1e-3)


@every_rule
def test_a_tasks_weight_multiplies_its_rows_weights(name):
    weighted = answers(name, cells_of(), TASK_WEIGHTS, {})
    by_rows = cells_of(row_weights=ROW_WEIGHTS * TASK_WEIGHTS[TASK])
    assert_allclose(weighted, answers(name, by_rows, None, {}), atol=1e-3)
    assert np.abs(weighted - answers(name, cells_of(), None, {})).max() > 0.01
    without = answers(name, cells_of(mask=TASK != 1), None, {})
    assert_allclose(answers(name, cells_of(), np.array([1.0, 0, 1]), {}), without, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in RULES if name != "ridge"])
def test_only_the_ratios_of_weights_matter_without_a_penalty(name):
    decayed = stats.decay(cells_of(), 1e-30)
    assert_allclose(
        answers(name, decayed, None, {}), answers(name, cells_of(), None, {}), atol=1e-3
    )


@every_rule
def test_a_class_without_rows_never_wins_and_faults_have_a_status(name):
    rule = RULES[name](cells_of(mask=Y != 0))
    assert rule.status == rules.Status.OK
    assert (rules.logits(rule, np.float32(QUERIES * 0), TOLD)[:, 0] == np.float32(-1e30)).all()
    assert RULES[name](cells_of(mask=Y < 0)).status == rules.Status.EMPTY
    assert RULES[name](cells_of(), task_weights=-TASK_WEIGHTS).status == rules.Status.BAD_WEIGHTS
    assert RULES[name](cells_of(X * 1e25)).status & rules.Status.NOT_FINITE
    negative = {key: jnp.float32(-1) for key in numbers_of(name)}
    assert RULES[name](cells_of(), **negative).status & rules.Status.BAD_SETTINGS


def test_rules_and_their_errors_run_under_shard_map():
    cells, grid = cells_of(), np.float32([[1, 1, 1], [1, 2, 3]])

    def errors(weights):
        rule = rules.mixture(cells, weights)
        return rules.error(rule, cells, jax.random.key(0), draws=16)

    batch = jax.sharding.PartitionSpec("batch")
    sharded = jax.shard_map(jax.vmap(errors), mesh=sharding.mesh(), in_specs=batch, out_specs=batch)
    assert_allclose(jax.jit(sharded)(grid), [errors(each) for each in grid], atol=1e-4)


def test_bad_arguments_are_named():
    cells = cells_of()
    rule, shared = rules.ridge(cells), stats.init(2, 3, 4, covariance="shared")
    for named, call in {
        "tasks=3": lambda: rules.discriminant(cells, np.ones(2)),
        r"shrinkage must be in \[0, 1\]": lambda: rules.transfer(cells, 2),
        "penalty must be finite": lambda: rules.ridge(cells, penalty=float("nan")),
        "shrinkage must have shape": lambda: rules.discriminant(cells, shrinkage=np.ones(2)),
        "target must be": lambda: rules.discriminant(cells, target="range"),
        "covariance='cell'": lambda: rules.mixture(shared),
        "below 1 with a rank": lambda: rules.mixture(cells, blend=1, rank=2),
        "features=6": lambda: rules.logits(rule, X[:, :2]),
        "task must hold integers": lambda: rules.logits(rule, X, 0.5),
        "classes=3, features=6": lambda: rules.error(rule, shared, jax.random.key(0)),
    }.items():
        with pytest.raises(ValueError, match=named):
            call()
