"""Remembered batch ids, so that a batch which is sent twice is learned once."""

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcl._host.ids import Id, plain, positions

Batches = Mapping[Id, frozenset[Id]]  # for each batch id, the tasks or users that it taught


class RepeatedBatchWarning(UserWarning):
    """A batch was skipped, because one with its `batch_id` has been learned."""


def is_repeat(batch_id: Any, batches: Batches) -> bool:
    """Whether this batch has been learned, with a notice if so."""
    repeated = batch_id is not None and plain(batch_id, "batch_id") in batches
    if repeated:
        warnings.warn(
            f"batch {batch_id!r} was learned before; skipped", RepeatedBatchWarning, stacklevel=3
        )
    return repeated


def batches_without(batches: Batches, gone: Collection[Id]) -> dict[Id, frozenset[Id]]:
    """A batch stays known while anything that it taught does."""
    return {batch: rest for batch, ids in batches.items() if (rest := ids.difference(gone))}


def encode_batches(batches: Batches, owners: Sequence[Id]) -> dict[str, np.ndarray]:
    """What each batch taught, as positions among the tasks or users."""
    number = positions(owners)
    return batch_tensors([sorted(map(number.__getitem__, taught)) for taught in batches.values()])


def batch_tensors(taught: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """Lists of positions, end to end."""
    return {
        "batches.sizes": np.array(list(map(len, taught)), np.int64),
        "batches.members": np.fromiter(itertools.chain.from_iterable(taught), np.int32),
    }


def decode_batches(
    names: Sequence[Id], tensors: Mapping[str, np.ndarray], owners: Sequence[Id]
) -> dict[Id, frozenset[Id]]:
    """The batches with these ids."""
    members = np.split(tensors["batches.members"], tensors["batches.sizes"].cumsum())[:-1]
    return {
        name: frozenset(owners[number] for number in taught.tolist())
        for name, taught in zip(names, members, strict=True)
    }
