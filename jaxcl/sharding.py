"""Use several devices: pass `mesh=sharding.mesh()` to any function that takes a mesh."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxcl._core.hosting import without_mesh
from jaxcl._core.meshes import spread

__all__ = ["mesh", "to_host", "use_all_cores"]

T = TypeVar("T")


def use_all_cores() -> None:
    """Give JAX one CPU device for each core, so that `mesh()` spreads work over all the cores.

    XLA runs a batched loop on only one core for each device. Call this before any other use of
    JAX. It does nothing once JAX has started, or if the number of devices has already been set.
    """
    set_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if set_by_flag or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", cores or 1)


def mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Make a mesh of devices to share a batch among.

    Args:
        devices: The devices to use. By default, all the devices of all processes.

    Returns:
        A mesh with one automatic axis, which is named `"batch"`.

    Example:
        >>> mesh().size == jax.device_count()
        True
    """
    # `jax.make_mesh` would refuse the devices of several hosts.
    return Mesh(np.array(jax.devices() if devices is None else devices), ("batch",))


def to_host(tree: T) -> T:
    """Fetch results from the devices. In a cluster, every process must make the same call.

    Args:
        tree: An array or a tree of arrays, which may be sharded over several processes.

    Returns:
        The same tree of NumPy arrays, whole in every process.

    Example:
        >>> to_host({"steps": jax.numpy.arange(3)})
        {'steps': array([0, 1, 2], dtype=int32)}
    """

    def gathered(leaf: Any) -> Any:
        if getattr(leaf, "is_fully_addressable", True):  # This process already has all of it.
            return leaf
        return multihost_utils.process_allgather(leaf, tiled=True)

    with without_mesh():
        return jax.device_get(jax.tree.map(gathered, tree))


def map_batch(function: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any) -> T:
    """Call `function(shared, item)` for each item of a batch, over a mesh if there is one."""
    return spread(jax.vmap(function, (None, 0)), mesh, shared, batch)


def everywhere(condition: bool, mesh: Mesh | None) -> bool:
    """Return whether a condition holds in all of a mesh's processes, so that they branch alike."""
    if mesh is None or not mesh.is_multi_process:
        return condition
    return bool(multihost_utils.process_allgather(condition).all())
