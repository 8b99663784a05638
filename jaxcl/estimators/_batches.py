"""Remembered batch ids, so that a batch which is sent twice is learned once."""

import itertools
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id, plain
from jaxcl._host.notices import warn

Batches = Mapping[Id, Collection[Id]]  # for each batch id, the tasks or users that it taught


class RepeatedBatchWarning(UserWarning):
    """A batch was skipped, because one with its `batch_id` has been learned."""


def is_repeat(batch_id: Any, batches: Collection[Id]) -> bool:
    """Whether this batch has been learned, with a notice if so."""
    repeated = batch_id is not None and plain(batch_id, "batch_id") in batches
    if repeated:
        warn(RepeatedBatchWarning(f"batch {batch_id!r} was learned before; skipped"))
    return repeated


def batches_without(batches: Batches, gone: Set[Id]) -> Batches:
    """A batch stays known while anything that it taught does."""
    rest = {
        batch: ids if gone.isdisjoint(ids) else tuple(itertools.filterfalse(gone.__contains__, ids))
        for batch, ids in batches.items()
    }
    return {batch: ids for batch, ids in rest.items() if ids}


def encode_batches(batches: Batches, owners: Sequence[Id]) -> dict[str, np.ndarray]:
    """What each batch taught, as positions among the tasks or users."""
    number = positions(owners)
    taught = (np.fromiter(map(number.__getitem__, ids), np.int32) for ids in batches.values())
    return batch_tensors(list(map(np.sort, taught)))


def batch_tensors(taught: Sequence[Any]) -> dict[str, np.ndarray]:
    """Lists of positions, end to end."""
    return {
        "batches.sizes": np.array(list(map(len, taught)), np.int64),
        "batches.members": np.concatenate([np.zeros(0, np.int32), *taught], dtype=np.int32),
    }


def decode_batches(
    names: Sequence[Id], tensors: Mapping[str, np.ndarray], owners: Sequence[Id]
) -> Batches:
    """The batches with these ids."""
    members = np.split(tensors["batches.members"], tensors["batches.sizes"].cumsum())[:-1]
    return {
        name: tuple(map(owners.__getitem__, taught.tolist()))
        for name, taught in zip(names, members, strict=True)
    }
