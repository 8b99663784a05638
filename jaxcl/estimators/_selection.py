"""The settings that a classifier has chosen, and for how long they hold."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxcl.estimators.continual_options import Options
from jaxcl.selection.choice import Choice, KnownTask


class Extent(NamedTuple):
    """How much has been learned. Short of `forget`, none of the numbers ever falls."""

    rows: int
    tasks: int
    classes: int
    classes_with_rows: int
    form: str


@dataclass(frozen=True)
class Selection:
    """Choices, with the options and the rows that they were made for."""

    options: Options
    extent: Extent
    choice: Choice  # for an unknown task
    known: KnownTask | None = None  # chosen when a task is first named

    def holds_for(self, options: Options, extent: Extent) -> bool:
        """Whether there is no need to choose again."""
        growth = extent.rows / self.extent.rows - 1
        one_row_each = self.extent.rows == self.extent.classes_with_rows  # No spread was known.
        return (
            self.options.give_same_rule(options)
            and self.extent._replace(rows=extent.rows) == extent
            and (growth == 0 or (growth < options.retune - 1e-12 and not one_row_each))
        )
