"""All that a `QuantileEnsemble` has learned, in memory and in a file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl import quantiles
from jaxcl._core.checks import require
from jaxcl._core.codes import rows_by_code
from jaxcl._core.containers import container
from jaxcl._core.packing import Packer
from jaxcl._host.ids import Id, check_saved
from jaxcl._host.limits import FEW_BYTES, check_memory
from jaxcl.estimators.by_id import ById, Roster
from jaxcl.estimators.quantile_lanes import SMALLER, Lanes, shared_lanes
from jaxcl.tables.schema import Schema

ERRORS_KEPT = 100
# What is kept of a series beside its learner.
TALLY = np.dtype(
    [
        ("delay", "i8"),  # its learner's
        ("origin", "f8"),  # It is subtracted from each row, since the learner is float32.
        ("time", "f8"),  # the latest that was learned, or NaN
        ("rows", "i8"),
        ("loss", "f8"),  # the sum of the rows' mean pinball losses, just before they were learned
        ("covered", "i8"),  # the number of rows that were then `covered`
        ("errors", "f4", ERRORS_KEPT),  # a ring of the mean forecast's latest, for `jaxcl evaluate`
    ]
)
NEW_TALLY = np.array((0, 0, np.nan, 0, 0, 0, np.nan), TALLY).tobytes()


class Series(NamedTuple):
    """What one series has taught: its `TALLY`, and its learner. A new series has no learner yet."""

    tally: bytes = NEW_TALLY
    lane: bytes = b""


def tallies_of(some: Sequence[Series]) -> np.ndarray:
    """Return a new array of these series' tallies."""
    return np.frombuffer(bytearray().join([series.tally for series in some]), TALLY)


def covered(predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return whether each outcome lies within its quantiles or, if there is one, at or below it."""
    return (y <= predicted.max(1)) & ((y >= predicted.min(1)) | (predicted.shape[1] == 1))


def mean_forecast(X: np.ndarray) -> np.ndarray:
    """Return the mean of each row's forecasts, or NaN if it has none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(X, 1) / np.isfinite(X).sum(1)


@container
class SeriesRoster(Roster):
    """The series, as the roster's members. In its methods, `codes` number each row's series."""

    def lanes(self, delay: int) -> Lanes:
        """Return what makes, teaches and asks the lanes that have this delay."""
        options = self.options
        return shared_lanes(self.columns.count, options["quantiles"], options["window"], delay)

    def rows(self) -> int:
        """Return the number of rows that all series have had."""
        return int(tallies_of(list(self.members.values()))["rows"].sum())

    def predicted(self, names: list[Id], codes: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Return the quantiles of some rows of known series."""
        some = self.members.get_each(names, Series())
        origins = tallies_of(some)["origin"][codes, None]
        X, found = X - origins, np.empty((len(X), len(self.options["quantiles"])))
        for delay, own, lanes in _by_delay(some):
            rows = np.isin(codes, own)
            places = own.searchsorted(codes[rows])
            found[rows], _ = self.lanes(delay).run(lanes, places, X[rows], learn=False)
        return found + origins

    def is_late(self, names: list[Id], codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return whether each row comes too late: its series has learned that time, or a later."""
        return times <= tallies_of(self.members.get_each(names, Series()))["time"][codes]

    def taught(
        self, names: list[Id], codes: np.ndarray, X: np.ndarray, y: Any, times: Any, delay: int
    ) -> tuple[dict[Id, Series], np.ndarray]:
        """Return the series after these rows, and each row's quantiles from before it was learned.

        The rows must be sorted by series, and then by time.
        """
        lanes, some = self.lanes(delay), self.members.get_each(names, Series())
        if (needed := len(names) * len(lanes.blank)) > FEW_BYTES:
            check_memory(f"these {len(names):,} series", needed, SMALLER)
        tallies = tallies_of(some)
        before = [*map(self._lane_with, some, tallies["delay"].tolist(), [delay] * len(some))]

        # A series is measured from the smallest number in its first row, since one may be wild.
        rows, mean = np.column_stack([X, y]), mean_forecast(X)
        places = tallies["rows"][codes] + np.arange(len(y)) - codes.searchsorted(codes)
        first = rows[places == 0]
        tallies["origin"][codes[places == 0]] = first[
            range(len(first)), np.nanargmin(abs(first), 1)
        ]
        origins = tallies["origin"][codes, None]
        found, after = lanes.run(before, codes, rows - origins, learn=True)
        found += origins
        found[np.isnan(mean) & (places <= delay)] = 0  # The origin would give the outcome away.

        levels, tallies["delay"] = np.array(self.options["quantiles"]), delay
        tallies["errors"][codes, places % ERRORS_KEPT] = y - mean
        np.fmax.at(tallies["time"], codes, times)
        np.add.at(tallies["rows"], codes, 1)
        np.add.at(tallies["loss"], codes, quantiles.pinball(found, y, levels).mean(1))
        np.add.at(tallies["covered"], codes, covered(found, y))
        return dict(zip(names, _series(tallies, after), strict=True)), found

    def stored(self) -> "StoredSeries":
        """Return the same series as a few named arrays, which is how they are saved."""
        every = list(self.members.values())
        learners = {delay: self.lanes(delay).unpack(lanes) for delay, _, lanes in _by_delay(every)}
        tallies = tallies_of(every)
        fields = {name: tallies[name].copy() for name in TALLY.names or ()}
        return StoredSeries(self.options, self.columns, list(self.members), fields, learners)

    def _lane_with(self, series: Series, own_delay: int, delay: int) -> bytes:
        """Return a series' lane as it is with some delay."""
        if not series.lane or delay == own_delay:
            return series.lane or self.lanes(delay).blank
        state = self.lanes(own_delay).unpack([series.lane]).delayed(delay)
        return self.lanes(delay).pack(jax.device_get(state))[0]


@container
class StoredSeries:
    """A `SeriesRoster` in a file. It has a few arrays, however many series there are.

    Attributes:
        series: The ids, in their order of arrival.
        tallies: Each field of `TALLY`, for every series.
        learners: For each delay, the states of the series that have it.
    """

    options: dict[str, Any]
    columns: Schema
    series: list[Id]
    tallies: dict[str, np.ndarray]
    learners: dict[int, quantiles.State]

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        check_saved("series", self.series)
        tallies, empty = self._tallies(), SeriesRoster(self.options, self.columns, ById())
        is_sound = (tallies["rows"] > 0) & (tallies["covered"] >= 0) & (tallies["loss"] >= 0)
        is_sound &= np.isfinite(tallies["origin"])
        require(is_sound.all(), "its tallies hold a number that is out of range")
        for delay, own in rows_by_code(tallies["delay"]):
            states = self.learners[delay]
            fits = (
                Packer.of(jax.tree.map(lambda leaf: leaf[0], states)) == empty.lanes(delay).packer
            )
            for leaf in jax.tree.leaves(states):
                require(fits and len(leaf) == len(own), "its learners have a wrong shape")
                require(not np.isnan(leaf).any(), "its learners hold NaN")

    def restored(self) -> SeriesRoster:
        """Return the roster that was stored."""
        tallies, empty = self._tallies(), SeriesRoster(self.options, self.columns, ById())
        packed = {delay: iter(empty.lanes(delay).pack(x)) for delay, x in self.learners.items()}
        members = _series(tallies, [next(packed[delay]) for delay in tallies["delay"].tolist()])
        return SeriesRoster(
            self.options, self.columns, ById(zip(self.series, members, strict=True))
        )

    def _tallies(self) -> np.ndarray:
        tallies = np.empty(len(self.series), TALLY)
        for name in TALLY.names or ():
            require(self.tallies[name].shape == tallies[name].shape, f"its {name} do not fit")
            tallies[name] = self.tallies[name]
        return tallies


def _series(tallies: np.ndarray, lanes: list[bytes]) -> Iterator[Series]:
    return map(Series, tallies.view(f"V{TALLY.itemsize}").tolist(), lanes)


def _by_delay(some: Sequence[Series]) -> Iterator[tuple[int, np.ndarray, list[bytes]]]:
    """Yield each delay that some series have, with those series' positions and their lanes."""
    for delay, own in rows_by_code(tallies_of(some)["delay"]):
        yield delay, own, [some[at].lane for at in own]
