"""What all kinds of cell share: ways to say "nothing", and working on each distinct value once."""

from collections.abc import Callable

import polars as pl

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "undefined", "\\n", "?", "-", "--", ".")
FORMULA_START = r"[=+\-@\t\r]"


class AmbiguousError(Exception):
    """A cell has two meanings, and its column does not say which."""

    def __init__(self, cell: str, advice: str) -> None:
        self.cell, self.advice = cell, advice


def is_missing(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.is_nan().fill_null(True) if cells.dtype.is_float() else cells.is_null()
    return cells.str.strip_chars().str.to_lowercase().is_in(MISSING).fill_null(True)


def unread(cells: pl.Series, values: pl.Series) -> pl.Series:
    """The cells that gave no value although they hold something."""
    empty = values.is_null() & cells.is_not_null()
    rows = empty.arg_true()
    return empty.scatter(rows, ~each_distinct(cells[rows], is_missing)) if len(rows) else empty


def as_text(cells: pl.Series) -> pl.Series:
    """Trimmed, and without the guards that keep text as text in a spreadsheet: '=a and ="007"."""
    text = cells.cast(pl.String).str.strip_chars()
    return text.str.replace_all(rf"(^|[;\t])'( *{FORMULA_START})", "$1$2").str.replace(r'^="(.*)"$', "$1")


def each_distinct(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    distinct = cells.unique(maintain_order=True).drop_nulls()
    converted = convert(distinct)
    if converted.dtype == cells.dtype and converted.equals(distinct):
        return cells
    return cells.replace_strict(distinct, converted, default=None, return_dtype=converted.dtype)
