"""Ids in a column, by the rules that ids in a stream follow."""

import polars as pl

from ebbwatch.events.files.chunks import MANY_ROWS
from ebbwatch.events.files.scans.ids import are_plain
from ebbwatch.events.files.values.cells import as_text, each_distinct
from ebbwatch.events.ids import MAX_ID_BYTES, NO_ID, WHOLE_NUMBER

ROUNDED = r"^\d\.\d+E\+\d+$"  # how a spreadsheet shows, and then saves, a long number

_NO_ID = ("", *NO_ID)
_AS_FLOAT = r"^\d{1,16}\.0$"  # how pandas writes each number of a column that has gaps
_SUSPECT = r"^[\s=]|\s$|'|\.0+$|E\+"


def parse_ids(cells: pl.Series) -> tuple[pl.Series, bool]:
    """The ids, and whether they are known to be neither too long nor rounded."""
    if cells.dtype.is_float():
        whole = cells.cast(pl.Int64, strict=False)
        cells = whole.cast(pl.String).zip_with((whole == cells).fill_null(False), cells.cast(pl.String))
    cells = cells.cast(pl.String)
    if len(cells) >= MANY_ROWS and are_plain(cells, _NO_ID):
        return cells, True
    if cells.str.contains(_SUSPECT).any() or cells.is_in(_NO_ID).any():
        if cells.str.contains(_AS_FLOAT).all():
            return cells.str.strip_suffix(".0"), True
        return each_distinct(cells, _clean), False
    return cells, not (cells.str.len_bytes() > MAX_ID_BYTES).any()


def _clean(cells: pl.Series) -> pl.Series:
    text = pl.col("id")
    digits = text.str.extract(r"^(\d\.\d+)E").str.replace(".", "", literal=True)
    exact = digits.str.len_bytes() == text.str.extract(r"E\+(\d{1,2})$").cast(pl.UInt32) + 1
    return (
        as_text(cells)
        .to_frame("id")
        .select(pl.when(exact).then(digits).when(~text.is_in(_NO_ID)).then(text.str.replace(WHOLE_NUMBER, "$1")))
        .to_series()
    )
