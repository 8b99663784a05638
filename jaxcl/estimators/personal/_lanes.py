"""A *lane* is one user's learner for one contrast. Any number run through one compiled program."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._kernel import put, take
from jaxcl.ensemble import Learner, offline, records
from jaxcl.estimators._padding import bucket, padded
from jaxcl.estimators.personal._recipe import Recipe

MOST_LANES_PER_CALL = 8
NUMBERS_PER_CALL = 2**16  # Every call copies all its lanes' windows, however few it teaches.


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


def _priors(recipe: Recipe, starts: Sequence[Lane]) -> np.ndarray:
    """Once a learner has begun, only its members on the simplex still read the prior."""
    if not recipe.signed:
        return weights(recipe, starts)
    return padded(table(recipe, starts)["averages"][:, 0].T, recipe.width).T


def _compact(window: np.ndarray) -> np.ndarray:
    whole = window.astype(np.int8)
    return whole if (whole == window).all() else window.copy()


def _empty_lane(recipe: Recipe, arrays: Mapping[str, Any]) -> Lane:
    record = np.zeros((), recipe.fields)
    for name in set(arrays).intersection(recipe.fields.names or ()):
        record[name] = arrays[name]
    return Lane(record.tobytes(), np.zeros((recipe.window, recipe.experts), np.int8))


def blank(recipe: Recipe) -> Lane:
    """`records.first` for equal weights, written out so that predicting compiles nothing."""
    experts = recipe.experts
    equal = padded(np.full(experts, 1 / experts), recipe.width)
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
    if not recipe.single or recipe.single[1] > 0:
        rows = padded(agreement, bucket(len(agreement), 1024, 4))
        prior = np.asarray(offline.prior(rows, recipe.settings, recipe.signed))
        return _empty_lane(recipe, jax.device_get(records.first(_learner(recipe), prior)))
    rows, record = agreement[-recipe.window :], table(recipe, [blank(recipe)])
    record["entered"] = len(rows)
    lane = Lane(record.tobytes(), padded(rows, recipe.window))
    return advance(recipe, [lane], [lane], None)[0]


@functools.lru_cache(16)
def _learner(recipe: Recipe) -> Learner:
    """Programs run where their arguments are. For these, an accelerator would only add latency."""
    numbers = jax.tree.map(np.float32, recipe.learner())
    return jax.device_put(numbers, jax.local_devices(backend="cpu")[0])


def advance(
    recipe: Recipe, lanes: Sequence[Lane], starts: Sequence[Lane], rows: np.ndarray | None
) -> list[Lane]:
    """Teach each lane its row, or with no rows solve it again. `starts` hold the priors."""
    room = min(max(NUMBERS_PER_CALL // (recipe.window * recipe.experts), 1), MOST_LANES_PER_CALL)
    learner, priors, result = _learner(recipe), _priors(recipe, starts), []
    vectors = np.stack([priors] if rows is None else [priors, rows], 1, dtype=np.float32)
    for first in range(0, len(lanes), room):
        some = lanes[first : first + room]
        packed = np.zeros((room, recipe.fields.itemsize), np.uint8)
        windows = np.zeros((room, recipe.window, recipe.experts), np.float32)
        for index, lane in enumerate(some):
            packed[index], windows[index] = np.frombuffer(lane.record, np.uint8), lane.window
        given = packed, windows, padded(vectors[first : first + room], room), np.int32(len(some))
        packed, windows = map(np.asarray, _advance(recipe.fields, learner, *given))
        result += [Lane(packed[i].tobytes(), _compact(windows[i])) for i in range(len(some))]
    return result


@functools.partial(jax.jit, static_argnames="layout")
def _advance(
    layout: np.dtype, learner: Learner, packed: Array, windows: Array, vectors: Array, count: Array
) -> tuple[Array, Array]:
    """Records travel as bytes, since each argument of a call costs as much as a lane's pivots."""
    fields: Any = layout.fields

    def unpack(data: Array, kind: np.dtype, offset: int) -> Array:
        items = data[offset : offset + kind.itemsize].reshape(-1, kind.base.itemsize)
        return lax.bitcast_convert_type(items, kind.base).reshape(kind.shape)

    def one(index: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        record = {name: unpack(take(packed, index), *place) for name, place in fields.items()}
        update: Any = records.solved if vectors.shape[1] == 1 else records.taught
        after = update(learner, record | {"window": take(windows, index)}, *take(vectors, index))
        data = [lax.bitcast_convert_type(after[name], np.uint8).ravel() for name in fields]
        return put(done[0], index, jnp.concatenate(data)), put(done[1], index, after["window"])

    return lax.fori_loop(0, count, one, (packed, windows))
