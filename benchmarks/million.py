"""A million simulated users in chunks. Stopped and run again, it goes on from its last chunk."""

import hashlib

import jax

from benchmarks.common import harness
from jaxcl import runners, sharding
from jaxcl.evaluation import simulations


def main(arguments):
    def stream(key):
        accuracies, rows = jax.random.split(key)
        return simulations.agreements(
            rows, jax.random.uniform(accuracies, 20, minval=0.5, maxval=0.8), arguments.steps
        )

    folder = arguments.out / "million"
    took, results = harness.seconds(
        lambda: runners.simulate_users(
            stream, arguments.users, folder=folder, mesh=sharding.mesh(), max_pivots=4
        )
    )
    print(
        f"{arguments.users:,} users, {results.errors.mean():.2%} error, "
        f"{(results.status != 0).sum()} bad statuses"
    )
    print(f"weights' SHA-256: {hashlib.sha256(results.weights).hexdigest()[:16]}")
    print(
        f"This run took {took:.0f} s and {harness.peak_gib():.2f} GiB. "
        f"Delete {folder} to start again."
    )


if __name__ == "__main__":
    harness.run(main, quick={"users": 20_000}, users=1_000_000, steps=200)
