"""What every file that learns has in common: its further inputs, its state and its spare classes.

The state is one vector of float32. It begins with a *stamp*, a hash of all that gives the rest its
meaning. A vector with any other stamp, such as all zeros, stands for the model as it was exported.
"""

import hashlib
import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.arrays import Tensor, namespace
from jaxcl._core.loops import take
from jaxcl._export.builder import Value
from jaxcl._export.file import Network
from jaxcl._export.lowering import call
from jaxcl._host.ids import Id

BASE = 2**12  # An int32 is kept as two digits to this base, each of which is exact in float32.


def spare_classes(classes: list[Id], count: int) -> list[Id]:
    """Return unused labels for the classes that a person may add. Booleans leave none."""
    if any(isinstance(label, str) for label in classes):
        names = map("new class {}".format, itertools.count(1))
        return [*itertools.islice((x for x in names if x not in classes), count)]
    last: Any = max(classes)
    return [] if isinstance(last, bool) else [last + 1 + at for at in range(count)]


def with_learning(
    network: Network, spare: list[Id], state: Any, fixed: dict, layout: Any, step: Any, *row: Value
) -> Network:
    """Complete a network that has only the inputs of a row.

    Args:
        network: Its graph, classes and metadata are used.
        spare: The labels of the spare classes.
        state: The learner's state. A row that sets its `status` is not learned.
        fixed: Its fields that learning never changes. They stay out of the vector.
        layout: Any other arrays on which the state's meaning depends.
        step: Takes a state, a class's position (1,) and the row. Returns the state after the row,
            the logits (1, classes) before it, and whether an estimator would accept the row.
        *row: The row's arrays.
    """

    def changing(state: Any) -> Any:
        return replace(state, status=None, **dict.fromkeys(fixed))

    graph, metadata = network.graph, network.metadata | {"spare_classes": spare}
    classes, start = len(network.classes + spare), changing(state)
    stamp = _stamp((network.classes, metadata, jax.tree.map(np.shape, start)), (fixed, layout))
    first = _as_vector(stamp, start)

    def on_vector(y: Array, is_wanted: Array, vector: Array, *row: Array) -> tuple[Array, Array]:
        own = _either((vector[: len(stamp)] == stamp).all(), vector, first)
        label = jnp.clip(y, -1, classes - 1).astype(np.int32)
        before = replace(_as_tree(own, len(stamp), start), status=np.int32(0), **fixed)
        after, logits, is_sound = step(before, label, *row)
        is_sound &= ((y == label) & is_wanted).all() & (after.status == 0)
        return logits, _either(is_sound, _as_vector(stamp, changing(after)), vector)

    y = graph.input("y", np.int64, [1], "the class's position, or -1 if the answer was let pass")
    is_wanted = graph.input("learn", np.bool_, [1], "false only predicts")
    vector = graph.input("state", np.float32, first.shape, "zeros at first, and then next_state")
    # As an int32, a number far out of range could come round to a class.
    logits, last = call(graph, on_vector, graph.cast(y, np.float32), is_wanted, vector, *row)
    metadata |= {"state_length": len(first), "state_stamp": stamp.astype(int).tolist()}
    return replace(network, logits=logits, metadata=metadata, state=last)


def _either(condition: Array, yes: Tensor, no: Tensor) -> Array:
    """Choose a vector. Unlike ONNX's Where, this is a plain copy, and keeps every bit."""
    return take(jnp.stack([no, yes]), condition.astype(np.int32))


def _stamp(description: Any, arrays: Any) -> np.ndarray:
    """Return three whole numbers above zero."""
    digest = hashlib.blake2b(ascii(description).encode(), digest_size=6)
    for leaf in jax.tree.leaves(arrays):
        digest.update(np.asarray(leaf).tobytes())
    return np.frombuffer(digest.digest(), "<u2") + np.float32(1)


def _as_vector(stamp: np.ndarray, tree: Any) -> Tensor:
    parts = [stamp]
    for leaf in jax.tree.leaves(tree):
        parts += divmod(leaf, BASE) if leaf.dtype == "i4" else [leaf]
    return namespace(*parts).concatenate([part.ravel().astype(np.float32) for part in parts])


def _as_tree(vector: Array, end: int, like: Any) -> Any:
    """Undo `_as_vector`, whose stamp has the length `end`."""

    def part(leaf: np.ndarray) -> Array:
        nonlocal end
        start, end = end, end + leaf.size
        return vector[start:end].reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(lambda x: part(x) * BASE + part(x) if x.dtype == "i4" else part(x), like)
