"""What river's pipelines, metrics and ensembles ask of a classifier. jaxcl never needs river."""

import pickle
import sys
from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
import sklearn.base

from jaxcl.estimators.base import BaseClassifier, update
from jaxcl.estimators.options import checked_options
from jaxcl.tables.batch import read_batch


class RiverClassifier(BaseClassifier):
    """Makes a classifier that has `learn_one` and `predict_proba_one` into one of river's."""

    _supervised = _multiclass = True

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """`isinstance` reads this first. So the class is river's from whenever river is loaded."""
        if hasattr(base := sys.modules.get("river.base"), "MiniBatchClassifier"):
            base.MiniBatchClassifier.register(RiverClassifier)  # type: ignore[union-attr]
        return type(self)

    def __ror__(self, earlier: Any) -> Any:
        """Make river's pipeline for `function | model`."""
        from river.compose import Pipeline

        return Pipeline(earlier, self)

    def clone(self, new_params: Any = None, include_attributes: bool = False) -> Self:
        """Return a new model with the same options, as river's models do.

        Args:
            new_params: A dict of options to change.
            include_attributes: Whether the new model also has what this one has learned.
        """
        fresh = sklearn.base.clone(self).set_params(**(new_params or {}))
        fresh._learned = self._learned if include_attributes else None
        return fresh

    @update
    def mutate(self, new_attrs: Mapping[str, Any]) -> None:
        """Change the options that a dict names, and keep what was learned. Refuse wrong ones."""
        checked_options(self.clone(new_attrs), getattr(self, "state_", None))
        self.set_params(**new_attrs)

    def predict_proba_many(self: Any, X: pd.DataFrame) -> pd.DataFrame:
        """Return a frame with the index of `X`, and each label's probability in a column."""
        if self.sparse or self._learned is None:
            rows = [self.predict_proba_one(x) for x in X.to_dict("records")]
            return pd.DataFrame(rows, X.index).sort_index(axis=1)
        return pd.DataFrame(self.predict_proba(X), X.index, self.classes_)

    def predict_many(self, X: pd.DataFrame) -> pd.Series:
        """Return each row's label with the index of `X`, or None if nothing has been learned."""
        chances = self.predict_proba_many(X)
        return pd.Series([None] * len(X), X.index) if chances.empty else chances.idxmax(axis=1)

    @update
    def learn_many(self: Any, X: pd.DataFrame, y: Any, w: Any = None) -> None:
        """Learn the rows of a data frame in order, as `learn_one` would.

        Args:
            X: The rows. With `sparse=True`, its columns need not be those of the last frame.
            y: Their labels.
            w: One weight, or one for each row. By default it is 1.
        """
        if w is None and not self.sparse:
            self.partial_fit(X, y)
            return
        batch: Any = read_batch(self, len(X), y, weights=1 if w is None else w)
        rows = zip(X.to_dict("records"), batch.label_codes, batch.weights, strict=True)
        model = self.clone(include_attributes=True)  # A refused row must change nothing.
        for x, code, weight in rows:
            model.learn_one(x, batch.labels[code], weight)
        self._learned = model._learned

    @property
    def _raw_memory_usage(self) -> int:
        return len(pickle.dumps(self))

    def _get_params(self) -> dict[str, Any]:
        return self.get_params()
