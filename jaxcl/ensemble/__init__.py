"""Each user's own weights over experts that vote among any number of classes.

A committee of learners follows each contrast between classes. `simulate` takes many users through
their streams; `init` and `step` take one user through one row.
"""

from jaxcl.ensemble._committee import Averaged, Committee, Unsigned
from jaxcl.ensemble._learner import Learner, Row
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._simulate import Run, simulate
from jaxcl.ensemble._smooth import Hedge, Logistic, Regression
from jaxcl.ensemble._tableau import Tableau
from jaxcl.ensemble._user import State, bias, init, step, weights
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
