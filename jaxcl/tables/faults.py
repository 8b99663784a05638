"""Errors that carry a row and a column, so that a command can name the place in its file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class CellError(ValueError):
    """One reason why a column cannot be used.

    A message joins the subject and the complaint, as in "'12x'" and "is not a number".

    Attributes:
        subject: The cell's value in words, or "it" for the whole column.
        complaint: What is wrong with it.
        row: The row's position in the batch, or None if the whole column is at fault.
        column: The column's position. A parser does not know it, so its caller fills it in.
        remedies: The command's options that may help, such as "ignore" or "decimal".
    """

    subject: str
    complaint: str
    row: int | None = None
    column: int = 0
    remedies: Sequence[str] = ()


class ColumnsError(ValueError):
    """Some columns cannot be used. `faults` has the first fault of each."""

    def __init__(self, message: str, faults: Sequence[CellError] = ()) -> None:
        super().__init__(message)
        self.faults = faults


class WrongTypeError(ValueError, TypeError):
    """Input of the wrong type. jaxcl promises a `ValueError`, and scikit-learn a `TypeError`."""


class RowError(ValueError):
    """A whole row cannot be learned. It has the `row`'s position, and a `complaint`."""

    def __init__(self, message: str, row: int = 0, complaint: str = "") -> None:
        super().__init__(message)
        self.row, self.complaint = row, complaint


def refuse_rows(marked: np.ndarray, complaint: str) -> None:
    """Raise a `RowError` for the first row that is marked, if any is."""
    if marked.any():
        raise RowError(f"row {marked.argmax()}: {complaint}", int(marked.argmax()), complaint)
