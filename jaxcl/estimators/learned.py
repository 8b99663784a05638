"""What an estimator holds once it has learned: a state, and the ids of the batches that made it.

This file does not import scikit-learn, which would double the time that `jaxcl predict` takes.
"""

import dataclasses
from collections.abc import Iterable, Set
from typing import Any, Self

import numpy as np

from jaxcl._host.ids import Id, as_array, plain
from jaxcl.estimators.by_id import ById


class BatchLog(ById[tuple[Id, ...]]):
    """For each batch id that was learned, the tasks or users that the batch taught."""

    def with_batch(self, batch_id: Any, taught: Iterable[Id]) -> Self:
        """Return a log that has this batch too, if the batch taught anything."""
        taught = tuple(taught)
        return self.updated({plain(batch_id, "batch_id"): taught}) if taught else self

    def forgetting(self, gone: Set[Id]) -> Self:
        """Return a log without these tasks or users. A batch stays while any that it taught do."""
        touched = {
            batch: tuple(each for each in taught if each not in gone)
            for batch, taught in self.items()
            if not gone.isdisjoint(taught)
        }
        return self.updated(touched).without(batch for batch in touched if not touched[batch])

    def merged(self, other: "BatchLog") -> Self:
        """Return the log of both models' batches."""
        both = {batch: (*self.get(batch, ()), *taught) for batch, taught in other.items()}
        return self.updated({batch: tuple(dict.fromkeys(each)) for batch, each in both.items()})


@dataclasses.dataclass(eq=False)
class Learned:
    """All that an estimator has learned. An update replaces the whole of it.

    Attributes:
        state: A container that never changes. It has `columns`, and a classifier's has `classes`.
        batches: The batches that came with an id.
        fitted: None, or what predictions have worked out from the state, so that later ones need
            not. A prediction may replace it, but never edits it. It is saved with the state. Its
            method `lasting()` returns the part that could not be worked out again, or None.
    """

    state: Any
    batches: BatchLog
    fitted: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Learned, (self.state, self.batches, self.fitted and self.fitted.lasting())


class FittedAttributes:
    """scikit-learn's fitted attributes, for anything that has a `state_`."""

    @property
    def classes_(self: Any) -> np.ndarray:
        """The labels, sorted. They name the columns of `predict_proba`."""
        return as_array(self.state_.classes)

    @property
    def n_features_in_(self: Any) -> int:
        """The number of input columns."""
        return self.state_.columns.count

    @property
    def feature_names_in_(self: Any) -> np.ndarray:
        """The names of the input columns, if they had any."""
        names = self.state_.columns.names
        if names is None:
            raise AttributeError("the columns had no names")
        return np.array(names, object)
