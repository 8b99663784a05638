"""Each user's own weights over a set of experts, by an incremental simplex tableau (IST).

`simulate` takes many users through their streams; `init` and `step` take one user through one row.
"""

from jaxcl.ist._simulate import Run, simulate
from jaxcl.ist._state import Gate, State
from jaxcl.ist._status import Status
from jaxcl.ist._user import init, objective, settle, status, step, weights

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
