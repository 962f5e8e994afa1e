"""Files of traffic readings."""

import logging

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.columns import checked_fields, expect
from ebbwatch.events.files.formats import open_sheets
from ebbwatch.events.files.formats.sheet import FRAME, is_unnamed
from ebbwatch.events.files.loaded import LINE, Loaded
from ebbwatch.events.files.names import UNITS
from ebbwatch.events.files.options import DEFAULTS, ReadOptions
from ebbwatch.events.files.rows import Rows, in_time_order, load
from ebbwatch.events.files.sources import Source, stem
from ebbwatch.events.files.values.numbers import MARKS, parse_numbers
from ebbwatch.events.ids import clean_id, plain
from ebbwatch.models.traffic.reports import MEASURES
from ebbwatch.streams.traffic.road_files import INCIDENTS, SENSORS
from ebbwatch.streams.traffic.spec import COLUMN_NAMES as READING_NAMES
from ebbwatch.streams.traffic.spec import NO_MEASURE, TRAFFIC

log = logging.getLogger(__name__)

SAMPLE_ROWS = 20_000

_BESIDE_DIGITS = {"speed": "(?i:km/?h|kph)", "occupancy": "%", "travel_time": "s|sec"}
_NOTHING = "^$"


def read_readings(source: Source, options: ReadOptions = DEFAULTS) -> Loaded:
    """Readings by time: `timestamp`, `sensor_id`, and the measures that the files have."""
    named = checked_fields(options.columns, [*READING_NAMES, *SENSORS, *INCIDENTS])
    if options.wide not in (None, *MEASURES):
        raise EbbwatchError(f"--wide {options.wide} names no measure. Give one of {', '.join(MEASURES)}.")
    given = {field: header for field, header in named.items() if field in READING_NAMES}
    sheets = open_sheets(source, options, expect(READING_NAMES, given))
    files = (Rows(sheet, options, READING_NAMES, given) for sheet in sheets)
    return load(files, _wide if options.wide else _long, in_time_order, options.rejects)


def _long(rows: Rows) -> pl.DataFrame:
    rows.columns.need("timestamp")
    sensor = rows.columns.find("sensor_id")
    headers = {measure: header for measure in MEASURES if (header := rows.columns.find(measure))}
    if not headers:
        raise rows.columns.lacks(
            "flow, speed, occupancy, density or travel_time",
            "Name one, as in --column speed=HEADER, or give --wide speed if each sensor has its own column.",
        )
    sensors = rows.ids(sensor) if sensor else _one_sensor(rows)
    times = rows.event_times(sensors)
    values = {measure: _measure(rows, header, measure) for measure, header in headers.items()}
    frame = pl.DataFrame({"timestamp": times, "sensor_id": sensors, **values})
    _check_repeats(rows, frame.head(SAMPLE_ROWS) if sensor else frame)
    _check_occupancy(rows, frame)
    rows.validate(TRAFFIC, frame)
    return rows.finish(frame, excused=[NO_MEASURE])  # a sensor's outage is no sign that the file was misread


def _one_sensor(rows: Rows) -> pl.Series:
    name = "sensor" if rows.sheet.name == FRAME else clean_id(stem(rows.sheet.name)) or "sensor"
    rows.notes.append("one sensor, named after the file")
    return pl.repeat(name, len(rows.sheet.frame), eager=True)


def _check_repeats(rows: Rows, frame: pl.DataFrame) -> None:
    """Readings that differ only in a column that was not recognised would be dropped as duplicates."""
    frame = frame.filter(pl.col("timestamp").is_not_null())
    moments = frame.n_unique(["timestamp", "sensor_id"])
    if len(frame) < max(4, 1.5 * moments) or frame.n_unique() < 1.5 * moments:
        return
    columns, sensor_column = rows.columns, "sensor_id" in rows.columns.used
    if not sensor_column and "sensor_id" not in columns.given:
        advice = "give --column sensor_id= if it is one sensor, or name the time of day with --column hour=HEADER"
        raise columns.lacks("sensor_id", f"Its times repeat, so give --column sensor_id=HEADER, {advice}.")
    local = frame["timestamp"].dt.convert_time_zone(rows.options.timezone)
    if sensor_column and "hour" not in columns.used | columns.given and (local.dt.truncate("1d") == local).all():
        raise columns.lacks("the time of day", "Its dates repeat, so name it with --column hour=HEADER.")
    log.warning("A sensor has several readings at one time in %s, and only one counts. Sum its lanes.", rows.sheet.name)


def _wide(rows: Rows) -> pl.DataFrame:
    measure = str(rows.options.wide)
    times = rows.event_times(pl.repeat("", len(rows.sheet.frame), eager=True))
    others = [header for header in rows.sheet.frame.columns if header not in rows.columns.used.values()]
    sensors = [header for header in others if not is_unnamed(header) and _holds_numbers(rows.cells(header))]
    if not sensors:
        raise rows.columns.lacks("any sensor", "With --wide, each sensor has a column of numbers.")
    values = pl.DataFrame({header: _measure(rows, header, measure) for header in sensors})
    left_out = ", ".join(repr(header) for header in others if header not in values)
    rows.notes[:] = dict.fromkeys(
        [*rows.notes, f"{measure} of {len(sensors):,} sensors", left_out and f"not {left_out}"]
    )
    names = {str(at): clean_id(header) for at, header in enumerate(sensors)}
    for name, column in zip(names.values(), values, strict=True):
        readings = pl.select(column.alias(measure), timestamp=times, sensor_id=pl.lit(name))
        rows.validate(TRAFFIC, readings, among=column.is_not_null())
    kept = rows.finish(pl.DataFrame({"timestamp": times, **dict(zip(names, values, strict=True))}))
    long = kept.unpivot(index=["timestamp", LINE], variable_name="sensor_id", value_name=measure)
    frame = long.drop_nulls(measure).sort(LINE, maintain_order=True)
    _check_occupancy(rows, frame)
    return frame.select("timestamp", pl.col("sensor_id").replace(names), measure, LINE)


def _holds_numbers(cells: pl.Series) -> bool:
    sample = cells.drop_nulls().head(1_000)
    return len(sample) > 0 and any(parse_numbers(sample, mark, mark, "%|mph|km/h").count() for mark in MARKS)


def _measure(rows: Rows, header: str, measure: str) -> pl.Series:
    unit: str | None = {"speed": rows.options.speed_unit, "occupancy": rows.options.occupancy_unit}.get(measure)
    beside = _BESIDE_DIGITS.get(measure, _NOTHING)
    cells = rows.cells(header)
    if measure == "speed" and cells.dtype == pl.String and cells.head(100).str.contains("(?i)mph$").any():
        unit, beside = "mph", "(?i:mph)"
    if unit and plain(unit) not in UNITS[measure]:
        raise EbbwatchError(f"{unit!r} is no unit of {measure}. Give one of {', '.join(UNITS[measure])}.")
    return rows.numbers(header, measure, beside, unit and plain(unit))


def _check_occupancy(rows: Rows, frame: pl.DataFrame) -> None:
    if "occupancy" in frame and not rows.options.occupancy_unit:
        highest = frame["occupancy"].max()
        if isinstance(highest, float) and 0 < highest <= 1:
            log.warning(
                "No occupancy in %s is over 1. It was read as percent; for shares, give --occupancy-unit fraction.",
                rows.sheet.name,
            )
