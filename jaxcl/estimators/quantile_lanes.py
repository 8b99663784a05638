"""Keep each series' learner as bytes, and run any number of them with a few compiled programs.

A *lane* is one `quantiles.State`, packed. A call takes a few lanes, and a block of rows for each.
So the cost follows the rows, however they are shared among the series.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import quantiles as learner
from jaxcl._core.forks import check_not_forked
from jaxcl._core.meshes import jit_on_cpu, without_mesh
from jaxcl._core.packing import WORD, Packer
from jaxcl._host.limits import FEW_BYTES, check_limit, check_memory
from jaxcl.quantiles.scores import covered

MOST_LANES, MOST_WORDS = 8, 2**17  # in one call. Its unused lanes cost time too.
BLOCK, FEW_ROWS = 128, 4  # rows of each lane in one call. A few rows go one at a time instead.
SMALLER = "Use fewer quantiles, or a smaller window."


class Lanes:
    """Makes, teaches and asks the lanes that have one set of options, and `width` forecasts.

    Attributes:
        packer: Packs one series' state.
        room: The number of lanes in a call.
    """

    def __init__(self, width: int, delay: int, quantiles: Any, window: Any, settings: Any) -> None:
        check_limit("forecasts", width, "Are the columns all forecasts?")
        check_limit("quantiles", len(quantiles), "Each has a regression of its own.")
        check_limit("window", 0 if window == "auto" else window, "A pivot's cost grows with it.")
        check_limit("delay", delay, "Each series keeps that many sets of coefficients.")
        given = width, quantiles, replace(settings or learner.Settings(), window=window)
        self._init = lambda: learner.init(*given, delay=delay, dtype=np.float32)
        self._levels, self.packer = len(quantiles), Packer.of(jax.eval_shape(self._init))
        check_limit("bytes of a user", WORD.itemsize * self.packer.words, SMALLER)
        self.room = min(max(MOST_WORDS // self.packer.words, 1), MOST_LANES)

    @functools.cached_property
    def blank(self) -> bytes:
        """The lane of a series that has had no rows."""
        return self.packer.pack(jax.device_get(jax.jit(self._init)()))[0].tobytes()

    def pack(self, states: learner.State) -> list[bytes]:
        """Return the lanes of some NumPy states, which have a first axis of series."""
        return [words.tobytes() for words in self.packer.pack(states)[0]]

    def unpack(self, lanes: Sequence[bytes]) -> learner.State:
        """Return the states that `pack` was given."""
        return self.packer.unpack([_words(lanes)])

    def run(
        self, work: dict[int, Any], rows: np.ndarray, answers: np.ndarray, *, learn: bool
    ) -> dict[int, bytes]:
        """Predict some lanes' rows, and return each lane as its rows leave it.

        Args:
            work: For each series, its lane, its origin and the positions of its rows.
            rows: Each row's forecasts, followed by its outcome if it is to be learned.
            answers: Each row's quantiles are written into this, followed in learning by their mean
                pinball loss and by whether they `covered` the outcome.
            learn: Whether each row is learned once it has been predicted.
        """
        check_not_forked()
        if learn and (needed := len(work) * len(self.blank)) > FEW_BYTES:
            check_memory(f"these {len(work):,} series", needed, SMALLER)
        program, after = _compiled(self.packer, learn), dict[int, bytes]()
        longest_first = sorted(work, key=lambda at: -len(work[at][2]))
        for first in range(0, len(work), self.room):
            group = longest_first[first : first + self.room]
            lanes, origins, owns = zip(*map(work.get, np.resize(group, self.room)), strict=True)
            words, origin = _words(lanes), np.array(origins)[:, None, None]
            for block in _blocks(owns[: len(group)], self.room):
                valid = block >= 0
                with without_mesh():
                    found, taught = program(words, (rows[block] - origin).astype("f4"), valid)
                found = np.array(found, float)
                found[..., : self._levels] += origin
                answers[block[valid]], words = found[valid], taught if learn else words
            if learn:
                after.update(zip(group, map(np.ndarray.tobytes, np.asarray(words)), strict=False))
        return after


shared_lanes = functools.lru_cache(16)(Lanes)


def _words(lanes: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(lanes), WORD).reshape(len(lanes), -1)


def _blocks(owns: Sequence[np.ndarray], room: int) -> list[np.ndarray]:
    """Cut some lanes' rows into blocks (room, steps), with -1 for none. The longest comes first."""
    steps = BLOCK if len(owns[0]) > FEW_ROWS else 1
    places = np.full((room, len(owns[0]) + -len(owns[0]) % steps), -1)
    for lane, own in enumerate(owns):
        places[lane, : len(own)] = own
    return np.hsplit(places, places.shape[1] // steps)


@functools.lru_cache(32)
def _compiled(packer: Packer, learn: bool) -> Callable[..., Any]:
    def one_lane(words: Array, rows: Array, valid: Array) -> tuple[Array, Array | None]:
        state, y = packer.unpack([words]), rows[:, -1]
        if not learn:
            return learner.predict(state, rows), None
        state, info = learner.step(state, rows[:, :-1], y, valid)
        loss = learner.pinball(found := info.quantiles, y, state.levels).mean(1)
        return jnp.column_stack([found, loss, covered(found, y)]), packer.pack(state)[0]

    return jit_on_cpu(jax.vmap(one_lane))
