"""Many classes as two-sided contrasts: every pair, or the nodes of a binary tree.

The functions take NumPy's arrays or JAX's.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from jaxcl._core.arrays import Tensor, matmul, namespace

T = TypeVar("T")
KINDS = ("pairs", "tree")
# Probabilities may sum to more than one: by this for each, if it was rounded to two decimals, and
# by no more in all if they were rounded to bfloat16.
ROUNDING = 0.005


def sides(classes: Sequence[T], kind: str) -> Iterator[tuple[tuple[T, ...], tuple[T, ...]]]:
    """For each contrast, the classes on its first side and those on its second."""
    if kind == "pairs":
        yield from (((first,), (second,)) for first, second in itertools.combinations(classes, 2))
    elif len(classes) > 1:
        halves = tuple(classes[: len(classes) // 2]), tuple(classes[len(classes) // 2 :])
        yield halves
        for half in halves:
            yield from sides(half, kind)


def signs(classes: int, kind: str) -> np.ndarray:
    """(classes + 1, contrasts): 1 on the first side, -1 on the second, and otherwise 0.

    The last row, which the number -1 reads, is an abstention's.
    """
    contrasts = list(sides(range(classes), kind))
    result = np.zeros((classes + 1, len(contrasts)), np.float32)
    for index, (first, second) in enumerate(contrasts):
        result[first, index], result[second, index] = 1, -1
    return result


def are_shares(votes: Tensor) -> Tensor:
    """Whether probabilities (..., classes) are >= 0, and sum to at most 1 but for rounding."""
    return (votes >= 0).all(-1) & (votes.sum(-1) <= 1 + ROUNDING * (1 + (votes > 0).sum(-1)))


def outputs(votes: Tensor, signs: Tensor, signed: bool) -> Tensor:
    """(rows, contrasts, experts) in [-1, 1], positive for the first side.

    Votes are class numbers (rows, experts) with -1 for none, or shares (rows, experts, classes).
    A signed ensemble has one more expert, the bias, whose output is always 1.
    """
    result = matmul(votes, signs[:-1]) if votes.ndim == 3 else signs[votes]
    if signed:
        xp = namespace(result)
        result = xp.concatenate([result, xp.ones_like(result[:, :1])], 1)
    return result.swapaxes(1, 2)


def membership(signs: np.ndarray) -> np.ndarray:
    """(2 * contrasts, classes): the classes on each first side, and then on each second one."""
    return np.maximum(np.r_[signs[:-1].T, -signs[:-1].T], 0)


def logits(odds: Tensor, membership: np.ndarray) -> Tensor:
    """(..., classes), from each contrast's log-odds (..., contrasts) for its first side.

    A class gets the product of its side's chances, in all the contrasts that it is in.
    """
    xp = namespace(odds)
    return -matmul(xp.logaddexp(0, xp.concatenate([-odds, odds], -1)), membership)
