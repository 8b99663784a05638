"""Keep each series' learner as bytes, and run any number of them with a few compiled programs.

A *lane* is one `quantiles.State`, packed. A call takes a few lanes, and a block of rows for each.
So the cost follows the rows, however they are shared among the series.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcl import quantiles
from jaxcl._core.forks import check_not_forked
from jaxcl._core.meshes import jit_on_cpu, without_mesh
from jaxcl._core.packing import WORD, Packer
from jaxcl._host.limits import check_limit

MOST_LANES, MOST_WORDS = 8, 2**17  # in one call. Its unused lanes cost time too.
BLOCK, FEW_ROWS = 128, 4  # rows of each lane in one call. A few rows go one at a time instead.
SMALLER = "Use fewer quantiles, or a smaller window."


class Lanes:
    """Makes, teaches and asks the lanes that have one set of options.

    Attributes:
        packer: Packs one series' state.
        room: The number of lanes in a call.
    """

    def __init__(self, forecasts: int, levels: tuple[float, ...], window: Any, delay: int) -> None:
        check_limit("forecasts", forecasts, "Are the columns all forecasts?")
        check_limit("quantiles", len(levels), "Each has a regression of its own.")
        check_limit("window", 0 if window == "auto" else window, "A pivot's cost grows with it.")
        check_limit("delay", delay, "Each series keeps that many sets of coefficients.")
        given = forecasts, np.array(levels), quantiles.Settings(window=window)
        self._init = lambda: quantiles.init(*given, delay=delay, dtype=np.float32)
        self._levels, self.packer = len(levels), Packer.of(jax.eval_shape(self._init))
        check_limit("bytes of a user", WORD.itemsize * self.packer.words, SMALLER)
        self.room = min(max(MOST_WORDS // self.packer.words, 1), MOST_LANES)

    @functools.cached_property
    def blank(self) -> bytes:
        """The lane of a series that has had no rows."""
        return self.packer.pack(jax.device_get(jax.jit(self._init)()))[0].tobytes()

    def pack(self, states: quantiles.State) -> list[bytes]:
        """Return the lanes of some NumPy states, which have a first axis of series."""
        return [words.tobytes() for words in self.packer.pack(states)[0]]

    def unpack(self, lanes: Sequence[bytes]) -> quantiles.State:
        """Return the states that `pack` was given."""
        return self.packer.unpack([_words(lanes)])

    def status(self, lane: bytes) -> int:
        """Return a lane's `quantiles.Status` flags."""
        return int(self.unpack([lane]).status[0])

    def run(
        self, lanes: Sequence[bytes], codes: np.ndarray, rows: np.ndarray, *, learn: bool
    ) -> tuple[np.ndarray, list[bytes]]:
        """Return each row's quantiles, and the lanes as the rows leave them.

        Args:
            lanes: The lanes as they are.
            codes: Each row's position among them.
            rows: Each row's forecasts, followed by its outcome if it is to be learned.
            learn: Whether each row is learned once it has been predicted.
        """
        check_not_forked()
        program, after = _compiled(self.packer, learn), list(lanes)
        answers = np.empty((len(rows), self._levels))
        for group, blocks in _in_blocks(codes, self.room):
            words = _words([lanes[at] for at in np.resize(group, self.room)])
            for valid, own in blocks:
                block = np.zeros((*valid.shape, rows.shape[1]), np.float32)
                block[valid] = rows[own]
                with without_mesh():
                    found, taught = program(words, block, valid)
                answers[own], words = np.asarray(found)[valid], taught if learn else words
            if learn:
                for at, lane in zip(group, np.asarray(words), strict=False):
                    after[at] = lane.tobytes()
        return answers, after


shared_lanes = functools.lru_cache(16)(Lanes)


def _words(lanes: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(lanes), WORD).reshape(len(lanes), -1)


def _in_blocks(codes: np.ndarray, room: int) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Yield groups of lanes that have about as many rows, each with the blocks of those rows.

    A block is a mask (room, steps), and the rows that belong where it is true.
    """
    order, counts = codes.argsort(kind="stable"), np.bincount(codes)
    starts, longest_first = counts.cumsum() - counts, (-counts).argsort(kind="stable")
    for first in range(0, len(counts), room):
        group, lengths = longest_first[first : first + room], np.zeros((room, 1), int)
        lengths[: len(group), 0] = counts[group]
        steps, blocks = np.arange(BLOCK if lengths[0] > FEW_ROWS else 1), []
        for done in range(0, counts[group[0]], len(steps)):
            valid = done + steps < lengths
            lane, step = valid.nonzero()
            blocks.append((valid, order[starts[group[lane]] + done + step]))
        yield group, blocks


@functools.lru_cache(32)
def _compiled(packer: Packer, learn: bool) -> Callable[..., Any]:
    def one_lane(words: Array, rows: Array, valid: Array) -> tuple[Array, Array | None]:
        state = packer.unpack([words])
        if not learn:
            return quantiles.predict(state, rows), None
        state, info = quantiles.step(state, rows[:, :-1], rows[:, -1], valid)
        return info.quantiles, packer.pack(state)[0]

    return jit_on_cpu(jax.vmap(one_lane))
