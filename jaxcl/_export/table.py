"""The inputs of a classifier's exported file, and how the file turns them into features."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxcl._core.arrays import Tensor
from jaxcl._core.codes import positions
from jaxcl._export.graph import Input, Network, Value
from jaxcl._host.ids import listing
from jaxcl.features.fill_codes import is_code
from jaxcl.tables.categories import category_name, usual_spellings

# A column needs float64 if a step of float32 is over this share of its spread. One that seems to
# hold whole numbers, such as years, is most likely not rounded at all, so its share is larger.
COARSE, COARSE_IF_WHOLE = 1e-4, 1e-2
EXACT = 2**24  # float32 holds every whole number up to here.


class FileInputs:
    """The input "X", of numbers and then embeddings, and the input "categories", of strings.

    Args:
        learned: The classifier's state, which has `columns`, an `encoding` and `classes`.
        usual: The value that fills a gap in each column.
        centre: Where each column's values lie.
        spread: How far they lie from there.
        examples: (rows, columns) some values that the columns have held.
        spellings: The unusual spellings of categories that were learned.

    Attributes:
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
        usual: np.ndarray,
        centre: np.ndarray,
        spread: np.ndarray,
        examples: np.ndarray,
        spellings: Collection[str],
    ) -> None:
        self.spellings = spellings
        columns, text = learned.columns, learned.columns.text
        self.columns, self.encoding, self.classes = columns, learned.encoding, learned.classes
        all_gaps = np.where(np.arange(columns.width) < columns.count, np.nan, 0)
        self.in_gaps = self.encoding.features(all_gaps[None], usual)[0]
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
        kind = np.float64 if far else np.float32
        self.X = Input("X", kind, len(self.floats), ", then ".join(meaning))
        self.words = Input("categories", object, len(self.categories), self._list(self.categories))

    def features(self, centre: np.ndarray, are_gaps: Callable | None = None) -> Tensor:
        """Record `Encoding.features`, less a centre.

        `are_gaps(codes, columns)` tells whether fill codes in some columns stand for gaps.
        """
        codes = map(self._codes, range(len(self.categories)))
        numbers: Tensor = self.X
        if self.origin.any():
            numbers = Value("Sub", self.X, self.origin[self.floats]).astype(np.float32)
        if are_gaps and self.numbers:
            given = self.X.astype(np.float32)
            numbers = np.where(is_code(given) & are_gaps(given, self.floats), np.nan, numbers)
        cells = Value("Concat", *[numbers] * bool(self.floats), *codes, axis=1)
        place = positions([*self.floats, *self.categories])
        place |= {column: place[own[0]] for column, own in self.embeddings.items()}
        indicators = self.encoding.indicators
        # Each feature first takes the cell that it is made from.
        sources = [*range(self.columns.width), *(column for column, _ in indicators)]
        cell: Tensor = cells[:, [place[each] for each in sources]]
        values = cell
        if len(self.floats) < len(sources):
            # A number stays as it is. A category's indicator is one where the cell holds that
            # indicator's position. All other features are zero, since NaN matches nothing.
            wanted = [np.nan if x is None else at for at, (_, x) in enumerate(indicators)]
            matches = cell == np.r_[np.full(self.columns.width, np.nan), wanted]
            is_number = np.isin(range(len(sources)), self.floats)
            values = np.where(is_number, cell, matches.astype(np.float32))
        # Subtracted in two parts, the centre keeps the digits that it has in float64.
        rest = centre - self.origin
        coarse = rest.astype(np.float32)
        return np.where(np.isnan(cell), self.in_gaps - centre, values - coarse - (rest - coarse))

    def network(self, logits: Value) -> Network:
        """Return the network of these logits, with metadata that names the columns."""
        metadata: dict[str, Any] = {
            "numeric_columns": self._names(self.numbers),
            "text_columns": self._names(self.embeddings),
            "category_columns": self._names(self.categories),
        }
        if self.columns.text:
            metadata["text_model"] = self.columns.text.model
        return Network([x for x in (self.X, self.words) if x.width], logits, self.classes, metadata)

    def _codes(self, place: int) -> Value:
        """Return (rows, 1): each category's position among the indicators, or NaN for a gap."""
        column = self.categories[place]
        own = self.encoding.categories[column]
        # ONNX can neither strip nor normalise text, so it is given every spelling.
        spellings = sorted({*self.spellings}.union(own, *map(usual_spellings, own)))
        names = {each: category_name(each, own) for each in spellings}
        codes = {each: float(own[name]) for each, name in names.items() if name in own}
        return Value(
            "LabelEncoder",
            self.words[:, [place]],
            keys_strings=[each.encode(errors="surrogatepass") for each in codes],
            values_floats=list(codes.values()),
            default_float=np.nan,
            domain="ai.onnx.ml",
        )

    def _names(self, columns: Any) -> list[Any]:
        return [self.columns.names[at] if self.columns.names else at for at in columns]

    def _list(self, columns: Any) -> str:
        return listing(self._names(columns))
