"""Text whose columns are set apart by spaces."""

import re
from codecs import BOM_UTF8

import polars as pl

# What a cell may be, from the widest reading to the narrowest.
CELLS = (
    r'"[^"]*"|\S+(?: \S+)*',  # words, up to a gap of two spaces
    r'"[^"]*"|\S+\d \d\d?:\d\d\S*(?: [AaPp][Mm]\b)?|\S+',  # a word, or a date with its time
    r'"[^"]*"|\S+',
)


def to_tabs(text: bytes, cell: str, header_row: int) -> bytes:
    """The same lines, with a tab between cells."""
    lines = pl.read_lines(text.removeprefix(BOM_UTF8)).to_series()
    spans = [match.span() for match in re.finditer(cell, lines[header_row])]
    cells = lines.str.extract_all(cell)
    rows = cells.list.join("\t")
    short = cells.list.len().is_between(1, len(spans) - 1).arg_true()
    if len(short):
        rows.scatter(short, [_under_headers(lines[at], cell, spans) or rows[at] for at in short])
    return rows.str.join("\n").item().encode() + (b"\n" if text.endswith(b"\n") else b"")  # type: ignore[no-any-return]


def _under_headers(line: str, cell: str, spans: list[tuple[int, int]]) -> str | None:
    """Place a short row's cells by the header that each stands under, if that is beyond doubt."""
    row = [""] * len(spans)
    for match in re.finditer(cell, line):
        above = [at for at, (start, end) in enumerate(spans) if start < match.end() and match.start() < end]
        if len(above) != 1 or row[above[0]]:
            return None
        row[above[0]] = match[0]
    return "\t".join(row)
