"""Sensors and their health."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Query, Response

from ebbwatch.errors import EbbwatchError
from ebbwatch.state.registry import Registry
from ebbwatch.streams.traffic import commands
from ebbwatch.streams.traffic import queries as traffic_queries
from ebbwatch.streams.traffic.views import SensorRow
from ebbwatch.web.api.common import DONE, Served, answers, as_done, as_json
from ebbwatch.web.backend.sensors import Health, sensor_row, sensor_rows

LONGEST_MUTE_MINUTES = 366 * 24 * 60

router = APIRouter(tags=["Sensors"])


class Sensors(msgspec.Struct):
    sensors: list[SensorRow]


class Readings(msgspec.Struct):
    """Oldest first: `timestamp`, each measure, and its `expected_` value."""

    readings: list[dict[str, Any]]


@router.get("/v1/sensors", responses=answers(Sensors))
def list_sensors(backend: Served, road: str | None = None, health: Health | None = None) -> Response:
    """Every sensor with its health and its latest reading, along each road in turn."""
    return as_json(Sensors(sensor_rows(backend.store, backend.streams.setup("traffic"), road, health)))


@router.get("/v1/readings", responses=answers(Readings))
def recent_readings(backend: Served, sensor_id: Annotated[str, Query()]) -> Response:
    """A sample of one sensor's last few hours, observed and expected."""
    sensor_row(backend.store, backend.streams.setup("traffic"), sensor_id)
    is_used = Registry(backend.store).partition_ids("traffic")
    return as_json(Readings(traffic_queries.recent_readings(backend.store, [sensor_id]).to_dicts() if is_used else []))


@router.post("/v1/sensors/{sensor_id:id}/mute", responses=DONE)
def mute_sensor(
    sensor_id: str,
    backend: Served,
    minutes: Annotated[int | None, Body(ge=1, le=LONGEST_MUTE_MINUTES, description="From the latest reading.")] = None,
    start: Annotated[datetime | None, Body(alias="from")] = None,
    until: Annotated[datetime | None, Body()] = None,
) -> Response:
    """No alerts from the sensor, and no learning: for some minutes, over a span, or until further notice."""
    sensor_row(backend.store, backend.streams.setup("traffic"), sensor_id)
    if minutes and (start or until):
        raise EbbwatchError("Give either `minutes`, or `from` and `until`.")
    if minutes:
        until = (backend.status.of("traffic").clock or datetime.now(UTC)) + timedelta(minutes=minutes)
    try:
        return as_done(commands.mute(backend.settings, sensor_id, start, until))
    except EbbwatchError as error:
        raise type(error)(str(error).replace("--until", "`until`").replace("--from", "`from`")) from None


@router.delete("/v1/sensors/{sensor_id:id}/mute", responses=DONE)
def unmute_sensor(sensor_id: str, backend: Served) -> Response:
    """Lift a mute."""
    sensor_row(backend.store, backend.streams.setup("traffic"), sensor_id)
    return as_done(commands.unmute(backend.settings, sensor_id))


@router.get("/v1/sensors/{sensor_id:id}", responses=answers(SensorRow))
def get_sensor(sensor_id: str, backend: Served) -> Response:
    """One sensor's health and latest reading."""
    return as_json(sensor_row(backend.store, backend.streams.setup("traffic"), sensor_id))
