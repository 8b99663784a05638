"""An ensemble's contrasts, by the labels of their classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._host.ids import Id
from jaxcl.ensemble import contrasts

Contrast = tuple[tuple[Id, ...], tuple[Id, ...]]  # the classes on each side
CERTAIN = 1e4  # log-odds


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
        self.most_of_a_class = max(map(len, self.sides_of))
        self._membership = contrasts.membership(self.signs).astype(float)

    def logits(
        self,
        outputs: np.ndarray,
        weights: np.ndarray,
        sharpness: float,
        strangers: Mapping[int, list[bool]] = {},
    ) -> np.ndarray:
        """(..., rows, classes), for outputs and weights (..., rows, contrasts, experts).

        Some rows may have `strangers`: a mask of classes that are to play no part.
        """
        odds = sharpness * np.add.reduce(outputs * weights, -1, float)
        if not strangers:
            return contrasts.logits(odds, self._membership)
        rows, masks = list(strangers), np.array(list(strangers.values()))
        lost = masks @ self.signs[:-1]  # A stranger loses every contrast for certain.
        odds[..., rows, :] = np.where(lost == 0, odds[..., rows, :], -CERTAIN * lost)
        logits = contrasts.logits(odds, self._membership)
        logits[..., rows, :] = np.where(masks, -np.inf, logits[..., rows, :])
        return logits
