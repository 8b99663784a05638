"""scikit-learn's fitted attributes, for any holder of a state with `columns` and `classes`."""

from typing import Any

import numpy as np

from jaxcl._host.ids import as_array


class Fitted:
    """It does not import scikit-learn, which would double the time that a command takes."""

    def _fitted(self) -> Any:
        raise NotImplementedError

    @property
    def state_(self) -> Any:
        """The state that has been learned."""
        return self._fitted()

    @property
    def batches_(self) -> Any:
        """The ids of the batches that have been learned."""
        return self._fitted().batches

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted: the columns of `predict_proba`."""
        return as_array(self._fitted().classes)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return self._fitted().columns.count

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The input columns' names, if they had any."""
        names = self._fitted().columns.names
        if names is None:
            raise AttributeError("the columns had no names")
        return np.array(names, object)
