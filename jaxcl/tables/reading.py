"""A classifier's table as rows. Every column is checked before any is used."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcl._core.checks import check_choice
from jaxcl._core.codes import positions
from jaxcl._host.ids import check_known, listing
from jaxcl._host.notices import warn
from jaxcl.features.encoding import Encoding
from jaxcl.tables import categories, sentences
from jaxcl.tables import columns as _columns
from jaxcl.tables.columns import Columns, Text
from jaxcl.tables.frames import Frame

Names = str | int | Iterable[str | int] | None


class Reading(NamedTuple):
    """The classifiers' options that say how a table is read."""

    missing: str = "error"
    categorical: Names = None
    text: Names = None
    text_model: str = sentences.DEFAULT_MODEL

    @staticmethod
    def of(model: Any) -> "Reading":
        """A model's options now."""
        return Reading(model.missing, model.categorical, model.text, model.text_model)

    def checked(self) -> "Reading":
        """Refuse options that are wrong whatever the table."""
        check_choice("missing", self.missing, ("error", "impute"))
        for option in ("categorical", "text"):
            for name in listed(getattr(self, option)):
                if isinstance(name, bool) or not isinstance(name, str | Integral):
                    raise ValueError(f"{option} takes columns' names or positions, not {name!r}")
        return self


class Read(NamedTuple):
    """Some rows, and what their codes stand for."""

    X: np.ndarray
    columns: Columns
    categories: dict[int, dict[float, str]]
    has_gaps: bool
    asked: Collection[int] = ()  # the columns that `categorical` names

    def encoding(self, known: Encoding | None, used: np.ndarray | slice = slice(None)) -> Encoding:
        """Just what these rows need, if they can be learned beside the known categories."""
        if not self.categories and not self.has_gaps:
            return Encoding()
        for column in self.categories.keys() - self.asked:
            old = known.categories.get(column, {}) if known else {}
            new = set(self.categories[column].values()).difference(old)
            if new and categories.seem_numbers([*old, *new]):
                words = (x for x in (*old, *sorted(new)) if categories.number(x) is None)
                raise ValueError(
                    f"column {self.columns.describe(column)} holds many numbers, but was taken for "
                    f"categories, for {listing(words, 3)}. Mend that and learn a new model, or "
                    "name the column in the option categorical."
                )
        return Encoding.of(self.X[used], self.categories).checked(self.columns)


def listed(names: Names) -> list[Any]:
    """An option that names no columns, one, or several."""
    if names is None:
        return []
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def read(
    X: Any, known: Columns | None, encoding: Encoding | None, options: Reading, estimator: str
) -> Read:
    """Rows in the order of the known columns. The `encoding` is None before any are learned."""
    options.checked()
    X = _as_table(X, options)
    frame = Frame.of(X)
    named = options.text is not None or options.categorical is not None
    if named or (known and known.text) or (encoding and encoding.categories):
        array = None
    elif frame:
        array = frame.numbers()
    else:
        array = _floats(X, estimator)
    if array is None:
        frame = frame or _frame_of(X)
        columns = known or Columns.of(frame if Frame.of(X) else None, len(frame.names))
        _check_count(len(frame.names), columns, estimator)
        order = np.arange(columns.count)[columns.among(frame)]
        return _mixed(frame, order.tolist(), columns, encoding, options)
    array = _columns.as_floats(array, estimator)[:, known.among(frame) if known else slice(None)]
    columns = known or Columns.of(frame, array.shape[1])
    _check_count(array.shape[1], columns, estimator)
    has_gaps = _columns.check_values(array, columns, options.missing == "impute")
    return Read(categories.as_numbers(array) if has_gaps else array, columns, {}, has_gaps)


def read_to_predict(
    X: Any, columns: Columns, encoding: Encoding, options: Reading, estimator: str
) -> Read:
    """As `read`. A category that was never learned becomes a gap, with a warning."""
    rows, strangers = read(X, columns, encoding, options, estimator), []
    for column, names in rows.categories.items():
        known = encoding.categories.get(column, ())
        if new := {code: name for code, name in names.items() if name not in known}:
            rows.X[np.isin(rows.X[:, column], list(new)), column] = np.nan
            strangers.append(f"{listing(new.values(), 3)} in column {columns.describe(column)}")
    if strangers:
        warn(f"Categories that were never learned are taken as gaps: {'; '.join(strangers)}.")
    return rows._replace(has_gaps=rows.has_gaps or bool(strangers))


def _as_table(X: Any, options: Reading) -> Any:
    """Where a text is all that there is, a list of them will do."""
    names = listed(options.text)
    is_list = isinstance(X, list | tuple) and all(np.ndim(each) == 0 for each in X[:1])
    if len(names) == 1 and (is_list or len(getattr(X, "shape", ())) == 1):
        return pd.DataFrame({names[0]: pd.Series(list(X), dtype=object)})
    return X


def _floats(X: Any, estimator: str) -> np.ndarray | None:
    """None for an array that holds text other than numbers."""
    try:
        return _columns.as_floats(X, estimator)
    except ValueError:
        with contextlib.suppress(ValueError):
            cells = np.asarray(X, object)
            if cells.ndim == 2 and any(isinstance(cell, str) for cell in cells.flat):
                return None
        raise


def _frame_of(X: Any) -> Frame:
    cells = np.asarray(X, None if hasattr(X, "dtype") else object)
    if isinstance(X, np.ma.MaskedArray):
        cells = np.where(np.ma.getmaskarray(X), np.array(None), cells)
    if cells.ndim != 2:
        raise ValueError(f"X must have rows and columns, not the shape {cells.shape}")
    return Frame.of_pandas(pd.DataFrame(cells))


def _check_count(count: int, columns: Columns, estimator: str) -> None:
    if count != columns.count:
        raise ValueError(
            f"X has {count} features, but {estimator} is expecting {columns.count} features as "
            "input."
        )


def _positions(option: str, names: Names, columns: Columns) -> list[int]:
    """Those of the columns that an option names, in the order of their names."""
    given = [str(name) if columns.spelled else name for name in listed(names)]
    known = positions(columns.names or columns.spelled or range(columns.count))
    known |= {at: at for at in range(columns.count) if at in given}
    check_known(f"column in {option}:", given, known)
    return sorted({known[name] for name in given}, key=columns.describe)


def _mixed(
    frame: Frame, order: list[int], columns: Columns, encoding: Encoding | None, options: Reading
) -> Read:
    """Read a column at a time. A column's kind is settled by its first values."""
    texts = _positions("text", options.text, columns)
    if encoding and tuple(texts) != (columns.text.columns if columns.text else ()):
        raise ValueError(
            "text has changed since learning began; only fit, or a new model, can change it"
        )
    asked = _positions("categorical", options.categorical, columns)
    X, found, faults, written = np.zeros((frame.rows, columns.count)), {}, {}, {}
    for column, at in enumerate(order):
        (values, is_typed), known = frame.column(at), encoding and encoding.kind(column)
        try:
            if column in texts:
                written[column] = ["" if pd.isna(x) else str(x).strip() for x in values]
                X[:, column] = [0 if text else np.nan for text in written[column]]
            elif known == "numbers" and column in asked:
                faults[column] = (
                    "it was learned as numbers, and only a new model can make it categorical"
                )
            elif known == "categories" or column in asked or (is_typed and not known):
                X[:, column], found[column] = categories.as_codes(values)
            elif (kind := known or categories.kind_of(values)) == "numbers":
                X[:, column] = categories.as_numbers(values)
            elif kind == "categories":
                X[:, column], found[column] = categories.as_codes(values)
            else:
                faults[column] = categories.UNUSABLE[kind]
        except TypeError:
            faults[column] = "it holds lists or objects"
        except ValueError as error:
            faults[column] = str(error)
    if faults:
        named = "; ".join(f"column {columns.describe(at)}: {what}" for at, what in faults.items())
        advice = " Drop or mend such a column, or name it in the option text or categorical."
        raise ValueError(f"X, {named}.{advice * (encoding is None)}")
    has_gaps = _columns.check_values(X, columns, options.missing == "impute")
    if texts:
        columns, embeddings = _embedded(columns, {x: written[x] for x in texts}, options.text_model)
        X = np.hstack([X, *embeddings])
    return Read(X, columns, found, has_gaps, asked)


def _embedded(
    columns: Columns, written: dict[int, list[str]], model: str
) -> tuple[Columns, list[np.ndarray]]:
    """An empty text's embedding is zero."""
    encoder, texts = sentences.encoder(str(model)), written.values()
    text = Text(tuple(written), str(model), encoder.digest, encoder.width)
    if columns.text:
        columns.text.check_same(text)
    embeddings = [encoder(own) * np.array(own, object).astype(bool)[:, None] for own in texts]
    return replace(columns, text=columns.text or text), embeddings
