"""Measure a model on your own streams, or on `simulations`, beside `baselines`."""

from jaxcl.evaluation import baselines, simulations
from jaxcl.evaluation._online import OnlineErrors, mistakes, predict_then_learn
from jaxcl.evaluation._streams import Accuracies, Task, accuracy_matrix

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
