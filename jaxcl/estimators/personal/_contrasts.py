"""An ensemble's contrasts, by the labels of their classes."""

from collections.abc import Sequence

import numpy as np

from jaxcl._host.ids import Id, positions
from jaxcl.ensemble import contrasts

Contrast = tuple[tuple[Id, ...], tuple[Id, ...]]  # the classes on each side


class Contrasts:
    """The contrasts of some sorted classes."""

    def __init__(self, classes: Sequence[Id], tree: bool) -> None:
        kind = "tree" if tree else "pairs"
        self.classes = list(classes)
        self.position = positions(classes)
        self.all: list[Contrast] = list(contrasts.sides(self.classes, kind))
        self.signs = contrasts.signs(len(classes), kind)
        # For each class, the contrasts that it is in, and its side of each.
        self.sides_of = [[(int(at), row[at]) for at in row.nonzero()[0]] for row in self.signs]
        self._membership = contrasts.membership(self.signs).astype(float)

    def logits(self, outputs: np.ndarray, weights: np.ndarray, sharpness: float) -> np.ndarray:
        """(..., classes), for outputs and weights that broadcast to (..., contrasts, experts)."""
        odds = sharpness * np.add.reduce(outputs * weights, -1, float)
        return contrasts.logits(odds, self._membership)
