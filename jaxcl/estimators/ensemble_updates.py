"""Make an ensemble's next state: teach it rows, change its experts, or ready it for a merge.

A state never changes. Learning makes new users, which share all the lanes that were not touched.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.checks import require
from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._host.ids import Id, check_kinds
from jaxcl._host.limits import FEW_BYTES, check_memory
from jaxcl.ensemble import records
from jaxcl.estimators.ensemble_state import NEWCOMER, SMALLER, Contrast, Population, User
from jaxcl.tables.batch import Batch
from jaxcl.tables.schema import Schema
from jaxcl.tables.votes import ExpertVotes

SAME_WEIGHTS = 1e-4  # Two machines may round the same fit differently.


def with_offline_rows(state: Population, votes: ExpertVotes, batch: Batch) -> Population:
    """Return a population whose users start from these rows."""
    _check_memory(state, votes, users=1)
    y, starts = _class_positions(state, batch), {}
    for at, contrast in enumerate(state.contrasts.all):
        sides = state.contrasts.signs[y, at, None]
        if passes := state.passes(np.flatnonzero(sides)):
            agreements = [state.outputs(votes, rows, [at])[:, 0] * sides[rows] for rows in passes]
            starts[contrast] = state.kind.from_offline_rows(np.concatenate(agreements))
    return replace(state, starts=starts)


def taught(state: Population, votes: ExpertVotes, batch: Batch) -> dict[Id, User]:
    """Return the batch's users as its rows would leave them.

    The rows are learned in rounds, each of which takes the next row of every user.
    """
    _check_memory(state, votes, len(batch.owners))
    y, codes = _class_positions(state, batch), batch.owner_codes
    users, rounds = state.members.get_each(batch.owners, NEWCOMER), [np.arange(len(y))]
    if len(y) > len(users):
        rounds = [rows for _, rows in rows_by_code(ranks(codes))]
    for rows in itertools.chain.from_iterable(map(state.passes, rounds)):
        whose = codes[rows].tolist()
        after = _after_one_row(state, [users[code] for code in whose], votes, rows, y[rows])
        for code, user in zip(whose, after, strict=True):
            users[code] = user
    return dict(zip(batch.owners, users, strict=True))


def _after_one_row(
    state: Population, users: list[User], votes: ExpertVotes, rows: np.ndarray, y: np.ndarray
) -> list[User]:
    """Teach each of some different users one row, and count their mistakes on it."""
    table, outputs = state.contrasts, state.outputs(votes, rows)
    met = [user.met.union(votes.named_in(row)) for user, row in zip(users, rows, strict=True)]
    unknown = table.unknown([state.declared | classes for classes in met])

    # Begin to teach each lane for which its user's row is a lesson.
    sides = table.lessons(y, unknown)
    owners, contrasts = (each.tolist() for each in sides.nonzero())
    work = [(users[at], table.all[each]) for at, each in zip(owners, contrasts, strict=True)]
    new_lanes = _advanced(state, work, (outputs * sides[..., None])[sides != 0])

    # While that runs, predict the rows by the users' old weights, and by the offline ones.
    weights = state.weights([*users, *[NEWCOMER] * len(users)]).reshape(2, *outputs.shape)
    own, offline = table.logits(state.kind.odds(outputs, weights), unknown).argmax(-1).tolist()

    after = []
    for at, (user, true) in enumerate(zip(users, y.tolist(), strict=True)):
        right = true if met[at] or state.declared else None  # With no class known, none is right.
        mistakes = user.mistakes + (own[at] != right)
        offline_mistakes = user.offline_mistakes + (offline[at] != right)
        classes = met[at] | {table.classes[true]}
        after.append(User(dict(user.lanes), classes, user.rows + 1, mistakes, offline_mistakes))
    for at, (_, contrast), lane in zip(owners, work, new_lanes, strict=True):
        after[at].lanes[contrast] = lane  # Nothing else holds these dicts yet.
    return after


def with_abstentions(state: Population, experts: list[int]) -> Population:
    """Return a copy in which the experts at these positions never voted."""
    result = _edited(state, lambda record: records.with_abstentions(record, experts))
    everyone = [User(result.starts), *result.members.values()]
    work = [(user, contrast) for user in everyone for contrast in user.lanes]
    for (user, contrast), lane in zip(work, _advanced(result, work, None), strict=True):
        user.lanes[contrast] = lane  # Nothing else holds these dicts yet.
    return result


def rearranged(state: Population, columns: Schema, order: list[int]) -> Population:
    """Return a copy with these experts. `order` gives each one's old position, or `records.NEW`."""
    added = tuple(at for at, old in enumerate(order) if old in (records.NEW, *state.kind.added))
    return _edited(state, lambda old: records.rearranged(old, order), columns=columns, added=added)


def aligned(ours: Population, theirs: Population) -> tuple[Population, Population]:
    """Give `ours` the classes of both, and `theirs` our order of experts. Refuse any mismatch."""
    check_kinds("the classes", theirs.classes, ours.classes)
    experts, names = theirs.columns.count, theirs.columns.names
    order = ours.columns.order_in(names) if names else list(range(experts))
    if experts != ours.columns.count:
        raise ValueError(f"the models have {ours.columns.count} and {experts} experts")
    if order != sorted(order):
        theirs = rearranged(theirs, ours.columns, order)
    if ours.kind.added != theirs.kind.added:
        raise ValueError("the models began with different experts. Add the same ones to both.")
    require(ours.kind == theirs.kind, "the models have different options or settings")
    if ours.options["contrasts"] == "tree" and ours.classes != theirs.classes:
        raise ValueError("the models' trees are over different classes")
    if not _start_alike(ours, theirs):
        raise ValueError(
            "the models start users from different offline weights. Fit both to the same rows."
        )
    classes = {*ours.classes, *theirs.classes}
    return ours.with_classes(classes, ours.declared | theirs.declared), theirs


def _start_alike(ours: Population, theirs: Population) -> bool:
    window = slice(ours.kind.record_bytes, None)
    return ours.starts.keys() == theirs.starts.keys() and all(
        lane[window] == theirs.starts[contrast][window]
        and np.ptp(ours.kind.weights([lane, theirs.starts[contrast]]), 0).max() < SAME_WEIGHTS
        for contrast, lane in ours.starts.items()
    )


def _advanced(state: Population, work: list[tuple[User, Contrast]], rows: Any) -> Iterator[bytes]:
    """Return what `LaneKind.advance` makes of some users' lanes."""
    starts = [state.starts.get(contrast, state.kind.blank) for _, contrast in work]
    lanes = [user.lanes.get(x, start) for (user, x), start in zip(work, starts, strict=True)]
    return state.kind.advance(lanes, starts, rows)


def _edited(state: Population, edit: Callable[..., records.Record], **changes: Any) -> Population:
    """Edit all the lanes at once, in the form in which they are saved. Change other fields too."""
    stored = state.stored()
    tables = tuple(replace(table, record=edit(table.record)) for table in stored.tables)
    return replace(stored, tables=tables, **changes).restored()


def _class_positions(state: Population, batch: Batch) -> np.ndarray:
    return np.array([state.contrasts.position[x] for x in batch.labels], int)[batch.label_codes]


def _check_memory(state: Population, votes: ExpertVotes, users: int) -> None:
    """Refuse a batch whose new lanes would not fit in memory beside the old ones."""
    table = state.contrasts
    lanes = min(len(votes.values) * table.most_of_a_class, users * len(table.all))
    needed = lanes * state.kind.lane_bytes(soft=votes.values.ndim == 3)
    if needed > FEW_BYTES:
        check_memory(f"these {users:,} users", needed, SMALLER)
