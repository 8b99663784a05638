"""The lanes of an ensemble: how they are laid out, made and taught.

A lane is one user's learner for one contrast. It is a record (see `records`) packed into bytes: the
weights, the status, the other arrays, and last the window. The window takes one byte a number while
all its votes are hard ones, and otherwise four.
"""

import functools
import itertools
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcl._core.checks import require
from jaxcl._core.containers import LARGEST, container
from jaxcl._core.hosting import check_not_forked
from jaxcl._core.lanes import Lane, LaneProgram
from jaxcl._core.packing import WORD, Packer
from jaxcl._core.padding import bucket, padded
from jaxcl.ensemble import records
from jaxcl.ensemble._committee import Settings
from jaxcl.ensemble._learner import Learner, Tableau
from jaxcl.ensemble.records import Record

MOST_LANES = 6  # in one call
OVERHEAD = 100  # bytes of Python's own for each lane
SLACK = 1e-3  # by which rounding may take a weight or an agreement out of its range
RANGES: dict[str, Any] = dict.fromkeys([*records.COUNTS, "squares", "counts"], (0, LARGEST))
RANGES |= {"basis": (-1, 1), "window": (-1 - SLACK, 1 + SLACK)}


@container
class LaneKind:
    """All that is the same for the lanes of one ensemble. Its methods read, make and teach them.

    Attributes:
        learner: A `Tableau` or a `Committee`, whose numbers are Python's own.
        settings: The committee's numbers.
        experts: The number of experts.
        signed: Whether the weights end with a bias.
        added: The experts that came after learning began. A blank lane gives them no weight.
    """

    learner: Learner
    settings: Settings
    experts: int
    signed: bool
    added: tuple[int, ...]

    @functools.cached_property
    def blank_record(self) -> Record:
        """The record with no rows and equal weights. Every record has its shapes and dtypes."""
        founders = ~np.isin(np.arange(self.experts), self.added)
        return records.blank(self.learner, self.settings, founders / founders.sum(), self.signed)

    @functools.cached_property
    def blank(self) -> Lane:
        """That record as a lane."""
        return self.pack(self.blank_record)[0]

    @functools.cached_property
    def record_bytes(self) -> int:
        """The length of a lane before its window."""
        return Packer.of(_without_window(self.blank_record)).words * WORD.itemsize

    def lane_bytes(self, soft: bool) -> int:
        """Return the memory that a lane takes, if its votes are hard or if they are soft."""
        return OVERHEAD + self.record_bytes + (4 if soft else 1) * self.blank_record["window"].size

    def weights(self, lanes: Sequence[Lane]) -> np.ndarray:
        """Return the weights (lanes, experts), followed by the bias if there is one."""
        width = self.experts + self.signed
        joined = bytearray().join([lane[: 4 * width] for lane in lanes])
        return np.frombuffer(joined, np.float32).reshape(-1, width)

    def odds(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the log-odds of each contrast's first side. The last axis is the experts'."""
        return self.settings.sharpness * (outputs * weights).sum(-1, float)

    def status(self, lanes: Iterable[Lane]) -> int:
        """Return the `ist.Status` flags that any of these lanes has."""
        flags = 0
        for lane in lanes:
            flags |= struct.unpack_from("i", lane, 4 * (self.experts + self.signed))[0]
        return flags

    def unpack(self, lanes: Sequence[Lane]) -> Record:
        """Return some lanes of equal length as one record, with a first axis of lanes."""
        data = np.frombuffer(b"".join(lanes), np.uint8).reshape(len(lanes), -1)
        words, windows = np.split(data, [self.record_bytes], axis=1)
        windows = windows.view(np.int8 if len(lanes[0]) == len(self.blank) else np.float32)
        record = Packer.of(_without_window(self.blank_record)).unpack([words.view(WORD)])
        return {**record, "window": windows.reshape(len(lanes), -1, self.experts)}

    def pack(self, record: Record) -> list[Lane]:
        """Return the lanes of a NumPy record, which may have a first axis of lanes."""
        [words] = Packer.of(_without_window(self.blank_record)).pack(_without_window(record))
        words = np.atleast_2d(words)
        return _lanes(words, record["window"].reshape(len(words), -1))

    def check(self, record: Record, lanes: int) -> None:
        """Refuse what was read from a file, unless it is a sound record of this many lanes."""
        ranges = RANGES | {"queued": (0, len(self.blank_record.get("queue", ())))}
        ranges |= {} if self.signed else {"weights": (-SLACK, 1 + SLACK)}
        for name, like in self.blank_record.items():
            values, (low, high) = record[name], ranges.get(name, (-LARGEST, LARGEST))
            fits = values.shape == (lanes, *like.shape) and np.can_cast(values.dtype, like.dtype)
            is_sound = fits and low <= values.min() and values.max() <= high
            require(is_sound, f"its lanes' {name!r} has a wrong shape, or a number out of range")

    def from_offline_rows(self, agreement: np.ndarray) -> Lane:
        """Return the lane that new users start from, given the offline rows' agreements.

        One tableau with no prior share starts at the optimum of the last rows, as published. For
        any other learner the rows give the prior, and the window is left for the user's own rows.
        """
        check_not_forked()
        if not isinstance(self.learner, Tableau) or self.learner.prior_share:
            rows = padded(agreement, bucket(len(agreement), 1024, 4))
            record = records.from_offline_rows(self.learner, rows, self.settings, self.signed)
            return self.pack(jax.device_get(record))[0]
        rows = agreement[-self.learner.window :]
        window = {"window": padded(rows, self.learner.window), "entered": np.array(len(rows))}
        lanes = self.pack({**self.blank_record, **window})
        return next(self.advance(lanes, lanes, None))

    def advance(
        self, lanes: Sequence[Lane], starts: Sequence[Lane], rows: Sequence[np.ndarray] | None
    ) -> Iterator[Lane]:
        """Begin to teach each lane one row, and return an iterator over the new lanes.

        Args:
            lanes: The lanes as they are.
            starts: For each, the lane that it started from.
            rows: For each, a float32 agreement. With None, each lane is `records.solved` instead.
        """
        program, size = self._programs[rows is not None], self.record_bytes

        def pieces(at: int) -> tuple[Any, ...]:
            lane, window = lanes[at], lanes[at][size:]
            if len(lane) == len(self.blank):
                window = np.frombuffer(window, np.int8).astype(np.float32).tobytes()
            row = b"" if rows is None else rows[at]
            return self._numbers, lane[:size], window, starts[at][:size], row

        groups, split = program.groups(range(len(lanes))), size // WORD.itemsize
        started = (program.start(list(map(pieces, group))) for group in groups)
        calls = itertools.chain(next(started, ()), itertools.chain.from_iterable(started))
        return (lane for x in calls for lane in _lanes(x[:, :split], x[:, split:].view(np.float32)))

    @property
    def _float32_learner(self) -> Learner:
        return jax.tree.map(lambda x: np.array(x, np.float32), self.learner)

    @functools.cached_property
    def _numbers(self) -> bytes:
        """The learner's numbers. They go in with each lane, so that new ones need no compiling."""
        learner = self._float32_learner
        return b"".join(Packer.of(learner).pack(learner))

    @functools.cached_property
    def _programs(self) -> list[LaneProgram]:
        """The program that solves, and the one that teaches."""
        record, window = _without_window(self.blank_record), self.blank_record["window"]
        given = self._float32_learner, record, window, record
        return [_compiled(Packer.of((*given, row))) for row in (None, record["weights"])]


shared_kind = functools.lru_cache(16)(LaneKind)  # Equal kinds make their blank lane only once.


def _without_window(record: Record) -> Record:
    """Put a record's arrays in the order of a lane's bytes."""
    names = ["weights", "status", *sorted(record.keys() - {"weights", "status", "window"})]
    return OrderedDict((name, record[name]) for name in names)


def _lanes(words: np.ndarray, windows: np.ndarray) -> list[Lane]:
    """Join packed records to their flat windows, which become int8 where that loses nothing."""
    hard = windows.astype(np.int8, copy=False)
    is_hard = [True] * len(hard) if hard is windows else (hard == windows).all(1).tolist()
    chosen = (hard[at] if is_hard[at] else windows[at] for at in range(len(words)))
    return [head.tobytes() + window.tobytes() for head, window in zip(words, chosen, strict=True)]


@functools.lru_cache(16)
def _compiled(own: Packer) -> LaneProgram:
    """Return the program for some learner's lanes.

    `own` packs the learner, a lane's record, its window, its start's record, and a row or None.
    """
    _, record, window, _, _ = own.structure.unflatten(own.leaves)
    result = Packer.of((record, window))

    def one_lane(lane: tuple[Any, ...]) -> Array:
        learner, record, window, start, row = lane
        given = learner, {**record, "window": window}, start
        after = records.solved(*given) if row is None else records.taught(*given, row)
        return result.pack((_without_window(after), after["window"]))[0]

    longest = max(like.size for like in record.values())
    return LaneProgram(one_lane, own, MOST_LANES, kernel=longest)
