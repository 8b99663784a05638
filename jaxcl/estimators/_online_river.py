"""What river asks of a classifier beyond its three methods. jaxcl itself never needs river."""

import importlib
import sys
from typing import Any, Self

from sklearn.base import clone


class RiverClassifier:
    """For river's metrics, pipelines and ensembles."""

    _supervised = _multiclass = True
    get_params: Any

    @property
    def _last_step(self) -> Any:
        """River's `isinstance` takes a model to be of the same kind as this."""
        if "river" not in sys.modules:
            raise AttributeError("only river asks for _last_step")
        return importlib.import_module("river.dummy").NoChangeClassifier()

    def _get_params(self) -> dict[str, Any]:
        return self.get_params()

    def clone(self, new_params: Any = None, include_attributes: bool = False) -> Self:
        """A model with these options, or some new ones, that has learned nothing unless asked."""
        fresh = clone(self).set_params(**(new_params or {}))
        fresh._learned = vars(self).get("_learned") if include_attributes else None
        return fresh
