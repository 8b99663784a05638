"""All that an online classifier has learned: a stream, and what its numbers stand for."""

from typing import Any, NamedTuple

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.estimators import _online_growth as _growth
from jaxcl.estimators._online_layout import Layout
from jaxcl.estimators._online_stream import Stream
from jaxcl.features.encoding import Encoding
from jaxcl.tables.schema import Schema


class Learned(NamedTuple):
    """It is replaced, and never changed."""

    layout: Layout
    numbers: dict[Id, int]  # of the classes in the stream, which is their order of arrival
    stream: Stream
    settings: Any  # the option, as it was when learning began
    batches: frozenset[Id] = frozenset()

    @property
    def classes(self) -> list[Id]:
        """Sorted."""
        return ids.ordered(self.numbers)

    @property
    def columns(self) -> Schema:
        """Those of the table."""
        return self.layout.columns

    @property
    def encoding(self) -> Encoding:
        """Of its categories and gaps."""
        return self.layout.encoding

    def knowing(self, labels: list[Id], layout: Layout, delay: int) -> "Learned":
        """With room for these labels and features, and with this delay."""
        ids.check_kinds("y", labels, self.numbers)
        numbers = positions({**self.numbers, **dict.fromkeys(labels)})
        check_sizes(len(layout.places), len(numbers))
        widths = len(self.layout.places), len(layout.places)
        stream = _growth.fitted_to(self.stream, *widths, len(numbers), delay)
        return self._replace(layout=layout, numbers=numbers, stream=stream)

    def logits(self, X: np.ndarray) -> np.ndarray:
        """(rows, `classes`)."""
        return self.stream.logits(self.layout.centred(X))[
            :, [self.numbers[x] for x in self.classes]
        ]


def check_sizes(columns: int, classes: int) -> None:
    """Refuse a stream past the limits."""
    check_limit("features", columns, "Reduce them first, as with a random projection.")
    check_limit("online classes", classes, "ContinualClassifier takes more.")
