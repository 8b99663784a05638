"""What a `ContinualClassifier` has learned: its columns, its ids, and a summary of its rows.

The summary knows tasks and classes only as numbers, which are their positions in the sorted lists
here. This file keeps those numbers right, and refuses in the user's words what cannot be done.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import replace
from typing import Self

import numpy as np

from jaxcl._core.checks import format_bytes, require
from jaxcl._core.containers import container
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl._host.notices import warn
from jaxcl.estimators.continual_options import ContinualOptions, budget_of
from jaxcl.features.encoding import Encoding
from jaxcl.rules.registry import FAMILIES
from jaxcl.stats import editing
from jaxcl.stats.batch import RowsByPart
from jaxcl.stats.kernel import FEATURES, KernelStats
from jaxcl.stats.sample import Sample
from jaxcl.stats.statistics import Statistics
from jaxcl.stats.store import BOOKKEEPING, CELL, Store, label_of, pooled, task_of
from jaxcl.stats.summary import Summary
from jaxcl.tables.rows import check_encodings
from jaxcl.tables.schema import Schema


@container
class ContinualState:
    """A classifier's whole state. Each method that changes it returns a new one.

    Attributes:
        columns: The input columns.
        summary: The statistics.
        tasks: The task ids, sorted.
        classes: The labels, sorted.
        declared: The labels that `classes=` named. They stay even if they have no rows.
        grouped: The tasks whose rows came with `groups=`.
        rearranged: The tasks that were merged in from a model with another order of columns.
    """

    columns: Schema
    summary: Summary
    tasks: list[Id]
    classes: list[Id]
    declared: frozenset[Id] = frozenset()
    grouped: frozenset[Id] = frozenset()
    rearranged: frozenset[Id] = frozenset()

    def check(self) -> None:
        """Refuse a file whose ids or columns are not those of its statistics."""
        ids.check_saved("tasks", self.tasks)
        tasks, classes = self._ids_in_use(self.summary.store)
        require(tasks and ids.ordered(tasks) == self.tasks, "its tasks differ")
        require(None not in classes and ids.ordered(classes) == self.classes, "its classes differ")
        require(self.grouped | self.rearranged <= tasks, "a task is unknown")
        require(self.summary.width == self.columns.width, "its features are not its columns")
        self.encoding.check_columns(self.columns.count)
        check_encodings(self.columns, self.encoding)

    @staticmethod
    def blank(columns: Schema, options: ContinualOptions) -> "ContinualState":
        """Return the state of no rows."""
        count, seed, kernel = options.random_features, options.seed, None
        if FAMILIES[options.rule].learns_from == "fourier":
            count, kernel = 0, KernelStats(count, seed, columns.names)
        most = columns.width + ((kernel.count or FEATURES) if kernel else count)
        check_limit("features", most, "Reduce them first, for instance by a random projection.")
        store = Store(columns.width + count, options.folds, "cell", options.rank, {}, {}, {})
        kept = Sample(options.keep_rows, {})
        summary = Summary(columns.width, count, seed, Encoding(), store, kept, kernel)
        return ContinualState(columns, summary, [], [])

    # What predictions read.

    @property
    def encoding(self) -> Encoding:
        """The categories and gaps that were learned."""
        return self.summary.encoding

    @property
    def relu_weights(self) -> np.ndarray | None:
        """The projection behind the random ReLU features, if there are any."""
        return self.summary.relu_weights

    @functools.cached_property
    def usual(self) -> np.ndarray:
        """The mean of each column and indicator. It stands in for a kind of gap never learned."""
        store = self.summary.store
        return pooled(store.ordered).mean[: store.features - self.summary.relu_features]

    @functools.cached_property
    def class_rows(self) -> np.ndarray:
        """The number of rows of each class, over all tasks."""
        store = self.summary.store
        return np.bincount(label_of(store.keys), store.rows, len(self.classes)).astype(int)

    def task_rows(self, task: int) -> np.ndarray:
        """Return the number of rows of each class, in the task that has this number."""
        labels, rows = self._parts_by_task[task]
        return np.bincount(labels, rows, len(self.classes)).astype(int)

    def statistics(self, options: ContinualOptions) -> Statistics:
        """Return the statistics as the search for a rule reads them."""
        classes, grouped = len(self.classes), bool(self.grouped)
        return Statistics(self.summary, classes, grouped, options.keep_rows, budget_of(options))

    @functools.cached_property
    def _parts_by_task(self) -> list[np.ndarray]:
        """The classes and the rows of each task's parts. A table of all cells could be huge."""
        store = self.summary.store
        starts = np.flatnonzero(np.diff(task_of(store.keys))) + 1
        return np.split(np.array([label_of(store.keys), store.rows]), starts, axis=1)

    # Making room for more.

    def keeping(self, keep_rows: int) -> Self:
        """Return the state with at most this many kept rows in each cell."""
        summary = replace(self.summary, kept=self.summary.kept.at_most(keep_rows))
        return replace(self, summary=summary)

    def prepared(self, options: ContinualOptions) -> Self:
        """Return the state with the `keep_rows` and the `feature_map` that the options now give."""
        state, feature_map = self.keeping(options.keep_rows), options.feature_map
        if feature_map is None or (kernel := self.summary.kernel) is None:
            return state
        ours, theirs = self.columns.names, feature_map.names
        if self.columns.width != len(feature_map.centre) or (ours and theirs and ours != theirs):
            raise ValueError(
                "feature_map is for other columns than this model's, or in another order"
            )
        budget = replace(budget_of(options), for_kernel=True)
        kernel = kernel.holding(*kernel.fixed(feature_map, self.encoding, budget))
        return replace(state, summary=replace(state.summary, kernel=kernel))

    def with_ids(self, tasks: Iterable[Id], classes: Iterable[Id]) -> Self:
        """Return the state that has numbers for these tasks and classes too."""
        classes = {*self.classes, *classes}
        self._check_count("classes", len(classes))
        return self._renumbered({*self.tasks, *tasks}, classes)

    def check_cells(self, keys: np.ndarray) -> None:
        """Refuse parts with these keys, if there would then be too many cells."""
        self._check_count("cells", len(np.union1d(self.summary.store.keys & CELL, keys & CELL)))

    def encoding_with(self, needed: Encoding) -> Encoding:
        """Return the encoding for our rows and for others, or refuse if there can be none."""
        encoding = needed
        if self.summary.store.parts:
            check_encodings(self.columns, self.encoding, needed)
            encoding = self.encoding.joined(needed)
        more = len(encoding.indicators) - len(self.encoding.indicators)
        check_limit("features", self.summary.stores[-1].features + more, "Each category is one.")
        return encoding

    # Taking things out. None is the state of no rows.

    def without_tasks(self, tasks: Set[Id]) -> Self | None:
        """Return the state that never saw these tasks."""
        if len(tasks) < len(self.tasks) and any(x.form == "shared" for x in self.summary.stores):
            raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
        return self._renumbered({*self.tasks} - tasks, self.classes)._tidied()

    def without_classes(self, labels: Set[Id]) -> Self | None:
        """Return the state that never saw these classes."""
        numbers = [number for number, label in enumerate(self.classes) if label in labels]
        for store in self.summary.stores:
            if entangled := [self.classes[x] for x in editing.entangled_classes(store, numbers)]:
                raise ValueError(
                    f"in the {store.form!r} form class {ids.listing(entangled)} shares a "
                    "covariance with others, so it cannot be forgotten. If you have its rows, "
                    "unlearn them; or forget its tasks."
                )
        summary = self.summary.edited(lambda x: editing.without_classes(x, numbers), samples=False)
        self._warn_of_ranges(summary.store)
        return replace(self, summary=summary, declared=self.declared - labels)._tidied()

    def without_rows(self, batch: RowsByPart, needed: Encoding, keep_rows: int) -> Self | None:
        """Return the state that never saw these rows, which need the encoding `needed`."""
        for column, category in set(needed.indicators).difference(self.encoding.indicators):
            what, name = repr(category) if category else "a gap", self.columns.describe(column)
            raise ValueError(
                f"some of these rows were never learned: none had {what} in column {name}"
            )
        if tasks := self.rearranged & {self.tasks[task_of(key)] for key in batch.rows_of}:
            raise ValueError(
                f"task {ids.listing(tasks)} was merged in from a model with its columns in another "
                "order, so its rows cannot be found again. Forget the task instead."
            )
        try:
            summary = self.summary.unlearn(batch)
        except editing.NeverLearnedError as error:
            task, label = self.tasks[task_of(*error.args)], self.classes[label_of(*error.args)]
            where = "" if task is None else f" in task {task!r}"
            raise ValueError(
                f"some rows of class {label!r}{where} were never learned, or have been unlearned. "
                "Give them with the task, groups and sample_weight that they were learned with."
            ) from None
        if (feature := editing.lost_feature(self.summary.store, summary.store)) is not None:
            columns = [*range(self.columns.width), *(at for at, _ in self.encoding.indicators)]
            name = self.columns.describe(columns[feature] if feature < len(columns) else feature)
            raise ValueError(
                f"in column {name} these rows outweigh all others so far that rounding has lost "
                "those. Forget the class or the task, and learn its other rows again."
            )
        if summary.kept.most < keep_rows:
            raise ValueError(
                "some of these rows are among those kept, and the rows that would have been kept "
                f"in their place are gone. Set keep_rows to at most {summary.kept.most}, and "
                "unlearn them again."
            )
        self._warn_of_ranges(summary.store)
        return replace(self, summary=summary).keeping(keep_rows)._tidied()

    def renamed(self, names: Mapping[Id, Id]) -> Self:
        """Return the state whose rows came with other labels, `{old: new}`."""
        new = [names.get(label, label) for label in self.classes]
        declared = frozenset(names.get(label, label) for label in self.declared)
        return replace(self, classes=new, declared=declared)._renumbered(self.tasks, {*new})

    # Two models.

    def merged(self, other: "ContinualState", options: ContinualOptions) -> Self:
        """Return the state of both models' rows."""
        _check_same("folds", self.summary.store.folds, other.summary.store.folds)
        theirs = self._aligned(other)
        if (most := theirs.summary.kept.most) < options.keep_rows:
            raise ValueError(f"the other model has keep_rows={most}, so this one may have no more")
        if self.summary.kernel and not theirs.summary.kernel:
            raise ValueError(
                "the other model was not made with rule='kernel', or has its columns in another "
                "order, so it has not learned this one's features"
            )
        ids.check_kinds("the classes", theirs.classes, self.classes)
        ids.check_kinds("the tasks", theirs.tasks, self.tasks)
        ours = self.with_ids(theirs.tasks, theirs.classes)
        theirs = theirs._renumbered(ours.tasks, ours.classes)
        ours.check_cells(theirs.summary.store.keys)
        encoding = ours.encoding_with(theirs.encoding)
        return replace(
            ours,
            summary=ours.summary.merge(theirs.summary, encoding, budget_of(options)),
            declared=ours.declared | theirs.declared,
            grouped=ours.grouped | theirs.grouped,
            rearranged=ours.rearranged | theirs.rearranged,
        )

    def beside(self, other: "ContinualState") -> "ContinualState":
        """Return another model's state with our classes and features, to judge our rules on it."""
        other = self._aligned(other)._renumbered(other.tasks, self.classes)
        check_encodings(self.columns, self.encoding, other.encoding)
        return replace(other, summary=other.summary.encoded_like(self.summary))

    def _aligned(self, other: "ContinualState") -> "ContinualState":
        """Return another model's state with its columns in our order, if they are the same ones."""
        _check_same("columns", self.columns.count, other.columns.count)
        projections = [(x.summary.relu_features, x.summary.seed) for x in (self, other)]
        _check_same("random_features and seed", *projections)
        names = other.columns.names
        order = self.columns.order_in(names) if names else list(range(self.columns.count))
        self.columns.check_same_text(other.columns, order)
        if order == sorted(order):
            return other
        if self.summary.relu_features:
            raise ValueError(
                "the models' columns are in different orders, so their random features differ"
            )
        summary, tasks = other.summary.with_columns(order), frozenset(other.tasks)
        return replace(other, columns=self.columns, summary=summary, rearranged=tasks)

    def _renumbered(self, tasks: Collection[Id], classes: Collection[Id]) -> Self:
        """Return the state that has just these ids. The rows of any others go."""
        tasks, classes = ids.ordered(tasks), ids.ordered(classes)
        if (tasks, classes) == (self.tasks, self.classes):
            return self
        numbers = ids.positions_in(self.tasks, tasks), ids.positions_in(self.classes, classes)
        summary = self.summary.edited(lambda each: each.renumbered(*numbers))
        return replace(self, summary=summary, tasks=tasks, classes=classes)

    def _ids_in_use(self, store: Store) -> tuple[set[Id], set[Id]]:
        taught = {self.classes[label] for label in np.unique(label_of(store.keys))}
        return {self.tasks[task] for task in store.limits}, taught | self.declared

    def _tidied(self) -> Self | None:
        """Leave no trace of the tasks, classes and categories that have no more rows."""
        tasks, classes = self._ids_in_use(self.summary.store)
        if not tasks:
            return None
        state = self._renumbered(tasks, classes)
        state = replace(state, grouped=self.grouped & tasks, rearranged=self.rearranged & tasks)
        return replace(state, summary=state.summary.pruned())

    def _check_count(self, what: str, count: int) -> None:
        least = count * (8 * self.summary.store.features + BOOKKEEPING)
        advice = "Are the labels and the tasks (--label, --task, classes=) the right ones?"
        check_limit(what, count, f"They would need at least {format_bytes(least)}. {advice}")

    def _warn_of_ranges(self, after: Store) -> None:
        before = self.summary.store.parts
        changed = {task_of(key) for key, part in before.items() if after.parts.get(key) is not part}
        if any(task_of(key) in changed and not x.has_spread for key, x in after.parts.items()):
            warn(
                "this model began in an earlier release, which scales columns by their ranges. The "
                "statistics are now without these rows, but the ranges still include them."
            )


def _check_same(name: str, ours: object, theirs: object) -> None:
    require(ours == theirs, f"the models differ in {name}: {ours} and {theirs}")
