"""Classifiers that keep learning after they ship: new classes, drift and each user's weights.

The estimators load on first use, so that `import jaxcl.ist` needs nothing but JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcl._core import hosting as _hosting  # noqa: F401  (It must watch before any fork.)

if TYPE_CHECKING:
    from jaxcl._export import export
    from jaxcl.estimators.continual import ContinualClassifier
    from jaxcl.estimators.ensemble import PersonalizedEnsemble
    from jaxcl.estimators.online import OnlineClassifier
    from jaxcl.estimators.personalized import PersonalizedClassifier
    from jaxcl.estimators.quantile import QuantileEnsemble
    from jaxcl.files.saving import load, save
    from jaxcl.tables.votes import votes_of

__all__ = [
    "ContinualClassifier",
    "OnlineClassifier",
    "PersonalizedClassifier",
    "PersonalizedEnsemble",
    "QuantileEnsemble",
    "export",
    "load",
    "save",
    "votes_of",
]

# Each function's module. The other names are estimators.
_HOMES = {
    "votes_of": "tables.votes",
    "load": "files.saving",
    "save": "files.saving",
    "export": "_export",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxcl' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxcl.{_HOMES[name]}"), name)
    return importlib.import_module("jaxcl.estimators").estimator_named(name)


def __dir__() -> list[str]:
    return __all__
