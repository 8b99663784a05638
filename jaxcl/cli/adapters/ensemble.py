"""The commands' view of a `PersonalizedEnsemble`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxcl import ist
from jaxcl._host.ids import listing, ordered
from jaxcl._host.notices import warn
from jaxcl.cli.adapters.base import MOST_IDS_COMPARED, Adapter
from jaxcl.cli.findings import Facts, Findings, Section, bad_statuses, counted
from jaxcl.cli.scoring import Tally, arrange
from jaxcl.tables.inputs import VoteColumns
from jaxcl.tables.readers import Chunk, Table, TableError
from jaxcl.tables.roles import ids, warn_of_lookalikes

LEADING_EXPERTS = 4
MOST_OFFLINE_ROWS = 100_000  # They are held in memory, and more would not change the weights.


class EnsembleAdapter(Adapter):
    """Each user's weights over experts' votes. The *offline model* is what a new user gets."""

    kind = "PersonalizedEnsemble"
    uses = Adapter.uses | {"adapt", "merge", "--user", "--user-name"}
    owner = "user"
    inputs = VoteColumns

    def read(self, inputs: Any) -> Iterator[tuple[Chunk, Any]]:
        """Yield each chunk with its votes. At the end, warn of votes that named no class."""
        classes, voted = self.classes, set[Any]()
        for chunk in inputs.table.chunks():
            votes = inputs.read(chunk, classes)
            if len(voted) < MOST_IDS_COMPARED:
                voted.update(np.ravel(votes))
            yield chunk, votes
        if strays := ordered(voted - {None, *classes}):
            warn(f"votes that name no class of the model are abstentions: {listing(strays)}")
            warn_of_lookalikes("classes", classes, [*classes, *strays])

    def read_labelled(self, inputs: Any, chunk: Chunk, label_at: int) -> tuple[Any, np.ndarray]:
        """Return a chunk's votes and labels, to learn. The labels may name new classes."""
        y = ids(chunk, label_at, self.classes)
        return inputs.read(chunk, [*self.classes, *dict.fromkeys(y)]), y

    def fit_offline(self, table: Table, label: str, unused: list[str]) -> None:
        """Fit the offline model to a table. The table need not have the `unused` columns."""
        label_at, parts = table.find(label), []
        inputs = self.inputs(table, self.model, [label_at, *map(table.position, unused)])
        for chunk in table.chunks():
            parts.append(self.read_labelled(inputs, chunk, label_at))
            if sum(len(y) for _, y in parts) > MOST_OFFLINE_ROWS:
                most = f"{MOST_OFFLINE_ROWS:,} rows"
                raise TableError(f"{table.name} has more than {most}. Give --offline a sample.")
        if not parts:
            raise TableError(f"{table.name} has no rows")
        votes, y = zip(*parts, strict=True)
        self.model.fit(pd.concat(votes), np.concatenate(y))

    def evaluate(self, batches: Iterable[tuple[Any, Any, dict[str, Any]]]) -> Findings:
        """Score each row by its user's weights and, to compare, by the offline model."""
        tally, offline = Tally(self.classes, self.owners), Tally(self.classes, self.owners)
        # If some rows were learned without a user, predicting without one uses what they taught.
        has_offline, lines = None not in self.owners, []
        for X, y, whose in batches:
            tally.add(y, whose, self.model.predict_proba(X, **whose))
            if has_offline and whose:
                offline.add(y, whose, self.model.predict_proba(X))
        facts = tally.facts("user")
        if has_offline and "users" in facts:
            scores = offline.facts("user")  # Its warnings are repeats, which are not shown.
            facts["offline_error"] = scores["error"]
            for own, other in zip(facts["users"], scores["users"], strict=True):
                own["offline_error"] = other["error"]
            lines = [f"The offline model has {scores['error']:.1%} error on the same rows."]
        elif has_offline:
            warn("without --user, every row is scored by the offline model")
        return arrange(facts, lines)

    def summary(self) -> str:
        """Count the users."""
        return counted(len(self.owners), "user")

    def report(self) -> Findings:
        """Give each user's error, status and weights."""
        model, summary = self.model, self.model.summary()
        users = summary.to_dict("records")
        for user, name in zip(users, self.owners, strict=True):
            user["user"], user["message"] = name, ist.Status(user["status"]).message
            user["weights"] = model.weights(name).astype(float).round(6).tolist()
            user["bias"] = model.bias(name).astype(float).round(6).tolist()
        rows, experts = int(summary["rows"].sum()), self.state.columns.headings
        facts = {"rows": rows, "experts": experts, "classes": self.classes}
        facts |= {"contrasts": model.contrasts_, "users": users}

        sizes = f"{counted(len(experts), 'expert')} and {counted(len(self.classes), 'class')}"
        lines = [f"{counted(rows, 'row')} of {self.summary()}, with {sizes}."]
        if users:
            own, offline = summary["rows"] @ summary[["error", "offline_error"]] / rows
            errors = f"{own:.1%} error, against {offline:.1%} for the offline model"
            lines.append(f"Predicting each row before learning it: {errors}.")
        bad = [(user["user"], user["message"]) for user in users if user["status"]]
        lines.append(f"Users whose status is bad: {len(bad):,}.")

        sections = bad_statuses("user", bad)
        headings = ["user", "rows", "error", "offline error", "largest weights"]
        sections.append(Section("Users", headings, [_row(user, experts) for user in users]))
        return Findings(facts, lines, sections)


def _row(user: Facts, experts: list[Any]) -> list[Any]:
    """Return a user's row of the report. Weights are averaged over the contrasts."""
    weights = np.mean(user["weights"], 0) if user["weights"] else np.zeros(0)
    leaders = np.argsort(-weights, kind="stable")[:LEADING_EXPERTS]
    largest = ", ".join(f"{experts[at]}: {weights[at]:.0%}" for at in leaders)
    return [user["user"], user["rows"], user["error"], user["offline_error"], largest]
