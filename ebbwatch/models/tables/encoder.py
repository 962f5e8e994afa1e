"""A table's cells become values, one number for each column, and then the features that a predictor takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from msgspec import Struct

from ebbwatch.compiled import Floats, Ints
from ebbwatch.events.controls import AS_WRITTEN
from ebbwatch.models.folder import Arrays
from ebbwatch.models.tables.cells import category_key, from_days, to_days, to_number

if TYPE_CHECKING:
    import polars as pl

LARGEST = 1e18  # beyond this, scaling could overflow float32
UNSEEN = -1


class Column(Struct, dict=True, omit_defaults=True):
    """A category's value is its place in `categories`, or UNSEEN. A missing number or date is NaN."""

    name: str
    kind: Literal["number", "date", "category"]
    categories: list[str] = []  # commonest first; an empty one stands for a missing cell
    typical: float = 0.0  # the median
    has_gaps: bool = False  # being missing is then a feature of its own
    bins: list[tuple[float | None, float | None]] = []  # more features: 1 from the first bound up to the second

    @cached_property
    def _codes(self) -> dict[Any, int]:
        """By key, and by the spelling seen in training, which spares most cells the work of making a key."""
        by_spelling = {category: code for code, category in enumerate(self.categories)}
        return by_spelling | {category_key(category): code for code, category in enumerate(self.categories)}

    def read(self, cells: Sequence[Any]) -> Floats:
        if self.kind == "number":
            with suppress(TypeError, ValueError, OverflowError):
                return np.fromiter(cells, np.float64, len(cells))
        convert = {"number": to_number, "date": to_days, "category": self._code}[self.kind]
        values = {cell: convert(cell) for cell in set(cells)}
        return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))

    def _code(self, cell: Any) -> float:
        return self._codes[cell] if cell in self._codes else self._codes.get(category_key(cell), UNSEEN)

    def read_series(self, cells: "pl.Series") -> Floats:
        """As `read`, working on each distinct cell once."""
        if self.kind == "number" and cells.dtype.is_numeric():
            return _bounded(cells.cast(float).to_numpy())
        cells = cells.cast(str).fill_null("")
        distinct = cells.unique()
        values = _bounded(self.read(distinct.to_list()))
        return np.asarray(cells.replace_strict(distinct, values).to_numpy(), np.float64)

    def describe(self, value: float) -> str:
        if self.kind == "category":
            if value == UNSEEN:
                return f"{self.name} has a rare or new value"
            category = self.categories[int(value)]
            return f"{self.name} is {category or 'missing'}"
        if value != value:
            return f"{self.name} is missing"
        usual = "" if value == self.typical else f" (typically {self.show(self.typical)})"
        return f"{self.name} is {self.show(value)}{usual}"

    def show(self, value: float) -> str:
        return from_days(value) if self.kind == "date" else f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.6g}"


class Encoder:
    """`lookups` has the features of each category column, by its place: a row for each category, then UNSEEN's."""

    def __init__(self, columns: list[Column], lookups: Arrays) -> None:
        self.columns, self.lookups = columns, lookups
        self.names = [column.name for column in columns]
        self._numbers = np.flatnonzero([column.kind != "category" for column in columns])
        self._gaps = np.flatnonzero([column.has_gaps for column in columns])
        bins = [(place, *bounds) for place, column in enumerate(columns) for bounds in column.bins]
        binned, self._low, self._high = np.array(bins, np.float64).reshape(-1, 3).T  # an open bound becomes NaN
        self._binned = binned.astype(np.int64)
        self._tables = {
            place: lookups[str(place)].reshape(len(column.categories) + 1, -1)
            for place, column in enumerate(columns)
            if column.kind == "category"
        }
        looked_up = [np.full(table.shape[1], place) for place, table in self._tables.items()]
        self.sources: Ints = np.concatenate([self._numbers, self._gaps, self._binned, *looked_up])  # of each feature

    def read_records(self, records: Sequence[Mapping[str, Any]]) -> Floats:
        """[records, columns]. Raises KeyError for a column that is absent, and TypeError for a list or an object."""
        values = np.empty((len(records), len(self.columns)))
        written = [(row, record[AS_WRITTEN]) for row, record in enumerate(records) if AS_WRITTEN in record]
        for place, column in enumerate(self.columns):
            cells = list(map(itemgetter(column.name), records))
            for row, texts in written if column.kind == "category" else ():
                if isinstance(texts, dict) and isinstance(text := texts.get(column.name), str):
                    cells[row] = text
            values[:, place] = column.read(cells)
        return _bounded(values)

    def read_frame(self, frame: "pl.DataFrame") -> Floats:
        return np.column_stack([column.read_series(frame[column.name]) for column in self.columns])

    def features(self, values: Floats) -> Floats:
        binned, codes = values[:, self._binned], np.fmax(values, UNSEEN).astype(np.int64)
        parts = [
            values[:, self._numbers],
            np.isnan(values[:, self._gaps]),
            ~((binned < self._low) | (binned >= self._high) | np.isnan(binned)),
            *(table.take(codes[:, place], axis=0) for place, table in self._tables.items()),
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _bounded(values: Floats) -> Floats:
    return np.where(np.isfinite(values), np.minimum(np.maximum(values, -LARGEST), LARGEST), np.nan)
