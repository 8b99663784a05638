"""One pass over a labelled table: its rows scored and counted, and what the user should know."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing, ordered
from jaxcl.cli import _inputs
from jaxcl.cli._features import Features
from jaxcl.cli._inputs import Inputs, blaming, known, known_classes, looks_of
from jaxcl.cli._models import ENSEMBLE, kind_of
from jaxcl.cli._terminal import counted
from jaxcl.cli.scoring._tally import MOST_NEW_IDS, Tally
from jaxcl.tables.readers import Chunk, Table

PROBABILITIES_PER_CHUNK = 2**22


class Roles(NamedTuple):
    """What `evaluate`'s options say of a table's columns."""

    label: str
    task: str | None
    task_name: str | None
    user: str | None

    @property
    def has_owners(self) -> bool:
        """Whether the model is told each row's task or user."""
        return (self.task, self.task_name, self.user) != (None, None, None)


class Labels:
    """A table's labels. One that is no class, but looks like just one, is taken for it."""

    def __init__(self, classes: list[Id], column: int) -> None:
        self._classes, self._column, self._alike = dict.fromkeys(classes), column, defaultdict(list)
        for label in classes:
            self._alike[looks_of(label)].append(label)
        self.respelled: dict[Id, Id] = {}  # the first spelling that was taken for each class

    def read(self, chunk: Chunk) -> np.ndarray:
        """One for each row."""
        codes, distinct = pd.factorize(_inputs.ids(chunk, self._column, self._classes))
        return np.array([*map(self._meant, distinct.tolist())], object)[codes]

    def _meant(self, label: Id) -> Id:
        if label in self._classes or len(twins := self._alike.get(looks_of(label), [])) != 1:
            return label
        self.respelled.setdefault(twins[0], label)
        return twins[0]


def tallied(model: Any, table: Table, roles: Roles) -> tuple[Tally, list[str]]:
    """The sums over all rows, and warnings."""
    _inputs.check_label_is_a_name(table, roles.label)
    is_ensemble, classes = kind_of(model) in ENSEMBLE, known_classes(model)
    kind = "users" if is_ensemble else "tasks"
    owners, column = known(model, f"{kind}_"), roles.user if is_ensemble else roles.task
    label_at, owner_at = table.find(roles.label), None if column is None else table.find(column)
    inputs = (Inputs if is_ensemble else Features)(
        table, model, (label_at, owner_at), extra_allowed=True
    )
    table.chunk_rows = min(table.chunk_rows, PROBABILITIES_PER_CHUNK // len(classes))
    # Where rows were learned without a user, a prediction without one is not the offline model's.
    has_offline = is_ensemble and None not in owners

    tally, labels, voted = Tally(classes, owners), Labels(classes, label_at), set[Id]()
    for chunk in table.chunks():
        X = inputs.read(chunk) if isinstance(inputs, Features) else inputs.votes(chunk, classes)
        y, whose = labels.read(chunk), _inputs.owners(chunk, owner_at, roles.task_name, owners[:2])
        if is_ensemble and len(voted) < MOST_NEW_IDS:
            voted.update(np.ravel(X))
        with blaming(table):
            label = tally.labels.numbers(y)
            if owner_at is None:
                owner = np.full(len(y), tally.owners.number(whose))
            else:
                owner = tally.owners.numbers(whose)
            tally.add(label, owner, model.predict_proba(X, *[whose] * roles.has_owners))
            if has_offline and roles.has_owners:
                tally.add_offline(label, owner, model.predict_proba(X).argmax(1))
    if not tally.pairs:
        raise ValueError(f"{table.name} has no rows")

    _inputs.warn_of_lookalikes(kind, owners, tally.owners.ids)
    warnings = _label_warnings(tally, labels)
    if strays := ordered(voted - {None, *classes}):
        warnings.append(f"votes that name no class of the model are abstentions: {listing(strays)}")
    if has_offline and not roles.has_owners:
        warnings.append("without --user, every row is scored by the offline model")
    if _was_learned(model, inputs, label_at):
        warnings.append(f"the model has learned {table.name}, so new rows will likely fare worse")
    return tally, warnings


def _label_warnings(tally: Tally, labels: Labels) -> list[str]:
    warnings = []
    if taken := labels.respelled:
        warnings.append(
            f"labels are taken for the classes that they look like: {listing(taken.values())} "
            f"for {listing(taken)}"
        )
    if new := tally.labels.new:
        rows = counted(int(tally.by_label()[0, new].sum()), "row")
        names = listing(tally.labels.ids[new.start :])
        warnings.append(f"labels that the model never learned count as errors, in {rows}: {names}")
    return warnings


def _was_learned(model: Any, inputs: Inputs, label_at: int) -> bool:
    """Whether `learn` or `adapt` took these very bytes, with any column or name for the owners."""
    if not (batches := model._fitted().batches):
        return False
    digest, columns = inputs.table.digest, {None, *range(len(inputs.table.columns))}
    spare = columns.difference(inputs.columns)
    if kind_of(model) in ENSEMBLE:
        roles: list[object] = [(label_at, at) for at in spare]
    else:
        roles = [(label_at, at, None) for at in spare]
        roles += [(label_at, None, str(task)) for task in known(model, "tasks_")]
    return any(_inputs.batch_id(digest, role, 0) in batches for role in roles)
