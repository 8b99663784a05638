"""A log of a stream's mistakes and drifts, in a space that does not grow with the rows."""

import operator

from jaxcl._core.checks import require, whole
from jaxcl._core.containers import checked, container

RECENT_ROWS, MOST_SPANS, MOST_DRIFTS = 1000, 200, 1000


@container
class ErrorLog:
    """How a stream's rows were predicted. It does not depend on how they were cut into batches.

    Attributes:
        rows: The number of rows so far.
        mistakes: How many of them were predicted wrongly.
        recent: One byte for each of the latest rows: 1 for a mistake, and otherwise 0.
        span: The number of rows in a span. It doubles whenever there would be too many spans.
        totals: The number of mistakes up to the end of each whole span.
        drifts: The latest rows that marked a drift, counted from 0.
        changes: As `recent`, for the guess that the last label repeats. An old file has none.
        last_label: The latest row's class number, or -1 if it is not known.
    """

    rows: int = checked(whole(0), default=0)
    mistakes: int = checked(whole(0), default=0)
    recent: bytes = b""
    span: int = checked(whole(1), default=25)
    totals: tuple[int, ...] = ()
    drifts: tuple[int, ...] = ()
    changes: bytes = b""
    last_label: int = checked(whole(-1), default=-1)

    def extended(self, labels: list[int], wrong: bytes, drifts: bytes) -> "ErrorLog":
        """Return the log with more rows. `wrong` and `drifts` have a byte, 0 or 1, for each."""
        span, totals, marked = self.span, self.totals, self.drifts
        for end in range(span - self.rows % span, len(wrong) + 1, span):
            totals += (self.mistakes + wrong.count(1, 0, end),)
        while len(totals) > MOST_SPANS:
            span, totals = 2 * span, totals[1::2]
        if 1 in drifts:
            marked += tuple(row for row, mark in enumerate(drifts, self.rows) if mark)
        rows, mistakes = self.rows + len(wrong), self.mistakes + wrong.count(1)
        recent = (self.recent + wrong)[-RECENT_ROWS:]
        changes = self.changes + bytes(map(operator.ne, labels, [self.last_label, *labels]))
        rest = marked[-MOST_DRIFTS:], changes[-RECENT_ROWS:], labels[-1]
        return ErrorLog(rows, mistakes, recent, span, totals, *rest)

    def check(self) -> None:
        """Refuse counts that contradict each other."""
        lengths = min(self.rows, RECENT_ROWS), self.rows // self.span
        counts = [0, *self.totals, self.mistakes, self.rows]
        require((len(self.recent), len(self.totals)) == lengths, "its log has a wrong length")
        are_bits = set(self.recent + self.changes) <= {0, 1}
        require(counts == sorted(counts) and are_bits, "its mistakes are wrong")
        require(all(0 <= row < self.rows for row in self.drifts), "a drift is at no row")
