"""Errors that carry a row and a column, so that a command can name the place in its file."""

from collections.abc import Sequence


class CellError(ValueError):
    """One reason why a column cannot be used.

    A message joins the subject and the complaint, as in "'12x'" and "is not a number".

    Attributes:
        subject: The cell's value in words, or "it" for the whole column.
        complaint: What is wrong with it.
        row: The row's position in the batch, or None if the whole column is at fault.
        column: The column's position.
        remedies: The options that may help, of "ignore", "text", "categorical" and "decimal".
    """

    def __init__(
        self,
        subject: str,
        complaint: str,
        row: int | None = None,
        column: int = 0,
        remedies: Sequence[str] = (),
    ) -> None:
        super().__init__(subject, complaint)
        self.subject, self.complaint, self.remedies = subject, complaint, remedies
        self.row, self.column = row, column

    def in_column(self, column: int) -> "CellError":
        """Return the same fault with its column's position, which a parser does not know."""
        return CellError(self.subject, self.complaint, self.row, column, self.remedies)


class ColumnsError(ValueError):
    """Some columns cannot be used. `faults` has the first fault of each."""

    def __init__(self, message: str, faults: Sequence[CellError] = ()) -> None:
        super().__init__(message)
        self.faults = faults


class WrongTypeError(ValueError, TypeError):
    """Input of the wrong type. jaxcl promises a `ValueError`, and scikit-learn a `TypeError`."""
