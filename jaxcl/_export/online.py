"""Export of an `OnlineClassifier` as it stands.

The learner is written in JAX, which the recorder cannot follow. So this module says again, in
NumPy, what `online.logits` computes. The tests hold the two together.
"""

from typing import Any

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._core.codes import positions
from jaxcl._export.graph import Network, Value
from jaxcl._export.table import FileInputs
from jaxcl.features import softened
from jaxcl.online.columns import CONSTANT_SHARE, FARTHEST, HELD_BACK
from jaxcl.online.filters import SLOTS, TILINGS
from jaxcl.rules.fitted import ABSENT


def network(model: Any) -> Network:
    """Record what `predict_proba` gives."""
    learned = model.state_
    state = learned.stream.state
    members, columns = state.members, state.members.columns
    order = [learned.numbers[label] for label in learned.classes]
    inputs, X = _centred(learned, state)
    Z, weighted = _standardised(state, X)

    # Each member's share of the mixture is multiplied into that member's own weights.
    count = len(members.filters.weights)
    filters, (tiles, regression), labels = np.split(state.mixture.weights, [count, count + 2])
    bias, slopes = np.split(columns.regression.coefficients[order].T, [1])
    logits: Tensor = (
        _filters(state, weighted, filters[:, None, None] * members.filters.weights[..., order])
        + _tiles(state, Z, tiles * members.tiles.weights[:, order])
        + regression * Value("Sigmoid", Z @ slopes + bias)
        + labels @ columns.labels[:, order]
    )
    seen = columns.seen[order]  # A class with no rows yet gets the chance 1 / (rows + 1).
    logits = Value("LogSoftmax", np.where(seen, logits, ABSENT), axis=1)
    return inputs.network(np.where(seen, logits, -np.log1p(columns.rows)))


def _centred(learned: Any, state: Any) -> tuple[FileInputs, Value]:
    """Return the inputs, and their rows less their origins, with zeros in the spare columns."""
    places, width = learned.places, learned.columns.width
    origin = learned.origin[places]
    scales = state.members.columns.scales
    mean, spread = (np.asarray(each)[places] for each in (scales.mean, scales.deviation))
    is_unset = np.isnan(origin)  # Such a column has had only gaps, and any value counts as a gap.
    origin = np.nan_to_num(origin)
    usual = np.r_[(origin + mean)[:width], np.zeros(len(origin) - width)]
    inputs = FileInputs(learned, usual, origin, spread, origin[None], learned.spellings)
    # A column that has been constant must still seem so once it is rounded as the file's input is.
    origin = np.where(spread > 0, origin, origin.astype(inputs.X.kind))
    features = inputs.features(origin, learned.sums.are_gaps) * ~is_unset
    feature = positions(places.tolist())
    return inputs, features.columns([feature.get(at, -1) for at in range(state.columns)])


def _standardised(state: Any, X: Value) -> tuple[Value, Value]:
    """Return the rows standardised, and also weighted by their columns' relevance."""
    columns = state.members.columns
    if state.design.settings.fixed_scales:
        return X, X * state.columns**-0.5
    offset, deviation = X - columns.scales.mean, columns.scales.deviation
    own = abs(offset * np.clip(columns.rows, 1, FARTHEST**2) ** -0.5)
    unit = np.maximum(own, deviation)
    unit = np.where(unit > 0, unit, 1)
    scale = unit * np.sqrt((deviation / unit) ** 2 + (own / unit) ** 2)
    Z = softened(offset / np.where(scale > 0, scale, 1) * (columns.rows > HELD_BACK))
    live = np.where(offset == 0, np.where(deviation > 0, 1, CONSTANT_SHARE), 1)
    shares = live * np.asarray(columns.relevance.shares())
    return Z, Z * np.sqrt(shares / shares.sum(1, keepdims=True))


def _filters(state: Any, weighted: Value, weights: np.ndarray) -> Value:
    """Return the sum of the filters' scores, given their weights (filters, features, classes)."""
    design = state.design
    bandwidths = np.repeat(design.settings.bandwidths, len(design.amplitudes))
    phases = weighted @ design.frequencies * bandwidths
    of_cosines, of_sines = np.stack(np.split(weights, 2, axis=1)) * design.amplitudes[:, None]
    return np.cos(phases) @ np.vstack(of_cosines) + np.sin(phases) @ np.vstack(of_sines)


def _tiles(state: Any, Z: Value, weights: np.ndarray) -> Value:
    """Return the tiles' scores. Their hashes are small enough to be exact in float32."""
    tilings = state.design.tilings
    hashes = np.where(Z[:, tilings.columns] > tilings.thresholds, tilings.keys, 0).sum(2)
    slots = Value("Mod", hashes, np.float32(SLOTS), fmod=1) + SLOTS * np.arange(TILINGS)
    return Value("Gather", weights, slots.astype(np.int64)).sum(1)
