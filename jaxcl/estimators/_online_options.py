"""The online classifier's options, checked."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcl._core.checks import check_count
from jaxcl._host.ids import check_known
from jaxcl._host.limits import check_limit
from jaxcl.online import Settings

RANGES = {
    "noises": (0, 100),
    "bandwidths": (0, 100),
    "variance": (1e-3, 1e6),  # With less, a block's Cholesky factor could fail in float32.
    "tile_noise": (0, 100),
    "rate": (0, 1000),
    "label_memories": (0, 1),
    "memory": (0, 1),
    "mixing_noise": (0, 10),
    "threshold": (0, 1e30),
}


def read_settings(option: Any) -> Settings:
    """From None, a `Settings`, or a dict of some of them."""
    if isinstance(option, Mapping):
        check_known("setting", option, [field.name for field in dataclasses.fields(Settings)])
        option = Settings(**option)
    settings = Settings() if option is None else option
    if not isinstance(settings, Settings):
        raise ValueError(f"settings must be an online.Settings or a dict, not {option!r}")
    numbers: dict[str, Any] = {}
    for name, (low, high) in RANGES.items():
        value = numbers[name] = np.asarray(getattr(settings, name))
        if value.dtype.kind not in "iuf" or not ((value >= low) & (value <= high)).all():
            raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value.tolist()!r}")
    check_count("features", settings.features)
    every = settings.features * numbers["noises"].size
    check_limit("all filters' features", every, "Take fewer noises or features.")
    return dataclasses.replace(settings, **numbers)


def check_unchanged(option: Any, first: Any) -> None:
    """Refuse other settings than those that learning began with."""
    if option is not first:
        now, then = (jax.tree.map(np.ndarray.tolist, read_settings(x)) for x in (option, first))
        if now != then:
            raise ValueError("the settings changed after learning began; only fit can change them")


def read_delay(*delays: Any) -> int:
    """The longest."""
    for delay in delays:
        check_count("delay", delay, least=0)
        check_limit("delay", delay, "The model keeps that many rows.")
    return int(max(delays))
