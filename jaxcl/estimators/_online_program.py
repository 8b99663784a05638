"""The compiled programs of one stream, at one size.

A call costs more for each array that it takes or gives, and a state has dozens. So the small ones
travel as one vector, and what never changes is not given back.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl.online import BLOCK, State, learn_block, mixed_logits

SMALL = 1024  # numbers
LEARNED_AT_ONCE, ASKED_AT_ONCE = 8 * BLOCK, 64  # rows

Arrays = tuple[Any, ...]


class Layout(NamedTuple):
    """Where a tree's leaves stand among a few arrays."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: Any) -> "Layout":
        """For leaves of 32 bits, and booleans."""
        leaves, structure = jax.tree.flatten(tree)
        return Layout(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def pack(self, tree: Any) -> Arrays:
        """The small leaves' bits end to end, and then each large leaf."""
        leaves = jax.tree.leaves(tree)
        small = [leaf.ravel() for leaf in leaves if leaf.size <= SMALL]
        bits = [x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for x in small]
        joined = bits[0].__array_namespace__().concat(bits)
        return joined, *(leaf for leaf in leaves if leaf.size > SMALL)

    def unpack(self, arrays: Arrays) -> Any:
        """The tree again, of JAX's arrays or of NumPy's."""
        bits, large, leaves = arrays[0], iter(arrays[1:]), []
        start = 0
        for like in self.leaves:
            if (size := math.prod(like.shape)) > SMALL:
                leaves.append(next(large))
                continue
            own, start = bits[start : start + size].reshape(like.shape), start + size
            leaves.append(own != 0 if like.dtype == bool else own.view(like.dtype))
        return jax.tree.unflatten(self.structure, leaves)


def split(state: State) -> tuple[Any, State]:
    """What never changes, and the rest."""
    return state.design, replace(state, design=None)  # type: ignore[arg-type]


class Programs:
    """Each takes the design's arrays, and then those of the rest of the state."""

    def __init__(self, design: Layout, rest: Layout) -> None:
        self._design, self._rest = design, rest
        self.one, self.many, self.ask = jax.jit(self._one), jax.jit(self._many), jax.jit(self._ask)

    def state(self, design: Arrays, rest: Arrays) -> State:
        """The state that those arrays hold."""
        return replace(self._rest.unpack(rest), design=self._design.unpack(design))

    def _one(self, design: Arrays, rest: Arrays, given: Array) -> tuple[Arrays, Array]:
        """Learn a row, unless its label is negative, and then score another.

        `given` holds the label and the two rows. The answer holds the first row's prediction, its
        drift and the status, and then the second row's logits.
        """
        return fused(self._one_unfused, self.state(design, rest).largest_sum, design, rest, given)

    def _one_unfused(self, design: Arrays, rest: Arrays, given: Array) -> tuple[Arrays, Array]:
        label, (x, asked) = given[:1], given[1:].reshape(2, 1, -1)
        state, answers = learn_block(self.state(design, rest), x, label, label >= 0, gaps=True)
        parts = answers.prediction, answers.drift, state.status, mixed_logits(state, asked)
        answer = jnp.concatenate([each.ravel().astype(np.float32) for each in parts])
        return self._rest.pack(split(state)[1]), answer

    def _many(self, design: Arrays, rest: Arrays, X: Array, y: Array) -> tuple[Arrays, Array]:
        """Learn the rows before the first negative label. Each is answered as by `_one`."""
        X, y = X.reshape(-1, BLOCK, X.shape[1]), y.reshape(-1, BLOCK)

        def turn(at: Array, so_far: tuple[Any, Array]) -> tuple[Any, Array]:
            state = replace(so_far[0], design=start.design)
            state, answers = learn_block(state, X[at], y[at], y[at] >= 0, gaps=True)
            parts = jnp.broadcast_arrays(answers.prediction, answers.drift, state.status)
            return split(state)[1], so_far[1].at[at].set(jnp.stack(parts, 1))

        start, blank = self.state(design, rest), jnp.zeros((*y.shape, 3), np.int32)
        state, answers = lax.fori_loop(0, (y[:, 0] >= 0).sum(), turn, (split(start)[1], blank))
        return self._rest.pack(state), answers.reshape(-1, 3)

    def _ask(self, design: Arrays, rest: Arrays, X: Array) -> Array:
        return mixed_logits(self.state(design, rest), X)


programs = functools.lru_cache(64)(Programs)
