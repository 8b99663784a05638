"""The commands' view of a `PersonalizedEnsemble`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcl import ist
from jaxcl._host.ids import listing, ordered
from jaxcl._host.notices import warn
from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.findings import Facts, Findings, Section, counted
from jaxcl.cli.scoring import Tally, arrange
from jaxcl.tables.inputs import VoteColumns
from jaxcl.tables.readers import Chunk
from jaxcl.tables.roles import ids, warn_of_lookalikes

LEADING_EXPERTS = 4


class EnsembleAdapter(Adapter):
    """Each user's weights over experts' votes. The *offline model* is what a new user gets."""

    kind = "PersonalizedEnsemble"
    uses = Adapter.uses | {"adapt", "merge", "--user", "--user-name"}
    owner = "user"
    inputs = VoteColumns
    _has_warned = False

    def read(self, inputs: Any, chunk: Chunk) -> Any:
        """Return a chunk's votes, and warn once of votes that name no class."""
        classes = self.classes
        votes = inputs.read(chunk, classes)
        if not self._has_warned and (strays := ordered({*np.ravel(votes)} - {None, *classes})):
            self._has_warned = True
            warn(f"votes that name no class of the model are abstentions: {listing(strays)}")
            warn_of_lookalikes("classes", classes, [*classes, *strays])
        return votes

    def read_labelled(self, inputs: Any, chunk: Chunk, label_at: int) -> tuple[Any, np.ndarray]:
        """Return a chunk's votes and labels, to learn. The labels may name new classes."""
        y = ids(chunk, label_at, self.classes)
        return inputs.read(chunk, [*self.classes, *dict.fromkeys(y)]), y

    def evaluate(self, batches: Iterable[tuple[Any, Any, dict[str, Any]]]) -> Findings:
        """Score each row by its user's weights and, to compare, by the offline model."""
        tally, offline = Tally(self.classes, self.owners), Tally(self.classes, self.owners)
        # If some rows were learned without a user, predicting without one uses what they taught.
        has_offline, lines = None not in self.owners, []
        for X, y, whose in batches:
            tally.add(y, whose, self.model.predict_proba(X, **whose))
            if has_offline and whose:
                offline.add(y, whose, self.model.predict_proba(X))
        facts = tally.facts()
        if has_offline and "users" in facts:
            scores = offline.scores()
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
        model, users = self.model, self.model.summary().to_dict("records")
        for user, name in zip(users, self.owners, strict=True):
            user["user"], user["message"] = name, ist.Status(user["status"]).message
            user["weights"] = model.weights(name).astype(float).round(6).tolist()
            user["bias"] = model.bias(name).astype(float).round(6).tolist()
        rows = sum(user["rows"] for user in users)
        experts = list(getattr(model, "feature_names_in_", range(model.n_features_in_)))
        facts = {"rows": rows, "experts": experts, "classes": self.classes}
        facts |= {"contrasts": model.contrasts_, "users": users}

        sizes = f"{counted(len(experts), 'expert')} and {counted(len(self.classes), 'class')}"
        lines = [f"{counted(rows, 'row')} of {self.summary()}, with {sizes}."]
        if users:
            own = sum(user["error"] * user["rows"] for user in users) / rows
            offline = sum(user["offline_error"] * user["rows"] for user in users) / rows
            errors = f"{own:.1%} error, against {offline:.1%} for the offline model"
            lines.append(f"Predicting each row before learning it: {errors}.")
        bad = [(user["user"], user["message"]) for user in users if user["status"]]
        lines.append(f"Users whose status is bad: {len(bad):,}.")

        sections = [Section("Bad statuses", ["user", "what to do"], bad)] if bad else []
        headings = ["user", "rows", "error", "offline error", "largest weights"]
        sections.append(Section("Users", headings, [_row(user, experts) for user in users]))
        return Findings(facts, lines, sections)


def _row(user: Facts, experts: list[Any]) -> list[Any]:
    """Return a user's row of the report. Weights are averaged over the contrasts."""
    weights = np.mean(user["weights"], 0) if user["weights"] else np.zeros(0)
    leaders = np.argsort(-weights, kind="stable")[:LEADING_EXPERTS]
    largest = ", ".join(f"{experts[at]}: {weights[at]:.0%}" for at in leaders)
    return [user["user"], user["rows"], user["error"], user["offline_error"], largest]
