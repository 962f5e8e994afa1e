"""Mending delimited text in which some lines are not exactly one row."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

import polars as pl

from ebbwatch.events.files.formats.ending import CUT_SHORT
from ebbwatch.events.files.formats.sheet import count_from
from ebbwatch.events.files.loaded import Reject

MAX_ROW_LINES = 200  # a quote that is open for longer was never meant to open


def mend(name: str, text: bytes, separator: str, skipped: int, width: int) -> tuple[bytes, pl.Series, list[Reject]]:
    """Text in which every row has `width` cells, the line at which each started, and the lines that were left out."""
    lines = pl.read_lines(text).to_series()
    numbers = count_from(1, len(lines))
    escaped = re.escape(separator)
    blank = lines.str.contains(rf"^[\s{escaped}]*$") | (numbers <= skipped)
    # Each quoted cell shrinks to a NUL. A quote that is left, or text after a NUL, needs a closer look.
    bare = lines.str.replace_all(rf'(^|{escaped})"(?:[^"]|"")*"', "${1}\0") if b'"' in text else lines
    astray = bare.str.contains(rf'"|\x00[^{escaped}]')
    whole = (bare.str.count_matches(separator, literal=True) == width - 1) & ~astray

    mended: dict[int, str] = {}
    swallowed: list[int] = []
    broken, resume = [], 0
    for at in (~whole & ~blank).arg_true():
        if at < resume:
            continue
        cells, taken = _row_at(lines, at, separator)
        if cells is not None and len(cells) >= width and not any(map(str.strip, cells[width:])):
            mended[at] = separator.join('"' + cell.replace('"', '""') + '"' if cell else "" for cell in cells[:width])
            swallowed += range(at + 1, resume := at + taken)
        elif not lines[at].startswith("# "):
            cut_short = at + taken >= len(lines) and not text.endswith(b"\n")
            broken.append(Reject(f"{name}, line {at + 1}", _explain(cells, width, cut_short), lines[at]))

    kept = (whole & ~blank).scatter(list(mended), True).scatter(swallowed, False)
    rows = lines.scatter(list(mended), pl.Series(list(mended.values()), dtype=pl.String)).filter(kept)
    return rows.str.join("\n").item().encode(), numbers.filter(kept), broken


def _row_at(lines: pl.Series, at: int, separator: str) -> tuple[list[str] | None, int]:
    """The cells of the row that starts at a line, and how many lines it takes."""

    def following() -> Iterator[str]:
        yield from lines.slice(at + 1, MAX_ROW_LINES)

    source = (line + "\n" for line in chain([lines[at]], following()))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        # Text after a closing quote, as in "Best" mug, is harmless if the line is otherwise whole.
        balanced = lines[at].count('"') % 2 == 0 and len(lines[at]) < csv.field_size_limit() and "\r" not in lines[at]
        return (next(csv.reader([lines[at]], delimiter=separator, skipinitialspace=True)) if balanced else None), 1


def _explain(cells: list[str] | None, width: int, last: bool) -> str:
    if last and (cells is None or len(cells) < width):
        return CUT_SHORT
    if cells is None:
        return "A quote is never closed. Close it, or remove it."
    advice = "Put quotes around a value that holds the separator." if len(cells) > width else "Give every cell."
    return f"The row has {len(cells)} cells and the header has {width}. {advice}"
