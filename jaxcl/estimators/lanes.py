"""Teach and ask a learner for each user or series, whose states are kept as lanes.

A lane's rows are run in blocks. So the cost follows the rows, however they are shared out.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.checks import require
from jaxcl._core.containers import quick_replace
from jaxcl._core.hosting import one_blas_thread, without_mesh
from jaxcl._core.lanes import Lane, LaneProgram
from jaxcl._core.packing import WORD, Packer
from jaxcl._host.limits import FEW_BYTES, check_limit, check_memory
from jaxcl.estimators.by_id import ById

BLOCK, FEW_ROWS = 128, 4  # rows of each lane in one call. A few rows go one at a time instead.

Step = Callable[[Any, Array, Array], tuple[Any, Array]]


class Lanes:
    """Makes, packs and runs the lanes of one learner, with one set of sizes.

    Args:
        init: Returns the float32 state that has had no rows.
        advice: What a message says to do if the states are too large.
        most: The most lanes in one call. Its unused lanes cost time too.
    """

    def __init__(self, init: Callable[[], Any], advice: str, most: int) -> None:
        self._init, self._advice, self._packer = init, advice, Packer.of(jax.eval_shape(init))
        self._bytes, self._most = WORD.itemsize * self._packer.words, most
        check_limit("bytes of a user", self._bytes, advice)

    @functools.cached_property
    def blank(self) -> Lane:
        """The lane that has had no rows."""
        with without_mesh():
            return self._packer.pack(jax.device_get(jax.jit(self._init)()))[0].tobytes()

    def pack(self, states: Any) -> list[Lane]:
        """Return the lanes of some NumPy states, which have a first axis of lanes."""
        return [words.tobytes() for words in self._packer.pack(states)[0]]

    def unpack(self, lanes: Sequence[Lane]) -> Any:
        """Return the states that `pack` was given."""
        return self._packer.unpack([np.frombuffer(b"".join(lanes), WORD).reshape(len(lanes), -1)])

    def check(self, states: Any, count: int) -> None:
        """Refuse what was read from a file, unless it is this many sound states."""
        leaves, structure = jax.tree.flatten(states)
        shapes = [(count, *like.shape) for like in self._packer.leaves]
        fits = structure == self._packer.structure and [x.shape for x in leaves] == shapes
        require(fits and not any(np.isnan(x).any() for x in leaves), "its learners are unsound")

    @one_blas_thread  # On a CPU, XLA calls SciPy's LAPACK.
    def run(
        self, step: Step, work: dict[int, tuple[Lane, np.ndarray]], rows: Any, answers: np.ndarray
    ) -> dict[int, Lane]:
        """Run each of some lanes through its own rows, and return the lanes as those leave them.

        Args:
            step: A function `(state, rows, count)`, for a block of rows of which the first
                `count` are real. It returns the new state, or None if it only predicts, and a row
                of answers for each row. It is compiled once, so it must not be made for the call.
            work: For each owner, its lane and the positions of its rows.
            rows: A matrix of numbers, which the step gets as float32.
            answers: A matrix with as many rows, into which the answers are written.
        """
        lanes = {at: lane for at, (lane, _) in work.items()}
        for length, blocks in _rounds({at: own for at, (_, own) in work.items()}):
            shape, size = (length, rows.shape[1]), length * answers.shape[1]
            program = _compiled(step, self._packer, shape, self._most)
            for group in program.groups(blocks):
                given = [(lanes[at], *_block(rows[own], length)) for at, own in group]
                results = itertools.chain.from_iterable(program.start(given))
                for (at, own), words in zip(group, results, strict=True):
                    answers[own] = words[:size].view(np.float32).reshape(length, -1)[: len(own)]
                    lanes[at] = words[size:].tobytes() or lanes[at]
        return lanes

    def check_memory(self, count: int, owners: str) -> None:
        """Refuse to teach this many `owners` if their new lanes would not fit beside the old."""
        if (needed := count * self._bytes) > FEW_BYTES:
            check_memory(f"these {count:,} {owners}", needed, self._advice)


def with_lanes(members: ById, lane_of: Callable[[Any], Lane] = lambda _: b"") -> ById:
    """Return the members with other lanes, or with none: a lane's layout is not fit to be saved."""
    return ById({name: quick_replace(each, lane=lane_of(each)) for name, each in members.items()})


def _rounds(owns: dict[int, np.ndarray]) -> Iterator[tuple[int, list[tuple[int, np.ndarray]]]]:
    """Cut each lane's rows into blocks. Yield a length, and the next block of some lanes."""
    for length in (BLOCK, 1):
        left = {at: own for at, own in owns.items() if (len(own) > FEW_ROWS) == (length > 1)}
        while left:
            yield length, [(at, own[:length]) for at, own in left.items()]
            left = {at: own[length:] for at, own in left.items() if len(own) > length}


def _block(rows: np.ndarray, length: int) -> tuple[np.ndarray, bytes]:
    block = np.zeros((length, rows.shape[1]), np.float32)
    block[: len(rows)] = rows
    return block, struct.pack("i", len(rows))


@functools.lru_cache(64)
def _compiled(step: Step, packer: Packer, shape: tuple, most: int) -> LaneProgram:
    def one_lane(own: tuple[Array, Array, Array]) -> Array:
        state, answers = step(packer.unpack(own[:1]), *own[1:])
        lane = () if state is None else packer.pack(state)
        return jnp.concatenate([answers.astype(np.float32).ravel().view(WORD), *lane])

    own = np.empty(packer.words, WORD), np.empty(shape, np.float32), np.int32(0)
    return LaneProgram(one_lane, Packer.of(own), most)
