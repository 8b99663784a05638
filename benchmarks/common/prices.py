"""German day-ahead electricity prices, with four point forecasts of each."""

from typing import NamedTuple

import numpy as np

from jaxcl import datasets

SOURCE = "lipiecki/PostForecasts.jl"  # the repository on GitHub that has them


class Prices(NamedTuple):
    """Each hour of the day is a series, with a row for each day from 27 December 2018 to 2023."""

    forecasts: np.ndarray  # (24, 1831, 4)
    y: np.ndarray  # (24, 1831)
    day: np.ndarray  # (1831,), as yyyymmdd


def load(folder=None):
    path = datasets.locate(folder, "forecasts") / "epex.npz"
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. It holds `forecasts`, `y` and `day`, from {SOURCE} on GitHub."
        )
    with np.load(path) as saved:
        return Prices(*(saved[name] for name in Prices._fields))


def with_intercept(X):
    """Put a column of ones before the others."""
    return np.concatenate([np.ones_like(X[..., :1]), X], -1)
