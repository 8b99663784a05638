"""A batch axis over devices. Pass `mesh=sharding.mesh()` wherever a function takes it."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxcl._core.meshes import to_use, without_mesh

__all__ = ["mesh", "to_host", "use_all_cores"]

T = TypeVar("T")

GROUP = 256  # A CPU gains nothing from differentiating more users at once.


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


def pad_to_multiple(tree: T, multiple: int, mode: str = "edge") -> T:
    """Lengthen every leaf's first axis to a multiple."""

    def pad(leaf: jax.Array) -> jax.Array:
        extra = -len(leaf) % multiple
        return jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode) if extra else leaf

    return jax.tree.map(pad, tree)


def on_shards(function: Callable[..., T], mesh: Mesh, shared: Any, batch: Any) -> T:
    """Call `function(shared, shard)` on each device, and join the results' first axes."""
    used = to_use(mesh)
    split = PartitionSpec(used.axis_names)
    specs = (PartitionSpec(), split)
    return jax.shard_map(function, mesh=used, in_specs=specs, out_specs=split, check_vma=False)(
        shared, batch
    )


def _spread(batched: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any) -> T:
    size = len(jax.tree.leaves(batch)[0])
    if mesh is None or size == 0:
        return batched(shared, batch)
    result = on_shards(batched, mesh, shared, pad_to_multiple(batch, to_use(mesh).size))
    return jax.tree.map(lambda leaf: leaf[:size], result)


def map_batch(function: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any) -> T:
    """`vmap` of `function(shared, item)`, over a mesh if there is one. It uses no collectives."""
    return _spread(jax.vmap(function, (None, 0)), mesh, shared, batch)


def map_users(function: Callable[[Any], T], mesh: Mesh | None, users: Any) -> T:
    """`map_batch` of `function(user)`, whose gradient a CPU takes for a group of users at a time.

    The function may not close over a traced value.
    """

    def batched(_: None, some: Any) -> T:
        few = len(jax.tree.leaves(some)[0]) <= GROUP or jax.default_backend() != "cpu"
        return jax.vmap(function)(some) if few else _grouped(function, some)

    return _spread(batched, mesh, None, users)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _grouped(function: Callable[[Any], T], users: Any) -> T:
    return jax.vmap(function)(users)


@functools.partial(_grouped.defjvp, symbolic_zeros=True)
def _grouped_jvp(function: Callable[[Any], T], primals: Any, tangents: Any) -> tuple[T, T]:
    (leaves, structure), changes = jax.tree.flatten(primals[0]), jax.tree.leaves(tangents[0])
    moving = {at: dot for at, dot in enumerate(changes) if not isinstance(dot, SymbolicZero)}
    size = len(leaves[0])
    groups = -(-size // GROUP)

    def in_groups(moved: dict[int, jax.Array]) -> T:
        users = jax.tree.unflatten(structure, [moved.get(*each) for each in enumerate(leaves)])
        users = pad_to_multiple(users, groups)
        users = jax.tree.map(
            lambda leaf: leaf.reshape(groups, len(leaf) // groups, *leaf.shape[1:]), users
        )
        result = jax.lax.map(jax.checkpoint(jax.vmap(function), prevent_cse=False), users)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], result)

    _, change = jax.jvp(in_groups, [{at: leaves[at] for at in moving}], [moving])
    return _grouped(function, *primals), change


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
