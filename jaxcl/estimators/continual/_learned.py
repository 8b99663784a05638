"""A classifier's whole state, as one value."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxcl import features
from jaxcl._core import matmul
from jaxcl.estimators import _ids
from jaxcl.estimators._base import Batches
from jaxcl.estimators._columns import Columns
from jaxcl.estimators._ids import Id
from jaxcl.estimators._padding import by_chunks
from jaxcl.estimators.continual._store import Store


@dataclass(frozen=True)
class Learned:
    """A model's whole state. Only the cache of what is derived from it ever changes."""

    columns: Columns
    store: Store
    projection: tuple[int, int]  # the number of random features, and their seed
    declared: frozenset[Id] = frozenset()  # classes named before any of their rows
    batches: Batches = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    @functools.cached_property
    def classes(self) -> list[Id]:
        """All labels, sorted."""
        return _ids.ordered(self.declared | {key[2] for key in self.store.parts})

    def __reduce__(self) -> tuple[Any, ...]:
        return Learned, (self.columns, self.store, self.projection, self.declared, self.batches)

    def expand(self, X: np.ndarray) -> np.ndarray:
        """Rows with the random features appended."""
        if not self.projection[0]:
            return X
        weights = _relu_weights(X.shape[1], *self.projection)
        return np.hstack(
            [X, np.maximum(by_chunks(lambda X: matmul(X, weights), X.astype(np.float32)), 0)]
        )


_relu_weights = functools.lru_cache(1)(features.relu_weights)


def aligned(ours: Learned, theirs: Learned, *, same_folds: bool = True) -> Store:
    """Another model's store, with its columns in our order."""
    differences = {
        "columns": (ours.columns.count, theirs.columns.count),
        "random_features and seed": (ours.projection, theirs.projection),
        "folds": (ours.store.folds, theirs.store.folds if same_folds else ours.store.folds),
    }
    for name, (own, other) in differences.items():
        if own != other:
            raise ValueError(f"the models differ in {name}: {own} and {other}")
    order = ours.columns.order_in(theirs.columns.names) if theirs.columns.names else []
    if order == sorted(order):
        return theirs.store
    if ours.projection[0]:
        raise ValueError(
            "the models' columns are in different orders, so their random features differ"
        )
    return theirs.store.with_columns(np.array(order))
