"""A classifier for streams that drift: Kalman filters of several speeds, and their mixture.

`simulate` takes many streams through their rows. `init` and `step` take one stream through a row or
a block of rows.
"""

from jaxcl.online._one import features, init, logits, scores, step
from jaxcl.online._settings import Settings
from jaxcl.online._simulate import Run, simulate
from jaxcl.online._status import Status
from jaxcl.online.stream import State

__all__ = [
    "Run",
    "Settings",
    "State",
    "Status",
    "features",
    "init",
    "logits",
    "scores",
    "simulate",
    "step",
]
