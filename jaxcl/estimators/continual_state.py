"""What a `ContinualClassifier` has learned: a summary of its rows, with its columns and its ids.

A `Summary` knows tasks and classes only as numbers, which are their positions in the sorted lists
here. This file keeps those numbers right, and refuses in the user's words what cannot be done.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import field, replace
from typing import Any, Self

import numpy as np

from jaxcl._core.checks import format_bytes, require
from jaxcl._core.containers import container
from jaxcl._core.hosting import one_blas_thread
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import LIMITS, check_limit
from jaxcl._host.notices import warn
from jaxcl.estimators.continual_options import ContinualOptions, budget_of
from jaxcl.features.encoding import Encoding
from jaxcl.features.fill_codes import Code, with_gaps_for
from jaxcl.rules.registry import FAMILIES
from jaxcl.stats import editing
from jaxcl.stats.batch import RowsByPart, hash_groups, hash_rows, list_by_part, prints_of
from jaxcl.stats.kernel import FEATURES, KernelStats
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import BOOKKEEPING, CELL, Store, key_of, label_of, task_of
from jaxcl.stats.summary import Statistics, Summary
from jaxcl.tables.batch import Batch
from jaxcl.tables.rows import Rows, check_encodings
from jaxcl.tables.schema import Schema

Spellings = Mapping[tuple[Id, Id, str], int]  # counts of cells, by task, class and spelling
Codes = Collection[Code]


@container
class ContinualState(Summary):
    """A classifier's whole state. Each method that changes it returns a new one.

    Attributes:
        columns: The input columns.
        tasks: The task ids, sorted.
        classes: The labels, sorted.
        declared: The labels that `classes=` named. They stay even if they have no rows.
        grouped: The tasks whose rows came with `groups=`.
        rearranged: The tasks that were merged in from a model with another order of columns.
        spellings: The unusual spellings of categories, which an exported file must be told. They
            are counted by task and class, so that they leave with their rows.
    """

    columns: Schema
    tasks: list[Id]
    classes: list[Id]
    declared: frozenset[Id] = frozenset()
    grouped: frozenset[Id] = frozenset()
    rearranged: frozenset[Id] = frozenset()
    spellings: Spellings = field(default_factory=dict)

    def check(self) -> None:
        """Refuse a file whose ids or columns are not those of its statistics."""
        super().check()
        ids.check_saved("tasks", self.tasks)
        tasks, classes = self._ids_in_use()
        require(tasks and ids.ordered(tasks) == self.tasks, "its tasks differ")
        require(None not in classes and ids.ordered(classes) == self.classes, "its classes differ")
        require(self.grouped | self.rearranged <= tasks, "a task is unknown")
        require(self.width == self.columns.width, "its features are not its columns")
        self.encoding.check_columns(self.columns.count)
        check_encodings(self.columns, self.encoding)

    @staticmethod
    def blank(columns: Schema, options: ContinualOptions) -> "ContinualState":
        """Return the state of no rows."""
        width, count, seed, kernel = columns.width, options.random_features, options.seed, None
        if FAMILIES[options.rule].learns_from == "fourier":
            count, kernel = 0, KernelStats(count, seed, columns.names)
        most = width + ((kernel.count or FEATURES) if kernel else count)
        check_limit("features", most, "Reduce them first, for instance by a random projection.")
        store = Store(width + count, options.folds, "cell", options.rank, {}, {}, {})
        kept = Sample(options.keep_rows, {})
        return ContinualState(width, count, seed, Encoding(), store, kept, kernel, columns, [], [])

    # What predictions read.

    @functools.cached_property
    def usual(self) -> np.ndarray:
        """The mean of each column and indicator. It stands in for a kind of gap never learned."""
        return self._gaps.mean_and_span(self.store)[0][: self.store.features - self.relu_features]

    @functools.cached_property
    def class_rows(self) -> np.ndarray:
        """The number of rows of each class, over all tasks."""
        return self._rows_by_class(slice(None))

    def task_rows(self, task: int) -> np.ndarray:
        """Return the number of rows of each class, in the task that has this number."""
        start, end = self.store.keys.searchsorted([key_of(task, 0, 0), key_of(task + 1, 0, 0)])
        return self._rows_by_class(slice(start, end))

    def statistics(self, options: ContinualOptions) -> Statistics:
        """Return the statistics as the search for a rule reads them."""
        classes, grouped = len(self.classes), bool(self.grouped)
        return Statistics(self, classes, grouped, options.keep_rows, budget_of(options))

    def _rows_by_class(self, parts: slice) -> np.ndarray:
        label, rows = label_of(self.store.keys[parts]), self.store.rows[parts]
        return np.bincount(label, rows, len(self.classes)).astype(int)

    # Learning.

    @one_blas_thread
    def with_rows(
        self, rows: Rows, given: Batch, groups: Any, options: ContinualOptions, codes: Codes
    ) -> tuple[Self, list[Id]]:
        """Return the state that has learned these rows too, and the tasks that they taught.

        `codes` are the fill codes in the rows that are to be kept apart from the numbers.
        """
        needed = rows.encoding(self.encoding, given.used)
        needed = needed.with_fill_codes(codes) if codes else needed
        state, batch, taught = self._prepared(options)._listed(rows, given, groups, codes)
        state = state.learn(batch, state._encoding_with(needed), budget_of(options))
        if rows.spellings:
            state = state._with_spellings(_spellings_in(rows, given).items())
        grouped = self.grouped if groups is None else self.grouped.union(taught)
        return replace(state, declared=self.declared.union(given.declared), grouped=grouped), taught

    def codes_to_mark(self, codes: Codes) -> Codes:
        """Return those of some rows' fill codes that can be kept apart from the numbers.

        Random features can keep none apart. And a code that an earlier release may have learned as
        a number must stay one, or `unlearn` could not tell in which way a row was learned.
        """
        if self.relu_features:
            return ()
        if all(part.prints is not None for part in self.store.parts.values()):
            return codes
        (low, high), marked = self.store.extremes(), self.encoding.fill_codes
        return [(at, x) for at, x in codes if (at, x) in marked or not low[at] <= x <= high[at]]

    def _prepared(self, options: ContinualOptions) -> Self:
        """Return the state with the `keep_rows` and the `feature_map` that the options now give."""
        state, feature_map = self.keeping(options.keep_rows), options.feature_map
        if feature_map is None or self.kernel is None:
            return state
        ours, theirs = self.columns.names, feature_map.names
        if self.width != len(feature_map.centre) or (ours and theirs and ours != theirs):
            raise ValueError("feature_map is for other columns than these, or in another order")
        kernel = self.kernel.fixed(feature_map, self.encoding, budget_of(options))
        return replace(state, kernel=kernel)

    def _listed(
        self, rows: Rows, given: Batch, groups: Any, codes: Codes
    ) -> tuple[Self, RowsByPart, list[Id]]:
        """Give each row a task's number, a class's number and a fold. For folds, `codes` are gaps.

        Returns:
            The state with numbers for any new ids, the rows listed by part, and their tasks' ids.
        """
        used, folds = given.used, self.store.folds
        tasks = [given.owners[at] for at in np.flatnonzero(np.bincount(given.owner_codes[used]))]
        labels = [given.labels[at] for at in np.flatnonzero(np.bincount(given.label_codes[used]))]
        state = self._with_ids(tasks, labels + given.declared)
        task = ids.positions_in(given.owners, state.tasks)[given.owner_codes]
        label = ids.positions_in(given.labels, state.classes)[given.label_codes]
        if len(self.store.parts) + len(used) > LIMITS["cells"]:  # Refuse before the slow listing.
            state._check_cells(key_of(task, label, 0)[used])

        hashes, for_folds = hash_rows(rows.X, rows.has_gaps)
        if groups is not None:
            names, group = ids.encode(groups, "groups", len(rows.X))
            for_folds = hash_groups(list(map(str, names)))[group]
        elif codes:
            for_folds = hash_rows(with_gaps_for(codes, rows.X), True)[1]
        arrival = given.owner_codes * len(given.labels) + given.label_codes
        rows_of = list_by_part(used, task, label, (for_folds % folds).astype(np.int64), arrival)
        prints = prints_of(hashes, given.weights)
        return state, RowsByPart(rows.X, rows_of, given.weights, prints=prints), tasks

    def _with_ids(self, tasks: Iterable[Id], classes: Iterable[Id]) -> Self:
        """Return the state that has numbers for these tasks and classes too."""
        tasks, classes = {*self.tasks, *tasks}, {*self.classes, *classes}
        if len(tasks) == len(self.tasks) and len(classes) == len(self.classes):
            return self
        self._check_count("classes", len(classes))
        return self._renumbered(tasks, classes)

    def _with_spellings(self, changes: Iterable[tuple[Any, int]]) -> Self:
        """Add to the counts of some spellings. They stay sorted, so equal models save alike."""
        counts = Counter(self.spellings)
        for key, change in changes:
            counts[key] += change
        return replace(self, spellings=dict(sorted((+counts).items(), key=repr)))

    def _encoding_with(self, needed: Encoding) -> Encoding:
        """Return the encoding for our rows and for others, or refuse if there can be none."""
        if not (needed.indicators or self.encoding.indicators):
            return needed
        if self.store.parts:
            check_encodings(self.columns, self.encoding, needed)
            needed = self.encoding.joined(needed)
        more = len(needed.indicators) - len(self.encoding.indicators)
        check_limit("features", self.stores[-1].features + more, "Each category is one.")
        return needed

    # Taking things out. None is the state of no rows.

    def without_tasks(self, tasks: Set[Id]) -> Self | None:
        """Return the state that never saw these tasks."""
        if len(tasks) < len(self.tasks) and any(x.form == "shared" for x in self.stores):
            raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
        return self._renumbered({*self.tasks} - tasks, self.classes)._tidied()

    def without_classes(self, labels: Set[Id]) -> Self | None:
        """Return the state that never saw these classes."""
        numbers = [number for number, label in enumerate(self.classes) if label in labels]
        for store in self.stores:
            if entangled := [self.classes[x] for x in editing.entangled_classes(store, numbers)]:
                raise ValueError(
                    f"in the {store.form!r} form class {ids.listing(entangled)} shares a "
                    "covariance with others, so it cannot be forgotten. If you have its rows, "
                    "unlearn them; or forget its tasks."
                )
        rest = self.edited(lambda store: editing.without_classes(store, numbers), samples=False)
        _warn_of_ranges(self.store, rest.store)
        return replace(rest, declared=self.declared - labels)._tidied()

    @one_blas_thread
    def without_rows(self, rows: Rows, given: Batch, groups: Any, keep_rows: int) -> Self | None:
        """Return the state that never saw these rows."""
        state, batch, tasks = self._listed(rows, given, groups, self.encoding.fill_codes)
        needed = rows.encoding(self.encoding, given.used)
        for column, category in set(needed.indicators).difference(self.encoding.indicators):
            what, name = repr(category) if category else "a gap", self.columns.describe(column)
            raise ValueError(
                f"some of these rows were never learned: none had {what} in column {name}"
            )
        if lost := self.rearranged.intersection(tasks):
            raise ValueError(
                f"task {ids.listing(lost)} was merged in from a model with its columns in another "
                "order, so its rows cannot be found again. Forget the task instead."
            )
        try:
            rest = state.unlearn(batch)
        except editing.NeverLearnedError as error:
            task, label = state.tasks[task_of(*error.args)], state.classes[label_of(*error.args)]
            where = "" if task is None else f" in task {task!r}"
            raise ValueError(
                f"some rows of class {label!r}{where} were never learned, or have been unlearned. "
                "Give them with the task, groups and sample_weight that they were learned with, "
                "and with every digit that they had."
            ) from None
        if (feature := editing.lost_feature(self.store, rest.store)) is not None:
            columns = [*range(self.width), *(at for at, _ in self.encoding.indicators)]
            name = self.columns.describe(columns[feature] if feature < len(columns) else feature)
            raise ValueError(
                f"in column {name} these rows outweigh all others so far that rounding has lost "
                "those. Forget the class or the task, and learn its other rows again."
            )
        if rest.kept.most < keep_rows:
            raise ValueError(
                "some of these rows are among those kept, and the rows that would have been kept "
                f"in their place are gone. Set keep_rows to at most {rest.kept.most}, and "
                "unlearn them again."
            )
        _warn_of_ranges(self.store, rest.store)
        gone = [(key, -count) for key, count in _spellings_in(rows, given).items()]
        return rest._with_spellings(gone).keeping(keep_rows)._tidied()

    @one_blas_thread
    def renamed(self, names: Mapping[Id, Id]) -> Self:
        """Return the state whose rows came with other labels, `{old: new}`."""
        new = [names.get(label, label) for label in self.classes]
        declared = frozenset(names.get(label, label) for label in self.declared)
        moved = [((task, names.get(y, y), x), n) for (task, y, x), n in self.spellings.items()]
        state = replace(self, classes=new, declared=declared, spellings={})._with_spellings(moved)
        return state._renumbered(self.tasks, {*new})

    # Two models.

    @one_blas_thread
    def merged(self, other: "ContinualState", options: ContinualOptions) -> Self:
        """Return the state of both models' rows."""
        ours = self._prepared(options)
        _check_same("folds", self.store.folds, other.store.folds)
        theirs, most = self._aligned(other), other.kept.most
        if most < options.keep_rows:
            raise ValueError(f"the other model has keep_rows={most}, so this one may have no more")
        if self.kernel and not theirs.kernel:
            raise ValueError(
                "the other model was not made with rule='kernel', or has its columns in another "
                "order, so it has not learned this one's features"
            )
        ids.check_kinds("the classes", theirs.classes, self.classes)
        ids.check_kinds("the tasks", theirs.tasks, self.tasks)
        ours = ours._with_ids(theirs.tasks, theirs.classes)._with_spellings(other.spellings.items())
        theirs = theirs._renumbered(ours.tasks, ours.classes)
        ours._check_cells(theirs.store.keys)
        return replace(
            ours.merge(theirs, ours._encoding_with(theirs.encoding), budget_of(options)),
            declared=ours.declared | theirs.declared,
            grouped=ours.grouped | theirs.grouped,
            rearranged=ours.rearranged | theirs.rearranged,
        )

    def beside(self, other: "ContinualState") -> "ContinualState":
        """Return another model's state with our classes and features, to judge our rules on it."""
        other = self._aligned(other.resolved)._renumbered(other.tasks, self.classes)
        check_encodings(self.columns, self.encoding, other.encoding)
        return other.encoded_like(self)

    def _aligned(self, other: "ContinualState") -> "ContinualState":
        """Return another model's state with its columns in our order, if they are the same ones."""
        _check_same("columns", self.columns.count, other.columns.count)
        projections = (self.relu_features, self.seed), (other.relu_features, other.seed)
        _check_same("random_features and seed", *projections)
        names = other.columns.names
        order = self.columns.order_in(names) if names else list(range(self.columns.count))
        self.columns.check_same_text(other.columns, order)
        if order == sorted(order):
            return other
        if self.relu_features:
            raise ValueError("the models' columns differ in order, so their random features differ")
        other = other.with_columns(order)
        return replace(other, columns=self.columns, rearranged=frozenset(other.tasks))

    def _renumbered(self, tasks: Collection[Id], classes: Collection[Id]) -> Self:
        """Return the state that has just these ids. The rows of any others go."""
        tasks, classes = ids.ordered(tasks), ids.ordered(classes)
        if (tasks, classes) == (self.tasks, self.classes):
            return self
        numbers = ids.positions_in(self.tasks, tasks), ids.positions_in(self.classes, classes)
        state = self.edited(lambda each: each.renumbered(*numbers))
        return replace(state, tasks=tasks, classes=classes)

    def _ids_in_use(self) -> tuple[set[Id], set[Id]]:
        taught = {self.classes[at] for at in np.flatnonzero(np.bincount(label_of(self.store.keys)))}
        return {self.tasks[task] for task in self.store.limits}, taught | self.declared

    def _tidied(self) -> Self | None:
        """Leave no trace of the tasks, classes and categories that have no more rows."""
        tasks, classes = self._ids_in_use()
        if not tasks:
            return None
        left = {x: n for x, n in self.spellings.items() if x[0] in tasks and x[1] in classes}
        state = replace(self, spellings=left)._renumbered(tasks, classes).pruned()
        return replace(state, grouped=self.grouped & tasks, rearranged=self.rearranged & tasks)

    def _check_cells(self, keys: np.ndarray) -> None:
        """Refuse parts with these keys, if there would then be too many cells."""
        self._check_count("cells", len(np.union1d(self.store.keys & CELL, keys & CELL)))

    def _check_count(self, what: str, count: int) -> None:
        least = count * (8 * self.store.features + BOOKKEEPING)
        advice = "Are the labels and the tasks (--label, --task, classes=) the right ones?"
        check_limit(what, count, f"They would need at least {format_bytes(least)}. {advice}")


def _spellings_in(rows: Rows, given: Batch) -> Spellings:
    return Counter(
        (given.owners[given.owner_codes[row]], given.labels[given.label_codes[row]], column[row])
        for column in rows.spellings
        for row in given.used[column[given.used] != ""]
    )


def _warn_of_ranges(before: Store, after: Store) -> None:
    """Warn if rows have left a task that began before file format 3."""
    old = {task_of(key) for key, part in after.parts.items() if not part.has_spread}
    if any(
        task_of(x) in old and after.parts.get(x) is not part for x, part in before.parts.items()
    ):
        warn(
            "this model began in an earlier release, which scales columns by their ranges. The "
            "statistics are now without these rows, but the ranges still include them, roughly."
        )


def _check_same(name: str, ours: object, theirs: object) -> None:
    require(ours == theirs, f"the models differ in {name}: {ours} and {theirs}")
