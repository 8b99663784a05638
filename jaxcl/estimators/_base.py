"""What both estimators share: scikit-learn's protocol."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from jaxcl._host.ids import as_array, check_kinds, encode_labels
from jaxcl.estimators._fitted import Fitted


class Estimator(Fitted, ClassifierMixin, BaseEstimator):
    """Everything learned lives in `_learned`."""

    _learned: Any = None

    def __sklearn_is_fitted__(self) -> bool:
        return self._learned is not None

    def _fitted(self) -> Any:
        learned = self._learned
        if learned is None:
            raise NotFittedError(
                f"This {type(self).__name__} has learned nothing yet. "
                "Call fit or partial_fit first."
            )
        return learned

    def _accuracy(self, predicted: np.ndarray, y: Any, sample_weight: Any) -> float:
        labels, codes = encode_labels(y, len(predicted), self)
        check_kinds("y", labels, self._fitted().classes)
        if len(codes) == 0:
            raise ValueError("there are no rows to score")
        return float(np.average(predicted == as_array(labels)[codes], weights=sample_weight))
