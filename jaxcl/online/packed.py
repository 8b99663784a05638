"""Drive one stream from Python, with as few and as cheap compiled calls as can be.

The state stays on its device, packed into a few arrays. The part that never changes, the design,
is passed to each call but never returned. A single row is not learned at once. It waits for the
next prediction, so that one call does both.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.batching import fused
from jaxcl._core.checks import require
from jaxcl._core.containers import container, quick_replace
from jaxcl._core.hosting import check_not_forked, without_mesh
from jaxcl._core.packing import Packer
from jaxcl.online._functions import init
from jaxcl.online._stream import BLOCK, State, Status, learn_block, mixed_logits
from jaxcl.online.error_log import ErrorLog

LARGEST_PACKED = 1024  # numbers in one array
LEARNED_AT_ONCE, SCORED_AT_ONCE = 8 * BLOCK, 64  # rows

Arrays = tuple[Any, ...]


class PackedStream:
    """A stream's float32 state, with the log of its errors. Learning returns a new one.

    Rows may have fewer columns than there is room for, and NaN stands for a gap.

    Attributes:
        columns: The number of columns that there is room for.
        classes: The number of classes that there is room for.
        delay: The number of rows by which each label is late.
    """

    def __init__(self, state: State, log: ErrorLog | None = None) -> None:
        check_not_forked()
        parts = jax.device_get((state.design, _without_design(state)))
        packers = [Packer.of(part, LARGEST_PACKED) for part in parts]
        with without_mesh():
            self._design, rest = jax.device_put(list(map(Packer.pack, packers, parts)))
        self._programs = _programs(*packers)
        self.columns, self.classes, self.delay = state.columns, state.classes, state.delay
        # The rest of the state, the log, and a waiting row's class number, weight and features.
        self._now: tuple[Arrays, ErrorLog, Any] = rest, log or ErrorLog(), None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStream, (self.state, self.log)

    @property
    def state(self) -> State:
        """The state after every row, as NumPy arrays."""
        return self._programs.state(*jax.device_get((self._design, self._caught_up()[0])))

    @property
    def log(self) -> ErrorLog:
        """The log of every row."""
        return self._caught_up()[1]

    def stored(self) -> "StoredStream":
        """Return the stream with its arrays unpacked, which is how it is saved."""
        return StoredStream(self.state, self.log)

    def with_row(self, x: np.ndarray, label: int, weight: float) -> "PackedStream":
        """Return the stream after one more row, which waits to be learned."""
        return quick_replace(self, _now=(*self._caught_up(), (label, weight, x)))

    def with_rows(self, X: np.ndarray, y: np.ndarray) -> tuple["PackedStream", np.ndarray]:
        """Return the stream after some rows, and the class that was predicted for each, or -1."""
        (rest, log), predictions = self._caught_up(), np.empty(len(y), int)
        for start in range(0, len(y), LEARNED_AT_ONCE):
            own = slice(start, start + LEARNED_AT_ONCE)
            rows, labels = self._padded(X[own], LEARNED_AT_ONCE), np.full(LEARNED_AT_ONCE, -1, "i4")
            labels[: len(y[own])] = y[own]
            rest, answers = self._run(self._programs.learn_many, rest, rows, labels)
            predictions[own], drifts, status = np.asarray(answers)[: len(y[own])].T
            _check_status(status[-1])
            wrong = predictions[own] != y[own]
            log = log.extended(y[own].tolist(), wrong.tobytes(), (drifts > 0).tobytes())
        return quick_replace(self, _now=(rest, log, None)), predictions

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Return the log-probabilities (rows, `classes`) of some rows."""
        rest, logits = self._caught_up()[0], np.empty((len(X), self.classes))
        for start in range(0, len(X), SCORED_AT_ONCE):
            rows = X[start : start + SCORED_AT_ONCE]
            found = self._run(self._programs.score, rest, self._padded(rows, SCORED_AT_ONCE))
            logits[start : start + len(rows)] = np.asarray(found)[: len(rows)]
        return logits

    def logits_of_one(self, x: np.ndarray) -> list[float]:
        """Return the log-probabilities of one row. The same call learns the row that waits."""
        rest, log, waiting = self._now
        label, weight, row = waiting or (-1, 1, x)
        given = np.zeros(2 + 2 * self.columns, np.float32)
        given[0], given[1] = label, weight
        given[2 : 2 + len(row)], given[2 + self.columns :][: len(x)] = row, x
        rest, answer = self._run(self._programs.learn_and_score, rest, given)
        prediction, drift, status, *logits = np.asarray(answer).tolist()
        _check_status(int(status))
        if waiting:  # Threads that race here store equal values.
            log = log.extended([label], bytes([prediction != label]), bytes([drift > 0]))
            self._now = rest, log, None
        return logits

    def _run(self, program: Any, *arguments: Any) -> Any:
        check_not_forked()
        with without_mesh():
            return program(self._design, *arguments)

    def _caught_up(self) -> tuple[Arrays, ErrorLog]:
        if self._now[2]:
            self.logits_of_one(np.zeros(0))
        return self._now[:2]

    def _padded(self, X: np.ndarray, rows: int) -> np.ndarray:
        result = np.zeros((rows, self.columns), np.float32)
        result[: len(X), : X.shape[1]] = X
        return result


@container
class StoredStream:
    """A `PackedStream` in a file."""

    state: State
    log: ErrorLog

    def check(self) -> None:
        """Refuse a state whose arrays are not shaped as `init` shapes them, or are not finite."""
        state, late = self.state, self.state.late
        sizes = state.columns, state.classes, state.design.settings
        drawn = state.columns * (state.design.settings.features // 2)  # `init` really draws these.
        require(drawn <= state.design.frequencies.size, "its stream has too few frequencies")
        blank = jax.eval_shape(lambda: init(*sizes, delay=state.delay, dtype=np.float32))
        require(Packer.of(state) == Packer.of(blank), "its stream has an array of a wrong shape")
        # Only the rows whose labels are on their way may have gaps.
        state = replace(state, late=late and replace(late, X=late.X[~np.isnan(late.X)]))
        require(all(np.isfinite(x).all() for x in jax.tree.leaves(state)), "its stream holds NaN")

    def restored(self) -> PackedStream:
        """Return the stream that was stored."""
        return PackedStream(self.state, self.log)


class _Programs:
    """The compiled programs of one size of stream. Each takes the design, and then the rest."""

    def __init__(self, design: Packer, rest: Packer) -> None:
        self._design, self._rest = design, rest
        self.learn_and_score = jax.jit(self._learn_and_score)
        self.learn_many = jax.jit(self._learn_many)
        self.score = jax.jit(lambda design, rest, X: mixed_logits(self.state(design, rest), X))

    def state(self, design: Arrays, rest: Arrays) -> State:
        return replace(self._rest.unpack(rest), design=self._design.unpack(design))

    def _learn_and_score(self, design: Arrays, rest: Arrays, given: Array) -> tuple[Arrays, Array]:
        """Learn one row, unless its label is negative, and then score another.

        `given` holds the label, its weight and the two rows. The answer holds the first row's
        prediction, its drift and the status, followed by the second row's logits.
        """

        def kernel(design: Arrays, rest: Arrays, given: Array) -> tuple[Arrays, Array]:
            label, (x, asked) = given[:1], given[2:].reshape(2, 1, -1)
            state = self.state(design, rest)
            state, info = learn_block(state, x, label, label >= 0, gaps=True, weight=given[1])
            parts = info.prediction, info.drift, state.status, mixed_logits(state, asked)
            answer = jnp.concatenate([part.ravel().astype(np.float32) for part in parts])
            return self._rest.pack(_without_design(state)), answer

        return fused(kernel, self.state(design, rest).largest_sum, design, rest, given)

    def _learn_many(self, design: Arrays, rest: Arrays, X: Array, y: Array) -> tuple[Arrays, Array]:
        """Learn the rows before the first negative label.

        The answer has a line for each row, with its prediction, its drift and the status.
        """
        X, y = X.reshape(-1, BLOCK, X.shape[1]), y.reshape(-1, BLOCK)
        start = self.state(design, rest)

        def turn(at: Array, so_far: tuple[State, Array]) -> tuple[State, Array]:
            state = replace(so_far[0], design=start.design)
            state, info = learn_block(state, X[at], y[at], y[at] >= 0, gaps=True)
            parts = jnp.broadcast_arrays(info.prediction, info.drift, state.status)
            return _without_design(state), so_far[1].at[at].set(jnp.stack(parts, 1))

        first = _without_design(start), jnp.zeros((*y.shape, 3), np.int32)
        state, answers = lax.fori_loop(0, (y[:, 0] >= 0).sum(), turn, first)
        return self._rest.pack(state), answers.reshape(-1, 3)


_programs = functools.lru_cache(64)(_Programs)


def _without_design(state: Any) -> State:
    return replace(state, design=None)


def _check_status(status: int) -> None:
    if status:
        raise ValueError(Status(status).message)
