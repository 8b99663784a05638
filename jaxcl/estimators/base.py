"""What all estimators share: scikit-learn's protocol, locking, batch ids, and whole updates."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from jaxcl._core.hosting import without_mesh
from jaxcl._host.ids import Id, as_array, plain
from jaxcl._host.notices import RepeatedBatchWarning, warn
from jaxcl.estimators.learned import BatchLog, FittedAttributes, Learned
from jaxcl.estimators.options import Options, checked_options
from jaxcl.tables.batch import read_batch

Method = TypeVar("Method", bound=Callable[..., Any])

# Locks are kept beside the models, so that a model can be copied and pickled.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # The threads that held them do not exist in a forked child.
    os.register_at_fork(after_in_child=_locks.clear)


def update(method: Method) -> Method:
    """Make a method that changes a model wait for the model's other updates.

    The method must build a new state aside, and end with one call of `_commit`. An error or Ctrl-C
    then leaves the old model or the new one, and predictions need no lock.
    """

    @functools.wraps(method)
    def locked(self: Any, *arguments: Any, **options: Any) -> Any:
        with _locks.get(self) or _locks.setdefault(self, threading.RLock()), without_mesh():
            return method(self, *arguments, **options)

    return cast(Method, locked)


class Estimator(Options, FittedAttributes, BaseEstimator):
    """The base of every estimator. docs/architecture.md shows how to add one."""

    _learned: Learned | None = None
    _files: Mapping[Any, str] = {}  # What `files.updates` remembers.

    @property
    def state_(self) -> Any:
        """The state that has been learned: a container, whose fields are private."""
        return self._require(self._learned).state

    @property
    def batches_(self) -> BatchLog:
        """The ids of the batches that have been learned, each with the tasks or users it taught."""
        return self._require(self._learned).batches

    def snapshot(self) -> tuple[dict[str, Any], Learned | None]:
        """Return the options as they were given, and what was learned, both from one moment."""
        now = vars(self).copy()
        return {name: now[name] for name in self._constraints}, now.get("_learned")

    @classmethod
    def from_snapshot(cls, options: Mapping[str, Any], learned: Learned | None) -> Self:
        """Return the model whose `snapshot` this is."""
        model = cls(**options)
        model._learned = learned
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return self._learned is not None

    def _to_learn(self, *, afresh: bool = False) -> tuple[Self, Any, BatchLog]:
        """Begin an update. Return the checked options, the state or None, and the batches."""
        learned = None if afresh else self._learned
        state, batches = (learned.state, learned.batches) if learned else (None, BatchLog())
        return checked_options(self, state), state, batches

    def _to_predict(self) -> tuple[Self, Learned]:
        """Begin a prediction. Return the checked options and what was learned, from one moment."""
        now = vars(self).copy()
        learned = self._require(now.get("_learned"))
        return checked_options(self, learned.state, now), learned

    def _commit(self, state: Any, batches: BatchLog, fitted: Any = None, **options: Any) -> Self:
        """End an update: store a new state, or None to be unfitted, and any options, at once."""
        learned = None if state is None else Learned(state, batches, fitted)
        self.__dict__.update(options, _learned=learned)
        return self

    def _commit_batch(
        self, state: Any, batches: BatchLog, batch_id: Any, taught: Iterable[Id], fitted: Any = None
    ) -> Self:
        """End a `partial_fit`. If its batch has an id, log it with the tasks or users it taught."""
        batches = batches if batch_id is None else batches.with_batch(batch_id, taught)
        return self._commit(state, batches, fitted)

    def _commit_merge(self, other: Self, state: Any, batches: BatchLog, fitted: Any = None) -> Self:
        """End a `merge`. The model may now replace the files that either model could."""
        return self._commit(state, batches, fitted, _files={**other._files, **self._files})

    def _is_repeat(self, batch_id: Any) -> bool:
        """Tell whether a batch with this id has been learned, and warn if it has."""
        batch_id = plain(batch_id, "batch_id")
        if batch_id is None or self._learned is None or batch_id not in self._learned.batches:
            return False
        warn(RepeatedBatchWarning(f"batch {batch_id!r} was learned before; skipped"))
        return True

    def _learned_by(self, other: Any) -> Learned:
        """Return what another model has learned, so that it can be merged into this one."""
        estimators = (x for x in reversed(type(self).__mro__) if issubclass(x, Estimator))
        kind = next(x for x in estimators if hasattr(x, "_constraints"))  # not a user's subclass
        if not isinstance(other, kind):
            given = type(other).__name__
            raise TypeError(f"only another {kind.__name__} can be merged, not {given}")
        return self._require(cast(Estimator, other)._learned)

    def _require(self, learned: Learned | None) -> Learned:
        if learned is None:
            advice = "Call fit or partial_fit first."
            raise NotFittedError(f"This {type(self).__name__} has learned nothing yet. {advice}")
        return learned


class BaseClassifier(ClassifierMixin, Estimator):
    """The base of the estimators that predict labels."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) == "impute"
        return tags

    def _accuracy(self, predicted: np.ndarray, y: Any, sample_weight: Any) -> float:
        known = self.classes_.tolist()
        batch = read_batch(self, len(predicted), y, weights=sample_weight, known_classes=known)
        if len(predicted) == 0:
            raise ValueError("there are no rows to score")
        if batch.weights is not None and not batch.weights.any():
            raise ValueError("sample_weight is zero for every row, so there is nothing to score")
        right = predicted == as_array(batch.labels)[batch.label_codes]
        return float(np.average(right, weights=batch.weights))
