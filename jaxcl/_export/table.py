"""The inputs of a classifier's exported file, and how the file turns them into features."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.codes import positions
from jaxcl._export.builder import ROWS, Graph, Value, typed
from jaxcl._export.lowering import call
from jaxcl._host.ids import listing
from jaxcl.features.fill_codes import is_code, is_netcdf
from jaxcl.tables.categories import category_name, usual_spellings
from jaxcl.tables.numbers import is_bad_value

# A column needs float64 if a step of float32 is over this share of its spread. One that seems to
# hold whole numbers, such as years, is most likely not rounded at all, so its share is larger.
COARSE, COARSE_IF_WHOLE = 1e-4, 1e-2
EXACT = 2**24  # float32 holds every whole number up to here.


class FileInputs:
    """The input "X", of numbers and then embeddings, and the input "categories", of strings.

    Args:
        learned: The classifier's state, which has `columns`, an `encoding` and the `usual` value
            of each feature, which fills a gap.
        centre: Where each column's values lie.
        spread: How far they lie from there.
        examples: (rows, columns) some values that the columns have held.
        spellings: The unusual spellings of categories that were learned.
        rows: The number of rows that the file takes. By default it takes any.

    Attributes:
        graph: A new graph, which has these inputs.
        width: The number of features.
        in_gaps: The features of a row that is all gaps.
        numbers: The positions of the table's columns of numbers.
        categories: The positions of its columns of categories.
        embeddings: For each column of text, the positions of its embedding among the features.
        floats: The position among the features of each column of "X".
        origin: For each feature, what is subtracted before "X" is rounded to float32. Only a column
            that would otherwise lose its digits has one, and then "X" is float64.
    """

    def __init__(
        self,
        learned: Any,
        centre: np.ndarray,
        spread: np.ndarray,
        examples: np.ndarray,
        spellings: Collection[str],
        rows: Any = ROWS,
    ) -> None:
        self.spellings, self.rows, self.graph = spellings, rows, Graph()
        columns, text = learned.columns, learned.columns.text
        self.columns, self.encoding = columns, learned.encoding
        self.in_gaps = self.encoding.in_gaps(columns.width, learned.usual)
        self.in_gaps[columns.count : columns.width] = 0  # An empty text's embedding is zeros.
        self.width, self.categories = len(self.in_gaps), sorted(self.encoding.categories)
        self.embeddings: dict[int, range] = {}
        if text:
            starts = range(columns.count, columns.width, text.width)
            pairs = sorted(zip(text.columns, starts, strict=True))
            self.embeddings = {at: range(start, start + text.width) for at, start in pairs}
        self.numbers = sorted(set(range(columns.count)) - {*self.categories, *self.embeddings})
        self.floats = [*self.numbers, *itertools.chain(*self.embeddings.values())]
        meaning = [self._list(self.numbers)] if self.numbers else []
        if text:
            meaning.append(f"the embedding by {text.model} of {self._list(self.embeddings)}")
        steps = np.spacing(np.abs(centre).astype(np.float32))
        is_whole = (examples == examples.round().clip(-EXACT, EXACT)).all(0)
        shares = np.where(is_whole, COARSE_IF_WHOLE, COARSE)
        far = [at for at in self.numbers if steps[at] > shares[at] * spread[at] > 0]
        self.origin = np.zeros(self.width)
        self.origin[far] = centre[far]
        self.kind = np.float64 if far else np.float32
        if self.floats:
            shape = rows, len(self.floats)
            self.X = self.graph.input("X", self.kind, shape, ", then ".join(meaning))
        if self.categories:
            shape = rows, len(self.categories)
            self.words = self.graph.input("categories", object, shape, self._list(self.categories))

    def cells(self, are_gaps: Callable | None) -> Value:
        """Return the floats less their `origin`, and then each category's code. A gap is NaN.

        `are_gaps(codes, columns)` tells whether fill codes in some columns stand for gaps.
        """

        def without_codes(given: Array, numbers: Array) -> Array:
            if not (are_gaps and self.numbers):
                return numbers
            return jnp.where(is_code(given) & are_gaps(given, self.floats), np.nan, numbers)

        graph, parts = self.graph, [*map(self._codes, range(len(self.categories)))]
        if self.floats:
            given = numbers = graph.cast(self.X, np.float32)
            if self.origin.any():
                centred = graph.op("Sub", self.X, self.origin[self.floats], shape=given.shape)
                numbers = graph.cast(typed(centred, None, self.kind), np.float32)
            parts.insert(0, call(graph, without_codes, given, numbers))
        return call(graph, lambda *parts: jnp.hstack(parts), *parts)

    def are_readable(self, gaps_allowed: bool) -> Value:
        """Return whether an estimator would accept all the numbers."""

        def readable(X: Array) -> Array:
            return (~is_bad_value(X, gaps_allowed) | is_netcdf(X)).all()

        X = self.graph.cast(self.X, np.float32) if self.floats else np.zeros(1, np.float32)
        return call(self.graph, readable, X)

    def features(self, cells: Array, centre: np.ndarray) -> Array:
        """Return what `Encoding.features` gives for the rows of these `cells`, less a centre."""
        place = positions([*self.floats, *self.categories])
        place |= {column: place[own[0]] for column, own in self.embeddings.items()}
        X = cells[:, np.array([place[column] for column in range(self.columns.width)])]
        if self.embeddings:  # A text's own column is zero, or a gap if its embedding is.
            X *= np.array([column not in self.embeddings for column in range(X.shape[1])])
        # Subtracted in two parts, the centre keeps the digits that it has in float64.
        coarse = (rest := centre - self.origin).astype(np.float32)
        return self.encoding.encoded(X, self.in_gaps - self.origin) - coarse - (rest - coarse)

    def metadata(self) -> dict[str, Any]:
        """Name the columns."""
        metadata: dict[str, Any] = {
            "numeric_columns": self._names(self.numbers),
            "text_columns": self._names(self.embeddings),
            "category_columns": self._names(self.categories),
        }
        if self.columns.text:
            metadata["text_model"] = self.columns.text.model
        return metadata

    def _codes(self, place: int) -> Value:
        """Return (rows, 1): each category's position among the indicators, or NaN for a gap."""
        column = self.categories[place]
        own = self.encoding.categories[column]
        # ONNX can neither strip nor normalise text, so it is given every spelling.
        spellings = sorted({*self.spellings}.union(own, *map(usual_spellings, own)))
        names = {each: category_name(each, own) for each in spellings}
        codes = {each: float(own[name]) for each, name in names.items() if name in own}
        return self.graph.op(
            "LabelEncoder",
            self.graph.op("Gather", self.words, [place], axis=1),
            shape=(self.rows, 1),
            keys_strings=[each.encode(errors="surrogatepass") for each in codes],
            values_floats=list(codes.values()),
            default_float=np.nan,
            domain="ai.onnx.ml",
        )

    def _names(self, columns: Any) -> list[Any]:
        headings = self.columns.headings
        return [headings[at] for at in columns]

    def _list(self, columns: Any) -> str:
        return listing(self._names(columns))
