import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import runners, sharding
from jaxcl.evaluation import simulations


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
