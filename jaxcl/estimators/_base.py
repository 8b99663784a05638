"""What the estimators share: scikit-learn's protocol, and updates that are single steps."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from jaxcl._core.meshes import without_mesh
from jaxcl._host.ids import as_array, check_kinds, encode_labels
from jaxcl.estimators._fitted import Fitted
from jaxcl.tables.batch import read_weights

Method = TypeVar("Method", bound=Callable[..., Any])

# Locks are kept beside the models, which can thus be copied and pickled.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # The threads that held them are not in the child.
    os.register_at_fork(after_in_child=_locks.clear)


def update(method: Method) -> Method:
    """Make a method take turns with the model's other updates.

    It must build a new state, and end by storing that in one statement. Then an error or Ctrl-C
    leaves the old model or the new one, and readers need no lock.
    """

    @functools.wraps(method)
    def in_turn(self: Any, *arguments: Any, **options: Any) -> Any:
        with _locks.setdefault(self, threading.RLock()), without_mesh():
            return method(self, *arguments, **options)

    return cast(Method, in_turn)


class Estimator(Fitted, ClassifierMixin, BaseEstimator):
    """Everything learned lives in `_learned`, which is replaced and never changed."""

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

    def _snapshot(self) -> Self:
        """The options and the state as they were at one moment."""
        now = object.__new__(type(self))
        now.__dict__ = vars(self).copy()
        return now

    def _accuracy(self, predicted: np.ndarray, y: Any, sample_weight: Any) -> float:
        labels, codes = encode_labels(y, len(predicted), self)
        check_kinds("y", labels, self._fitted().classes)
        weights = read_weights(sample_weight, len(codes))
        if len(codes) == 0:
            raise ValueError("there are no rows to score")
        if weights is not None and not weights.any():
            raise ValueError("sample_weight is zero for every row, so there is nothing to score")
        return float(np.average(predicted == as_array(labels)[codes], weights=weights))


class TableClassifier(Estimator):
    """One whose table may hold categories, gaps and text."""

    missing: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "impute"
        return tags
