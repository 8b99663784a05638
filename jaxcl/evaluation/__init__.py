"""Measure how well a model learns.

`accuracy_matrix` shows how well a classifier remembers old tasks as it learns new ones.
`predict_then_learn` gives the error that each user of an ensemble would have met. `baselines` has
simple methods to compare with, and `simulations` draws the papers' synthetic data.
"""

from jaxcl.evaluation import baselines, simulations
from jaxcl.evaluation._tasks import Accuracies, Task, accuracy_matrix
from jaxcl.evaluation._users import OnlineErrors, mistakes, predict_then_learn

__all__ = [
    "Accuracies",
    "OnlineErrors",
    "Task",
    "accuracy_matrix",
    "baselines",
    "mistakes",
    "predict_then_learn",
    "simulations",
]
