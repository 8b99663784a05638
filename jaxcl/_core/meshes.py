"""Accept any mesh of devices that a caller uses, and spread a batch over one.

JAX has two kinds of mesh axis. With *explicit* axes, which `jax.make_mesh` gives, an array's
sharding is part of its type. With *automatic* axes the compiler chooses it. jaxcl's loops and
indexing are written for automatic axes, so every public function has one of the decorators here.
They switch to automatic axes for the call, and switch back for its result.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, reshard

from jaxcl._core.hosting import check_not_forked, without_mesh
from jaxcl._core.operations import pad_to_multiple, varying_like

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


def any_mesh(function: Function, *, by_user: bool = False) -> Function:
    """Let a function be called under explicit axes, or with arrays that have them.

    Every device then gets the whole result. With `by_user`, the result's first axis is sharded as
    the inputs' first axis is.
    """

    @functools.wraps(function)
    def with_automatic_axes(*arguments: Any, **options: Any) -> Any:
        check_not_forked()
        leaves, structure = jax.tree.flatten((arguments, options))
        arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        shardings = [jax.typeof(leaf).sharding for leaf in arrays.values()]
        meshes = jax.sharding.get_abstract_mesh(), *(each.mesh for each in shardings)
        mesh = next((each for each in meshes if not each.empty), None)
        if mesh is None or not mesh.explicit_axes or mesh.manual_axes:
            return function(*arguments, **options)

        # Every input joins the caller's mesh first, so that its gradient comes back on that mesh.
        with _using(mesh, leaves):
            for at, sharding in zip(arrays, shardings, strict=True):
                if sharding.mesh.empty:
                    leaves[at] = reshard(leaves[at], PartitionSpec())
        with _using(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto)), leaves):
            for at in arrays:
                leaves[at] = reshard(leaves[at], PartitionSpec())
            arguments, options = jax.tree.unflatten(structure, leaves)
            result = function(*arguments, **options)
        user_axes = [each.spec[0] for each in shardings if by_user and any(each.spec[:1])]
        with _using(mesh, leaves):
            return reshard(result, PartitionSpec(*user_axes[:1]))

    return cast(Function, with_automatic_axes)


def any_mesh_by_user(function: Function) -> Function:
    """`any_mesh` for a function whose inputs and results have a first axis of users."""
    return any_mesh(function, by_user=True)


def first_state(function: Function) -> Function:
    """`any_mesh` for an `init`, whose state must be able to start a loop under `shard_map`.

    There a loop's carry must vary over the mesh from the start, so the state is typed that way. If
    the mesh has several axes, only the caller knows which ones, and the state is left alone.
    """

    @functools.wraps(function)
    def varying(*arguments: Any, **options: Any) -> Any:
        state, axes = function(*arguments, **options), jax.sharding.get_abstract_mesh().manual_axes
        if len(axes) != 1:
            return state
        return varying_like(state, jax.lax.pcast(jnp.zeros(1), axes, to="varying"))

    return any_mesh(cast(Function, varying))


def _using(mesh: AbstractMesh, leaves: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """Make `mesh` the context's mesh. Outside `jit` it needs devices, which the leaves supply."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    concrete = [leaf for leaf in arrays if not isinstance(leaf, jax.core.Tracer)]
    for own in (getattr(leaf.sharding, "mesh", None) for leaf in concrete):
        if isinstance(own, Mesh) and own.shape_tuple == mesh.shape_tuple:
            with contextlib.suppress(ValueError):  # JAX refuses a concrete mesh while it traces.
                return jax.set_mesh(own.update(axis_types=mesh.axis_types))
    return jax.sharding.use_abstract_mesh(mesh)


def on_host(function: Function) -> Function:
    """Run a host function `without_mesh`, with its array arguments moved to automatic axes."""

    def automatic(leaf: Any) -> Any:
        sharding: Any = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
            return leaf
        mesh: Any = sharding.mesh
        return jax.device_put(leaf, sharding.update(mesh=Mesh(mesh.devices, mesh.axis_names)))

    def convert(value: Any) -> Any:
        if isinstance(value, dict):  # `jax.tree.map` would sort the keys.
            return {name: convert(own) for name, own in value.items()}
        moved = any(automatic(leaf) is not leaf for leaf in jax.tree.leaves(value))
        return jax.tree.map(automatic, value) if moved else value

    @functools.wraps(function)
    def hosted(*arguments: Any, **options: Any) -> Any:
        check_not_forked()
        with without_mesh():
            return function(*map(convert, arguments), **convert(options))

    return cast(Function, hosted)


def spread(
    function: Callable[..., T], mesh: Mesh | None, shared: Any, batch: Any, mode: str = "edge"
) -> T:
    """Call `function(shared, shard)` on each device's shard of a batch, and join the results.

    Without a mesh, the whole batch is one shard. A batch that does not divide evenly is padded, in
    that `mode` of `jnp.pad`, and the results are cut back to the batch's length.
    """
    size = len(jax.tree.leaves(batch)[0])
    if mesh is None or size == 0:
        return function(shared, batch)
    context = jax.sharding.get_abstract_mesh()  # If there is one, JAX allows no other mesh.
    used = Mesh(mesh.devices, mesh.axis_names) if context.empty else context
    split = PartitionSpec(used.axis_names)
    specs = PartitionSpec(), split
    mapped = jax.shard_map(function, mesh=used, in_specs=specs, out_specs=split, check_vma=False)
    result = mapped(shared, pad_to_multiple(batch, used.size, mode))
    return jax.tree.map(lambda leaf: leaf[:size], result)
