"""Many classes as two-sided contrasts: every pair, or the nodes of a binary tree."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.special

from jaxcl._host.ids import Id
from jaxcl.ist.resting import SHARPNESS

Contrast = tuple[tuple[Id, ...], tuple[Id, ...]]  # the classes on each side


def _nodes(classes: tuple[Id, ...]) -> Iterator[Contrast]:
    if len(classes) > 1:
        halves = classes[: len(classes) // 2], classes[len(classes) // 2 :]
        yield halves
        for half in halves:
            yield from _nodes(half)


class Contrasts:
    """The contrasts of some sorted classes."""

    def __init__(self, classes: Sequence[Id], tree: bool) -> None:
        self.classes = list(classes)
        self.position = {label: index for index, label in enumerate(classes)}
        pairs = (((first,), (second,)) for first, second in itertools.combinations(classes, 2))
        self.all: list[Contrast] = list(_nodes(tuple(classes)) if tree else pairs)
        self.signs = np.zeros((len(classes), len(self.all)), np.float32)
        for index, contrast in enumerate(self.all):
            for sign, side in zip((1, -1), contrast, strict=True):
                self.signs[[self.position[label] for label in side], index] = sign

    def outputs(self, shares: np.ndarray) -> np.ndarray:
        """(rows, experts, contrasts) in [-1, 1], positive for the first side."""
        return shares @ self.signs

    def probabilities(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(rows, classes), for weights (rows or 1, contrasts, experts).

        Each class gets the product of its side's chances, in all the contrasts that it is in.
        """
        odds = SHARPNESS * (outputs.swapaxes(1, 2) * weights).sum(2, dtype=float)
        logs = (
            scipy.special.log_expit(odds) @ (self.signs > 0).T
            + scipy.special.log_expit(-odds) @ (self.signs < 0).T
        )
        return scipy.special.softmax(logs, axis=1)
