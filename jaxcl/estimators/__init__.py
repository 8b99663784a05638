"""The estimators. They add ids, validation and growth to the learners of the lower half."""

import importlib
from typing import Any

# Each estimator's module. `jaxcl`, `jaxcl.load` and the commands all find estimators here.
ESTIMATORS = {
    "ContinualClassifier": "jaxcl.estimators.continual",
    "OnlineClassifier": "jaxcl.estimators.online",
    "PersonalizedClassifier": "jaxcl.estimators.personalized",
    "PersonalizedEnsemble": "jaxcl.estimators.ensemble",
    "QuantileEnsemble": "jaxcl.estimators.quantile",
}


def estimator_named(name: str) -> Any:
    """Import an estimator's class, which loads scikit-learn and that estimator's learner."""
    return getattr(importlib.import_module(ESTIMATORS[name]), name)


def kind_of(model: Any) -> str | None:
    """Return the name of the estimator that a model is or inherits from, without importing any."""
    for kind in type(model).__mro__:
        if ESTIMATORS.get(kind.__name__) == kind.__module__:
            return kind.__name__
    return None
