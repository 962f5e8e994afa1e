"""Times in ISO 8601, as programs and databases write them."""

import numpy as np
import polars as pl

from ebbwatch.compiled import Ints, kernel, subkernel
from ebbwatch.events.files.scans.views import byte_at, cell_at, scan, word_at
from ebbwatch.events.times import DAY, HOUR, MINUTE, SECOND

UNREAD, WALL, UTC = range(3)  # what a cell gave: no time, one with no offset, or one with an offset

_MONTH_STARTS = np.arange("1970-01", "2200-02", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int64)
_NO_NUMBER = -1_000_000
_ZERO, _DASH, _COLON, _POINT, _PLUS, _SPACE, _T, _Z, _U, _C = b"0-:.+ TZUC"


def iso_times(cells: pl.Series) -> tuple[Ints, Ints]:
    """Milliseconds since 1970 of each cell that is ISO 8601, and whether it is UNREAD, WALL or UTC."""
    times, kinds = np.empty(len(cells), np.int64), np.empty(len(cells), np.int8)
    scan(
        cells.fill_null("") if cells.has_nulls() else cells,
        lambda views, buffers, rows: _read_times(views, buffers, _MONTH_STARTS, times[rows], kinds[rows]),
    )
    return times, kinds


@kernel
def _read_times(views: Ints, buffers: Ints, month_starts: Ints, times: Ints, kinds: Ints) -> None:
    written, day = (0, 0), -1  # the last date, which most rows share
    for row in range(len(views)):
        at, size = cell_at(views, buffers, row)
        end = at + size
        times[row], kinds[row] = 0, UNREAD
        if size < 10:
            continue
        if (word_at(at), word_at(at + 2)) != written:
            written, day = (word_at(at), word_at(at + 2)), _day(at, month_starts)
        clock = offset = 0
        at += 10
        if end - at >= 6 and (byte_at(at) == _SPACE or byte_at(at) == _T):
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
    if not (1970 <= year < 2200 and 1 <= month <= 12 and byte_at(at + 4) == _DASH and byte_at(at + 7) == _DASH):
        return -1
    month += 12 * (year - 1970) - 1
    days: int = month_starts[month] + day - 1
    return days if day >= 1 and days < month_starts[month + 1] else -1


@subkernel
def _clock(at: int, end: int) -> tuple[int, int]:
    """07:30, 07:30:15 or 07:30:15.25 in milliseconds, or a negative number; and where it ends."""
    hour, minute = _pair(at), _pair(at + 3)
    if not (0 <= hour < 24 and 0 <= minute < 60 and byte_at(at + 2) == _COLON):
        return -1, at
    clock, at = hour * HOUR + minute * MINUTE, at + 5
    if end - at >= 3 and byte_at(at) == _COLON and 0 <= _pair(at + 1) < 60:
        clock, at = clock + _pair(at + 1) * SECOND, at + 3
        if end - at >= 2 and byte_at(at) == _POINT and 0 <= byte_at(at + 1) - _ZERO <= 9:
            worth, at = 100, at + 1
            while at < end and 0 <= byte_at(at) - _ZERO <= 9:
                clock, worth, at = clock + (byte_at(at) - _ZERO) * worth, worth // 10, at + 1
    return clock, at


@subkernel
def _offset(at: int, end: int) -> int:
    """Z, UTC, +01, +0100 or +01:00 in milliseconds. Anything else is a day."""
    at += byte_at(at) == _SPACE
    size = end - at
    if size == 1 and byte_at(at) == _Z:
        return 0
    if size == 3 and byte_at(at) == _U and byte_at(at + 1) == _T and byte_at(at + 2) == _C:
        return 0
    if not (size == 3 or size == 5 or (size == 6 and byte_at(at + 3) == _COLON)):
        return DAY
    sign, hours, minutes = byte_at(at), _pair(at + 1), _pair(end - 2) if size > 3 else 0
    if not (sign in (_PLUS, _DASH) and hours >= 0 and 0 <= minutes < 60):
        return DAY
    return (hours * HOUR + minutes * MINUTE) * (1 if sign == _PLUS else -1)


@subkernel
def _pair(at: int) -> int:
    tens, ones = byte_at(at) - _ZERO, byte_at(at + 1) - _ZERO
    return 10 * tens + ones if np.uint64(tens) <= 9 and np.uint64(ones) <= 9 else _NO_NUMBER
