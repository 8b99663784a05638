"""What can go wrong for one user, and what to do about it."""

from jaxcl._core.containers import Flags


class Status(Flags):
    """The bit flags in a user's `status`, for both `ist` and `ensemble`.

    Zero means that all is well. Running out of `max_pivots` is not a fault. `message` says what
    happened and what to do, with one line for each flag.

    Example:
        >>> print(Status(2).message)
        A row with an agreement outside [-1, 1] was skipped. Rescale the outputs.
    """

    OK = 0
    NOT_FINITE = (
        1,
        "A row with NaN or infinity in it or its margin was skipped. Use 0 for a missing vote.",
    )
    OUT_OF_RANGE = 2, "A row with an agreement outside [-1, 1] was skipped. Rescale the outputs."
    BAD_PRIOR = (
        4,
        "The prior was ignored. Give finite weights >= 0, not all zero, and a share in [0, 1).",
    )
    STALLED = 8, "A step gave up short of the optimum, with valid weights. Use float64."
    INACCURATE = (
        16,
        "Rounding error outlasted a rebuild, so a step's weights were valid but maybe not "
        "optimal. Use float64, or round soft outputs that are nearly equal.",
    )
    EMPTY = 32, "No row has been seen, so the weights are the starting ones. Check `valid`."
    BAD_WEIGHT = 64, "A row was skipped for its weight. Give finite row weights >= 0."
    BAD_CLASS = (
        128,
        "An ensemble skipped a row for its label or a vote. Number the classes from 0, use -1 only "
        "to abstain, and give probabilities >= 0 that sum to at most 1.",
    )
    DIVERGED = 256, "An ensemble's weights are not finite. Check its settings and row weights."
