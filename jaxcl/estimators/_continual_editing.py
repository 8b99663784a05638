"""A classifier's state without some of what it learned, or with other labels."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import replace

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import warn
from jaxcl.estimators import _continual_recoding as _recoding
from jaxcl.estimators._batches import batches_without
from jaxcl.estimators.continual_state import Learned
from jaxcl.features.encoding import Encoding
from jaxcl.stats import editing, gaps
from jaxcl.stats.batch import Batch
from jaxcl.stats.budget import Budget, check_counts
from jaxcl.stats.store import Store


def without_tasks(learned: Learned, tasks: Set[Id]) -> Learned | None:
    """The state that never saw these tasks; None if there are no others."""
    if tasks == learned.store.limits.keys():
        return None
    if any(store.form == "shared" for store in learned.stores):
        raise ValueError("one covariance is shared by all tasks, so no task can be forgotten")
    rest = learned.edited(lambda x: x.without(tasks), lambda x: x.only(lambda c: c[0] not in tasks))
    return _tidied(learned, rest)


def without_classes(learned: Learned, labels: Set[Id]) -> Learned | None:
    """The state that never saw these classes; None if no other has rows."""
    rest = learned.edited(
        lambda store: editing.without_classes(store, labels),
        lambda sample: sample.only(lambda cell: cell[1] not in labels),
    )
    _warn_of_ranges(learned, rest.store)
    return _tidied(learned, replace(rest, declared=learned.declared - labels))


def renamed(learned: Learned, names: Mapping[Id, Id]) -> Learned:
    """The state whose rows came with these other labels."""
    result = learned.edited(
        lambda store: store.renamed(names), lambda sample: sample.renamed(names)
    )
    declared = frozenset(names.get(label, label) for label in learned.declared)
    return replace(result, declared=declared, kept=None)


def without_rows(learned: Learned, batch: Batch, needs: Encoding, keep_rows: int) -> Learned | None:
    """The state that never saw these rows; None if there are no others."""
    for column, category in set(needs.indicators).difference(learned.encoding.indicators):
        what, name = repr(category) if category else "a gap", learned.columns.describe(column)
        raise ValueError(f"some of these rows were never learned: none had {what} in column {name}")
    if tasks := learned.rearranged & {key[1] for key in batch.rows_of}:
        raise ValueError(
            f"task {ids.listing(tasks)} was merged in from a model with its columns in another "
            "order, so its rows cannot be found again. Forget the task instead."
        )
    store = editing.without_rows(learned.store, batch, learned.expand)
    left: Counter[tuple[Id, Id]] = Counter()
    for key, part in store.parts.items():
        left[key[1:]] += part.rows
    sample = learned.sample.unlearn(batch, left)
    lifted = learned.lifted and learned.lifted.unlearn(batch, left, learned.encoding)
    if store.parts:
        editing.check_precision(learned.store, store, learned.describe_feature)
    if sample.most < keep_rows:
        raise ValueError(
            "some of these rows are among those kept, and the rows that would have been kept in "
            f"their place are gone. Set keep_rows to at most {sample.most}, and unlearn them again."
        )
    _warn_of_ranges(learned, store)
    rest = replace(learned, store=store, sample=sample.at_most(keep_rows), lifted=lifted)
    return _tidied(learned, rest)


def _warn_of_ranges(before: Learned, after: Store) -> None:
    changed = {
        key[1] for key, part in before.store.parts.items() if after.parts.get(key) is not part
    }
    if any(key[1] in changed and not part.has_shape for key, part in after.parts.items()):
        warn(
            "this model began in an earlier release, which scales columns by their ranges. The "
            "statistics are now without these rows, but the ranges still include them."
        )


def _tidied(before: Learned, after: Learned) -> Learned | None:
    """Nothing is left of a task that has no more rows."""
    if not after.store.parts:
        return None
    gone = before.store.limits.keys() - after.store.limits.keys()
    batches = batches_without(after.batches, gone)
    return replace(
        _recoding.pruned(after),
        batches=batches,
        grouped=after.grouped - gone,
        rearranged=after.rearranged - gone,
        kept=None,
    )


def merged(ours: Learned, other: Learned, budget: Budget, keep_rows: int) -> Learned:
    """The state of both models' rows."""
    theirs = ours.aligned(other)
    if repeated := ours.batches.keys() & other.batches.keys():
        raise ValueError(
            f"both models have learned batch {ids.listing(repeated)}, which would count twice"
        )
    if theirs.sample.most < keep_rows:
        raise ValueError(
            f"the other model has keep_rows={theirs.sample.most}, so this one may have no more"
        )
    ids.check_kinds("the classes", other.classes, ours.classes)
    ids.check_kinds("the tasks", theirs.store.limits, ours.store.limits)
    classes = len({*ours.classes, *other.classes})
    check_counts(classes, 0, classes * theirs.store.least_part_size)
    sample, kept = ours.sample.at_most(keep_rows).merge(theirs.sample), ours.selection
    ours, theirs = _recoding.alike(ours, theirs)
    form, lifted = budget.less(sample.size).merged_form(ours.store, theirs.store), ours.lifted
    store = ours.store.in_form(form).merge(theirs.store.in_form(form))
    if ours.encoding.filled:
        store = gaps.after_merging([ours.store, theirs.store], store, _recoding.gaps_of(ours))
    if lifted is not None:
        if theirs.lifted is None:
            raise ValueError(
                "the other model was not made with rule='kernel', or has its columns in another "
                "order, so it has not learned this one's features"
            )
        rest = budget.less(sample.size + store.size(store.counts()))
        lifted = lifted.merge(theirs.lifted, store, ours.columns, ours.encoding, rest)
    return replace(
        ours,
        store=store,
        declared=ours.declared | other.declared,
        batches={**ours.batches, **other.batches},
        kept=kept,
        sample=sample,
        lifted=lifted,
        grouped=ours.grouped | other.grouped,
        rearranged=ours.rearranged | theirs.rearranged,
    )
