"""Sensors and incidents, in the shapes that readers want."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from ebbwatch.engine.processor import Setup
from ebbwatch.engine.stored import partition_of
from ebbwatch.errors import NotFoundError
from ebbwatch.events.sensors import Sensor, SensorMap
from ebbwatch.events.texts import Texts
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store
from ebbwatch.streams.traffic import queries as traffic_queries
from ebbwatch.streams.traffic.views import SENSORS, SensorRow
from ebbwatch.web.backend.alerts import MarkedAlert

Health = Literal["healthy", "faulty", "silent", "muted", "retired"]


class Feature(msgspec.Struct, tag=True):
    """A point, or the line that the queue covers. The geometry is null where the sensor map has no coordinates."""

    id: str
    geometry: dict[str, Any] | None
    properties: MarkedAlert


class FeatureCollection(msgspec.Struct, tag=True):
    features: list[Feature]


def sensor_row(store: Store, setup: Setup, sensor_id: str) -> SensorRow:
    if Registry(store).partition_ids("traffic"):
        partition_id = partition_of(store, "traffic", sensor_id, setup.sensors)
        if text := store.lookup(partition_id, SENSORS, sensor_id):
            return msgspec.json.decode(text, type=SensorRow)
    if (place := setup.sensors.find(Texts.of([sensor_id]))[0]) >= 0:
        return _unheard(setup.sensors.sensors[place])
    raise NotFoundError(f"There is no sensor {sensor_id!r}.")


def sensor_rows(
    store: Store, setup: Setup, road: str | None = None, health: Health | None = None, search: str = ""
) -> list[SensorRow]:
    """Along each road in turn. A mapped sensor that has never reported is silent."""
    rows = traffic_queries.sensor_rows(store)
    heard = {row.sensor_id for row in rows}
    if unheard := [_unheard(sensor) for sensor in setup.sensors.sensors if sensor.sensor_id not in heard]:
        rows = sorted(rows + unheard, key=lambda row: (row.road is None, row.road, row.position_m, row.sensor_id))
    return [
        row
        for row in rows
        if road in (None, row.road) and health in (None, row.health) and search.casefold() in row.sensor_id.casefold()
    ]


def as_geojson(alerts: Sequence[MarkedAlert], sensors: SensorMap) -> FeatureCollection:
    places = {sensor.sensor_id: place for place, sensor in enumerate(sensors.sensors)}
    features = []
    for alert in alerts:
        extent = alert.evidence.get("extent", {})
        ends = [places[name] for name in (alert.entity, extent.get("from"), extent.get("to")) if name in places]
        covered = sensors.sensors[min(ends) : max(ends) + 1] if ends else []
        line = [[each.longitude, each.latitude] for each in covered if None not in (each.longitude, each.latitude)]
        shape = (
            {"type": "Point", "coordinates": line[0]} if len(line) == 1 else {"type": "LineString", "coordinates": line}
        )
        features.append(Feature(alert.id, shape if line else None, alert))
    return FeatureCollection(features)


def _unheard(sensor: Sensor) -> SensorRow:
    place = msgspec.structs.astuple(sensor)[1:]
    return SensorRow(sensor.sensor_id, "silent", "no readings yet", None, {}, {}, 0.0, [], None, None, *place)
