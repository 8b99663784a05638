"""The numbers of a stream's learner."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_count
from jaxcl._core.containers import container, static
from jaxcl._core.shapes import broadcast, check_shape

Numbers = Any  # a number, an array or a tuple; in a state, always an array


@container
class Settings:
    """All but the last three are traced, so they can be swept and learned.

    Args:
        noises: One for each filter: the variance that a row adds to its weights, whose prior
            variance is one. By default they are a ladder from steady to very quick.
        bandwidths: What the filters' frequencies are multiplied by: one number, or one for each.
        variance: Of a one-hot target around a filter's score.
        tile_noise: As `noises`, for a tile each time that a row falls in it.
        rate: Of the logistic regression on the columns, as in `ensemble.Regression`.
        label_memories: One for each average of the latest labels. With 0 it is the last label.
        memory: What each row leaves of the evidence that a column matters, and of the averages that
            a drift is told against.
        mixing_noise: The variance that a quite wrong prediction adds to the mixture's weights.
            With late labels it is divided by the delay plus one.
        threshold: The evidence, as a log-odds, at which a drift is marked.
        features: About how many Fourier features each filter has. Time grows with its square.
        fixed_scales: Take the columns as they are, already standardised, and all alike in weight.
        seed: Picks the features and the tiles.
    """

    noises: Numbers = (1e-5, 3e-4, 1e-2, 0.3)
    bandwidths: Numbers = 1.0
    variance: Numbers = 0.1
    tile_noise: ArrayLike = 1e-3
    rate: ArrayLike = 6.0
    label_memories: Numbers = (0.0, 0.9)
    memory: ArrayLike = 0.999
    mixing_noise: ArrayLike = 0.02
    threshold: ArrayLike = 12.0
    features: int = static(default=128)
    fixed_scales: bool = static(default=False)
    seed: int = static(default=0)


def as_arrays(settings: Settings, dtype: DTypeLike) -> Settings:
    """Settings whose shapes have been checked, with a bandwidth for each filter."""
    if not isinstance(settings, Settings):
        raise ValueError(f"settings must be an online.Settings, not {type(settings).__name__}")
    check_count("features", settings.features)
    check_count("seed", settings.seed, least=0)
    names = [field.name for field in dataclasses.fields(settings) if not field.metadata]
    numbers: dict[str, Any] = {name: jnp.asarray(getattr(settings, name), dtype) for name in names}
    for name, value in numbers.items():
        if name in ("noises", "label_memories"):
            numbers[name] = value.ravel()
        elif name == "bandwidths":
            numbers[name] = broadcast(name, value, noises=numbers["noises"].size)
        else:
            check_shape(name, value)
    check_count("the number of noises", numbers["noises"].size)
    return dataclasses.replace(settings, **numbers)
