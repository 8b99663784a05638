"""jaxcl's warnings, which point at the caller's own line.

A warning that each chunk of a large table may raise again has a class of its own. The commands
show only the first warning of each such class, and programs can filter by it.
"""

import inspect
import warnings


class RepeatedBatchWarning(UserWarning):
    """A batch was skipped, because a batch with the same `batch_id` was learned before."""


class WildRowWarning(UserWarning):
    """A row holds a value that lies far beyond all others of its column.

    Attributes:
        row: The row's position in the batch.
        column: The column's position among the inputs.
        what: The message without the place, so that a command can name the place in its file.
    """

    def __init__(self, message: str, row: int = 0, column: int = 0, what: str = "") -> None:
        super().__init__(message)
        self.row, self.column, self.what = row, column, what


class FillCodeWarning(WildRowWarning):
    """A fill code such as -9999 lies far outside its column, and is taken as a gap."""


class NewCategoryWarning(UserWarning):
    """Rows to predict hold categories that were never learned."""


class NewGapWarning(UserWarning):
    """Rows to predict have gaps in columns that had none in learning."""


class UnreadableTextWarning(UserWarning):
    """The sentence model does not know the words or signs of some texts."""


class FewClassesWarning(UserWarning):
    """A task has rows of only some classes, so no other class is predicted for it."""


class SortedRowsWarning(UserWarning):
    """The first rows of a stream are sorted by class."""


class OneExpertWarning(UserWarning):
    """An ensemble has one expert and unsigned weights, so it has nothing to learn."""


class FloatIdsWarning(UserWarning):
    """Task or user ids are floats, so they may have been meant as weights."""


class NumericLabelsWarning(UserWarning):
    """A table's labels are whole numbers that seldom repeat, so they may be amounts."""


def warn(message: str | Warning) -> None:
    """Warn from the first frame outside jaxcl."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxcl."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
