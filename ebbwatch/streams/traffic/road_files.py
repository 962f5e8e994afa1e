"""Sensor maps and incident logs. They are read beside readings, so they take only the options that fit them.

The file of --rejects is the readings', so their own rejected rows always go to a temporary one.
"""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.columns import expect, match_header
from ebbwatch.events.files.formats import open_sheets
from ebbwatch.events.files.loaded import FILE, LINE
from ebbwatch.events.files.options import DEFAULTS, ReadOptions
from ebbwatch.events.files.rows import Rows, load
from ebbwatch.events.files.sources import Source
from ebbwatch.events.sensors import Sensor, SensorMap
from ebbwatch.events.stream import Vocabulary
from ebbwatch.streams.traffic.spec import COLUMN_NAMES, SENSOR_NAMES

SENSORS: Vocabulary = {
    "sensor_id": (*SENSOR_NAMES, "id"),
    "road": ("road", "roadid roadname route corridor highway freeway"),
    "position_m": ("position", "distance chainage offset"),
    "lanes": ("lanes", "lanecount numberoflanes"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon lng long"),
}
INCIDENTS: Vocabulary = {
    "start": ("start", "starttime startedat begin from", "startdate reported reportedat timestamp"),
    "end": ("end", "endtime endedat to until", "enddate cleared clearedat"),
    "sensor_id": (*SENSOR_NAMES, "nearestsensor upstreamsensor"),
    "position_m": ("position",),
}


def read_sensors(source: Source, options: ReadOptions = DEFAULTS) -> SensorMap:
    frame = load(_open(source, options, SENSORS), _sensors, _each_sensor_once, rejects_path=None).frame
    return SensorMap(Sensor(**row) for row in frame.iter_rows(named=True))


def read_incidents(source: Source, options: ReadOptions = DEFAULTS) -> pl.DataFrame:
    """Incidents by their start: `start`, `end`, `sensor_id`, and `position_m` if the log has it."""
    return load(_open(source, options, INCIDENTS), _incidents, _each_incident_once, rejects_path=None).frame


def _open(source: Source, options: ReadOptions, vocabulary: Vocabulary) -> Iterator[Rows]:
    options = replace(options, sheet=None)
    given = {field: header for field, header in options.columns.items() if field in vocabulary and header}
    for sheet in open_sheets(source, options, expect(vocabulary, given)):
        # A header given for sensor_id may be that of the readings alone.
        own = {f: h for f, h in given.items() if f not in COLUMN_NAMES or match_header(h, sheet.frame.columns)}
        yield Rows(sheet, options, vocabulary, own)


def _sensors(rows: Rows) -> pl.DataFrame:
    fields = {field: rows.require(rows.ids(rows.columns.need(field)), field) for field in ("sensor_id", "road")}
    fields["position_m"] = rows.require(_position(rows, rows.columns.need("position_m")), "position_m")
    for field, low, high in (("lanes", 1, 100), ("latitude", -90, 90), ("longitude", -180, 180)):
        if header := rows.columns.find(field):
            fields[field] = rows.numbers(header, field, "°")
            rows.reject(~fields[field].is_between(low, high), f"is not between {low} and {high}.", header)
    return rows.finish(pl.DataFrame(fields)).with_columns(pl.col("^lanes$").round().cast(pl.Int64))


def _position(rows: Rows, header: str) -> pl.Series:
    positions = rows.numbers(header, "position_m", "m")
    rows.reject(positions.is_infinite(), "is infinite.", header)
    return positions


def _each_sensor_once(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    distinct = frame.unique(["sensor_id", "road", "position_m"], keep="first", maintain_order=True)
    twice = distinct.filter(~pl.col("sensor_id").is_first_distinct())
    if len(twice):
        raise EbbwatchError(
            f"Line {twice[LINE][0]} of the sensor map puts {twice['sensor_id'][0]!r} in a second place. "
            "Give each sensor one row."
        )
    return distinct, len(frame) - len(distinct)


def _incidents(rows: Rows) -> pl.DataFrame:
    fields = {field: rows.require(rows.times(rows.columns.need(field)), field) for field in ("start", "end")}
    fields["sensor_id"] = rows.require(rows.ids(rows.columns.need("sensor_id")), "sensor_id")
    if header := rows.columns.find("position_m"):
        fields["position_m"] = _position(rows, header)
    rows.reject(fields["end"] < fields["start"], "The incident ends before it starts.")
    return rows.finish(pl.DataFrame(fields))


def _each_incident_once(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    distinct = frame.unique(frame.drop(FILE, LINE).columns, keep="first", maintain_order=True)
    return distinct.sort("start", maintain_order=True), len(frame) - len(distinct)
