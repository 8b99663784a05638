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
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxcl._core import varying_like

T = TypeVar("T")

# Longer vectors are reduced by library calls, which a single function cannot hold. At such sizes
# launching operations one by one costs little.
LONGEST_FUSED_VECTOR = 2048

# Under `with lockstep_everywhere(True)` a CPU runs the accelerators' programs, to check them.
lockstep_everywhere = jax.make_user_context(False)


def batched(
    alone: Callable[..., T], together: Callable[..., T], size: int, carry: T, *inputs: Any
) -> T:
    """Update one item's `carry`, so that `vmap` over this call suits the platform.

    Args:
        alone: From one item's carry and inputs to its new carry, of the same shapes and types.
        together: The same for a batch, on the first axis. Neither may close over a traced value.
        size: The length of the program's longest vector.
        carry: What is updated.
        *inputs: What is only read.
    """
    return _bind(functools.partial(_in_turn, alone, size), together, carry, *inputs)


def fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    """`batched` for a function that is the same on all platforms, and can be differentiated."""
    return _fused(function, size, *varying_like(arguments, arguments))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(function: Callable[..., T], size: int, *arguments: Any) -> T:
    return _bind(
        lambda _, *batch: _in_turn(function, size, *batch),
        lambda _, *batch: jax.vmap(function)(*batch),
        jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments)),
        *arguments,
    )


@_fused.defjvp
def _fused_jvp(function: Callable[..., T], size: int, primals: Any, tangents: Any) -> tuple[T, T]:
    # The result must come from `_fused` itself: `vmap` expects its batch axes where they were.
    return _fused(function, size, *primals), jax.jvp(function, primals, tangents)[1]


def by_platform(cpu: Callable[..., T], accelerator: Callable[..., T], *arguments: Any) -> T:
    """Call whichever of two equal functions suits the platform."""
    if lockstep_everywhere.value:
        return accelerator(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def _bind(cpu: Callable[..., T], accelerator: Callable[..., T], *arguments: Any) -> T:
    """Call a batch's program on a batch of one. The result is typed as the first argument is."""
    arguments = jax.tree.map(jnp.asarray, arguments)
    leaves, structure = jax.tree.flatten(varying_like(arguments, arguments))
    results = _batch.bind(
        *(leaf[None] for leaf in leaves),
        cpu=accelerator if lockstep_everywhere.value else cpu,
        accelerator=accelerator,
        structure=structure,
    )
    return jax.tree.unflatten(jax.tree.structure(arguments[0]), [result[0] for result in results])


def _in_turn(alone: Callable[..., T], size: int, *batch: Any) -> T:
    fuse = size <= LONGEST_FUSED_VECTOR and os.environ.get("JAXCL_FUSE") != "0"

    @jax.jit
    def witnessed(*arguments: Any) -> tuple[T, Array]:
        # XLA aborts if such a function ignores an argument, so one result reads them all.
        corners = [leaf.ravel()[:1].astype(jnp.float32) for leaf in jax.tree.leaves(arguments)]
        return alone(*arguments), jnp.concatenate(corners)

    def one(arguments: tuple[Any, ...]) -> T:
        if not fuse or any(leaf.size == 0 for leaf in jax.tree.leaves(arguments)):
            return alone(*arguments)
        result, witness = witnessed(*arguments)
        witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier((result, witness))[0]

    return lax.map(one, batch)


def _run(platform: str, *leaves: Array, structure: Any, **programs: Any) -> list[Array]:
    arguments = jax.tree.unflatten(structure, leaves)
    return jax.tree.leaves(programs[platform](*arguments) if len(leaves[0]) else arguments[0])


def _result_types(*types: Any, structure: Any, **_: Any) -> Sequence[Any]:
    return types[: structure.children()[0].num_leaves]


def _one_batch(leaves: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
    """Merge the axis of a `vmap` with the batch's own."""
    outer = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [
        jnp.broadcast_to(leaf, (outer, *leaf.shape))
        if axis is None
        else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    inner = leaves[0].shape[1]
    merged = [lax.collapse(leaf, 0, 2) for leaf in leaves]
    results = _batch.bind(*merged, **options)
    return [each.reshape(outer, inner, *each.shape[1:]) for each in results], [0] * len(results)


_batch = Primitive("jaxcl_batch")
_batch.multiple_results = True
_batch.def_impl(functools.partial(_run, "cpu"))
_batch.def_abstract_eval(_result_types)
batching.primitive_batchers[_batch] = _one_batch
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "cpu")), platform="cpu")
mlir.register_lowering(_batch, mlir.lower_fun(functools.partial(_run, "accelerator")))
