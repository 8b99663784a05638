"""How a small iterative program runs for a batch: in turn on a CPU, in lock-step elsewhere.

On a CPU, XLA normally launches every operation of a loop separately, which costs several times
more than a pivot's arithmetic, and `vmap` makes every item wait for the slowest. There `batched`
asks XLA to compile the whole program into one function, with real branches and its data in cache.
Code inside must keep to what that emitter knows: slices, gathers, matrix-vector products and
reductions of vectors. It has no general scatter, sort or matrix-matrix product, and of
whole-matrix reductions only `argmin` and `argmax`. An XLA that ignores the request is only slower,
and `JAXCL_FUSE=0` in the environment withdraws it.

It is a primitive, so that only the platform's own program is ever traced, and so that any number
of `vmap`s around it make one batch.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxcl._core.operations import varying_like

T = TypeVar("T")

# Longer vectors are reduced by library calls, which a single function cannot hold. At such sizes
# launching operations one by one costs little.
LONGEST_FUSED_VECTOR = 2048

# Under `with lockstep_everywhere(True)` a CPU runs the accelerators' programs, to check them.
lockstep_everywhere = jax.make_user_context(False)


def batched(
    alone: Callable[..., T],
    in_lockstep: Callable[..., T],
    size: int,
    carry: T,
    *inputs: Any,
    whole_batch: bool = False,
) -> T:
    """Update one item's `carry`, so that `vmap` over this call suits the platform.

    Args:
        alone: From one item's carry and inputs to its new carry, of the same shapes and types.
        in_lockstep: The same on an accelerator. Neither may close over a traced value.
        size: The length of the program's longest vector.
        carry: What is updated.
        *inputs: What is only read.
        whole_batch: Whether `in_lockstep` takes all items at once, on one first axis.
    """
    cpu = functools.partial(_in_turn, _as_one_kernel(alone, size))
    spread: Callable[..., T] = _all_at_once if whole_batch else functools.partial(_along, _vmap)
    return _bind(cpu, functools.partial(spread, in_lockstep), carry, *inputs)


def fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    """`batched` for a function that is the same on all platforms, and can be differentiated."""
    return _fused(function, size, *varying_like(arguments, arguments))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    kernel = _as_one_kernel(function, size)
    result: Any = _bind(
        functools.partial(_in_turn, lambda _, *arguments: kernel(*arguments)),
        functools.partial(_along, _vmap, lambda _, *arguments: function(*arguments)),
        jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments)),
        *arguments,
    )
    return result


@_fused.defjvp
def _fused_jvp(function: Callable[..., T], size: int, primals: Any, tangents: Any) -> tuple[T, T]:
    # The result must come from `_fused` itself: `vmap` expects its batch axes where they were.
    return _fused(function, size, *primals), jax.jvp(function, primals, tangents)[1]


def by_platform(cpu: Callable[..., T], accelerator: Callable[..., T], *arguments: Any) -> T:
    """Call whichever of two equal functions suits the platform."""
    if lockstep_everywhere.value:
        return accelerator(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def _whole(tree: T) -> T:
    """One function cannot hold the communication that an item split over devices would need."""

    def replicated(leaf: Array) -> Array:
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.empty or not mesh.are_all_axes_auto:
            return leaf
        return lax.with_sharding_constraint(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(replicated, tree)


def _as_one_kernel(program: Callable[..., T], size: int) -> Callable[..., T]:
    @jax.jit
    def witnessed(*arguments: Any) -> tuple[T, Array]:
        # XLA aborts if such a function ignores an argument, so one result reads them all.
        corners = [leaf.ravel()[:1].astype(jnp.float32) for leaf in jax.tree.leaves(arguments)]
        return program(*arguments), jnp.concatenate(corners)

    def kernel(*arguments: Any) -> T:
        empty = any(leaf.size == 0 for leaf in jax.tree.leaves(arguments))
        if empty or size > LONGEST_FUSED_VECTOR or os.environ.get("JAXCL_FUSE") == "0":
            return program(*arguments)
        result, witness = _whole(witnessed(*_whole(arguments)))
        witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier((result, witness))[0]

    return kernel


# The primitive's arguments have a first axis for each `vmap`, and the first argument has them in
# full. Where items share another argument its axis has length one, so that it is not copied.


def _vmap(function: Callable[[Any], T], items: Any) -> T:
    return jax.vmap(function)(items)


def _along(mapper: Callable[..., T], program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Map one item's program over the batch's axes."""
    if axes == 0:
        return program(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    own = {at: leaf for at, leaf in enumerate(leaves) if len(leaf) == len(leaves[0])}
    shared = {at: leaf[0] for at, leaf in enumerate(leaves) if at not in own}

    def inner(one: dict[int, Array]) -> T:
        item = [(one | shared)[at] for at in range(len(leaves))]
        return _along(mapper, program, axes - 1, *jax.tree.unflatten(structure, item))

    return mapper(inner, own)


def _in_turn(program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Each turn of a loop copies its item, so the axis with the largest items goes outermost."""
    leaves = jax.tree.leaves(arguments)

    def size(axis: int) -> int:
        return sum(math.prod(leaf.shape[axes:]) for leaf in leaves if leaf.shape[axis] > 1)

    order, places = sorted(range(axes), key=size, reverse=True), range(axes)
    arguments = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, order, places), arguments)
    result = _along(lax.map, program, axes, *arguments)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, places, order), result)


def _all_at_once(program: Callable[..., T], axes: int, *arguments: Any) -> T:
    """Run a batch's program on the batch's axes made one."""
    shape = jax.tree.leaves(arguments)[0].shape[:axes]

    def merged(leaf: Array) -> Array:
        own = leaf.shape[axes:]
        return jnp.broadcast_to(leaf, shape + own).reshape(math.prod(shape), *own)

    result = program(*jax.tree.map(merged, arguments))
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), result)


def _bind(cpu: Callable[..., T], accelerator: Callable[..., T], *arguments: Any) -> T:
    """The result is typed as the first argument is."""
    arguments = jax.tree.map(jnp.asarray, arguments)
    leaves, structure = jax.tree.flatten(varying_like(arguments, arguments))
    cpu = accelerator if lockstep_everywhere.value else cpu
    results = _batch.bind(*leaves, cpu=cpu, accelerator=accelerator, structure=structure, axes=0)
    return jax.tree.unflatten(jax.tree.structure(arguments[0]), results)


def _run(platform: str, *leaves: Array, structure: Any, axes: int, **programs: Any) -> list[Array]:
    arguments, empty = jax.tree.unflatten(structure, leaves), 0 in leaves[0].shape[:axes]
    return jax.tree.leaves(arguments[0] if empty else programs[platform](axes, *arguments))


def _result_types(*types: Any, structure: Any, **_: Any) -> Sequence[Any]:
    return types[: structure.children()[0].num_leaves]


def _one_more_axis(leaves: Sequence[Array], places: Sequence[int | None], **options: Any) -> Any:
    pairs = list(zip(leaves, places, strict=True))
    length = next(leaf.shape[place] for leaf, place in pairs if place is not None)
    leaves = [leaf[None] if at is None else jnp.moveaxis(leaf, at, 0) for leaf, at in pairs]
    full = [
        jnp.broadcast_to(leaf, (length, *leaf.shape[1:]))
        for leaf in _result_types(*leaves, **options)
    ]
    results = _batch.bind(*full, *leaves[len(full) :], **options | {"axes": options["axes"] + 1})
    return results, [0] * len(results)


_batch = Primitive("jaxcl_batch")
_batch.multiple_results = True
_batch.def_impl(functools.partial(_run, "cpu"))
_batch.def_abstract_eval(_result_types)
batching.primitive_batchers[_batch] = _one_more_axis
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "cpu")), platform="cpu")
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "accelerator")))
