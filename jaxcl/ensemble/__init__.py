"""Learn each user's own weights over experts that vote among any number of classes.

The classes are split into two-sided *contrasts*, such as every pair of classes. For each contrast a
`Learner`, by default a `Committee` of several, keeps weights over the experts. `simulate` takes
many users through their streams. `init` and `step` take one user through one row at a time.
"""

from jaxcl.ensemble._api import init, simulate, step
from jaxcl.ensemble._committee import Averaged, Committee, Rehearsed, Settings, Unsigned
from jaxcl.ensemble._learner import Hedge, Learner, Logistic, Regression, Row, Tableau
from jaxcl.ensemble._stream import Run, State, bias, weights
from jaxcl.ist import Status

__all__ = [
    "Averaged",
    "Committee",
    "Hedge",
    "Learner",
    "Logistic",
    "Regression",
    "Rehearsed",
    "Row",
    "Run",
    "Settings",
    "State",
    "Status",
    "Tableau",
    "Unsigned",
    "bias",
    "init",
    "simulate",
    "step",
    "weights",
]
