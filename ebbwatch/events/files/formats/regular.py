"""Delimited text in which each row is one line with a cell for every column, as Polars reads it."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from ebbwatch.compiled import Bytes, kernel
from ebbwatch.events.files.chunks import MANY_BYTES, in_threads, shares

_EARLY_BYTES = 2**20
_MANY_COLUMNS = 16


class Body(NamedTuple):
    text: bytes
    separator: str
    skipped: int  # the lines of the header and above it

    def scan(self, headers: list[str], numbers: Collection[str] = (), quoted: bool = True) -> pl.LazyFrame:
        return pl.scan_csv(
            self.text,
            separator=self.separator,
            has_header=False,
            skip_lines=self.skipped,
            schema={header: pl.Float64 if header in numbers else pl.String for header in headers},
            quote_char='"' if quoted else None,
            raise_if_empty=False,
        )


class RegularRows:
    """Polars starts at once, in another thread, on what the first rows suggest. `frame` checks what it read."""

    def __init__(self, body: Body, headers: list[str], numbers: list[str]) -> None:
        self._body, self._headers, self._numbers = body, headers, set(numbers)
        text, start, end = body.text, 0, len(body.text)
        for _ in range(body.skipped):
            start = text.find(b"\n", start) + 1 or end
        while end > start and text[end - 1] in b"\r\n":
            end -= 1
        self._start, self._end = start, end
        self._quoted_early = text.find(b'"', start, start + _EARLY_BYTES) >= 0  # Polars is quicker with no quotes
        self._reading = None
        if len(headers) <= _MANY_COLUMNS or self._lines * len(headers) <= 2 * len(text):  # else padding fills memory
            thread = ThreadPoolExecutor(1)
            self._reading = thread.submit(body.scan(headers, self._numbers, self._quoted_early).collect)
            thread.shutdown(wait=False)

    def frame(self) -> pl.DataFrame | None:
        """None if the text is not regular. Polars refuses long rows, but pads short ones."""
        text, separator, _ = self._body
        quoted = self._quoted_early or text.find(b'"', self._start) >= 0
        lines = self._lines if quoted or len(self._headers) > _MANY_COLUMNS else None
        if (frame := self._read(quoted)) is None:
            return None
        frame = frame.head(len(frame) - max(0, text.count(b"\n", self._end) - 1))
        if lines and lines != len(frame):
            return None
        if not frame.to_series(-1).has_nulls():
            return frame
        texts = frame.select(pl.col(pl.String)).get_columns() if quoted else []
        inside = sum(column.str.count_matches(separator, literal=True).sum() for column in texts)
        return frame if self._count(separator) - inside == len(frame) * (frame.width - 1) else None

    def _read(self, quoted: bool) -> pl.DataFrame | None:
        if not self._reading:
            return None
        typed = self._body.scan(self._headers, self._numbers).collect
        with suppress(pl.exceptions.PolarsError):
            return self._reading.result() if quoted == self._quoted_early else typed()
        with suppress(pl.exceptions.PolarsError):
            return self._body.scan(self._headers, quoted=quoted).collect() if self._numbers else None
        return None

    @cached_property
    def _lines(self) -> int:
        return self._count("\n") + 1

    def _count(self, character: str) -> int:
        if self._end - self._start < MANY_BYTES:
            return self._body.text.count(ord(character), self._start, self._end)
        data = np.frombuffer(self._body.text, np.uint8)[self._start : self._end]
        return sum(in_threads(lambda share: _count_byte(data[share], np.uint8(ord(character))), shares(len(data))))


@kernel
def _count_byte(data: Bytes, byte: np.uint8) -> int:
    count = 0
    for block in range(len(data) // 128):  # a count that fits in a byte is kept for 32 bytes at once
        few = np.uint8(0)
        for at in range(128):
            few = np.uint8(few + (data[np.uint64(128 * block + at)] == byte))
        count += int(few)
    for at in range(len(data) // 128 * 128, len(data)):
        count += data[at] == byte
    return count
