"""CSV and its relatives. A regular file goes straight to Polars; any other is mended first."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import polars as pl

from ebbwatch.events.files.chunks import in_threads
from ebbwatch.events.files.formats import aligned
from ebbwatch.events.files.formats.header import HEAD_ROWS, Expected, find_header
from ebbwatch.events.files.formats.ragged import mend
from ebbwatch.events.files.formats.sheet import Sheet, count_from, distinct_headers
from ebbwatch.events.files.values.numbers import Mark, shown_mark

SEPARATORS = ("\t", ";", "|", ",")
HEAD_BYTES = 2**20

_SAMPLE_ROWS = 2 * HEAD_ROWS
_PLAIN_NUMBER = re.compile(r"(-?\d{1,15}(\.\d+)?)?", re.ASCII)
_OPEN_CELL = re.compile(r'(^|[\t;|,])"[^"]*(""[^"]*)*$')
_Schema = dict[str, type[pl.DataType]]


@dataclass(frozen=True)
class _Layout:
    separator: str  # or one of aligned.CELLS
    header_row: int
    rows: list[list[str]]  # the header, and a sample of what follows
    score: tuple[int, int]  # expected names in the header, and rows that are as wide as it

    @classmethod
    def of(cls, lines: list[str], separator: str, expected: Expected) -> "_Layout":
        rows = [_split(line, separator) for line in lines]
        at, matches = find_header(rows, expected)
        body = [row for row in rows[at + 1 :] if any(row)]
        width = len(rows[at])
        fitting = sum(len(row) == width for row in body)
        # Any sentence splits at its spaces, so those must also split the rows below it.
        needed = (0.25 if matches else 0.9) * len(body) if separator in aligned.CELLS else 0
        score = (matches, fitting) if width > 1 and fitting >= needed else (-1, separator == ",")
        return cls(separator, at, [rows[at], *body], score)


def read_delimited(name: str, text: bytes, decimal: Mark | None, expected: Expected) -> Sheet:
    if text.find(b"\n", 0, HEAD_BYTES) < 0:
        text = text.replace(b"\r", b"\n")
    lines = _head(text)
    layout = _find_layout(lines, expected)
    header, *sample = layout.rows
    separator, skipped = layout.separator, layout.header_row + 1 + lines[layout.header_row].count("\n")
    if separator in aligned.CELLS:
        text, separator = aligned.to_tabs(text, separator, layout.header_row), "\t"

    cells = pl.Series([cell.strip() for row in sample for cell in row], dtype=pl.String)
    mark = decimal or shown_mark(cells) or ("point" if separator == "," else None)
    as_text: _Schema = dict.fromkeys(distinct_headers(header or [""]), pl.String)
    typed = as_text | _number_columns(list(as_text), sample, expected) if mark == "point" else as_text

    padded = any(f'{separator} "' in line for line in lines)  # Polars takes such quotes for text
    frame = None if padded else _read_regular(text, separator, skipped, typed, as_text)
    if frame is not None:
        return Sheet(name, frame, count_from(skipped + 1, len(frame)), mark=mark).tidy()
    text, numbers, broken = mend(name, text, separator, skipped, len(as_text))
    return Sheet(name, _read(text, separator, 0, as_text), numbers, broken=broken, mark=mark).tidy()


def _head(text: bytes) -> list[str]:
    """The first lines. One that ends inside a quoted cell takes in the lines that finish it, and leaves them empty."""
    lines = text[:HEAD_BYTES].decode(errors="ignore").replace("\r", "").split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]
    for at in range(len(lines)):
        if lines[at].count('"') % 2 and _OPEN_CELL.search(lines[at]):
            end = next((end for end in range(at + 1, len(lines)) if lines[end].count('"') % 2), at)
            lines[at : end + 1] = ["\n".join(lines[at : end + 1])] + [""] * (end - at)
    return lines


def _find_layout(lines: list[str], expected: Expected) -> _Layout:
    by_score = attrgetter("score")
    separated = max((_Layout.of(lines, separator, expected) for separator in SEPARATORS), key=by_score)
    matches, fitting = separated.score
    if matches > 1:
        return separated
    spaced = max((_Layout.of(lines, cell, expected) for cell in aligned.CELLS), key=by_score)
    return (
        spaced if spaced.score[0] >= 0 and (matches < 0 or not fitting or spaced.score[0] > matches + 1) else separated
    )


def _split(line: str, separator: str) -> list[str]:
    if separator in aligned.CELLS:
        return [cell.strip('"') for cell in re.findall(separator, line)]
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _number_columns(headers: list[str], sample: list[list[str]], expected: Expected) -> _Schema:
    return {
        header: pl.Float64
        for at, header in enumerate(headers)
        if expected.is_number(header) and all(_PLAIN_NUMBER.fullmatch(row[at]) for row in sample if at < len(row))
    }


def _read(text: bytes, separator: str, skipped: int, schema: _Schema, quoted: bool = True) -> pl.DataFrame:
    return pl.read_csv(
        text,
        separator=separator,
        has_header=False,
        skip_lines=skipped,
        schema=schema,
        raise_if_empty=False,
        quote_char='"' if quoted else None,
    )


def _read_regular(text: bytes, separator: str, skipped: int, typed: _Schema, as_text: _Schema) -> pl.DataFrame | None:
    """The rows, if each is one line with a cell for every column. Polars refuses long rows but pads short ones."""
    start, end, width = 0, len(text), len(typed)
    for _ in range(skipped):
        start = text.find(b"\n", start) + 1 or end
    while end > start and text[end - 1] in b"\r\n":
        end -= 1
    quoted = text.find(b'"', start) >= 0
    lines = _count(text, "\n", start, end) + 1 if quoted or width > 16 else None
    if lines and lines * width > 2 * len(text):  # padding them all would exhaust memory
        return None
    for schema in (typed, as_text) if typed != as_text else (typed,):
        with suppress(pl.exceptions.PolarsError):
            frame = _read(text, separator, skipped, schema, quoted)
            frame = frame.head(len(frame) - max(0, text.count(b"\n", end) - 1))
            if lines and lines != len(frame):
                return None
            if not frame.to_series(-1).has_nulls():
                return frame
            inside = sum(column.str.count_matches(separator, literal=True).sum() for column in _texts(frame, quoted))
            return frame if _count(text, separator, start, end) - inside == len(frame) * (width - 1) else None
    return None


def _texts(frame: pl.DataFrame, quoted: bool) -> list[pl.Series]:
    return frame.select(pl.col(pl.String)).get_columns() if quoted else []


def _count(text: bytes, character: str, start: int, end: int) -> int:
    """Three times as fast as bytes.count."""
    data, step = np.frombuffer(text, np.uint8)[start:end], 2**20
    blocks = [data[at : at + step] for at in range(0, len(data), step)]
    return sum(in_threads(lambda block: int(np.count_nonzero(block == ord(character))), blocks))
