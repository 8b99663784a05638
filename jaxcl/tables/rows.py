"""Turn a classifier's input into rows of floats. Every column is checked before any is used.

There are two ways through. An input that is all numbers is checked as one matrix. Any other is
read a column at a time, by `read_columns`. A small array of floats stays within this file, since
a stream pays for every further step on every row.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.containers import container
from jaxcl._host.ids import listing
from jaxcl._host.limits import check_limit
from jaxcl._host.notices import FillCodeWarning, NewCategoryWarning, warn
from jaxcl.features.encoding import Encoding
from jaxcl.features.fill_codes import is_netcdf
from jaxcl.tables import sentences
from jaxcl.tables.categories import code_categories
from jaxcl.tables.faults import CellError, ColumnsError
from jaxcl.tables.frames import FLOATS, Frame, array_columns, array_numbers, texts_as_frame
from jaxcl.tables.kinds import MOST_CATEGORIES, MOST_NUMBERS, infer_kind
from jaxcl.tables.numbers import GAPS, LARGEST_VALUE, bad_values, is_number, parse_numbers
from jaxcl.tables.schema import Schema, listed

NO_CATEGORIES = Encoding()
ONLY_GAPS = SimpleNamespace(missing="impute", categorical=None, text=None)


@container
class Rows:
    """A batch of input, checked and converted.

    Attributes:
        X: (rows, `schema.width`) floats, with NaN for a gap and a code for a category.
        schema: The columns.
        categories: For each column of categories, the name that each of its codes stands for.
        has_gaps: Whether X holds NaN.
        declared: The columns that the option `categorical` names, or whose type is categorical.
        spellings: For each column that has unusual spellings of categories, each row's or "".
        earlier_sums: If the rows go on from earlier chunks of a file, each column's sum in those.
    """

    X: np.ndarray
    schema: Schema
    categories: dict[int, dict[float, str]]
    has_gaps: bool
    declared: Collection[int] = ()
    spellings: Sequence[np.ndarray] = ()
    earlier_sums: np.ndarray | None = None

    def sums(self) -> np.ndarray:
        """Return each column's sum over these rows, and over any earlier chunks."""
        own = np.nansum(self.X, 0) if self.has_gaps else self.X.sum(0, float)
        return own if self.earlier_sums is None else own + self.earlier_sums

    def encoding(self, known: Encoding | None, used: np.ndarray | slice = slice(None)) -> Encoding:
        """Return the encoding that the `used` rows need, if they may join the `known` one."""
        if not self.categories and not self.has_gaps:
            return Encoding()
        for column in self.categories.keys() - self.declared:
            self._check_is_no_slip(column, known.categories.get(column, {}) if known else {})
        needed = Encoding.of(self.X[used], self.categories)
        check_encodings(self.schema, needed)
        return needed

    def _check_is_no_slip(self, column: int, old: Collection[str]) -> None:
        """Refuse new numbers in a column that only a slip or an `NA` made one of categories."""
        new = sorted(set(self.categories[column].values()).difference(old))
        if not any(map(is_number, new)):
            return
        words = [name for name in (*old, *new) if not is_number(name)]
        are_many = len(old) + len(new) - len(words) > MOST_NUMBERS
        if words and (are_many or GAPS.issuperset([*old, *words])):
            raise ValueError(
                f"column {self.schema.describe(column)} holds numbers, but was taken for "
                f"categories, for {listing(words, 3)}. Mend that and learn a new model, or "
                "name the column in the option categorical."
            )


def check_encodings(schema: Schema, *encodings: Encoding) -> None:
    """Refuse encodings that cannot be joined, since a column would be mixed or too varied."""
    for column in sorted({column for encoding in encodings for column in encoding.categories}):
        name = schema.describe(column)
        if any(column not in each.categories and column not in each.blank for each in encodings):
            raise ValueError(f"column {name} would hold both numbers and categories")
        count = len({found for each in encodings for found in each.categories.get(column, ())})
        check_limit(
            "a column's categories", count, f"Leave out column {name}, or join its rare ones."
        )


def read_rows(
    X: Any, schema: Schema | None, encoding: Encoding | None, options: Any, estimator: str
) -> Rows:
    """Check a classifier's input, and convert it to rows.

    Args:
        X: An array, a list of rows or a data frame. If the only column is text, a list of texts.
            `Rows` are returned as they are, and a chunk of a table file reads itself.
        schema: The model's columns, or None if it has none yet. Frames are put in their order.
        encoding: The model's categories and gaps, or None if it has learned no rows.
        options: An object with the attributes `missing`, `categorical`, `text` and `text_model`.
        estimator: The estimator's name, for messages.

    Raises:
        ColumnsError: If some columns cannot be used. It names them all.
    """
    if isinstance(X, Rows):
        return X
    if hasattr(type(X), "read_rows"):
        return X.read_rows(schema, encoding, options, estimator)
    X = X if options.text is None else texts_as_frame(X, listed(options.text))
    frame = None if type(X) is np.ndarray else Frame.of(X)
    order = schema.among(frame) if schema and frame else slice(None)

    if expects_only_numbers(schema, encoding, options):
        is_ready = type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.shape[1]
        matrix = X if is_ready else frame.numbers() if frame else array_numbers(X, estimator)
        if matrix is not None:
            schema = schema or Schema.of(frame, matrix.shape[1])
            check_count(matrix.shape[1], schema, estimator)
            return _checked(Rows(matrix[:, order], schema, {}, False), options)

    cells = frame.columns() if frame else array_columns(X)
    schema = schema or Schema.of(frame, len(cells))
    check_count(len(cells), schema, estimator)
    return read_columns([cells[at] for at in np.r_[: len(cells)][order]], schema, encoding, options)


def read_numbers(X: Any, schema: Schema | None, estimator: str) -> Rows:
    """Do as `read_rows`, but allow only numbers and gaps."""
    return read_rows(X, schema, NO_CATEGORIES, ONLY_GAPS, estimator)


def check_count(count: int, schema: Schema, estimator: str) -> None:
    """Refuse the wrong number of columns, in the words that scikit-learn's users know."""
    if count != schema.count:
        expected = f"{estimator} is expecting {schema.count} features as input"
        raise ValueError(f"X has {count} features, but {expected}.")


def read_rows_to_predict(
    X: Any, schema: Schema, encoding: Encoding, options: Any, estimator: str
) -> Rows:
    """Do as `read_rows`, but turn a category that was never learned into a gap, with a warning."""
    rows, unknown = read_rows(X, schema, encoding, options, estimator), []
    for column, names in rows.categories.items():
        known = encoding.categories.get(column, ())
        if new := {code: name for code, name in names.items() if name not in known}:
            rows.X[np.isin(rows.X[:, column], list(new)), column] = np.nan
            unknown.append(f"{listing(new.values(), 3)} in column {schema.describe(column)}")
    if not unknown:
        return rows
    message = f"Categories that were never learned are taken as gaps: {'; '.join(unknown)}."
    warn(NewCategoryWarning(message))
    return replace(rows, has_gaps=True)


def with_codes_as_gaps(rows: Rows, cells: np.ndarray, are_gaps: Callable | None = None) -> Rows:
    """Return the rows with gaps in place of fill codes, and warn of those.

    Args:
        rows: The rows.
        cells: The rows and columns (2, cells) of the codes.
        are_gaps: Takes codes and their columns, and marks those that are gaps. By default all are.
    """
    if are_gaps and cells.size:
        cells = cells[:, are_gaps(rows.X[*cells], cells[1])]
    if not (count := cells.shape[1]):
        return rows
    row, column = cells[:, np.lexsort(cells[::-1])[0]].tolist()
    what = (
        f"{rows.X[row, column]:.8g} lies far outside the column's other values. It is a fill "
        "code, and is taken as a gap"
    ) + (f". {count:,} cells in all hold such codes" if count > 1 else "")
    where = f"row {row}, column {rows.schema.describe(column)}"
    warn(FillCodeWarning(f"X, {where}: {what}.", row, column, what))
    X = rows.X.copy()
    X[*cells] = np.nan
    return replace(rows, X=X, has_gaps=True)


def expects_only_numbers(schema: Schema | None, encoding: Encoding | None, options: Any) -> bool:
    """Return whether neither the options nor what was learned call for categories or text."""
    is_learned = (schema and schema.text) or (encoding and encoding.categories)
    return options.text is None and options.categorical is None and not is_learned


def read_columns(
    cells: Sequence[Any],
    schema: Schema,
    encoding: Encoding | None,
    options: Any,
    decimal: str | None = None,
    as_typed: Callable[[int], np.ndarray] | None = None,
) -> Rows:
    """Convert each column as the kind that the model knows it to be, or else that it seems to be.

    Args:
        cells: An array for each column of the schema, in its order.
        schema: The columns.
        encoding: As in `read_rows`.
        options: As in `read_rows`.
        decimal: What is known of the decimal mark: see `tables.numbers`.
        as_typed: For a file, a function that gives a column's text. `cells` may have 7 for "007".
    """
    as_typed = as_typed or cells.__getitem__
    asked = schema.named_by("categorical", options.categorical)
    declared = {at for at, own in enumerate(cells) if isinstance(own, pd.Categorical)}.union(asked)
    texts: dict[int, list[str]] = {column: [] for column in schema.named_by("text", options.text)}
    if encoding and tuple(texts) != schema.text_columns:
        advice = "only fit, or a new model, can change it"
        raise ValueError(f"text has changed since learning began; {advice}")

    X = np.zeros((len(cells[0]), schema.count), order="F")  # This order is quicker to fill.
    categories, spellings, faults = {}, [], []
    for column, own in enumerate(cells):
        try:
            if column in texts:
                texts[column] = ["" if pd.isna(x) else str(x).strip() for x in as_typed(column)]
                X[:, column] = [0 if text else np.nan for text in texts[column]]
            elif _kind(own, column, encoding, asked, options.missing) == "numbers":
                X[:, column] = parse_numbers(np.asarray(own), decimal)
            else:
                known = encoding.categories.get(column, ()) if encoding else ()
                X[:, column], categories[column], unusual = code_categories(as_typed(column), known)
                spellings += [] if unusual is None else [unusual]
                if encoding is None and len(categories[column]) > MOST_CATEGORIES:
                    complaint = f"has more than the limit of {MOST_CATEGORIES:,} categories"
                    raise CellError("it", complaint, remedies=["ignore"])
        except CellError as fault:
            faults.append(replace(fault, column=column))
        except TypeError:  # pandas cannot hash a cell.
            faults.append(CellError("it", "holds lists or objects", None, column, ["ignore"]))
    if faults:
        message = f"X, {'; '.join(_describe(fault, schema) for fault in faults)}."
        if encoding is None:
            message += " Drop or mend such a column, or name it in the option text or categorical."
        elif any(fault.complaint == "is not a number" for fault in faults):
            message += " If its numbers are categories, name it in categorical= of a new model."
        raise ColumnsError(message, faults + bad_values(X, options.missing == "impute"))

    rows = Rows(np.ascontiguousarray(X), schema, categories, False, declared, spellings)
    rows = _checked(rows, options)
    if not texts:
        return rows
    text, embeddings = sentences.embed(texts, options.text_model, schema.text)
    return replace(rows, X=np.hstack([rows.X, *embeddings]), schema=replace(schema, text=text))


def _kind(
    cells: Any, column: int, encoding: Encoding | None, asked: list[int], missing: str
) -> str:
    """Return "numbers" or "categories". A column's first values settle which, for good."""
    if encoding is None or column in encoding.blank:
        is_declared = column in asked or isinstance(cells, pd.Categorical)
        return "categories" if is_declared else infer_kind(cells, missing == "impute")
    if column in asked and column not in encoding.categories:
        raise CellError("it", "was learned as numbers. Only a new model can make it categorical")
    return "categories" if column in encoding.categories else "numbers"


def _describe(fault: CellError, schema: Schema) -> str:
    row = "" if fault.row is None else f" in row {fault.row}"
    return f"column {schema.describe(fault.column)}: {fault.subject}{row} {fault.complaint}"


def _checked(rows: Rows, options: Any) -> Rows:
    """Refuse values that are too large, and gaps unless they are allowed. Set `has_gaps`."""
    X, flat = rows.X, rows.X.ravel("K")
    with np.errstate(all="ignore"):
        # This one pass clears nearly every input. Unlike `@`, it wakes none of BLAS's threads.
        if np.einsum("i,i", flat, flat) <= LARGEST_VALUE**2:
            return rows
    codes = is_netcdf(X)
    if faults := bad_values(np.where(codes, 0, X), options.missing == "impute"):
        row, column = min((fault.row, fault.column) for fault in faults)
        value = X[row, column]
        advice = f"Values must be finite and at most {LARGEST_VALUE:g} in size"
        found = "infinity" if np.isinf(value) else f"{value:g}"
        if np.isnan(value):
            found, advice = "NaN", "To take gaps, set missing='impute'"
        place = f"row {row}, column {rows.schema.describe(column)}"
        raise ColumnsError(f"X holds {found} in {place}. {advice}.", faults)
    # Rows are hashed by their bits, so every gap must be the same NaN.
    gaps = np.isnan(X)
    rows = replace(rows, X=np.where(gaps, np.nan, X), has_gaps=bool(gaps.any()))
    return with_codes_as_gaps(rows, np.argwhere(codes).T) if codes.any() else rows
