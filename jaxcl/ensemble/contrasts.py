"""Reduce many classes to two-sided contrasts, and turn the contrasts' scores back into logits.

A *contrast* puts some classes on its first side and some on its second. There is one for every
pair of classes, or one for every node of a binary tree. The functions take NumPy or JAX arrays.
"""

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from jaxcl._core.arrays import Tensor, matmul, namespace
from jaxcl._core.codes import positions

T = TypeVar("T")
KINDS = ("pairs", "tree")
# Rounded probabilities may sum to more than one. Rounding to two decimals adds at most this much
# to each, and rounding to bfloat16 adds at most this much to their sum.
ROUNDING = 0.005
CERTAIN = 1e4  # log-odds
TIE = 2e-6  # Logits this close differ only by rounding, in float32 weights or an exported file.


def sides(classes: Sequence[T], kind: str) -> Iterator[tuple[tuple[T, ...], tuple[T, ...]]]:
    """Yield, for each contrast, the classes on its first side and those on its second."""
    if kind == "pairs":
        yield from (((first,), (second,)) for first, second in itertools.combinations(classes, 2))
    elif len(classes) > 1:
        halves = tuple(classes[: len(classes) // 2]), tuple(classes[len(classes) // 2 :])
        yield halves
        for half in halves:
            yield from sides(half, kind)


def signs(classes: int, kind: str) -> np.ndarray:
    """Return each class's side in each contrast: 1 for the first, -1 for the second, or else 0.

    The shape is (classes + 1, contrasts). The last row is all zeros, so that an abstention, whose
    class number is -1, is on neither side.
    """
    contrasts = list(sides(range(classes), kind))
    result = np.zeros((classes + 1, len(contrasts)), np.float32)
    for index, (first, second) in enumerate(contrasts):
        result[first, index], result[second, index] = 1, -1
    return result


def are_shares(votes: Tensor) -> Tensor:
    """Return whether probabilities (..., classes) are >= 0 and sum to at most 1, to rounding."""
    return (votes >= 0).all(-1) & (votes.sum(-1) <= 1 + ROUNDING * (1 + (votes > 0).sum(-1)))


def capped(votes: Tensor) -> Tensor:
    """Scale down those probabilities (..., classes) that rounding has made sum to more than 1."""
    return votes / namespace(votes).maximum(votes.sum(-1, keepdims=True), 1)


def outputs(votes: Tensor, signs: Tensor, signed: bool) -> Tensor:
    """Turn the experts' votes into their outputs for each contrast.

    Args:
        votes: (rows, experts) class numbers, with -1 to abstain; or (rows, experts, classes)
            probabilities.
        signs: The table that the function `signs` returns.
        signed: Whether to add one more expert, the bias, whose output is always 1.

    Returns:
        (rows, contrasts, experts) outputs in [-1, 1], positive in favour of the first side.
    """
    result = matmul(votes, signs[:-1]) if votes.ndim == 3 else signs[votes]
    if signed:
        xp = namespace(result)
        result = xp.concatenate([result, xp.ones_like(result[:, :1])], 1)
    return result.swapaxes(1, 2)


def membership(signs: np.ndarray) -> np.ndarray:
    """Mark the classes on each first side, and then on each second: (2 * contrasts, classes)."""
    return np.maximum(np.r_[signs[:-1].T, -signs[:-1].T], 0)


def logits(odds: Tensor, membership: np.ndarray) -> Tensor:
    """Turn each contrast's log-odds for its first side (..., contrasts) into logits (..., classes).

    A class's logit is the sum of its side's log-probabilities, over the contrasts that it is in.
    """
    xp = namespace(odds)
    return -matmul(xp.logaddexp(0, xp.concatenate([-odds, odds], -1)), membership)


class ContrastTable:
    """The contrasts of some classes, worked out once for code that scores a few rows at a time.

    Attributes:
        classes: The classes, in order.
        position: Each class's position among them.
        all: For each contrast, the classes on its first side and those on its second.
        signs: What the function `signs` returns.
        most_of_a_class: The most contrasts that any class is in.
    """

    def __init__(self, classes: Sequence[Any], kind: str) -> None:
        self.classes, self.position = list(classes), positions(classes)
        self.all, self.signs = list(sides(classes, kind)), signs(len(classes), kind)
        self.most_of_a_class = int(np.count_nonzero(self.signs, axis=1).max())
        self._membership = membership(self.signs).astype(float)

    def unknown(self, known: Sequence[Set[Any]]) -> np.ndarray | None:
        """Mark the classes that each of these sets lacks, or return None if none lacks any."""
        if min(map(len, known)) == len(self.classes):
            return None
        return np.array([[label not in own for label in self.classes] for own in known])

    def lessons(self, y: np.ndarray, unknown: np.ndarray | None) -> np.ndarray:
        """Return each row's true side in each contrast, or 0 where the row teaches nothing.

        A row teaches the contrasts of its class, unless they hold another class that is unknown.

        Args:
            y: (rows,) class positions.
            unknown: (rows, classes) whether each row's user has yet to meet each class.
        """
        if unknown is None:
            return self.signs[y]
        others = unknown & (np.arange(len(self.classes)) != y[:, None])
        return self.signs[y] * (others @ np.abs(self.signs[:-1]) == 0)

    def logits(self, odds: np.ndarray, unknown: np.ndarray | None = None) -> np.ndarray:
        """Do as the function `logits` in NumPy, leaving out each row's `unknown` classes.

        Classes that tie for the best get the very same logit, so that the first of them wins.
        """
        if unknown is None:
            found = -np.logaddexp(0, np.concatenate([-odds, odds], -1)) @ self._membership
            best = found.max(-1, keepdims=True)
            return np.where(found >= best - TIE, best, found)
        lost = unknown @ self.signs[:-1]  # An unknown class loses all its contrasts for certain.
        return np.where(unknown, -np.inf, self.logits(np.where(lost, -CERTAIN * lost, odds)))
