import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import ensemble, ist, runners, sharding
from jaxcl.evaluation import mistakes, simulations
from jaxcl.runners._blocks import PROGRAMS_KEPT


def costly(offset, scale, seed):
    return {
        "median": offset + scale * jnp.sort(jax.random.normal(jax.random.key(seed), 10_001))[5000]
    }


def test_a_sweep_in_chunks_over_devices_equals_a_loop():
    axes = {"seed": range(5), "scale": [1.0, 2.0, 3.0]}
    expected = [
        [costly(4.0, scale, seed)["median"] for scale in axes["scale"]] for seed in axes["seed"]
    ]
    assert_allclose(
        runners.sweep(costly, axes, 4.0, memory="500KB", mesh=sharding.mesh())["median"],
        expected,
        rtol=1e-6,
    )
    with pytest.raises(MemoryError, match="one point needs"):
        runners.sweep(costly, axes, 4.0, memory=1000)


def staged(rows, first, second, last):
    """The work for `first` is large and costly, that for `second` less so, and the rest slight."""
    return jnp.sin(rows * first).sort()[:9] @ jnp.cos(rows[:500] * second).sort()[:9] + last


@pytest.fixture
def reckoned(monkeypatch):
    """The compiler's count of operations, and of bytes held, for each run of a sweep's program."""
    runs, call = [], jax.stages.Compiled.__call__

    def noted(program, *arguments):
        usage = program.memory_analysis()
        held = usage.temp_size_in_bytes + usage.output_size_in_bytes
        runs.append((program.cost_analysis()["flops"], held))
        return call(program, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", noted)
    return runs


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_work_is_shared_within_the_budget_in_any_order(order, reckoned, compiled):
    rows, values = (
        np.linspace(0, 1, 20_000, dtype="f4"),
        [np.arange(n, dtype="f4") / n for n in (7, 6, 5)],
    )
    axes = {("first", "second", "last")[at]: jnp.asarray(values[at]) for at in order}
    first, second = np.sin(values[0][:, None] * rows), np.cos(values[1][:, None] * rows[:500])
    expected = (np.sort(first)[:, :9] @ np.sort(second)[:, :9].T)[..., None] + values[2]
    one_point = jax.jit(staged).lower(rows, 1.0, 1.0, 1.0).compile().cost_analysis()["flops"]
    for memory, mesh, fits in [
        (10**9, None, True),
        (3 * 10**5, None, False),
        (10**9, sharding.mesh(), True),
    ]:
        reckoned.clear()
        compiled.clear()
        found = runners.sweep(staged, axes, rows, memory=memory, mesh=mesh)
        assert_allclose(found, expected.transpose(order), atol=1e-5)
        operations, held = np.transpose(reckoned)
        assert held.max() <= memory
        assert (len(held) == 1) == fits
        assert len(compiled) <= 2 - fits
        # With nothing shared, there would be 210 points' work. A mesh's count is one device's.
        assert operations.sum() < (5 if mesh else 10) * one_point


@pytest.fixture
def compiled():
    """A list that grows each time XLA is asked for a program. Tracing and lowering do not count."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_static_and_traced_axes_keep_their_order_and_compile_once(compiled):
    def latest(rows, scale, method, shift, window):
        reduce = getattr(jnp, method or "sum")
        return {"pair": jnp.array([scale, shift]) * reduce(rows[-window:])}

    rows = np.arange(6.0)
    axes = {"scale": [1, 2, 3], "method": ["min", None], "shift": [5.0], "window": range(2, 4)}
    expected = [latest(rows, *values)["pair"] for values in itertools.product(*axes.values())]
    found = runners.sweep(latest, axes, rows, static=["window"], mesh=sharding.mesh())["pair"]
    assert_array_equal(found, np.reshape(expected, (3, 2, 1, 2, 2)), strict=True)
    compiled.clear()
    again = runners.sweep(latest, axes, 2 * rows, static="window", mesh=sharding.mesh())["pair"]
    assert_array_equal(again, 2 * found)
    assert compiled == []


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (np.array([1, 2]), [1, 2]),
        (jnp.array([0.5]), [0.5]),
        (np.array(["a"]), ["a"]),
        ([np.True_, np.array(3), (4, 5), min], [True, 3, (4, 5), min]),
    ],
)
def test_static_values_are_plain_python(axis, expected):
    seen = []
    found = runners.sweep(lambda value: seen.append(value) or 7, {"value": axis}, static="value")
    assert [(type(each), each) for each in seen] == [(type(each), each) for each in expected]
    assert found.tolist() == [7] * len(expected)


@pytest.mark.parametrize(
    ("message", "axes", "static"),
    [
        ("'sise', which is not among the axes", {"size": [1]}, "sise"),
        ("must be hashable", {"size": [[1], [2]]}, "size"),
        ("must be hashable", {"size": np.ones((2, 2))}, "size"),
        (r"\(1,\) for {'size': 1} and \(2,\) for {'size': 2}", {"size": [1, 2]}, "size"),
        ("same shapes", {"size": [1, None]}, ()),
        ("at least one value", {"size": []}, "size"),
        ("at least one value", {"size": 3}, ()),
        ("sequence of values", {"size": 3}, "size"),
        ("sequence of values", {"size": "abc"}, ()),
        ("sequence of values", {"size": {1, 2}}, "size"),
        ("at least one argument", {}, ()),
    ],
)
def test_bad_axes_are_named(message, axes, static):
    with pytest.raises(ValueError, match=message):
        runners.sweep(lambda size: size and jnp.zeros(size), axes, static=static)


@pytest.mark.parametrize(
    ("function", "points_to_static"),
    [
        (lambda size: jnp.zeros(size), True),
        (lambda size: jnp.ones(3)[:size], True),
        (lambda size: 1 if size else 0, True),
        (lambda size: {1: 0}[size], True),
        (lambda size: range(size), True),
        (lambda size: jax.jit(jnp.zeros, static_argnums=0)(size), True),
        (lambda size: ist.simulate(np.ones((1, 2, 2)), window=size), True),
        (lambda size: size + jnp.ones(2) + jnp.ones(3), False),
    ],
)
def test_an_axis_that_cannot_be_traced_points_to_static(function, points_to_static):
    with pytest.raises((TypeError, ValueError, IndexError)) as raised:
        runners.sweep(function, {"size": [1, 2]})
    assert ("static=" in str(getattr(raised.value, "__notes__", ""))) == points_to_static


@dataclasses.dataclass
class Unhashable:
    def __call__(self, offset, scale, seed):
        return costly(offset, scale, seed)


@pytest.mark.parametrize("make", [lambda: costly, lambda: functools.partial(costly), Unhashable])
def test_a_second_sweep_compiles_nothing(make, compiled):
    options = {"memory": "500KB", "mesh": sharding.mesh()}
    first = runners.sweep(make(), {"seed": range(5), "scale": [1.0, 2.0, 3.0]}, 4.0, **options)
    compiled.clear()
    second = runners.sweep(make(), {"seed": range(5), "scale": [3.0, 2.0, 1.0]}, 5.0, **options)
    assert compiled == []
    assert_allclose(second["median"], first["median"][:, ::-1] + 1, rtol=1e-6)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, jax.new_ref])
def test_a_sweep_sees_variables_that_have_changed(kind):
    def function(x):
        return offset + (x * table[...]).sum()

    for offset, entry in [(0, 1), (1, 1), (1, 2)]:
        table = kind(np.where(np.arange(10_000) == 5000, entry, 0).astype(np.int32))
        assert runners.sweep(function, {"x": [3]}).tolist() == [offset + 3 * entry]


def test_a_second_sweep_lowers_nothing(monkeypatch):
    def function(x):  # Each call makes these inner functions anew.
        total = jax.lax.fori_loop(0, 3, lambda _, y: jax.nn.relu(y) + x, x)
        return jax.jit(lambda y: y.at[0].add(1).sum())(jnp.ones(2) * total)

    assert runners.sweep(function, {"x": [1.0]}) == 9
    monkeypatch.delattr(jax.stages.Traced, "lower")
    assert runners.sweep(function, {"x": [2.0]}) == 17


def with_derivative(function):
    function = jax.custom_jvp(function)
    function.defjvps(lambda tangent, *_: tangent)
    return function


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, c: x / c, (0.0, -0.0)),
        (lambda x, c: (x + 1) ** c, (2, 3)),
        (lambda x, c: jax.lax.fori_loop(0, 2, lambda _, y: y + c, x), (1.0, 2.0)),
        (lambda x, c: jax.jit(lambda y: y * np.array([1, c]))(x), (1.0, 2.0)),
        (lambda x, c: with_derivative(lambda y: y * c)(x), (1.0, 2.0)),
        (lambda x, c: x * jax.random.normal(jax.random.wrap_key_data(np.uint32([0, c]))), (0, 1)),
        (lambda x, c: jax.lax.sub(*(x, 2 * x)[::c]), (1, -1)),
    ],
)
def test_one_constant_tells_programs_apart(function, values):
    for c in values:
        found = runners.sweep(functools.partial(function, c=c), {"x": [1.0]})
        assert_allclose(found[0], function(jnp.float32(1), c), rtol=1e-6)


def test_programs_that_look_alike_are_told_apart():
    axes = {"a": [1], "b": [2]}
    assert runners.sweep(lambda a, b: a, axes) == 1
    assert runners.sweep(lambda a, b: b, axes) == 2
    assert runners.sweep(lambda a, b: {"b": b}, axes) == {"b": 2}

    for heard in ([], []):
        runners.sweep(lambda a, b, heard=heard: jax.debug.callback(heard.append, a) or b, axes)
        jax.effects_barrier()
        assert heard == [1]


def test_a_sweep_follows_types_and_devices():
    def dtype(axis, **options):
        return runners.sweep(lambda x: jnp.asarray(x), {"x": axis}, **options).dtype

    assert [dtype([x], static="x").kind for x in (1, 1.0, True)] == ["i", "f", "b"]
    assert [dtype(np.ones(1, kind)) for kind in ("f2", "f4", "f8")] == ["f2", "f4", "f4"]
    with jax.enable_x64():
        assert dtype(np.ones(1)) == dtype([1.0], static="x") == "f8"
    for device in jax.devices():
        assert dtype(jax.device_put(np.ones(1), device)) == "f4"
        assert dtype(np.ones(1), mesh=sharding.mesh([device])) == "f4"


def test_only_the_latest_programs_are_kept(compiled):
    def compilations_for(values):
        compiled.clear()
        runners.sweep(lambda value: value + 0.125, {"value": values}, static="value")
        return len(compiled)

    compilations_for(range(PROGRAMS_KEPT + 1))
    assert compilations_for([1, PROGRAMS_KEPT]) == 0
    assert compilations_for([0]) == 1


def test_a_simulation_goes_on_from_its_last_chunk(tmp_path, monkeypatch):
    stream = functools.partial(
        simulations.agreements, accuracies=jnp.array([0.9, 0.6, 0.5]), steps=30
    )
    simulate = functools.partial(
        runners.simulate_users, stream, window=10, chunk=4, mesh=sharding.mesh()
    )
    whole = simulate(11, chunk=11, mesh=None)
    simulate(8, folder=tmp_path)
    fetched = []
    monkeypatch.setattr(
        sharding, "to_host", lambda result: fetched.append(result) or jax.device_get(result)
    )
    resumed = simulate(11, folder=tmp_path)
    assert len(fetched) == 1
    jax.tree.map(assert_array_equal, resumed, whole)
    assert np.mean(whole.weights, 0).argmax() == 0
    with pytest.raises(ValueError, match="another stream, seed"):
        simulate(11, folder=tmp_path, margin=0.1)


def test_a_stream_of_votes_and_labels_is_an_ensembles():
    def stream(key):
        y = jax.random.randint(key, [30], 0, 3)
        return jnp.stack([(y + 1) % 3, y, (y + 1) % 3], 1), y

    options = {"classes": 3, "settings": ensemble.Hedge(0.5)}
    results = runners.simulate_users(stream, 5, chunk=3, **options)
    votes, y = jax.vmap(stream)(
        jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(5))
    )
    run = ensemble.simulate(votes, y, **options)
    assert_allclose(results.weights, run.weights, atol=1e-6)
    assert_allclose(results.errors, mistakes(run.logits, y).mean(1), atol=1e-6)
    assert 0 < results.errors.min() <= results.errors.max() < 0.2
    with pytest.raises(ValueError, match="number of classes"):
        runners.simulate_users(stream, 5)
