"""The one reader of what comes with a batch's rows: labels, task or user ids, and weights."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from jaxcl._core.containers import container
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.tables.faults import RowError
from jaxcl.tables.kinds import ROWS_TO_JUDGE
from jaxcl.tables.rows import Rows

MOST_WEIGHT = 1e18  # Weighted sums of squares must fit float32.
TOTAL = re.compile(r"(?i)tota+l|\bs[uo]m(m?[ae])?\b|gesamt|итог|合[計计]|总计")
ROWS_IN_ORDER = 20  # Fewer rows than this may be sorted by chance.
SUM_ROUNDING = 0.01  # A spreadsheet sums more digits than it shows.


@container
class Batch:
    """What is known of each row of a batch, beside its features.

    Attributes:
        labels: The distinct labels, in order of appearance.
        label_codes: Each row's position in `labels`.
        declared: Labels that were named through `classes=`, whether or not a row has them.
        owners: The distinct ids of the tasks, users or series, in order of appearance.
        owner_codes: Each row's position in `owners`.
        weights: Each row's weight, or None if none were given.
    """

    labels: list[Id]
    label_codes: np.ndarray
    declared: list[Id]
    owners: list[Id]
    owner_codes: np.ndarray
    weights: np.ndarray | None

    @property
    def used(self) -> np.ndarray:
        """The positions of the rows that have any weight."""
        weights = self.weights
        return np.arange(len(self.label_codes)) if weights is None else np.flatnonzero(weights)


def read_batch(
    model: object,
    rows: int,
    y: Any,
    *,
    classes: Any = None,
    weights: Any = None,
    role: str = "task",
    owners: Any = None,
    known_classes: Iterable[Id] = (),
    known_owners: Iterable[Id] = (),
) -> Batch:
    """Check and number the arguments of a `partial_fit`, or raise a `ValueError` that says why not.

    Args:
        model: The estimator, which messages name.
        rows: The number of rows in the batch.
        y: A label for each row.
        classes: Labels to make known before their rows come.
        weights: None, one weight, or one for each row.
        role: What messages call an owner: `"task"`, `"user"` or `"series"`.
        owners: None, one id, or one for each row.
        known_classes: Labels that the model has. New ones must be of the same kind, such as text.
        known_owners: Some ids that the model has. New ones must be of the same kind.
    """
    labels, label_codes = ids.encode_labels(y, rows, model)
    declared = [] if classes is None else ids.encode_labels(classes, len(classes), model)[0]
    ids.check_kinds("y and classes" if declared else "y", labels + declared, known_classes)
    names, owner_codes = ids.encode_owners(owners, role, rows, known_owners)
    return Batch(labels, label_codes, declared, names, owner_codes, _read_weights(weights, rows))


def check_no_totals(rows: Rows, batch: Batch, classes: Collection[Id]) -> None:
    """Refuse a row that holds the sums of the other rows, as a spreadsheet's last often does.

    Its label must be one that neither those rows nor the model's `classes` have. It must also be a
    word for a total, or else end a table that is too long for a coincidence.
    """
    codes, goes_on = batch.label_codes, rows.earlier_sums is not None
    if len(codes) < 3 and not goes_on:
        return
    is_long = goes_on or len(codes) >= ROWS_TO_JUDGE
    for row in np.flatnonzero(np.bincount(codes)[codes] == 1).tolist():
        label = batch.labels[codes[row]]
        is_named = bool(TOTAL.search(str(label)))
        is_suspect = (is_named or (is_long and row == len(codes) - 1)) and label not in classes
        if is_suspect and is_named + signs_of_sums(rows.X, row, _totals(rows)) >= 2:
            complaint = f"it holds the sums of the other rows, so {label!r} is no class. Delete it."
            raise RowError(f"X, row {row}: {complaint}", row, complaint)


def signs_of_sums(X: np.ndarray, row: int, totals: np.ndarray) -> int:
    """Count two signs: most of a row's numbers are sums, and a sum dwarfs all that it adds up.

    `totals` are the columns' sums over all rows, with NaN for a column that cannot be summed.
    """
    own, others = X[row], np.delete(X, row, 0)
    sums = totals - own
    is_judged = abs(sums) > 0
    is_sum = is_judged & (abs(own - sums) <= SUM_ROUNDING * abs(sums))
    stands_out = abs(own) > 2 * np.fmax.reduce(abs(others), initial=0)
    return int(2 * is_sum.sum() >= is_judged.sum() > 0) + int((is_sum & stands_out).any())


def _totals(rows: Rows) -> np.ndarray:
    totals = rows.sums().astype(float)
    totals[[*rows.categories, *range(rows.schema.count, len(totals))]] = np.nan
    return totals


def is_sorted_by_class(labels: np.ndarray) -> bool:
    """Tell from rows' class numbers whether each class is one run, but for a few stray rows."""
    repeats = labels[1:] == labels[:-1]
    in_runs = labels[np.r_[False, repeats] | np.r_[repeats, False]] if len(labels) else labels
    runs = np.count_nonzero(in_runs[1:] != in_runs[:-1]) + 1
    if len(in_runs) < ROWS_IN_ORDER or not 1 < runs == len(np.unique(in_runs)):
        return False
    # By chance, a rare class too may have just one run. But then most of its rows are strays.
    classes, counts = np.unique(in_runs, return_counts=True)
    return bool(np.mean(counts / np.bincount(labels)[classes]) > 0.8)


def _read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """Return a finite weight that is not negative for each row, or None if none were given."""
    if sample_weight is None:
        return None
    try:
        weights = np.array(sample_weight, float)
    except (TypeError, ValueError):
        raise ValueError("sample_weight must hold numbers") from None
    weights = weights if weights.ndim else np.full(rows, weights)
    ids.check_one_for_each_row("sample_weight", weights, rows)
    if (bad := ~((weights >= 0) & (weights <= MOST_WEIGHT))).any():
        raise ValueError(
            f"sample_weight holds {weights[bad.argmax()]:g} in row {bad.argmax()}. "
            f"Weights must be finite, not negative and at most {MOST_WEIGHT:g}."
        )
    return weights
