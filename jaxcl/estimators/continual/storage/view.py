"""A store as arrays: numbered in sorted order, with columns centred and scaled by their range."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxcl.estimators._ids import Id, ordered, rows_by_code
from jaxcl.estimators._padding import bucket, padded
from jaxcl.estimators.continual.storage.scatter import Scatter, gram, total
from jaxcl.estimators.continual.storage.store import FORMS, Store, widths
from jaxcl.rules.gaussians import Components

ROWS_PER_PRODUCT = 8192


def component_slots(count: int) -> int:
    """A mixture's padded size. Its cost is in proportion, so the steps are small."""
    step = max(16, bucket(count) // 4)
    return -(-count // step) * step


class View:
    """One entry for each part, in an order that does not depend on how the rows arrived."""

    def __init__(self, store: Store, classes: Sequence[Id]) -> None:
        self.store, self.classes, self.tasks = store, list(classes), ordered(store.limits)
        self.task_number = {task: number for number, task in enumerate(self.tasks)}
        class_number = {label: number for number, label in enumerate(classes)}
        numbered = {
            (self.task_number[key[1]], class_number[key[2]], key[0]): key for key in store.parts
        }
        self.keys = [numbered[numbers] for numbers in sorted(numbered)]
        self.task, self.label, self.fold = np.array(sorted(numbered)).T
        self.cell = self.task * len(classes) + self.label
        self.counts = np.array([store.parts[key].rows for key in self.keys])

        limits = list(store.limits.values())
        least = functools.reduce(np.minimum, (each[0] for each in limits))
        greatest = functools.reduce(np.maximum, (each[1] for each in limits))
        self.scale = widths(np.stack([least, greatest]))
        parts = [store.parts[key] for key in self.keys]
        self.centre = sum(part.rows * part.mean for part in parts) / self.counts.sum()
        # A column that never varied says nothing, whatever it holds later.
        self.gain = np.where(greatest > least, 1 / self.scale, 0).astype(np.float32)
        self.means = np.empty((len(self.keys), store.features), np.float32)
        for row, part in zip(self.means, parts, strict=True):
            row[:] = self.standardise(part.mean)

    @property
    def slots(self) -> int:
        """The number of classes, padded."""
        return component_slots(len(self.classes))

    def standardise(self, X: np.ndarray) -> np.ndarray:
        """Rows in this view's units."""
        # In two parts, so that float32 rows need no float64 copy and lose nothing to an offset.
        rough = self.centre.astype(X.dtype)
        result = (X - rough).astype(np.float32, copy=False)
        result -= (self.centre - rough).astype(np.float32)
        result *= self.gain
        return result

    def scatter(self, part: int) -> Scatter:
        """The scatter, in the columns' own units, that a part's rows went into."""
        return self.store.scatters[self.store.group(self.keys[part])]

    def middling_task(self) -> int:
        """The task of the median row, when rows are sorted by the size of their task."""
        sizes = np.bincount(self.task, self.counts)
        order = sizes.argsort(kind="stable")
        return int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])

    def task_counts(self, task: int) -> np.ndarray:
        """One task's rows of each class."""
        own = self.task == task
        return np.bincount(self.label[own], self.counts[own], len(self.classes))


@dataclass(frozen=True)
class Pooling:
    """Parts put together by class or by cell."""

    codes: np.ndarray  # the classes or cells that have rows
    counts: np.ndarray
    means: np.ndarray
    member: np.ndarray  # for each part, its position in those


class Training:
    """The statistics of some folds, or of all."""

    def __init__(self, view: View, used: np.ndarray | None = None) -> None:
        self.view = view
        self.parts = np.arange(len(view.keys)) if used is None else np.flatnonzero(used)
        self.counts = view.counts[self.parts]
        self.rows = int(self.counts.sum())

    def only(self, used: np.ndarray) -> "Training":
        """Those of these parts that are marked among all the view's."""
        return Training(self.view, used & np.isin(np.arange(len(used)), self.parts))

    def _pool(self, codes: np.ndarray) -> Pooling:
        codes, member = np.unique(codes[self.parts], return_inverse=True)
        counts = np.bincount(member, self.counts)
        shares = (self.counts / counts[member]).astype(np.float32)
        average = scipy.sparse.csr_array(
            (shares, (member, self.parts)), (len(codes), len(self.view.keys))
        )
        return Pooling(codes, counts.astype(np.float32), average @ self.view.means, member)

    @functools.cached_property
    def by_class(self) -> Pooling:
        """Each class, over all tasks."""
        return self._pool(self.view.label)

    @functools.cached_property
    def by_cell(self) -> Pooling:
        """Each class of each task."""
        return self._pool(self.view.cell)

    def class_table(self, values: np.ndarray) -> np.ndarray:
        """Spread what `by_class` holds over all class slots."""
        table = np.zeros((self.view.slots, *values.shape[1:]), np.float32)
        table[self.by_class.codes] = values
        return table

    def offsets(self, pooling: Pooling, members: np.ndarray) -> np.ndarray:
        """The factor of the scatter of some parts' means about their pooled means."""
        offsets = self.view.means[self.parts[members]] - pooling.means[pooling.member[members]]
        return np.sqrt(self.counts[members, None]).astype(np.float32) * offsets

    @functools.cached_property
    def _within_parts(self) -> np.ndarray:
        store = self.view.store
        groups = dict.fromkeys(store.group(self.view.keys[part]) for part in self.parts)
        matrix = total([store.scatters[group] for group in groups]).matrix()
        return matrix * self.view.gain[:, None] * self.view.gain

    def within(self, pooling: Pooling) -> np.ndarray:
        """The scatter of all rows about their class's or their cell's mean."""
        chunks = np.array_split(np.arange(len(self.parts)), -(-len(self.parts) // ROWS_PER_PRODUCT))
        return sum((gram(self.offsets(pooling, chunk)) for chunk in chunks), self._within_parts)

    def covariance(self, pooling: Pooling) -> np.ndarray:
        """The pooled covariance within classes or cells."""
        return self.within(pooling) / np.float32(max(self.rows - len(pooling.codes), 1))

    def variances(self) -> np.ndarray:
        """Each column's variance over all rows."""
        between = self.counts @ self.view.means[self.parts] ** 2
        return (self._within_parts.diagonal() + between).astype(np.float32) / self.rows

    def own_scatter(self, pooling: Pooling, members: np.ndarray) -> Scatter:
        """The scatter of one class or cell, in the columns' own units, where the form keeps it."""
        assert FORMS[self.view.store.form] == 2
        between = Scatter(self.offsets(pooling, members) * self.view.scale)
        return total([between, *map(self.view.scatter, self.parts[members])])

    def components(self, pooling: Pooling, rank: int) -> Components:
        """Each class or cell as a Gaussian with its leading directions, padded."""
        view, slots = self.view, component_slots(len(pooling.codes))
        factors = np.zeros((slots, rank, view.store.features), np.float32)
        for index, members in rows_by_code(pooling.member):
            factor = self.own_scatter(pooling, members).truncated(rank, view.scale).factor
            freedom = max(pooling.counts[index] - 1, 1)
            factors[index, : len(factor)] = factor * view.gain / np.sqrt(freedom)
        classes = (pooling.codes % len(view.classes)).astype(np.int32)
        leading = (padded(each, slots) for each in (pooling.counts, classes, pooling.means))
        return Components(*map(jnp.asarray, (*leading, factors)))
