"""A *lane* is one user's learner for one contrast. Any number run through one compiled program."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl._core.forks import check_not_forked
from jaxcl._core.padding import bucket, padded
from jaxcl.ensemble import records
from jaxcl.estimators._ensemble_program import program
from jaxcl.estimators._ensemble_recipe import Recipe


class Lane(NamedTuple):
    """A resting learner. It never changes, so users share the one that they start from."""

    record: bytes  # laid out as `Recipe.fields`, with the weights first
    window: np.ndarray  # int8 while all its votes are hard ones


def table(recipe: Recipe, lanes: Sequence[Lane]) -> np.ndarray:
    """The lanes' records, as one structured array."""
    return np.frombuffer(bytearray().join(lane.record for lane in lanes), recipe.fields)


def weights(recipe: Recipe, lanes: Sequence[Lane]) -> np.ndarray:
    """(lanes, `recipe.width`)."""
    size = 4 * recipe.width
    joined = bytearray().join([lane.record[:size] for lane in lanes])
    return np.frombuffer(joined, "<f4").reshape(-1, recipe.width)


def _empty_lane(recipe: Recipe, arrays: Mapping[str, Any]) -> Lane:
    record = np.zeros((), recipe.fields)
    for name in set(arrays).intersection(recipe.fields.names or ()):
        record[name] = arrays[name]
    return Lane(record.tobytes(), np.zeros((recipe.window, recipe.experts), np.int8))


def blank(recipe: Recipe) -> Lane:
    """A user with equal weights and no rows, written out so that predicting compiles nothing."""
    experts = recipe.experts
    founders = ~np.isin(np.arange(experts), recipe.added)
    equal = padded(founders / founders.sum(), recipe.width)
    basis = np.r_[1, np.zeros(experts - 1), np.ones(recipe.window), 0]
    arrays = {"weights": equal, "averages": equal[:experts], "basis": basis}
    if recipe.signed:
        shares, members = np.array(recipe.settings.signed_prior_shares), recipe.fields["losses"]
        arrays["coefficients"] = np.outer(shares, equal)
        arrays["weights"] = equal * (1 - (1 - shares).sum() / members.shape[0])
    return _empty_lane(recipe, arrays)


def start(recipe: Recipe, agreement: np.ndarray) -> Lane:
    """The lane that new users start from, given offline rows (rows, `recipe.width`).

    One tableau without a prior share starts at the optimum of the last rows, as published.
    Otherwise the rows give the prior, and the window is left for the user's own.
    """
    check_not_forked()
    if not recipe.single or recipe.single[1] > 0:
        rows = padded(agreement, bucket(len(agreement), 1024, 4))
        first = records.first(recipe.learner(), rows, recipe.settings, recipe.signed)
        return _empty_lane(recipe, jax.device_get(first))
    rows, record = agreement[-recipe.window :], table(recipe, [blank(recipe)])
    record["entered"] = len(rows)
    lane = Lane(record.tobytes(), padded(rows, recipe.window))
    return next(advance(recipe, [lane], [lane], None))


def advance(
    recipe: Recipe, lanes: Sequence[Lane], starts: Sequence[Lane], rows: Sequence[np.ndarray] | None
) -> Iterator[Lane]:
    """Teach each lane its row, or with no rows solve it again. `starts` hold the priors."""
    tails = [b""] * len(lanes) if rows is None else [row.astype("<f4").tobytes() for row in rows]
    given = (
        b"".join([lane.record, start.record, lane.window.astype("<f4").tobytes(), tail])
        for lane, start, tail in zip(lanes, starts, tails, strict=True)
    )
    size, shape = recipe.fields.itemsize, (recipe.window, recipe.experts)
    floats = size + 1 + recipe.window * recipe.experts

    def read(data: np.ndarray) -> Lane:
        window = data[size + 1 : floats].view(np.int8) if data[size] else data[floats:].view("<f4")
        return Lane(data[:size].tobytes(), window.reshape(shape).copy())

    return map(read, program(recipe, rows is not None)(given))
