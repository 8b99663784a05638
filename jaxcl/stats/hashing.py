"""Each row's fold: a hash of it, or of its group, so that order and batching do not matter."""

import functools
import zlib

import numpy as np

from jaxcl._host.ids import Id

# A value counts to float32's precision, so that its type and its last digits do not move a row.
# Far from the origin that is too coarse, and it counts to this step.
COARSEST_STEP = 1 / 16
GAP = 12345.678  # What one is hashed as. Any number would do.
CROWDED = 4  # different rows for each hash


def assign_folds(
    X: np.ndarray, groups: tuple[list[Id], np.ndarray] | None, folds: int
) -> np.ndarray:
    """The fold of each row."""
    if groups is None:
        hashes = _of_rows(X)
    else:
        ids, codes = groups
        hashes = np.array([zlib.crc32(str(each).encode()) for each in ids], np.uint32)[codes]
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        hashes = (hashes ^ (hashes >> 16)) * np.uint32(multiplier)
    return ((hashes >> 8) % folds).astype(np.intp)


def _of_rows(X: np.ndarray) -> np.ndarray:
    rounded = X.astype(np.float32, copy=False)
    hashes = _of_bits(rounded)
    if X is rounded:
        return hashes
    if max(X.max(), -X.min()) > COARSEST_STEP * 2**23:
        hashes += 3 * _of_bits(((X - rounded) / COARSEST_STEP).astype(np.int32))
    # Columns such as 1 + 1e-9 * x are finer still, which only a batch of rows can show.
    distinct = len(np.unique(hashes))
    if CROWDED * distinct <= len(X) and CROWDED * distinct <= len(np.unique(exact := _of_bits(X))):
        return exact
    return hashes


def _of_bits(X: np.ndarray) -> np.ndarray:
    bits = np.ascontiguousarray(X).view(np.uint32)
    odd = _odd_numbers(bits.shape[1])
    # Whole numbers have only high bits, and a product moves nothing down.
    chunks = (bits[start : start + 64] for start in range(0, len(X), 64))
    return np.concatenate([np.einsum("ij,j->i", each ^ (each >> 16), odd) for each in chunks])


@functools.lru_cache(4)
def _odd_numbers(count: int) -> np.ndarray:
    return np.random.RandomState(0).randint(2**31, size=count).astype(np.uint32) * 2 + 1


def fingerprints(X: np.ndarray, rows: np.ndarray, fold: int) -> np.ndarray:
    """64 bits for each of some rows, which tell different ones apart and say nothing of a fold."""
    salts = _odd_numbers(X.shape[1]).astype(np.uint64) + np.uint64(fold)
    chunks = (X[rows[start : start + 256]] for start in range(0, len(rows), 256))
    bits = (
        (each.astype(float, order="C") + 0.0).view(np.uint64) for each in chunks
    )  # -0.0 is 0.0 too.
    return np.concatenate([_mixed(_mixed(each + salts).sum(1)) for each in bits])


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's last step."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * np.uint64(multiplier)
    return bits ^ (bits >> 31)
