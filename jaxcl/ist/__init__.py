"""Learn each user's own weights over a set of experts, with an incremental simplex tableau (IST).

The *agreement* of an expert on a row is the row's label, 1 or -1, times the expert's output. Over
a user's latest rows, the weights solve the linear program

    minimise  sum over rows of max(0, margin - agreement . weights)
    such that weights >= 0 and sum(weights) = 1.

When the window slides by one row, a few simplex pivots restore the optimum. `simulate` takes many
users through their streams. `init` and `step` take one user through one row at a time.
"""

from jaxcl.ist._api import Run, init, objective, settle, simulate, status, step, weights
from jaxcl.ist._state import Gate, State, Status

__all__ = [
    "Gate",
    "Run",
    "State",
    "Status",
    "init",
    "objective",
    "settle",
    "simulate",
    "status",
    "step",
    "weights",
]
