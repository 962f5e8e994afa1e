"""Reading what the traffic jobs are given."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from ebbwatch.engine.processor import Setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import Loaded, ReadOptions, Source, read_incidents, read_readings, read_sensors
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.times import Moment, to_ms
from ebbwatch.models.folder import Model
from ebbwatch.models.site import chosen
from ebbwatch.models.traffic.reports import MEASURES

log = logging.getLogger(__name__)

TIME = pl.Datetime("ms", "UTC")


def load(
    readings: Source,
    model: Model | str | Path | None,
    sensors: "SensorMap | Source | None",
    options: ReadOptions | None,
    site: dict[str, Any],
) -> tuple[Loaded, Setup]:
    """`site` holds the time zone, holidays and budget; None leaves one to the model."""
    model = None if model is None else Model.given(model, "traffic")
    options = options or ReadOptions()
    if sensors is not None and not isinstance(sensors, SensorMap):
        sensors = read_sensors(sensors, ReadOptions(encoding=options.encoding, rejects=options.rejects))
    setup = Setup(model, chosen(**site), sensors)
    if not (setup.site.false_alerts_per_day is None or setup.site.false_alerts_per_day > 0):
        raise EbbwatchError("false_alerts_per_day must be above zero.")

    loaded = read_readings(readings, replace(options, timezone=setup.site.timezone))
    if loaded.frame.is_empty():
        raise EbbwatchError("There are no usable readings. Check the file, and name its columns with --column.")
    if len(setup.sensors):
        seen = loaded.frame["sensor_id"].unique()
        unmapped = seen.filter(~seen.is_in([sensor.sensor_id for sensor in setup.sensors.sensors])).sort()
        if len(unmapped):
            log.warning(
                f"{len(unmapped):,} of {len(seen):,} sensors, such as {unmapped[0]!r}, are not on the sensor map. "
                "They get anomaly and fault alerts, but no incident alerts."
            )
    return loaded, setup


def load_log(incidents: Source, setup: Setup, options: ReadOptions | None) -> pl.DataFrame:
    """The logged incidents that are on the map, in order of start."""
    if not len(setup.sensors):
        raise EbbwatchError("Incidents are told from neighbouring sensors. Give --sensors with --incidents.")
    given = options or ReadOptions()
    frame = read_incidents(
        incidents,
        ReadOptions(timezone=setup.site.timezone, encoding=given.encoding, dates=given.dates, rejects=given.rejects),
    )
    mapped = frame.filter(pl.col("sensor_id").is_in([sensor.sensor_id for sensor in setup.sensors.sensors]))
    if len(mapped) < len(frame):
        log.warning(
            f"{len(frame) - len(mapped):,} logged incidents name a sensor that is not on the map, and are left out."
        )
    return mapped.sort("start", maintain_order=True)


def leading_measure(readings: pl.DataFrame) -> str:
    """Speed, or else the measure that best shows congestion."""
    present = [name for name in ("speed", "travel_time", "occupancy", "density") if name in readings]
    return next((name for name in present if readings[name].is_not_null().any()), MEASURES[0])


def before(frame: pl.DataFrame, moment: Moment, setup: Setup) -> pl.DataFrame:
    earlier = frame.filter(pl.col("timestamp").dt.epoch("ms") < to_ms(moment, setup.site.timezone))
    if earlier.is_empty():
        raise EbbwatchError(
            f"The readings begin at {frame['timestamp'][0]:%Y-%m-%d %H:%M} UTC. Give a later time than {moment}."
        )
    return earlier
