"""The rows of one call, checked and encoded."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import rows_by_code
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators._weights import read_sample_weight
from jaxcl.estimators.continual_state import Learned
from jaxcl.features.encoding import Encoding
from jaxcl.stats.batch import Batch
from jaxcl.stats.hashing import GAP, assign_folds
from jaxcl.tables.rows import read_rows
from jaxcl.tables.schema import Schema

Encoded = tuple[list[Id], np.ndarray]  # distinct ids, and each row's position among them


@dataclass(frozen=True)
class Given:
    """Rows with no weight are passed over."""

    X: np.ndarray
    columns: Schema
    y: Encoded
    task: Encoded
    groups: Encoded | None
    weights: np.ndarray | None
    encoding: Encoding  # just what these rows need

    @staticmethod
    def read(
        model: object,
        learned: Learned | None,
        columns: Schema | None,
        X: Any,
        y: Any,
        task: Any,
        groups: Any,
        sample_weight: Any,
    ) -> "Given":
        """Arguments as `partial_fit` takes them."""
        known = learned.encoding if learned else None
        rows = read_rows(X, columns, known, model, type(model).__name__)
        X = rows.X
        y, task = ids.encode_labels(y, len(X), model), ids.encode_owners(task, "task", len(X))
        weights = read_sample_weight(sample_weight, _numbers(X, rows.categories, rows.has_gaps))
        if learned is not None:
            ids.check_kinds("y", y[0], learned.classes)
            ids.check_kinds("task", task[0], learned.store.limits)
        groups = None if groups is None else ids.encode(groups, "groups", len(X))
        encoding = rows.encoding(known, slice(None) if weights is None else weights > 0)
        return Given(X, rows.schema, y, task, groups, weights, encoding)

    @property
    def numbers(self) -> np.ndarray:
        """The rows with zeros for categories, and in each gap a value that its column has."""
        return _numbers(self.X, self.encoding.categories, self._has_gaps)

    @property
    def _has_gaps(self) -> bool:
        return bool(self.encoding.flags) or len(self.used) < len(self.X)

    @functools.cached_property
    def used(self) -> np.ndarray:
        """The rows that have any weight."""
        return np.arange(len(self.X)) if self.weights is None else np.flatnonzero(self.weights)

    @property
    def cells(self) -> int:
        """How many they fall in."""
        return len(np.unique(self._cell[self.used]))

    def taught(self, role: Encoded) -> tuple[Id, ...]:
        """The labels or the tasks that they have."""
        return tuple(map(role[0].__getitem__, np.unique(role[1][self.used]).tolist()))

    def batch(self, folds: int) -> Batch:
        """The rows, listed by part."""
        (labels, label), (tasks, task), used = self.y, self.task, self.used
        if len(used) == 0:
            return Batch(self.X, {})
        fold = assign_folds(
            np.nan_to_num(self.X, nan=GAP) if self._has_gaps else self.X, self.groups, folds
        )
        by_part = (used[rows] for _, rows in rows_by_code((self._cell * folds + fold)[used]))
        rows_of = {
            (int(fold[rows[0]]), tasks[task[rows[0]]], labels[label[rows[0]]]): rows
            for rows in by_part
        }
        return Batch(self.X, rows_of, self.weights)

    @property
    def _cell(self) -> np.ndarray:
        return self.task[1] * len(self.y[0]) + self.y[1]


def _numbers(X: np.ndarray, categorical: Collection[int], has_gaps: bool) -> np.ndarray:
    if not categorical and not has_gaps:
        return X
    X = pd.DataFrame(X).ffill().bfill().fillna(0).to_numpy(copy=True)
    X[:, list(categorical)] = 0
    return X
