"""All that an online classifier has learned: a stream, and what its numbers stand for."""

from typing import Any, NamedTuple

import numpy as np

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators._columns import Columns
from jaxcl.estimators._limits import check_limit
from jaxcl.estimators._padding import padded
from jaxcl.estimators.online import _growth
from jaxcl.estimators.online._stream import Stream

# The stream is float32, so a column is counted from its median over this many first rows. Then
# neither a far origin nor one wild value costs it its digits.
OPENING_ROWS = 3


class Learned(NamedTuple):
    """It is replaced, and never changed."""

    columns: Columns
    numbers: dict[Id, int]  # of the classes in the stream, which is their order of arrival
    stream: Stream
    origin: np.ndarray  # (columns,)
    opening: np.ndarray | None  # the rows so far, until there are enough to fix the origin
    settings: Any  # the option, as it was when learning began
    batches: frozenset[Id] = frozenset()

    @property
    def classes(self) -> list[Id]:
        """Sorted."""
        return ids.ordered(self.numbers)

    def knowing(self, labels: list[Id], columns: Columns, delay: int) -> "Learned":
        """With room for these labels and columns, and with this delay."""
        ids.check_kinds("y", labels, self.numbers)
        numbers = ids.positions({**self.numbers, **dict.fromkeys(labels)})
        check_sizes(columns.count, len(numbers))
        return self._replace(
            columns=columns,
            numbers=numbers,
            stream=_growth.fitted_to(self.stream, columns.count, len(numbers), delay),
            origin=padded(self.origin, columns.count),
            opening=None if self.opening is None else padded(self.opening.T, columns.count).T,
        )

    def centring(self, X: np.ndarray) -> tuple["Learned", np.ndarray]:
        """The next rows, counted from the origin. Those from before it is fixed count as on it."""
        if self.opening is None:
            return self, X - self.origin
        first = np.vstack([self.opening, X[: OPENING_ROWS - len(self.opening)]])
        origin = np.median(first, 0) if len(first) else self.origin
        centred = X - origin
        centred[: OPENING_ROWS - 1 - len(self.opening)] = 0
        opening = first if len(first) < OPENING_ROWS else None
        return self._replace(origin=origin, opening=opening), centred

    def logits(self, X: np.ndarray) -> np.ndarray:
        """(rows, `classes`)."""
        return self.stream.logits(X - self.origin)[:, [self.numbers[x] for x in self.classes]]


def check_sizes(columns: int, classes: int) -> None:
    """Refuse a stream past the limits."""
    check_limit("features", columns, "Reduce them first, as with a random projection.")
    check_limit("online classes", classes, "ContinualClassifier takes more.")
