"""Learn each user's own weights over experts that vote among any number of classes.

The classes are split into two-sided *contrasts*, such as every pair of classes. For each contrast a
`Learner`, by default a `Committee` of several, keeps weights over the experts. `simulate` takes
many users through their streams. `init` and `step` take one user through one row at a time.
"""

from jaxcl.ensemble._api import Run, bias, init, simulate, step, weights
from jaxcl.ensemble._committee import Averaged, Committee, Unsigned
from jaxcl.ensemble._learner import Learner, Row
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._smooth import Hedge, Logistic, Regression
from jaxcl.ensemble._stream import State
from jaxcl.ensemble._tableau import Tableau
from jaxcl.ist import Status

__all__ = [
    "Averaged",
    "Committee",
    "Hedge",
    "Learner",
    "Logistic",
    "Regression",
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
