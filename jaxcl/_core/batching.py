"""Run a small iterative program for a batch of items, in the way that suits the platform.

On an accelerator the items run in *lock-step*: all take the same steps, and masks stand in for
branches. On a CPU that is slow, for two reasons. Every item waits for the slowest one, and XLA
launches each operation of a loop separately, which costs several times more than a pivot's
arithmetic. So a CPU runs the items one after another, and XLA is asked to compile each item's
whole program into one *kernel*, with real branches and with its data in cache.

Code inside a kernel may use slices, gathers, matrix-vector products and reductions of vectors. It
may not scatter, sort, or multiply two matrices, and its only reductions of a whole matrix are
`argmin` and `argmax`. `loops` has operations that keep these rules. A program with too large a
reduction is not made a kernel, and is only slower. So is any program if XLA ignores the request for
a kernel, or if `JAXCL_FUSE=0` in the environment withdraws it.

The choice is made by a JAX primitive. That way only the platform's own program is ever traced,
and any number of `vmap`s around a call make one batch.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxcl._core.operations import varying_like

T = TypeVar("T")
Program = Callable[..., Any]

# A kernel cannot call a library, as XLA would to reduce longer vectors. At such sizes it costs
# little to launch the operations one by one.
LONGEST_FUSED_VECTOR = 2048
LIBRARY_REDUCTION = 4096  # XLA gives a reduction of this many floats to a library, in any shape.

# Under `with lockstep_everywhere(True)` a CPU runs the accelerators' programs, to check them.
# Export traces them too, so `fused` then leaves no primitive of its own.
lockstep_everywhere = jax.make_user_context(False)


def batched(
    alone: Program, together: Program, size: int, carry: T, *inputs: Any, whole_batch: bool = False
) -> T:
    """Update one item's `carry`, so that `vmap` over this call suits the platform.

    The call cannot be differentiated, and neither program may close over a traced value.

    Args:
        alone: The CPU's program, from one item's carry and inputs to its new carry. The new carry
            must have the old one's shapes and types.
        together: The accelerator's program for the same job, in lock-step.
        size: The length of the program's longest vector.
        carry: What is updated.
        *inputs: What is only read.
        whole_batch: Whether `together` takes all the items at once, along one first axis.
    """
    cpu = functools.partial(_one_by_one, _as_one_kernel(alone, size))
    mapper: Any = _as_one_batch if whole_batch else functools.partial(_map_axes, _vmap)
    return _bind(cpu, functools.partial(mapper, together), carry, *inputs)


def fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    """Call `function(*arguments)`: as one kernel on a CPU, and under plain `vmap` elsewhere.

    Unlike `batched`, this can be differentiated. `size` is the length of the function's longest
    vector. The function may not close over a traced value.
    """
    arguments = varying_like(arguments, arguments)
    return function(*arguments) if lockstep_everywhere.value else _fused(function, size, *arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    # JAX sets the mesh as it lowers, even an empty one. Setting it here too saves a second trace.
    function = jax.jit(function, inline=True)
    with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
        shapes = jax.eval_shape(function, *arguments)
    # The primitive's result has the type of its first argument, so a blank result goes first.
    blank = jax.tree.map(jnp.zeros_like, shapes)

    def cpu(axes: int, *given: Any) -> T:
        # The loop is inside the kernel too. Outside it, slicing out each item takes about 2 µs.
        loop = functools.partial(_one_by_one, lambda _, *item: function(*item), axes)
        return _as_one_kernel(loop, size)(*given)

    accelerator = functools.partial(_map_axes, _vmap, lambda _, *given: function(*given))
    return _bind(cpu, accelerator, blank, *arguments)


@_fused.defjvp
def _fused_jvp(function: Callable[..., T], size: int, primals: Any, tangents: Any) -> tuple[T, T]:
    # The result must come from `_fused` itself: `vmap` expects its batch axes where they were.
    return _fused(function, size, *primals), jax.jvp(function, primals, tangents)[1]


def by_platform(cpu: Callable[..., T], accelerator: Callable[..., T], *arguments: Any) -> T:
    """Call whichever of two equivalent functions suits the platform."""
    if lockstep_everywhere.value:
        return accelerator(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def _as_one_kernel(program: Callable[..., T], size: int) -> Callable[..., T]:
    """Wrap a program with the request that XLA compile it into one kernel, where it can."""

    @jax.jit
    def with_probe(*arguments: Any) -> tuple[T, Array]:
        # XLA aborts if a kernel ignores an argument, so an extra result reads them all.
        firsts = [leaf.ravel()[:1].astype(jnp.float32) for leaf in jax.tree.leaves(arguments)]
        return program(*arguments), jnp.concatenate(firsts)

    def kernel(*arguments: Any) -> T:
        empty = any(leaf.size == 0 for leaf in jax.tree.leaves(arguments))
        if empty or size > LONGEST_FUSED_VECTOR or os.environ.get("JAXCL_FUSE") == "0":
            return program(*arguments)
        # Imported here, so that JAXCL_FUSE=0 also rescues a JAX that has moved this module.
        from jax.experimental.xla_metadata import set_xla_metadata

        # Without the barrier XLA would move constant arguments inside, and then ignore them.
        arguments = lax.optimization_barrier(jax.tree.map(_on_every_device, arguments))
        result, probe = jax.tree.map(_on_every_device, with_probe(*arguments))
        if _needs_a_library(with_probe.trace(*arguments).jaxpr):
            return result
        # The attribute goes to the operation that made the probe, which is the whole call.
        probe = set_xla_metadata(probe, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier((result, probe))[0]

    return kernel


def _needs_a_library(jaxpr: Any) -> bool:
    """Tell whether a program reduces too many floats at once to be a kernel."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reduce_sum", "reduce_max", "reduce_min"):
            reduced = equation.invars[0].aval
            if reduced.size >= LIBRARY_REDUCTION and jnp.issubdtype(reduced.dtype, jnp.floating):
                return True
        inner = [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
        if platforms := equation.params.get("branches_platforms"):  # Only one branch will run.
            inner = [inner[platforms.index(("cpu",) if ("cpu",) in platforms else None)]]
        if any(map(_needs_a_library, inner)):
            return True
    return False


def _on_every_device(array: Array) -> Array:
    """Keep an array whole, since a kernel cannot hold communication between devices."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return array
    return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


# The primitive's arguments have one leading axis for each `vmap` around it; `axes` counts them.
# The first argument has those axes in full. Where the items share another argument, its axis has
# length one, so that it is not copied.


def _vmap(function: Callable[[Any], T], items: Any) -> T:
    """`jax.vmap`, with the signature of `lax.map`."""
    return jax.vmap(function)(items)


def _map_axes(mapper: Callable[..., T], program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Map one item's program over each of the batch's axes, with `_vmap` or `lax.map`."""
    if axes == 0:
        return program(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    mapped = {at: leaf for at, leaf in enumerate(leaves) if len(leaf) == len(leaves[0])}
    shared = {at: leaf[0] for at, leaf in enumerate(leaves) if at not in mapped}

    def inner(one: dict[int, Array]) -> T:
        item = [(one | shared)[at] for at in range(len(leaves))]
        return _map_axes(mapper, program, axes - 1, *jax.tree.unflatten(structure, item))

    return mapper(inner, mapped)


def _one_by_one(program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Loop over the items. A loop copies each item, so the largest items get the outer loop."""
    leaves = jax.tree.leaves(arguments)

    def item_size(axis: int) -> int:
        return sum(math.prod(leaf.shape[axes:]) for leaf in leaves if leaf.shape[axis] > 1)

    order, places = sorted(range(axes), key=item_size, reverse=True), range(axes)
    arguments = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, order, places), arguments)
    result = _map_axes(lax.map, program, axes, *arguments)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, places, order), result)


def _as_one_batch(program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Merge the batch's axes into one, and run a program that is written for a whole batch."""
    shape = jax.tree.leaves(arguments)[0].shape[:axes]

    def merged(leaf: Array) -> Array:
        own = leaf.shape[axes:]
        return jnp.broadcast_to(leaf, shape + own).reshape(math.prod(shape), *own)

    result = program(*jax.tree.map(merged, arguments))
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), result)


def _bind(cpu: Program, accelerator: Program, *arguments: Any) -> Any:
    """Apply the primitive. Its result has the structure and types of the first argument."""
    arguments = jax.tree.map(jnp.asarray, arguments)
    leaves, structure = jax.tree.flatten(varying_like(arguments, arguments))
    cpu = accelerator if lockstep_everywhere.value else cpu
    results = _batch.bind(*leaves, cpu=cpu, accelerator=accelerator, structure=structure, axes=0)
    return jax.tree.unflatten(jax.tree.structure(arguments[0]), results)


def _run(platform: str, *leaves: Array, structure: Any, axes: int, **programs: Any) -> list[Array]:
    """Run the platform's program. A batch of no items is returned as it is."""
    arguments, empty = structure.unflatten(leaves), 0 in leaves[0].shape[:axes]
    return jax.tree.leaves(arguments[0] if empty else programs[platform](axes, *arguments))


def _first_argument(*leaves: Any, structure: Any, **_: Any) -> Sequence[Any]:
    return leaves[: structure.children()[0].num_leaves]


def _add_axis(leaves: Sequence[Array], places: Sequence[int | None], **options: Any) -> Any:
    """The primitive's rule for `vmap`: apply it again, with one more leading axis."""
    pairs = list(zip(leaves, places, strict=True))
    length = next(leaf.shape[place] for leaf, place in pairs if place is not None)
    leaves = [leaf[None] if at is None else jnp.moveaxis(leaf, at, 0) for leaf, at in pairs]
    first = _first_argument(*leaves, **options)
    first = [jnp.broadcast_to(leaf, (length, *leaf.shape[1:])) for leaf in first]
    results = _batch.bind(*first, *leaves[len(first) :], **options | {"axes": options["axes"] + 1})
    return results, [0] * len(results)


_batch = Primitive("jaxcl_batch")
_batch.multiple_results = True
_batch.def_impl(functools.partial(_run, "cpu"))
_batch.def_abstract_eval(_first_argument)
batching.primitive_batchers[_batch] = _add_axis
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "cpu")), platform="cpu")
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "accelerator")))
