"""The choices of algorithm. They are static: each combination compiles its own program."""

from jaxcl._core.checks import NONE, whole
from jaxcl._core.containers import container, static

METHODS = ("primal", "primal-greatest", "dual", "published")
LARGEST_UNROLLED_BUDGET = 8  # Few rows need more pivots, so more masked ones would be wasted.
PIVOTS_PER_VARIABLE = 20  # No solve needs this many, unless rounding error is steering it.


@container
class Plan:
    """Everything, apart from shapes, that one compiled program fixes."""

    method: str = static()
    max_pivots: int | None = static()
    history: bool = static(default=False)  # whether to record each row's score and pivots
    weights_every: int | None = static(default=None)  # how often to record the weights
    vertices: bool = static(default=False)  # whether to record each row's vertex, for a gradient
    settling: bool = static(default=False)  # whether to start by finishing the last row's pivots
    lockstep: bool = static(default=False)  # whether this is the accelerators' program

    def __post_init__(self) -> None:
        (whole(0) | NONE).check("max_pivots", self.max_pivots)
        (whole(1) | NONE).check("weights_every", self.weights_every)

    @property
    def dual(self) -> bool:
        """Whether dual pivots absorb a new row. Otherwise all pivots are primal."""
        return self.method in ("dual", "published")

    @property
    def greatest(self) -> bool:
        """Whether pivots are chosen by greatest improvement. Otherwise it is by steepest edge."""
        return self.method in ("primal-greatest", "published")

    @property
    def whole_rows(self) -> bool:
        """Whether a tick in lock-step does a whole row with all its pivots, and not one pivot."""
        small = self.max_pivots is not None and self.max_pivots <= LARGEST_UNROLLED_BUDGET
        return self.lockstep and small and not self.dual

    def budget(self, variables: int) -> int:
        """Return the most pivots that one row may take, in a tableau of so many variables."""
        return PIVOTS_PER_VARIABLE * variables if self.max_pivots is None else self.max_pivots
