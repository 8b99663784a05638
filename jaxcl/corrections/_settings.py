"""The settings of the corrections learner."""

from typing import Any

import numpy as np

from jaxcl._core.checks import NONE, Constraint, number, whole
from jaxcl._core.containers import Number, container, setting


def _by_column(least: float) -> Constraint:
    def allows(value: Any) -> Any:
        array = np.asarray(value)
        is_numbers = array.ndim < 2 and array.dtype.kind in "iuf"
        return is_numbers and (np.isfinite(array) & (array >= least)).all()

    def clean(_: str, value: Any) -> Any:
        return tuple(map(float, value)) if np.ndim(value) else float(value)

    words = f"a finite number of at least {least}, or one for each column"
    return Constraint(words, allows, clean)


@container
class Settings:
    """The settings of the corrections learner. `learn_settings` finds better ones for your data.

    All but the first two are traced by JAX, so they can be swept with `vmap` and differentiated.

    Args:
        budget: The most rows that a person's state keeps. Default 128.
        new_classes: The number of classes that each person may add. Default 4.
        centres: Each column's mean. It is used only with `scales`.
        scales: Each column's standard deviation, or 0 to ignore the column. With None, the default,
            both come from each person's own kept rows, which is slower and less accurate.
        relevance: How much each column's differences count, in scales. Larger values make a
            correction more local. Default 1.
        shipped_relevance: How much a difference in the shipped probabilities counts. Default 0.5.
        noise: The variance of a label's noise. Default 0.1.
        pass_noise: The same for an answer that was let pass. Default 1.
        pass_bias: The variance of the noise that such answers share with their neighbours.
            Default 0.25.
        takeover: With 0, the kept rows' errors are added to the shipped answer. With 1, their
            labels take its place, which suits a model whose errors are erratic. Default 0.5.
        caution: How much more local the corrections are while nearly all the kept rows are the
            shipped model's mistakes. Default 1.5.
        memory: A row fades by a factor of e over this many labelled rows. Default 10,000.
        sharpness: Near a kept row, probabilities are raised to the power 1 + this. Default 1.
        softness: Near a kept row, how far they are held from zero. Default 0.1.

    Example:
        >>> Settings(budget=64).new_classes
        4
    """

    budget: int = setting(128, whole(4), is_static=True)
    new_classes: int = setting(4, whole(0), is_static=True)
    centres: Number = setting(0.0, _by_column(-np.inf))
    scales: Number = setting(None, _by_column(0) | NONE)
    relevance: Number = setting(1.0, _by_column(0))
    shipped_relevance: Number = setting(0.5, number("[0, 1000]"))
    noise: Number = setting(0.1, number("[0.01, 1000]"))
    pass_noise: Number = setting(1.0, number("[0.01, 1e6]"))
    pass_bias: Number = setting(0.25, number("[0, 1000]"))
    takeover: Number = setting(0.5, number("[0, 1]"))
    caution: Number = setting(1.5, number("[0, 1000]"))
    memory: Number = setting(1e4, number("[1, 1e30]"))
    sharpness: Number = setting(1.0, number("[0, 10]"))
    softness: Number = setting(0.1, number("[0, 10]"))
