"""The choices of algorithm, which are static."""

from dataclasses import dataclass

LARGEST_UNROLLED_BUDGET = 8  # Few rows need more pivots, so more masked ones would be wasted.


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

    @property
    def whole_rows(self) -> bool:
        """Whether a turn in lock-step is a whole row with all its budget, and not one pivot."""
        small = self.max_pivots is not None and self.max_pivots <= LARGEST_UNROLLED_BUDGET
        return self.lockstep and small and not self.method.dual
