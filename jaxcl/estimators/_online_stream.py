"""A stream's state on its device, with its record: a value that never seems to change."""

from typing import Any

import jax
import numpy as np

from jaxcl._core.forks import check_not_forked
from jaxcl._core.meshes import without_mesh
from jaxcl._core.padding import padded
from jaxcl.estimators import _online_program as _program
from jaxcl.estimators._online_program import ASKED_AT_ONCE, LEARNED_AT_ONCE, Arrays, Layout
from jaxcl.estimators._online_record import Record
from jaxcl.online import State, Status

Row = tuple[int, np.ndarray]  # a class number and the features


class Stream:
    """A single row waits to be learned until the next prediction, so that one call does both."""

    __slots__ = "_design", "_now", "_programs", "classes", "columns", "delay"

    def __init__(self, state: State, record: Record) -> None:
        check_not_forked()
        parts = _program.split(jax.device_get(state))
        layouts = [Layout.of(part) for part in parts]
        with without_mesh():
            self._design, rest = jax.device_put([*map(Layout.pack, layouts, parts)])
        self._programs = _program.programs(*layouts)
        self.classes, self.columns, self.delay = state.classes, state.columns, state.delay
        self._now: tuple[Arrays, Record, Row | None] = rest, record, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.state, self.record)

    @property
    def state(self) -> State:
        """Of NumPy arrays."""
        return self._programs.state(*jax.device_get((self._design, self._settled()[0])))

    @property
    def record(self) -> Record:
        """Of every row."""
        return self._settled()[1]

    def with_row(self, x: np.ndarray, label: int) -> "Stream":
        """After one more row."""
        return self._with(*self._settled(), (label, x))

    def with_rows(self, X: np.ndarray, y: np.ndarray) -> tuple["Stream", np.ndarray]:
        """After some rows; and what was predicted for each, or -1."""
        check_not_forked()
        (rest, record), predictions = self._settled(), np.empty(len(y), int)
        for start in range(0, len(y), LEARNED_AT_ONCE):
            own = slice(start, start + LEARNED_AT_ONCE)
            labels = padded(y[own].astype(np.int32) + 1, LEARNED_AT_ONCE) - 1
            rows = self._padded(X[own], LEARNED_AT_ONCE)
            rest, answers = self._programs.many(self._design, rest, rows, labels)
            predictions[own], drifts, status = np.asarray(answers)[: len(y[own])].T
            _check(status[-1])
            wrong = predictions[own] != y[own]
            record = record.extended(wrong.tobytes(), drifts.astype(bool).tobytes())
        return self._with(rest, record, None), predictions

    def logits(self, X: np.ndarray) -> np.ndarray:
        """(rows, `classes`)."""
        check_not_forked()
        rest, logits = self._settled()[0], np.empty((len(X), self.classes))
        with without_mesh():
            for start in range(0, len(X), ASKED_AT_ONCE):
                own = slice(start, start + ASKED_AT_ONCE)
                answer = self._programs.ask(self._design, rest, self._padded(X[own], ASKED_AT_ONCE))
                logits[own] = np.asarray(answer)[: len(X[own])]
        return logits

    def logits_of_one(self, x: np.ndarray) -> list[float]:
        """For one row, which may be empty. The row that waits is learned on the way."""
        check_not_forked()
        rest, record, waiting = self._now
        label, row = waiting or (-1, x)
        given = np.zeros(1 + 2 * self.columns, np.float32)
        given[0], given[1 : 1 + len(row)], given[1 + self.columns :][: len(x)] = label, row, x
        with without_mesh():
            rest, answer = self._programs.one(self._design, rest, given)
        prediction, drift, status, *logits = np.asarray(answer).tolist()
        _check(int(status))
        if waiting:  # Threads that race here store equal values.
            record = record.extended(bytes([prediction != label]), bytes([drift > 0]))
            self._now = rest, record, None
        return logits

    def _settled(self) -> tuple[Arrays, Record]:
        if self._now[2]:
            self.logits_of_one(np.zeros(0))
        return self._now[:2]

    def _with(self, rest: Arrays, record: Record, waiting: Row | None) -> "Stream":
        new = object.__new__(Stream)
        new._design, new._programs, new._now = self._design, self._programs, (rest, record, waiting)
        new.classes, new.columns, new.delay = self.classes, self.columns, self.delay
        return new

    def _padded(self, X: np.ndarray, rows: int) -> np.ndarray:
        result = np.zeros((rows, self.columns), np.float32)
        result[: len(X), : X.shape[1]] = X
        return result


def _check(status: int) -> None:
    if status:
        raise ValueError(Status(status).message)
