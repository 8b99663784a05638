"""The protocol by which the commands use a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from jaxcl._host.ids import Id
from jaxcl.cli.findings import Facts, Findings, plural
from jaxcl.cli.scoring import Tally, arrange
from jaxcl.estimators import estimator_named
from jaxcl.tables.inputs import Features
from jaxcl.tables.kinds import describe_kinds
from jaxcl.tables.readers import Chunk

MOST_IDS_COMPARED = 100_000  # for a warning. Past this, memory would grow with the rows.


class Adapter(ABC):
    """One model, as the commands see it.

    The defaults suit a classifier of a table's features. An estimator that predicts something
    else also overrides `answer_names`, `answers` and `evaluate`.

    Args:
        options: The estimator's options, as in its `snapshot`.
        learned: What it has learned, as in its `snapshot`, or None.
        only_predicts: Whether it will be used only to predict.

    Attributes:
        kind: The estimator's name in `jaxcl`.
        uses: The commands that it serves, and those options that not every estimator takes.
        owner: What its rows belong to, as the keyword of its `predict`: such as `"task"`.
        inputs: The class that finds its input columns in a table.
        model: The estimator, or the `Predictor` that stands in for one.
        batches: The ids of the batches that it had learned when it was loaded.
    """

    kind: ClassVar[str]
    uses: ClassVar[frozenset[str]] = frozenset(
        {"predict", "report", "evaluate", "export", "--probabilities"}
    )
    owner: ClassVar[str] = "task"
    inputs: ClassVar[Any] = Features

    def __init__(self, options: dict[str, Any], learned: Any, only_predicts: bool = False) -> None:
        self.batches = learned.batches if learned else ()
        self.model = self.make(options, learned, only_predicts)

    def make(self, options: dict[str, Any], learned: Any, only_predicts: bool) -> Any:
        """Return the estimator. If it `only_predicts`, something lighter may stand in for it."""
        return estimator_named(self.kind).from_snapshot(options, learned)

    @property
    def state(self) -> Any:
        """What the model has learned, or None."""
        return getattr(self.model, "state_", None)

    @property
    def classes(self) -> list[Id]:
        """The labels, as Python values. A new model has none."""
        return self.model.classes_.tolist() if hasattr(self.model, "classes_") else []

    @property
    def owners(self) -> list[Id]:
        """The ids of the tasks, users or series that were learned."""
        return list(getattr(self.model, f"{plural(self.owner)}_", ()))

    def names(self) -> dict[str, list[Id]]:
        """Return each group of names in which a slip of typing would make one thing into two."""
        names = {"classes": self.classes, plural(self.owner): self.owners}
        if hasattr(state := self.state, "encoding"):
            for column, categories in state.encoding.categories.items():
                names[f"categories of {state.columns.describe(column)}"] = list(categories)
        return names

    def kinds(self) -> str:
        """Return a line on how each column was read, or nothing if all are plain numbers."""
        state = self.state
        return describe_kinds(state.columns, state.encoding) if hasattr(state, "encoding") else ""

    def note_labels(self, y: Any) -> None:  # noqa: B027
        """See the labels of each chunk that `learn` reads, in their order."""

    def check_labels(self) -> None:  # noqa: B027
        """Refuse the labels that were noted, if the model cannot learn from them as a whole."""

    def prepare(self) -> None:  # noqa: B027 (Most estimators have nothing to do.)
        """Do, before saving, any work that every later prediction would otherwise repeat."""

    def read(self, inputs: Any) -> Iterator[tuple[Chunk, Any]]:
        """Yield each chunk of a table, with its rows as the model's `predict` takes them."""
        return ((chunk, inputs.read(chunk)) for chunk in inputs.table.chunks())

    def answer_names(self, probabilities: bool) -> list[str]:
        """Return the headings of the columns that `answers` gives."""
        return ["prediction", *(f"p({label})" for label in self.classes if probabilities)]

    def answers(self, X: Any, whose: dict[str, Any], probabilities: bool) -> list[list[Any]]:
        """Return the columns that `predict` writes for some rows."""
        if not probabilities:
            return [self.model.predict(X, **whose).tolist()]
        shares = self.model.predict_proba(X, **whose)
        return [self.model.classes_[shares.argmax(1)].tolist(), *shares.T.round(6).tolist()]

    def evaluate(self, batches: Iterable[tuple[Any, Any, dict[str, Any]]]) -> Findings:
        """Score the model on batches of `(X, y, whose)`, and learn nothing."""
        tally = Tally(self.classes, self.owners)
        for X, y, whose in batches:
            tally.add(y, whose, self.model.predict_proba(X, **whose))
        facts = tally.facts(self.owner)
        return arrange(facts, self.compare(facts))

    def compare(self, facts: Facts) -> list[str]:
        """Add to an evaluation's facts what the model expected, and return that in sentences."""
        return []

    @abstractmethod
    def summary(self) -> str:
        """Return what the model holds, as the end of the sentence "It has ..."."""

    @abstractmethod
    def report(self) -> Findings:
        """Return what the model has learned, and how good it is."""
