"""Pack a tree of many small arrays into one array, and unpack it again.

A call of a compiled program costs time for each array that goes in or out, and a learner's state
has dozens. Packed into one, a step on a single row is 2.7 times as cheap.

The layout follows from the tree's shapes, so it changes whenever the tree does. Never save packed
words: unpack them first.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcl._core.containers import container, static

WORD = np.dtype(np.int32)


@container
class Packer:
    """Packs trees that all have the same structure, shapes and dtypes.

    The leaves' bits are laid end to end in 32-bit words, in the order of `jax.tree.leaves`. Each
    leaf starts a new word. The methods take NumPy arrays, or JAX arrays inside a compiled program.
    If the leaves have extra leading axes, so do the words.

    Example:
        >>> tree = {"mean": np.ones(3, np.float32), "seen": np.array([True, False])}
        >>> packer = Packer.of(tree)
        >>> [words] = packer.pack(tree)
        >>> words.shape, packer.unpack([words])["seen"].tolist()
        ((4,), [True, False])
    """

    structure: Any = static()
    leaves: tuple[jax.ShapeDtypeStruct, ...] = static()
    largest: float = static()

    @staticmethod
    def of(tree: Any, largest: float = math.inf) -> "Packer":
        """Return the packer of trees like this one.

        Args:
            tree: Arrays of at most 32 bits a number, or their shapes from `jax.eval_shape`.
            largest: A leaf with more numbers than this stays an array of its own, because copying
                it would cost more than passing it does.
        """
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return Packer(structure, shapes, largest)

    @property
    def words(self) -> int:
        """The number of words that the small leaves take."""
        return sum(_words(like) for like in self.leaves if like.size <= self.largest)

    def pack(self, tree: Any) -> tuple[Any, ...]:
        """Return the words, followed by each large leaf."""
        pieces, large = [], []
        for leaf, like in zip(self.structure.flatten_up_to(tree), self.leaves, strict=True):
            if like.size > self.largest:
                large.append(leaf)
                continue
            xp, leading = leaf.__array_namespace__(), leaf.shape[: leaf.ndim - like.ndim]
            spare = _words(like) * WORD.itemsize // like.dtype.itemsize - like.size
            flat = leaf.astype(like.dtype).reshape(*leading, like.size)
            if spare:
                flat = xp.concat([flat, xp.zeros((*leading, spare), like.dtype)], axis=-1)
            pieces.append(flat.view(WORD))
        return xp.concat(pieces, axis=-1), *large

    def unpack(self, packed: Sequence[Any]) -> Any:
        """Return the tree that `pack` was given."""
        words, large, leaves, end = packed[0], iter(packed[1:]), [], 0
        for like in self.leaves:
            if like.size > self.largest:
                leaves.append(next(large))
                continue
            start, end = end, end + _words(like)
            flat = words[..., start:end].view(like.dtype)[..., : like.size]
            leaves.append(flat.reshape(words.shape[:-1] + like.shape))
        return self.structure.unflatten(leaves)


def _words(like: jax.ShapeDtypeStruct) -> int:
    return math.ceil(like.size * like.dtype.itemsize / WORD.itemsize)
