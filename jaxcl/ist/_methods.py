"""The choices of algorithm, which are static."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """How a new row is absorbed, and how a pivot is chosen."""

    dual: bool  # Dual pivots on adding a row; otherwise primal ones throughout.
    greatest: bool  # Greatest improvement of the objective; otherwise steepest edge.


METHODS = {
    "primal": Method(dual=False, greatest=False),
    "primal-greatest": Method(dual=False, greatest=True),
    "dual": Method(dual=True, greatest=False),
    "published": Method(dual=True, greatest=True),
}


@dataclass(frozen=True)
class Plan:
    """Everything that one compiled program fixes, beside shapes."""

    method: Method
    max_pivots: int | None
    lockstep: bool
