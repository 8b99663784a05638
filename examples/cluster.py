"""Simulate many users on every device of a cluster.

Run the same command on each host, and give each its own rank:

    python examples/cluster.py --coordinator HOST:PORT --processes 4 --rank 0

With no arguments it uses this machine alone.
"""

import argparse

import jax

from jaxcl import runners, sharding
from jaxcl.evaluation import simulations

parser = argparse.ArgumentParser()
parser.add_argument("--coordinator", help="the address of rank 0")
parser.add_argument("--processes", type=int, help="how many hosts there are")
parser.add_argument("--rank", type=int, help="this host's number, from 0")
arguments = parser.parse_args()

sharding.use_all_cores()  # This must come before JAX computes anything.
if arguments.coordinator:
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.rank,
        cluster_detection_method="deactivate",
    )


def stream(key):
    """Make one user's rows. Each device makes its own users', so no host holds them all."""
    return simulations.shifted_users(key, users=1, steps=100).agreement[0]


results = runners.simulate_users(stream, users=500, mesh=sharding.mesh(), window=50)
if jax.process_index() == 0:
    print(f"{results.errors.mean():.1%} error, on {jax.device_count()} devices")
