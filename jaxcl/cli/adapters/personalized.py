"""The commands' view of a `PersonalizedClassifier`. It learns and predicts only in Python."""

from jaxcl._host.ids import listing
from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.findings import Findings, Section, counted


class PersonalizedAdapter(Adapter):
    """Each person's corrections of a shipped model."""

    kind = "PersonalizedClassifier"
    uses = frozenset({"report", "merge", "export", "--learn", "--user-name"})
    owner = "user"

    def summary(self) -> str:
        """Count the users, and name the classes."""
        return f"{counted(len(self.owners), 'user')}, with the classes {listing(self.classes)}"

    def report(self) -> Findings:
        """Give each user's rows, mistakes and added classes."""
        table = self.model.summary().reset_index()
        totals = {name: int(table[name].sum()) for name in table.columns[1:-1]}
        lines = [
            f"{counted(totals['rows'], 'row')} of {self.summary()}.",
            "Of {labelled:,} labelled rows, it got {mistakes:,} wrong just before learning them, "
            "and the shipped model {shipped_mistakes:,}.".format(**totals),
        ]
        facts = totals | {"classes": self.classes, "users": table.to_dict("records")}
        cells = table.assign(added=table["added"].map(listing)).to_numpy().tolist()
        return Findings(facts, lines, [Section("Users", list(table), cells)])
