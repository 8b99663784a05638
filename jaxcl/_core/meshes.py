"""Living with the caller's mesh, whatever its kind.

`jax.make_mesh` gives *explicit* axes, which make a sharding part of each array's type. The loops
and the indexing here are written for *automatic* ones, which leave it to the compiler. So every
public function crosses over on the way in, and back on the way out.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcl._core.forks import check_not_forked
from jaxcl._core.operations import varying_like

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


def any_mesh(function: Function) -> Function:
    """Let a function be called under explicit axes, or with arrays that have them.

    Every device then gets its results whole.
    """
    return _crossing(function, by_user=False)


def any_mesh_by_user(function: Function) -> Function:
    """`any_mesh`, with results that are sharded on their first axis as the inputs are."""
    return _crossing(function, by_user=True)


def first_state(function: Function) -> Function:
    """`any_mesh` for an `init`, whose state can also start a loop under `shard_map`.

    There a carry must vary over the mesh from the start. Which of several axes it will vary over
    cannot be known, so with several that is left to the caller.
    """

    @functools.wraps(function)
    def started(*arguments: Any, **options: Any) -> Any:
        state, axes = function(*arguments, **options), jax.sharding.get_abstract_mesh().manual_axes
        if len(axes) != 1:
            return state
        return varying_like(state, jax.lax.pcast(jax.numpy.zeros(1), axes, to="varying"))

    return any_mesh(cast(Function, started))


def _crossing(function: Function, by_user: bool) -> Function:
    @functools.wraps(function)
    def crossed(*arguments: Any, **options: Any) -> Any:
        check_not_forked()
        leaves, structure = jax.tree.flatten((arguments, options))
        arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        shardings = [jax.typeof(leaf).sharding for leaf in arrays.values()]
        meshes = jax.sharding.get_abstract_mesh(), *(each.mesh for each in shardings)
        mesh = next((each for each in meshes if not each.empty), None)
        if mesh is None or not mesh.explicit_axes or mesh.manual_axes:
            return function(*arguments, **options)

        automatic = _automatic(mesh)
        with _entered(mesh, leaves):  # So that a gradient has the caller's kind of axes again.
            for at, sharding in zip(arrays, shardings, strict=True):
                if sharding.mesh.empty:
                    leaves[at] = jax.sharding.reshard(leaves[at], PartitionSpec())
        with _entered(automatic, leaves):
            for at in arrays:
                leaves[at] = jax.sharding.reshard(leaves[at], PartitionSpec())
            arguments, options = jax.tree.unflatten(structure, leaves)
            result = function(*arguments, **options)
        first = [each.spec[0] for each in shardings if by_user and any(each.spec[:1])]
        with _entered(mesh, leaves):
            return jax.sharding.reshard(result, PartitionSpec(*first[:1]))

    return cast(Function, crossed)


def _automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def _entered(mesh: AbstractMesh, leaves: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Outside `jit`, the context must also hold the devices."""
    concrete = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    concrete = [leaf for leaf in concrete if not isinstance(leaf, jax.core.Tracer)]
    for own in (getattr(leaf.sharding, "mesh", None) for leaf in concrete):
        if isinstance(own, Mesh) and own.shape_tuple == mesh.shape_tuple:
            with contextlib.suppress(ValueError):  # JAX refuses while it traces.
                return jax.set_mesh(own.update(axis_types=mesh.axis_types))
    return jax.sharding.use_abstract_mesh(mesh)


def to_use(mesh: Mesh) -> Mesh | AbstractMesh:
    """The mesh to spread work over: JAX allows only the context's, if there is one."""
    context = jax.sharding.get_abstract_mesh()
    return Mesh(mesh.devices, mesh.axis_names) if context.empty else context


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """For host code, whose programs choose their own devices."""
    empty = jax.sharding.get_abstract_mesh().empty
    return contextlib.nullcontext() if empty else jax.set_mesh(None)


def on_host(function: Function) -> Function:
    """Run a function that drives programs `without_mesh`, on arrays with automatic axes."""

    def untyped(leaf: Any) -> Any:
        sharding: Any = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
            return leaf
        mesh: Any = sharding.mesh
        return jax.device_put(leaf, sharding.update(mesh=Mesh(mesh.devices, mesh.axis_names)))

    def each(value: Any) -> Any:  # Mapping over a dict would sort its keys.
        if isinstance(value, dict):
            return {name: each(own) for name, own in value.items()}
        moved = any(untyped(leaf) is not leaf for leaf in jax.tree.leaves(value))
        return jax.tree.map(untyped, value) if moved else value

    @functools.wraps(function)
    def hosted(*arguments: Any, **options: Any) -> Any:
        check_not_forked()
        with without_mesh():
            return function(*map(each, arguments), **each(options))

    return cast(Function, hosted)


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


def spread(batched: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any) -> T:
    """`on_shards` for a batch of any size, and with or without a mesh."""
    size = len(jax.tree.leaves(batch)[0])
    if mesh is None or size == 0:
        return batched(shared, batch)
    result = on_shards(batched, mesh, shared, pad_to_multiple(batch, to_use(mesh).size))
    return jax.tree.map(lambda leaf: leaf[:size], result)
