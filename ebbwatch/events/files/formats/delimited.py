"""CSV and its relatives. A regular file goes straight to Polars; any other is mended first."""

import csv
import re
from dataclasses import dataclass
from operator import attrgetter

import polars as pl

from ebbwatch.events.files.formats import aligned
from ebbwatch.events.files.formats.ending import check_ending
from ebbwatch.events.files.formats.header import HEAD_ROWS, Expected, find_header
from ebbwatch.events.files.formats.ragged import mend
from ebbwatch.events.files.formats.regular import Body, RegularRows
from ebbwatch.events.files.formats.sheet import Sheet, count_from, distinct_headers
from ebbwatch.events.files.loaded import Reject
from ebbwatch.events.files.values.numbers import Mark, shown_mark

SEPARATORS = ("\t", ";", "|", ",")
HEAD_BYTES = 2**20

_SAMPLE_ROWS = 2 * HEAD_ROWS
_PLAIN_NUMBER = re.compile(r"(-?\d{1,15}(\.\d+)?)?", re.ASCII)
_OPEN_CELL = re.compile(r'(^|[\t;|,])"[^"]*(""[^"]*)*$')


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


class Delimited:
    """Making one finds the layout and sets Polars reading in another thread. `sheet` waits for the rows."""

    def __init__(self, name: str, text: bytes, decimal: Mark | None, expected: Expected) -> None:
        if text.find(b"\n", 0, HEAD_BYTES) < 0:
            text = text.replace(b"\r", b"\n")
        lines = _head(text)
        layout = _find_layout(lines, expected)
        header, *sample = layout.rows
        separator, skipped = layout.separator, layout.header_row + 1 + lines[layout.header_row].count("\n")
        if separator in aligned.CELLS:
            text, separator = aligned.to_tabs(text, separator, layout.header_row), "\t"
        self._name, self._body = name, Body(text, separator, skipped)

        cells = pl.Series([cell.strip() for row in sample for cell in row], dtype=pl.String)
        self._mark = decimal or shown_mark(cells) or ("point" if separator == "," else None)
        self._headers = distinct_headers(header or [""])
        numbers = _number_columns(self._headers, sample, expected) if self._mark == "point" else []
        padded = any(f'{separator} "' in line for line in lines)  # Polars takes such quotes for text
        self._regular = None if padded else RegularRows(self._body, self._headers, numbers)

    def sheet(self) -> Sheet:
        text, separator, skipped = self._body
        if self._regular and (frame := self._regular.frame()) is not None:
            lines, broken = count_from(skipped + 1, len(frame)), list[Reject]()
        else:
            mended, lines, broken = mend(self._name, text, separator, skipped, len(self._headers))
            frame = Body(mended, separator, 0).scan(self._headers).collect()
        sheet = Sheet(self._name, frame, lines, broken=broken, mark=self._mark).tidy()
        ends_in_a_row = len(sheet.frame) and sheet.lines[-1] == lines[-1]
        if ends_in_a_row and not (broken and broken[-1].line > lines[-1]):
            check_ending(sheet, text, separator)
        return sheet


def _head(text: bytes) -> list[str]:
    """The first lines. One that ends inside a quoted cell takes in the lines that finish it, and leaves them empty."""
    lines = text[:HEAD_BYTES].decode("utf-8-sig", "ignore").replace("\r", "").split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]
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


def _number_columns(headers: list[str], sample: list[list[str]], expected: Expected) -> list[str]:
    return [
        header
        for at, header in enumerate(headers)
        if expected.is_number(header) and all(_PLAIN_NUMBER.fullmatch(row[at]) for row in sample if at < len(row))
    ]
