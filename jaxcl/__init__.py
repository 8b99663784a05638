"""Classifiers that keep learning after they ship: new classes, drift and each user's weights.

The estimators load on first use, so that `import jaxcl.ist` needs nothing but JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcl import _forks as _forks  # It must be watching before any fork.

if TYPE_CHECKING:
    from jaxcl._export import export
    from jaxcl.estimators._files import load, save
    from jaxcl.estimators.continual._classifier import ContinualClassifier
    from jaxcl.estimators.online._classifier import OnlineClassifier
    from jaxcl.estimators.personal._ensemble import PersonalizedEnsemble
    from jaxcl.estimators.personal._votes import votes_of

__all__ = [
    "ContinualClassifier",
    "OnlineClassifier",
    "PersonalizedEnsemble",
    "export",
    "load",
    "save",
    "votes_of",
]

_HOMES = {
    "ContinualClassifier": "estimators.continual._classifier",
    "OnlineClassifier": "estimators.online._classifier",
    "PersonalizedEnsemble": "estimators.personal._ensemble",
    "votes_of": "estimators.personal._votes",
    "load": "estimators._files",
    "save": "estimators._files",
    "export": "_export",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxcl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
