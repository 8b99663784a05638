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

    def probabilities(
        self, outputs: np.ndarray, weights: np.ndarray, sharpness: float
    ) -> np.ndarray:
        """(..., classes), for outputs and weights that broadcast to (..., contrasts, experts)."""
        logits = contrasts.logits(sharpness * (outputs * weights).sum(-1, dtype=float), self.signs)
        chances = np.exp(logits - logits.max(-1, keepdims=True))
        return chances / chances.sum(-1, keepdims=True)
