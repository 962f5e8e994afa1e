"""Compiled passes over a long column of text, which read it where Polars keeps it.

Each only spares work: what a pass cannot vouch for goes the way of a short column.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numba import types
from numba.extending import intrinsic

from ebbwatch.compiled import Bools, Bytes, Ints, kernel, subkernel
from ebbwatch.events.files.chunks import MANY_BYTES, in_threads, shares
from ebbwatch.events.times import DAY, HOUR, MINUTE, SECOND

UNREAD, WALL, UTC = range(3)  # what a cell gave: no time, one with no offset, or one with an offset
LONG_BYTES = 1_023  # sizes are told apart up to here

_INLINE_BYTES = 12
_MONTH_STARTS = np.arange("1970-01", "2200-02", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int64)
_NO_NUMBER = -1_000_000
_ZERO, _DASH, _COLON, _POINT, _PLUS, _SPACE, _T, _Z, _U, _C, _APOSTROPHE = b"0-:.+ TZUC'"
_EACH_BYTE = 0x0101010101010101

Result = TypeVar("Result")


@dataclass(frozen=True)
class Alphabet:
    """The bytes that start and end a column's cells, and the cells' sizes."""

    anywhere: set[int]  # only points and apostrophes are looked for
    first: set[int]
    last: set[int]
    sizes: set[int]

    @property
    def may_need_trimming(self) -> bool:
        """Of spaces in any script, or of the guards that keep text as text in a spreadsheet."""
        spaced = not all(_SPACE < byte < 128 for byte in self.first | self.last)
        return spaced or ord("=") in self.first or ord("'") in self.anywhere

    def may_hold(self, word: str) -> bool:
        text = word.encode()
        return len(text) in self.sizes and (not text or (text[0] in self.first and text[-1] in self.last))


def alphabet(cells: pl.Series) -> Alphabet:
    seen = _scan(cells.drop_nulls(), lambda views, buffers, _: _mark(views, buffers, _unmarked()))
    return Alphabet(*(set(np.flatnonzero(marks).tolist()) for marks in np.any([_unmarked(), *seen], axis=0)))


def _unmarked() -> Bools:
    return np.zeros((4, LONG_BYTES + 1), np.bool_)


def are_serial(cells: pl.Series) -> bool:
    """Whether each cell counts on from the one before, or each counts back, which proves that no two are equal."""
    if cells.has_nulls():
        return False
    chunks = _scan(cells, lambda views, buffers, _: _serial_ends(views, buffers))
    steps = np.diff(np.ravel(chunks))
    return bool((steps > 0).all() or (steps < 0).all())


def iso_times(cells: pl.Series) -> tuple[Ints, Ints]:
    """Milliseconds since 1970 of each cell that is ISO 8601, and whether it is UNREAD, WALL or UTC."""
    times, kinds = np.empty(len(cells), np.int64), np.empty(len(cells), np.int8)
    _scan(
        cells.fill_null("") if cells.has_nulls() else cells,
        lambda views, buffers, rows: _read_times(views, buffers, _MONTH_STARTS, times[rows], kinds[rows]),
    )
    return times, kinds


def count_byte(text: bytes, byte: int, start: int, end: int) -> int:
    if end - start < MANY_BYTES:
        return text.count(byte, start, end)
    data = np.frombuffer(text, np.uint8)[start:end]
    return sum(in_threads(lambda share: _count(data[share], np.uint8(byte)), shares(len(data))))


@kernel
def _count(data: Bytes, byte: np.uint8) -> int:
    count = 0
    for block in range(len(data) // 128):  # a count that fits in a byte is kept for 32 bytes at once
        few = np.uint8(0)
        for at in range(128):
            few = np.uint8(few + (data[np.uint64(128 * block + at)] == byte))
        count += int(few)
    for at in range(len(data) // 128 * 128, len(data)):
        count += data[at] == byte
    return count


def _scan(cells: pl.Series, work: Callable[[Ints, Ints, slice], Result]) -> list[Result]:
    """Give `work` each chunk of a column with no nulls: its Arrow string views, its buffers' addresses and its rows."""
    import nanoarrow

    def on_chunk(placed: tuple[Any, int]) -> Result:
        chunk, start = placed
        views = np.frombuffer(chunk.view().buffer(1), np.int32).reshape(-1, 4)[chunk.offset :][: len(chunk)]
        return work(views, np.array(chunk.buffers[2:], np.int64), slice(start, start + len(chunk)))

    stream = nanoarrow.c_array_stream(cells)
    if stream.get_schema().format != "vu":
        raise TypeError(f"Expected string views, and not {stream.get_schema()}.")
    chunks = [chunk for chunk in stream if len(chunk)]
    return in_threads(on_chunk, list(zip(chunks, accumulate(map(len, chunks), initial=0), strict=False)))


def _loader(kind: Any) -> Callable[[int], int]:
    """For kernels, a function that reads a number of this kind at an address."""

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.CPointer(kind)))
        return context.cast(builder, builder.load(pointer, align=1), kind, types.int64)

    return intrinsic(lambda _, address: (types.int64(types.int64), load))  # type: ignore[no-any-return]


_byte, _word = _loader(types.uint8), _loader(types.int64)


@subkernel
def _cell(views: Ints, buffers: Ints, row: int) -> tuple[int, int]:
    """Its address and size. A view is a size and then the text, or a size, a prefix, a buffer and a place in that."""
    size = views[row, 0]
    if size <= _INLINE_BYTES:
        return np.int64(views.ctypes.data) + 16 * row + 4, size  # type: ignore[return-value]
    return buffers[views[row, 2]] + views[row, 3], size


@kernel
def _mark(views: Ints, buffers: Ints, seen: Bools) -> Bools:
    points = apostrophes = 0
    for row in range(len(views)):
        start, size = _cell(views, buffers, row)
        seen[3, min(size, LONG_BYTES)] = True
        if size:
            seen[1, _byte(start)] = seen[2, _byte(start + size - 1)] = True
        at, last = start, start + max(size, _INLINE_BYTES) - 8  # a short text is padded with zeros
        while at < last + 8:
            word = _word(min(at, last))
            points, apostrophes, at = points | _matches(word, _POINT), apostrophes | _matches(word, _APOSTROPHE), at + 8
    seen[0, _POINT], seen[0, _APOSTROPHE] = points, apostrophes
    return seen


@subkernel
def _matches(word: int, byte: int) -> int:
    """Not zero if any of a word's eight bytes is this one."""
    differences = word ^ byte * _EACH_BYTE
    return (differences - _EACH_BYTE) & ~differences & _EACH_BYTE << 7


@kernel
def _serial_ends(views: Ints, buffers: Ints) -> tuple[int, int]:
    """The first and last cells' ranks, by size and last seven bytes. They are equal unless ranks only rise or fall."""
    first = rank = rises = falls = 0
    for row in range(len(views)):
        start, size = _cell(views, buffers, row)
        before, rank = rank, min(size, 127)
        for back in range(7, 0, -1):
            rank = rank << 8 | (_byte(start + size - back) if back <= size else 0)
        if row == 0:
            first = before = rank
        rises += rank > before
        falls += rank < before
        if max(rises, falls) < row:
            return 0, 0
    return first, rank


@kernel
def _read_times(views: Ints, buffers: Ints, month_starts: Ints, times: Ints, kinds: Ints) -> None:
    written, day = (0, 0), -1  # the last date, which most rows share
    for row in range(len(views)):
        at, size = _cell(views, buffers, row)
        end = at + size
        times[row], kinds[row] = 0, UNREAD
        if size < 10:
            continue
        if (_word(at), _word(at + 2)) != written:
            written, day = (_word(at), _word(at + 2)), _day(at, month_starts)
        clock = offset = 0
        at += 10
        if end - at >= 6 and (_byte(at) == _SPACE or _byte(at) == _T):
            clock, at = _clock(at + 1, end)
            offset = _offset(at, end) if at < end else 0
        elif at < end:
            continue
        if day >= 0 and clock >= 0 and abs(offset) < DAY:
            times[row] = day * DAY + clock - offset
            kinds[row] = UTC if at < end else WALL


@subkernel
def _day(at: int, month_starts: Ints) -> int:
    """2024-03-18 in days since 1970, or a negative number."""
    year, month, day = 100 * _pair(at) + _pair(at + 2), _pair(at + 5), _pair(at + 8)
    if not (1970 <= year < 2200 and 1 <= month <= 12 and _byte(at + 4) == _DASH and _byte(at + 7) == _DASH):
        return -1
    month += 12 * (year - 1970) - 1
    days: int = month_starts[month] + day - 1
    return days if day >= 1 and days < month_starts[month + 1] else -1


@subkernel
def _clock(at: int, end: int) -> tuple[int, int]:
    """07:30, 07:30:15 or 07:30:15.25 in milliseconds, or a negative number; and where it ends."""
    hour, minute = _pair(at), _pair(at + 3)
    if not (0 <= hour < 24 and 0 <= minute < 60 and _byte(at + 2) == _COLON):
        return -1, at
    clock, at = hour * HOUR + minute * MINUTE, at + 5
    if end - at >= 3 and _byte(at) == _COLON and 0 <= _pair(at + 1) < 60:
        clock, at = clock + _pair(at + 1) * SECOND, at + 3
        if end - at >= 2 and _byte(at) == _POINT and 0 <= _byte(at + 1) - _ZERO <= 9:
            worth, at = 100, at + 1
            while at < end and 0 <= _byte(at) - _ZERO <= 9:
                clock, worth, at = clock + (_byte(at) - _ZERO) * worth, worth // 10, at + 1
    return clock, at


@subkernel
def _offset(at: int, end: int) -> int:
    """Z, UTC, +01, +0100 or +01:00 in milliseconds. Anything else is a day."""
    at += _byte(at) == _SPACE
    size = end - at
    if size == 1 and _byte(at) == _Z:
        return 0
    if size == 3 and _byte(at) == _U and _byte(at + 1) == _T and _byte(at + 2) == _C:
        return 0
    if not (size == 3 or size == 5 or (size == 6 and _byte(at + 3) == _COLON)):
        return DAY
    sign, hours, minutes = _byte(at), _pair(at + 1), _pair(end - 2) if size > 3 else 0
    if not (sign in (_PLUS, _DASH) and hours >= 0 and 0 <= minutes < 60):
        return DAY
    return (hours * HOUR + minutes * MINUTE) * (1 if sign == _PLUS else -1)


@subkernel
def _pair(at: int) -> int:
    tens, ones = _byte(at) - _ZERO, _byte(at + 1) - _ZERO
    return 10 * tens + ones if np.uint64(tens) <= 9 and np.uint64(ones) <= 9 else _NO_NUMBER
