"""An online classifier as it stands: `online.logits`, with the mixture's weights multiplied in."""

from typing import Any

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._core.codes import positions
from jaxcl._export.graph import Network, Value, take
from jaxcl._export.table import Table
from jaxcl.estimators.online_state import Learned
from jaxcl.features import softened
from jaxcl.online import State
from jaxcl.online.columns import CONSTANT_SHARE
from jaxcl.online.scales import FARTHEST, HELD_BACK
from jaxcl.online.tiles import SLOTS, TILINGS
from jaxcl.rules.fitted import ABSENT


def network(learned: Learned) -> Network:
    """It gives what `predict_proba` does."""
    state: Any = learned.stream.state
    table, columns = Table(learned.columns, learned.encoding), state.members.columns
    order = [learned.numbers[label] for label in learned.classes]
    Z, weighted = _read(state, _centred(table, learned, state))

    count = len(state.members.filters.weights)
    filters, (tiles, regression), labels = np.split(state.mixture.weights, [count, count + 2])
    bias, slopes = np.split(columns.regression.coefficients[order].T, [1])
    logits: Tensor = (
        _filtered(
            state, weighted, filters[:, None, None] * state.members.filters.weights[..., order]
        )
        + _tiled(state, Z, tiles * state.members.tiles.weights[:, order])
        + regression * Value("Sigmoid", Z @ slopes + bias)
        + labels @ columns.labels[:, order]
    )
    seen = columns.seen[order]
    logits = Value("LogSoftmax", np.where(seen, logits, ABSENT), axis=1)
    logits = np.where(seen, logits, -np.log1p(columns.rows))
    return table.network(logits, learned.classes)


def _centred(table: Table, learned: Learned, state: State) -> Value:
    """`Layout.centred`, with zeros in the stream's spare columns."""
    layout, width = learned.layout, learned.columns.width
    origin = layout.origin[layout.places]
    scales = state.members.columns.scales
    mean, spread = (np.asarray(each)[layout.places] for each in (scales.mean, scales.deviation))
    is_unset = np.isnan(origin)  # It has had only gaps, and any value counts as one.
    # A column that has been constant must still seem so once it is rounded to float32.
    origin = np.nan_to_num(np.where(spread > 0, origin, origin.astype(np.float32)))
    table.warn_if_coarse(origin, spread)
    usual = np.r_[(origin + mean)[:width], np.zeros(len(origin) - width)]
    features = table.features(origin, table.in_gaps(usual)) * ~is_unset
    feature = positions(layout.places.tolist())
    return features.padded(0).columns([feature.get(at, -1) for at in range(state.columns)])


def _read(state: Any, X: Value) -> tuple[Value, Value]:
    """`Columns.read`."""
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


def _filtered(state: Any, weighted: Value, weights: np.ndarray) -> Value:
    """The sum of the filters' scores, for their weights (filters, features, classes)."""
    design = state.design
    bandwidths = np.repeat(design.settings.bandwidths, len(design.amplitudes))
    phases = weighted @ design.frequencies * bandwidths
    of_cosines, of_sines = (
        np.vstack(half * design.amplitudes[:, None]) for half in np.split(weights, 2, axis=1)
    )
    return np.cos(phases) @ of_cosines + np.sin(phases) @ of_sines


def _tiled(state: Any, Z: Value, weights: np.ndarray) -> Value:
    """The tiles' scores. Their hashes are small enough to be exact in float32."""
    tilings = state.design.tilings
    hashes = np.where(Z.columns(tilings.columns) > tilings.thresholds, tilings.keys, 0).sum(2)
    slots = np.fmod(hashes, SLOTS) + SLOTS * np.arange(TILINGS)
    return take(weights, slots.astype(np.int64)).sum(1)
