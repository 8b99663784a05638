"""How a stream's predictions have fared, in a space that does not grow."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxcl.selection.forecast import interval

RECENT_ROWS, MOST_SPANS, MOST_DRIFTS = 1000, 200, 1000
FIRST_SPAN = 25  # rows
BATCHES = 20  # whose errors' spread shows how mistakes bunch


@dataclass(frozen=True)
class RunningError:
    """The share of the latest rows that were predicted wrongly before they were learned."""

    error: float
    low: float  # `low` to `high` is a 90% interval
    high: float
    rows: int

    def __str__(self) -> str:
        interval = f"90% interval {self.low:.1%} to {self.high:.1%}"
        return f"{self.error:.1%} error on the last {self.rows:,} rows ({interval})"


class Record(NamedTuple):
    """Nothing in it depends on where the stream was cut into batches."""

    rows: int = 0
    mistakes: int = 0
    recent: bytes = b""  # a byte for each of the latest rows: 1 for a mistake
    span: int = FIRST_SPAN  # It doubles as often as is needed.
    totals: tuple[int, ...] = ()  # the mistakes up to the end of each whole span
    drifts: tuple[int, ...] = ()  # the latest rows that marked one, counted from 0

    def extended(self, wrong: bytes, drifts: bytes) -> "Record":
        """With some more rows, and for each a byte that is 0 or 1."""
        span, totals, marked = self.span, self.totals, self.drifts
        for end in range(span - self.rows % span, len(wrong) + 1, span):
            totals += (self.mistakes + wrong.count(1, 0, end),)
        while len(totals) > MOST_SPANS:
            span, totals = 2 * span, totals[1::2]
        if 1 in drifts:
            marked += tuple(row for row, mark in enumerate(drifts, self.rows) if mark)
        rows, mistakes = self.rows + len(wrong), self.mistakes + wrong.count(1)
        recent = (self.recent + wrong)[-RECENT_ROWS:]
        return Record(rows, mistakes, recent, span, totals, marked[-MOST_DRIFTS:])

    def running_error(self) -> RunningError:
        """Mistakes that come in bunches tell less, so the rows then count as fewer."""
        wrong = np.frombuffer(self.recent, np.uint8)
        if len(wrong) == 0:
            raise ValueError("no row has been learned, so there is no running error")
        error, batches = float(wrong.mean()), np.array_split(wrong, min(BATCHES, len(wrong)))
        ends = interval(error, len(wrong), np.array([each.mean() for each in batches]), 0)
        return RunningError(error, *ends, len(wrong))

    def history(self) -> pd.DataFrame:
        """Each span's `start`, `rows` and `error`. The last may be short."""
        starts = np.arange(0, self.rows, self.span)
        rows = np.diff([*starts, self.rows])
        mistakes = np.diff([0, *self.totals, self.mistakes])[: len(rows)]
        return pd.DataFrame({"start": starts, "rows": rows, "error": mistakes / rows})
