"""One of two processes on the loopback address: `python cluster_worker.py ADDRESS FILE RANK`.

The file holds streams, a window, and the weights and scores that one device finds for them.
"""

import sys

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxcl import ensemble, ist, runners, sharding, stats


def votes_and_labels(key):
    rows = jax.random.bernoulli(key, shape=(30, 4)).astype(int)
    return rows[:, 1:], rows[:, 0]


def main(address, file, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, X = sharding.mesh(), np.random.default_rng(0).uniform(-1, 1, (5, 9, 3))
    assert mesh.size == 2 * jax.local_device_count()

    with np.load(file) as one:
        run = ist.simulate(one["streams"], int(one["window"]), mesh=mesh)
        assert_allclose(sharding.to_host(run.weights), one["weights"], atol=1e-6)
        assert_allclose(sharding.to_host(run.scores), one["scores"], atol=1e-6)
    cells = sharding.to_host(
        stats.update(stats.init(1, 1, 3), X[0], np.zeros(9, int), 0, mesh=mesh)
    )
    assert_allclose(cells.scatter[0, 0] / 8, np.cov(X[0].T), atol=1e-6)
    assert runners.sweep(lambda a: a * a, {"a": [1, 2, 3]}, mesh=mesh).tolist() == [1, 4, 9]

    # With no mesh each process works alone, in however many chunks.
    assert runners.sweep(lambda a: a, {"a": range(4)}).tolist() == [0, 1, 2, 3]
    options = {"classes": 2, "settings": ensemble.Hedge(0.5)}  # Hedge is quick to compile.
    alone, spread = (
        runners.simulate_users(votes_and_labels, 4, chunk=2, mesh=own, **options)
        for own in (None, jax.make_mesh((mesh.size,), ("u",)))
    )
    assert not np.allclose(alone.weights[:2], alone.weights[2:])
    assert_allclose(alone.weights, spread.weights, atol=1e-6)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
