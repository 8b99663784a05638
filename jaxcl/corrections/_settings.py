"""The settings of the corrections learner."""

from typing import Any

import numpy as np

from jaxcl._core.checks import NONE, Constraint, number, whole
from jaxcl._core.containers import container, setting

Number = Any  # A user gives a number or an array. In a state it is always an array.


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
    """The settings of the corrections learner."""

    budget: int = setting(128, whole(4), is_static=True)
    new_classes: int = setting(4, whole(0), is_static=True)
    centres: Number = setting(0.0, _by_column(-np.inf))
    scales: Number = setting(None, _by_column(0) | NONE)
    relevance: Number = setting(1.0, _by_column(0))
    shipped_relevance: Number = setting(0.5, number("[0, 1000]"))
    noise: Number = setting(0.1, number("[0.01, 1000]"))
    pass_noise: Number = setting(1.0, number("[0.01, 1e6]"))
    pass_bias: Number = setting(0.5, number("[0, 1000]"))
    caution: Number = setting(1.0, number("[0, 1000]"))
    memory: Number = setting(1000.0, number("[1, inf]"))
    sharpness: Number = setting(0.5, number("[0, 10]"))
    softness: Number = setting(0.1, number("[0, 10]"))
