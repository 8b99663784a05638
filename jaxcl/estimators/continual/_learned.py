"""A classifier's whole state, as one value."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxcl import features
from jaxcl._core import matmul
from jaxcl.estimators import _ids
from jaxcl.estimators._base import Batches, batches_without
from jaxcl.estimators._columns import Columns
from jaxcl.estimators._ids import Id
from jaxcl.estimators._padding import by_chunks
from jaxcl.estimators.continual.storage.budget import Budget
from jaxcl.estimators.continual.storage.store import Store, assign_folds
from jaxcl.estimators.continual.storage.view import View

Encoded = tuple[list[Id], np.ndarray]  # distinct ids, and each row's position among them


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

    @functools.cached_property
    def view(self) -> View:
        """The store as rules read it."""
        return View(self.store, self.classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Learned, (self.columns, self.store, self.projection, self.declared, self.batches)

    def expand(self, X: np.ndarray) -> np.ndarray:
        """Rows with the random features appended."""
        if not self.projection[0]:
            return X
        weights = _relu_weights(X.shape[1], *self.projection)
        projected = by_chunks(lambda X: matmul(X, weights), X.astype(np.float32))
        return np.hstack([X, np.maximum(projected, 0)])

    def with_rows(
        self, X: np.ndarray, y: Encoded, task: Encoded, groups: Encoded | None, budget: Budget
    ) -> "Learned":
        """The state once these rows are learned."""
        (labels, label), (tasks, task_code), store = y, task, self.store
        fold = assign_folds(X, groups, store.folds)
        part = (task_code * len(labels) + label) * store.folds + fold
        rows_of = {
            (int(fold[rows[0]]), tasks[task_code[rows[0]]], labels[label[rows[0]]]): rows
            for _, rows in _ids.rows_by_code(part)
        }
        counts = store.counts() + Counter({key: len(rows) for key, rows in rows_of.items()})
        store = store.in_form(budget.form(store, counts))
        return replace(self, store=store.learn(X, rows_of, self.expand))

    def without(self, tasks: Collection[Id]) -> "Learned":
        """The state that never saw these tasks. Others must remain."""
        if self.store.form == "shared":
            raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
        store, batches = self.store.without(tasks), batches_without(self.batches, tasks)
        return replace(self, store=store, batches=batches)

    def merged(self, other: "Learned", budget: Budget) -> "Learned":
        """The state of both models' rows."""
        theirs = self.aligned(other)
        if repeated := self.batches.keys() & other.batches.keys():
            raise ValueError(
                f"both models have learned batch {_ids.listing(repeated)}, which would count twice"
            )
        _ids.check_kinds("the classes", other.classes, self.classes)
        _ids.check_kinds("the tasks", theirs.limits, self.store.limits)
        form = budget.merged_form(self.store, theirs)
        return replace(
            self,
            store=self.store.in_form(form).merge(theirs.in_form(form)),
            declared=self.declared | other.declared,
            batches={**self.batches, **other.batches},
        )

    def aligned(self, other: "Learned", *, same_folds: bool = True) -> Store:
        """Another model's store, with its columns in our order."""
        differences = {
            "columns": (self.columns.count, other.columns.count),
            "random_features and seed": (self.projection, other.projection),
            "folds": (self.store.folds, other.store.folds if same_folds else self.store.folds),
        }
        for name, (ours, theirs) in differences.items():
            if ours != theirs:
                raise ValueError(f"the models differ in {name}: {ours} and {theirs}")
        order = self.columns.order_in(other.columns.names) if other.columns.names else []
        if order == sorted(order):
            return other.store
        if self.projection[0]:
            raise ValueError(
                "the models' columns are in different orders, so their random features differ"
            )
        return other.store.with_columns(np.array(order))


_relu_weights = functools.lru_cache(1)(features.relu_weights)
