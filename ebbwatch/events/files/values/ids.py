"""Ids in a column: what a spreadsheet did to them is undone, and `clean_id` does the rest."""

import re

import polars as pl

from ebbwatch.events.files.values.cells import as_text, each_distinct
from ebbwatch.events.ids import NO_ID, clean_id

ROUNDED = r"^(\d)\.(\d+)E\+(\d+)$"  # how a spreadsheet shows, and then saves, a long number

_ROUNDED = re.compile(ROUNDED)


def parse_ids(cells: pl.Series) -> pl.Series:
    """Null where there is none."""
    if cells.dtype.is_float():
        whole = cells.cast(pl.Int64, strict=False)
        cells = whole.cast(pl.String).zip_with((whole == cells).fill_null(False), cells.cast(pl.String))
    cells = cells.cast(pl.String)
    # Most ids are one word, which needs no cleaning, so only the others are worth a call into Python.
    odd = (~cells.str.contains(r"^[\w#-]+$") | cells.is_in(NO_ID)).arg_true()
    return cells.clone().scatter(odd, each_distinct(cells[odd], _clean)) if len(odd) else cells


def _clean(cells: pl.Series) -> pl.Series:
    return pl.Series([clean_id(_unrounded(cell)) or None for cell in as_text(cells)], dtype=pl.String)


def _unrounded(cell: str) -> str:
    """1.234E+3 still has all its digits."""
    match = _ROUNDED.match(cell)
    return match[1] + match[2] if match and str(len(match[2])) == match[3].lstrip("0") else cell
