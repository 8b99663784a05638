"""A batch axis over devices. Pass `mesh=sharding.mesh()` wherever a function takes it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxcl._core.meshes import spread, without_mesh

__all__ = ["mesh", "to_host", "use_all_cores"]

T = TypeVar("T")


def use_all_cores() -> None:
    """Give JAX a CPU device for each core, since it runs a batched loop on one core a device.

    Call it before any other use of JAX. Later, or once a count has been set, it does nothing.
    """
    if jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get(
        "XLA_FLAGS", ""
    ):
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", cores or 1)


def mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A one-axis mesh of these devices; by default all, in every process."""
    # `jax.make_mesh` would refuse the devices of several hosts.
    return Mesh(np.array(jax.devices() if devices is None else devices), ("batch",))


def map_batch(function: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any) -> T:
    """`vmap` of `function(shared, item)`, over a mesh if there is one. It uses no collectives."""
    return spread(jax.vmap(function, (None, 0)), mesh, shared, batch)


def to_host(tree: T) -> T:
    """Fetch results as NumPy arrays, whole in every process."""

    def gathered(leaf: Any) -> Any:
        # What a process has worked out alone, it has whole.
        if getattr(leaf, "is_fully_addressable", True):
            return leaf
        return multihost_utils.process_allgather(leaf, tiled=True)

    with without_mesh():
        return jax.device_get(jax.tree.map(gathered, tree))


def everywhere(condition: bool, mesh: Mesh | None) -> bool:
    """Whether a condition holds in all of a mesh's processes, so that they take the same branch."""
    if mesh is None or not mesh.is_multi_process:
        return condition
    return bool(multihost_utils.process_allgather(condition).all())
