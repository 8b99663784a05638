"""What can go wrong in one stream, and what to do about it."""

from jaxcl._core.containers import Flags


class Status(Flags):
    """Bit flags. Zero means that all is well.

    >>> print(Status(1).message)
    A row with NaN or infinity in it was skipped. Fill the gaps, or mask it with `valid`.
    """

    OK = 0
    NOT_FINITE = (
        1,
        "A row with NaN or infinity in it was skipped. Fill the gaps, or mask it with `valid`.",
    )
    BAD_CLASS = 2, "A row was not learned, for its label. Number the classes from 0."
    EMPTY = 4, "No row has been learned. Check `valid` and the labels."
    DIVERGED = 8, "The scores are not finite. Check the settings, or use float64."
