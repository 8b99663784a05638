"""A *lane* is one user's learner for one contrast. Any number run through one compiled program."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxcl.estimators._padding import bucket, padded
from jaxcl.ist import resting
from jaxcl.ist.resting import Recipe

LANES_PER_CALL = 16


class Lane(NamedTuple):
    """A resting learner. It never changes, so users share the one that they start from."""

    record: bytes  # laid out as `Recipe.fields`, with the weights first
    window: np.ndarray  # int8 while all its votes are hard ones

    @property
    def weights(self) -> np.ndarray:
        """The experts' weights."""
        return np.frombuffer(self.record, "<f4", self.window.shape[1])


def records(recipe: Recipe, lanes: Sequence[Lane]) -> np.ndarray:
    """The lanes' records, as one structured array."""
    return np.frombuffer(bytearray().join(lane.record for lane in lanes), recipe.fields)


def _compact(window: np.ndarray) -> np.ndarray:
    whole = window.astype(np.int8)
    return whole if (whole == window).all() else window.copy()


def blank(recipe: Recipe, prior: np.ndarray | float) -> Lane:
    """A lane with an empty window."""
    return Lane(recipe.blank(prior).tobytes(), np.zeros((recipe.window, recipe.experts), np.int8))


def offline(recipe: Recipe, agreement: np.ndarray) -> Lane:
    """The lane that new users start from, given offline rows (rows, experts).

    One tableau without a prior share starts at the optimum of the last rows, as published.
    Otherwise the rows give the prior, and the window is left for the user's own.
    """
    if not recipe.single or recipe.single[1] > 0:
        rows = padded(agreement, bucket(len(agreement), 1024, 4))
        return blank(recipe, np.asarray(resting.offline_weights(rows)))
    rows, record = agreement[-recipe.window :], recipe.blank(1 / recipe.experts)
    record["entered"] = len(rows)
    lane = Lane(record.tobytes(), padded(rows, recipe.window))
    return advance(recipe, [lane], [lane], None)[0]


def advance(
    recipe: Recipe, lanes: Sequence[Lane], starts: Sequence[Lane], rows: np.ndarray | None
) -> list[Lane]:
    """Teach each lane its row, or with no rows re-solve it. `starts` hold the priors."""
    result = []
    for first in range(0, len(lanes), LANES_PER_CALL):
        chunk = slice(first, first + LANES_PER_CALL)
        count, table = len(lanes[chunk]), padded(records(recipe, lanes[chunk]), LANES_PER_CALL)
        arrays = {name: table[name] for name in table.dtype.names or ()}
        arrays["window"] = padded(
            np.array([lane.window for lane in lanes[chunk]], np.float32), LANES_PER_CALL
        )
        priors = padded(np.array([lane.weights for lane in starts[chunk]]), LANES_PER_CALL)
        new = None if rows is None else padded(rows[chunk], LANES_PER_CALL)
        # A few small programs with many branches: an accelerator would only add latency.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            arrays = resting.advance(recipe, arrays, priors, new, count)
        windows = np.asarray(arrays.pop("window"))
        for name, values in arrays.items():
            table[name] = values
        result += [Lane(table[index].tobytes(), _compact(windows[index])) for index in range(count)]
    return result


def abstaining(recipe: Recipe, lane: Lane, experts: list[int]) -> Lane:
    """A lane in which some experts never voted. It must be re-solved."""
    record, window = records(recipe, [lane]), lane.window.copy()
    window[:, experts] = 0
    for name in {"queue", "pull"}.intersection(record.dtype.names or ()):
        record[name][..., experts] = 0
    return Lane(record.tobytes(), window)
