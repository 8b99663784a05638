"""The estimators. They add ids, validation and growth to the learners of the lower half."""

import importlib
from typing import Any

# Each estimator's module. `jaxcl`, `jaxcl.load` and the commands all find estimators here.
ESTIMATORS = {
    "ContinualClassifier": "continual",
    "OnlineClassifier": "online",
    "PersonalizedEnsemble": "ensemble",
}


def estimator_named(name: str) -> Any:
    """Import an estimator's class, which loads scikit-learn and that estimator's learner."""
    return getattr(importlib.import_module(f"jaxcl.estimators.{ESTIMATORS[name]}"), name)


def kind_of(model: Any) -> str | None:
    """Return the name of the estimator that a model is or inherits from, without importing any."""
    ours = (each for each in type(model).__mro__ if each.__module__.startswith(__name__))
    return next((each.__name__ for each in ours if each.__name__ in ESTIMATORS), None)
