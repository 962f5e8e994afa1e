"""Turning a sheet's columns into fields, and setting aside the rows in which that fails."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import msgspec
import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.fields import FrameFields
from ebbwatch.events.files.chunks import side_by_side
from ebbwatch.events.files.columns import Columns
from ebbwatch.events.files.formats.sheet import Sheet
from ebbwatch.events.files.loaded import FILE, LINE, Loaded, Reject, report
from ebbwatch.events.files.names import UNITS, UTC_UNITS, name_and_unit
from ebbwatch.events.files.options import ReadOptions
from ebbwatch.events.files.values.cells import AmbiguousError, each_distinct, each_run, outside, unread
from ebbwatch.events.files.values.clocks import parse_clock
from ebbwatch.events.files.values.dates import are_many_iso, parse_dates
from ebbwatch.events.files.values.ids import ROUNDED, parse_ids
from ebbwatch.events.files.values.numbers import SIGNS, all_finite, parse_numbers
from ebbwatch.events.files.values.zones import to_utc
from ebbwatch.events.ids import MAX_ID_BYTES, plain
from ebbwatch.events.stream import E, Stream, Vocabulary
from ebbwatch.events.times import DAY, EARLIEST, HOUR, LATEST, MINUTE

log = logging.getLogger(__name__)

TIME = pl.Datetime("ms", "UTC")
FEW_ROWS = 10  # fewer bad rows than this never stop a file that has a good one


class Rows:
    def __init__(self, sheet: Sheet, options: ReadOptions, vocabulary: Vocabulary, given: Mapping[str, str]) -> None:
        self.sheet, self.options = sheet, options
        if sheet.frame.is_empty():
            if sheet.broken:
                raise EbbwatchError(f"No row can be read. {sheet.broken[0].origin}: {sheet.broken[0].reason}")
            raise EbbwatchError(
                f"There are no rows below the header of {sheet.name}, so check the export that made it."
            )
        self.columns = Columns(sheet.name, sheet.frame.columns, vocabulary, given)
        self.notes = sheet.notes
        self._faults: list[tuple[pl.Series, str, str | None]] = []
        self._ignored = pl.repeat(False, len(sheet.frame), eager=True)
        self._dates = options.dates

    def cells(self, header: str) -> pl.Series:
        cells = self.sheet.frame[header]
        if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
            raise EbbwatchError(f"Column {header!r} of {self.sheet.name} holds {cells.dtype}. Give it plain values.")
        return cells

    def unit(self, header: str) -> str:
        return self.sheet.units.get(header) or name_and_unit(header)[1]

    def words(self, header: str) -> pl.Series:
        """Keywords, without case or punctuation."""
        text = self.cells(header).cast(pl.String)
        return each_distinct(text, lambda cells: pl.Series([plain(cell) or None for cell in cells], dtype=pl.String))

    def ids(self, header: str) -> pl.Series:
        ids, sound = parse_ids(self.cells(header))
        if not sound:
            self.reject(ids.str.len_bytes() > MAX_ID_BYTES, f"is over {MAX_ID_BYTES} bytes.", header)
            self.reject(ids.str.contains(ROUNDED), "was rounded by a spreadsheet. Export the ids as text.", header)
        return ids

    def numbers(self, header: str, field: str, units: str = SIGNS, unit: str | None = None) -> pl.Series:
        """In the field's own unit. Null where the cell says that there is no value."""
        with self.settling(header):
            numbers = parse_numbers(self.cells(header), self.options.decimal, self.sheet.mark, units)
        if not all_finite(numbers):
            self.reject(numbers.is_infinite(), "is infinite.", header)
            numbers = numbers.fill_nan(None)
        self._reject_unread(header, numbers, "is not a number.")
        unit = unit or self.unit(header)
        if (scale := UNITS.get(field, {}).get(unit, 1)) != 1:
            self.notes.append(f"{field} converted from {unit}")
            return (numbers * scale).round(9)
        return numbers

    def times(self, header: str, hour: str | None = None, sensors: pl.Series | None = None) -> pl.Series:
        """`hour` is a column that may hold the time of day, and `sensors` tell a repeated hour's passes apart."""
        with self.settling(header):
            cells = self.cells(header)
            wall, utc = self._parse_dates(cells) if are_many_iso(cells) else each_run(cells, self._parse_dates)
        if hour and wall.count() and (wall % DAY == 0).all():
            self.columns.used["hour"] = hour
            clock = parse_clock(self.cells(hour))
            self.reject(clock.is_null() & wall.is_not_null(), "is not a time of day.", hour)
            wall += clock
            if (clock % HOUR == 0).all() and (minute := self.columns.find("minute")):
                minutes = self.numbers(minute, "minute")
                self.reject(~minutes.is_between(0, 59).fill_null(False), "is not a minute of the hour.", minute)
                wall += (minutes * MINUTE).cast(pl.Int64, strict=False)
        timezone = "UTC" if self.unit(header) in UTC_UNITS else self.options.timezone
        placed, clashes = to_utc(wall, timezone, sensors)
        times = placed if not utc.count() else placed.fill_null(utc) if placed.count() else utc
        self._reject_unread(header, times, "is not a time. Write it like 2024-03-18 07:30.")
        self.reject(outside(times, EARLIEST, LATEST - 1), "is not between 1971 and 2199.", header)
        self.reject(
            clashes,
            f"never happened in {timezone}, and the next hour has its own reading. "
            "For a clock that keeps no summer time, give a fixed --timezone such as Etc/GMT-1.",
            header,
        )
        for note in (self._dates, f"times in {timezone}" if wall.count() else None):
            if note and note not in self.notes:
                self.notes.append(note)
        return times.cast(TIME)

    def event_times(self, sensors: pl.Series | None = None) -> pl.Series:
        header = self.columns.need("timestamp")
        hour = next(iter(self.columns.candidates("hour")), None)
        return self.require(self.times(header, hour, sensors), "timestamp")

    def reject(self, rows: pl.Series, reason: str, header: str | None = None) -> None:
        """With a header, the reason continues a sentence that starts with the cell."""
        if rows.any():
            self._faults.append((rows.fill_null(False), reason, header))

    def validate(self, stream: Stream[E], frame: pl.DataFrame) -> E:
        """Apply the stream's rules, as to any other way in. Rows that break them are set aside."""
        events, faults = stream.validated(FrameFields(frame))
        for reason, applies in faults.items():
            self.reject(pl.Series(applies), reason)
        return events

    def require(self, values: pl.Series, field: str) -> pl.Series:
        if values.has_nulls():
            self.reject(values.is_null(), f"The row has no {field}.")
        return values

    def ignore(self, rows: pl.Series) -> None:
        """Leave out rows that are sound but hold no event."""
        self._ignored |= rows.fill_null(False)

    @contextmanager
    def settling(self, header: str) -> Iterator[None]:
        try:
            yield
        except AmbiguousError as doubt:
            row = self.cells(header).cast(pl.String).index_of(doubt.cell) or 0
            where = f"{self.sheet.place} {self.sheet.lines[row]}"
            raise EbbwatchError(f"{where}: {header} {doubt.cell!r} is ambiguous. {doubt.advice}") from None

    def finish(self, frame: pl.DataFrame, gaps: pl.Series | None = None, gap_reason: str = "") -> pl.DataFrame:
        """The sound rows. The others are set aside, as are gaps, which are no sign of a misreading."""
        sheet, out = self.sheet, self._ignored
        for rows, _, _ in self._faults:
            out = out | rows
        failed = int((out & ~self._ignored).sum()) + len(sheet.broken)
        if gaps is not None:
            self.reject(gaps, gap_reason)
            out = out | gaps
        total = len(frame) + len(sheet.broken)
        if (failed >= FEW_ROWS and failed > total / 2) or (out.all() and (failed or not self._ignored.all())):
            self._stop(max(failed, 1) if not out.all() else total, total)
        sheet.broken += self._rejects()
        sheet.broken.sort(key=lambda reject: reject.line)
        frame = side_by_side([*frame, sheet.lines.alias(LINE)])
        return frame.filter(~out) if out.any() else frame

    def _parse_dates(self, cells: pl.Series) -> pl.DataFrame:
        times, self._dates = parse_dates(cells, self._dates)
        return times

    def _reject_unread(self, header: str, values: pl.Series, reason: str) -> None:
        cells = self.cells(header)
        if values.null_count() > cells.null_count():
            self.reject(unread(cells, values), reason, header)

    def _rejects(self, limit: int | None = None) -> Iterator[Reject]:
        """Each faulty row once, with its first fault."""
        seen = self._ignored
        for faulty, reason, header in self._faults:
            rows, seen = (faulty & ~seen).arg_true()[:limit], seen | faulty
            for line, row in zip(self.sheet.lines[rows], self.sheet.frame[rows].iter_rows(named=True), strict=True):
                cell = f"{header} {str(row[header])[:60]!r} " if header else ""
                text = msgspec.json.encode(row, enc_hook=str).decode()
                yield Reject(f"{self.sheet.place} {line}", cell + reason, text)

    def _stop(self, failed: int, total: int) -> None:
        sheet = self.sheet
        self._faults.sort(key=lambda fault: -int(fault[0].sum()))
        commonest = next(self._rejects(limit=1), None) if len(sheet.broken) < failed / 2 else None
        example = commonest or sheet.broken[0]
        raise EbbwatchError(
            f"{failed:,} of {total:,} rows cannot be read, as at {example.origin}: {example.reason} "
            "Correct the file, or choose another column with --column FIELD=HEADER."
        )

    def describe(self) -> str:
        taken = [
            field if field == header else f"{field} from {header!r}" for field, header in self.columns.used.items()
        ]
        return "; ".join(filter(None, [", ".join(taken), *self.notes]))


R = TypeVar("R", bound=Rows)


def load(
    sheets: Iterable[R],
    convert: Callable[[R], pl.DataFrame],
    combine: Callable[[pl.DataFrame], tuple[pl.DataFrame, int]],
    options: ReadOptions,
) -> Loaded:
    """Convert each file's rows, then combine them all into the final frame and a count of duplicates."""
    frames, places, rejects = [], [], []
    described: dict[str, list[str]] = {}
    for file, rows in enumerate(sheets):
        frame = convert(rows)
        frames.append(frame.with_columns(pl.lit(file, pl.UInt32).alias(FILE)))
        places.append(rows.sheet.place)
        rejects += rows.sheet.broken
        described.setdefault(rows.describe(), []).append(rows.sheet.name)
    for description, names in described.items():
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        log.info("Read %s%s: %s.", names[0], others, description)
    report(rejects, options.rejects)
    frame, duplicates = combine(pl.concat(frames, how="diagonal_relaxed") if len(frames) > 1 else frames[0])
    origins = pl.DataFrame([frame.drop_in_place(FILE), frame.drop_in_place(LINE)])
    return Loaded(frame, rejects, duplicates, places, origins)
