"""Any mesh that JAX makes gives the result of no mesh."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from benchmarks.common import highs
from jaxcl import (
    ContinualClassifier,
    OnlineClassifier,
    PersonalizedEnsemble,
    corrections,
    ensemble,
    ist,
    online,
    rules,
    runners,
    sharding,
    stats,
)

random = np.random.default_rng(0)
STREAMS, X = random.uniform(-1, 1, (4, 6, 3)).astype("f4"), random.normal(size=(24, 3)).astype("f4")
Y, SPLIT = np.arange(24) % 2, PartitionSpec("u")
FEW_ROWS = corrections.Settings(budget=4, scales=1.0)


def scanned(rows):
    return jax.lax.scan(lambda state, row: (ist.step(state, row)[0], None), ist.init(3, 4), rows)[0]


CALLS = {
    "ist": lambda put, mesh: ist.simulate(put(STREAMS), 4, mesh=mesh).weights,
    "ensemble": lambda put, mesh: (
        ensemble.simulate(
            put(1 * (STREAMS > 0)), put(Y.reshape(4, 6)), 2, settings=ensemble.Hedge(0.5), mesh=mesh
        ).logits
    ),
    "online": lambda put, mesh: (
        online.simulate(put(STREAMS), put(Y.reshape(4, 6)), 2, mesh=mesh).logits
    ),
    "corrections": lambda put, mesh: (
        corrections.simulate(
            put(STREAMS), put(abs(STREAMS)), put(Y.reshape(4, 6)), FEW_ROWS, mesh=mesh
        ).probabilities
    ),
    "rules": lambda put, mesh: rules.logits(
        rules.discriminant(stats.update(stats.init(1, 2, 3), put(X), put(Y), 0, mesh=mesh)), put(X)
    ),
    "sweep": lambda put, mesh: runners.sweep(
        lambda rows, scale: (scale * rows).sum(), {"scale": [1, 2, 3]}, put(X), mesh=mesh
    ),
    "classifier": lambda put, _: ContinualClassifier("spca").fit(put(X), put(Y)).predict(put(X)),
    "stream": lambda put, _: OnlineClassifier().fit(put(X), put(Y)).predict_proba(put(X)),
    "users": lambda put, _: (
        PersonalizedEnsemble(margin=0.3, window=4).partial_fit(put(1 * (X > 0)), Y).weights()
    ),
}


@pytest.fixture
def explicit():
    return jax.make_mesh((jax.device_count(),), ("u",))


@pytest.mark.parametrize("name", CALLS)
def test_explicit_axes_as_an_argument_in_arrays_and_as_the_context(name, explicit):
    def sharded(array):
        return jax.device_put(array, NamedSharding(explicit, SPLIT))

    expected = CALLS[name](np.asarray, None)
    for context, put, mesh in [
        (None, np.asarray, explicit),
        (None, sharded, None),
        (explicit, np.asarray, None),
        (explicit, sharded, sharding.mesh()),
    ]:
        with jax.set_mesh(context) if context else contextlib.nullcontext():
            assert_allclose(CALLS[name](put, mesh) + 0, expected, atol=1e-5)


def test_users_stay_sharded_under_jit_and_grad(explicit):
    def loss(rows):
        run = ist.simulate(rows, 4, history=False)
        return run.objective.sum(), run.weights

    expected = np.zeros(STREAMS.shape)
    for user, step, expert in np.ndindex(STREAMS.shape):
        nudge = np.zeros(STREAMS.shape[1:])
        nudge[step, expert] = 1e-6
        up, down = (highs.optimum((STREAMS[user] + d)[-4:], 0.3) for d in (nudge, -nudge))
        expected[user, step, expert] = (up - down) / 2e-6
    assert expected.any()
    with jax.set_mesh(explicit):
        found, weights = jax.jit(jax.grad(loss, has_aux=True))(jax.device_put(STREAMS, SPLIT))
    assert weights.sharding.spec[0] == "u"
    assert_allclose(found, expected, atol=1e-5)


def test_a_scan_from_init_under_shard_map():
    def own(rows, X, y):
        def absorb(cells, row):
            return stats.update(cells, row[0][None], row[1][None], 0), None

        return jax.vmap(scanned)(rows).weights, jax.lax.scan(absorb, stats.init(1, 2, 3), (X, y))[
            0
        ].counts

    split = PartitionSpec("batch")
    spread = jax.shard_map(own, mesh=sharding.mesh(), in_specs=split, out_specs=split)
    weights, counts = jax.jit(spread)(STREAMS, X, Y)
    assert_allclose(weights, ist.simulate(STREAMS, 4).weights, atol=1e-6)
    assert counts.sum(0).tolist() == [12, 12]


def test_a_mesh_of_several_hosts_needs_no_topology(monkeypatch):
    monkeypatch.delattr(jax, "make_mesh")  # It refuses devices that are not of one slice.
    assert sharding.mesh().devices.tolist() == jax.devices()


def test_streams_that_are_split_along_their_steps(explicit):
    split = jax.device_put(STREAMS, NamedSharding(explicit, PartitionSpec(None, "u")))
    assert_allclose(ist.simulate(split, 4).weights, ist.simulate(STREAMS, 4).weights, 1e-5)
