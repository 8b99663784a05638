"""What both estimators share: scikit-learn's fitted attributes, and remembered batches."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from jaxcl.estimators._ids import Id, as_array, check_kinds, encode_labels, plain

Batches = Mapping[Id, frozenset[Id]]  # for each batch id, the tasks or users that it taught


class RepeatedBatchWarning(UserWarning):
    """A batch was skipped, because one with its `batch_id` has been learned."""


def is_repeat(batch_id: Any, batches: Batches) -> bool:
    """Whether this batch has been learned, with a notice if so."""
    repeated = batch_id is not None and plain(batch_id, "batch_id") in batches
    if repeated:
        warnings.warn(
            f"batch {batch_id!r} was learned before; skipped", RepeatedBatchWarning, stacklevel=3
        )
    return repeated


def batches_without(batches: Batches, gone: Collection[Id]) -> dict[Id, frozenset[Id]]:
    """A batch stays known while anything that it taught does."""
    return {batch: rest for batch, ids in batches.items() if (rest := ids.difference(gone))}


class Estimator(ClassifierMixin, BaseEstimator):
    """Everything learned lives in `_learned`, which has `columns` and sorted `classes`."""

    _learned: Any = None

    def __sklearn_is_fitted__(self) -> bool:
        return self._learned is not None

    def _fitted(self) -> Any:
        learned = self._learned
        if learned is None:
            raise NotFittedError(
                f"This {type(self).__name__} has learned nothing yet. "
                "Call fit or partial_fit first."
            )
        return learned

    def _accuracy(self, predicted: np.ndarray, y: Any, sample_weight: Any) -> float:
        labels, codes = encode_labels(y, len(predicted), self)
        check_kinds("y", labels, self._fitted().classes)
        if len(codes) == 0:
            raise ValueError("there are no rows to score")
        return float(np.average(predicted == as_array(labels)[codes], weights=sample_weight))

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted: the columns of `predict_proba`."""
        return as_array(self._fitted().classes)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return self._fitted().columns.count

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The input columns' names, if they had any."""
        names = self._fitted().columns.names
        if names is None:
            raise AttributeError("the columns had no names")
        return np.array(names, object)
