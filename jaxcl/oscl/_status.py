"""What can go wrong for one contrast or one weighting, and what to do about it."""

from jaxcl._core.containers import Flags


class Status(Flags):
    """Bit flags. Zero means that all is well; `message` says what to do about the rest."""

    OK = 0
    NOT_CONVERGED = 1, "The labels are the best seen, but no minimum. Use more steps, or float64."
    NOT_FINITE = 2, "The statistics hold NaN or infinity, or overflow. Check or rescale the rows."
    BAD_WEIGHTS = 4, "Equal task weights were used. Give finite weights >= 0, not all zero."
    FLAT = 8, "The minimum is not isolated, so its gradient is damped. Add rows, or span a pair."
    CAPS_UNMET = 16, "No weighting was found that meets the caps; this is the nearest. Raise them."
