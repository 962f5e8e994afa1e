"""The control room's pages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
import plotly.graph_objects as go
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from ebbwatch.errors import NotFoundError
from ebbwatch.events.alerts import Alert
from ebbwatch.models.traffic.reports import MEASURES
from ebbwatch.offline.traffic import charts
from ebbwatch.streams.traffic import queries as traffic_queries
from ebbwatch.streams.traffic.views import HEALTH, SensorRow
from ebbwatch.web.api.common import Served
from ebbwatch.web.backend import Backend
from ebbwatch.web.backend.alerts import Filter
from ebbwatch.web.backend.sensors import Health, sensor_row, sensor_rows
from ebbwatch.web.console.charts import by_the_hour
from ebbwatch.web.console.pages import render

INCIDENT = "traffic.incident"
OTHER_KINDS = ("traffic.anomaly", "traffic.sensor_fault", "feed.silent", "feed.late", "model.drift")
MOST_INCIDENTS, CHARTED_ROADS, LISTED_ROADS, PAGE_SENSORS = 60, 2, 24, 100

router = APIRouter()


@dataclass
class Road:
    name: str
    sensors: list[SensorRow]
    counts: Counter[str] = field(init=False)

    def __post_init__(self) -> None:
        self.counts = Counter(alert for sensor in self.sensors for alert in sensor.alerts)
        self.counts["unwell"] = sum(sensor.health in ("faulty", "silent") for sensor in self.sensors)

    @property
    def trouble(self) -> tuple[int, int, int]:
        return self.counts["incident"], self.counts["anomaly"], self.counts["unwell"]


@router.get("/")
def home(backend: Served) -> Response:
    has_roads = backend.streams.setup("traffic").sensors or any(backend.status.of("traffic").events.values())
    is_shop = backend.streams.setup("orders").model or backend.customers.count
    return RedirectResponse("/customers" if is_shop and not has_roads else "/traffic", 303)


@router.get("/traffic")
def overview(request: Request, backend: Served) -> Response:
    sensors = sensor_rows(backend.store, backend.streams.setup("traffic"))
    roads = _roads(sensors)
    ended = backend.alerts.page(Filter([INCIDENT], "resolved"), 4, stream="traffic").alerts
    # A road stays on show after its incident, so that the recovery can be watched.
    lately = {alert.evidence.get("road"): -place for place, alert in reversed(list(enumerate(ended)))}
    charted = sorted(roads, key=lambda road: (road.trouble[0], lately.get(road.name, -9)), reverse=True)[:CHARTED_ROADS]
    incidents = backend.alerts.page(Filter([INCIDENT], "open"), MOST_INCIDENTS, stream="traffic").alerts
    return _page(
        request,
        backend,
        "traffic.html",
        incidents=incidents,
        others=backend.alerts.page(Filter(OTHER_KINDS, "open"), 8, stream="traffic"),
        slowest=slowest_in_queues(incidents, sensors),
        ended=ended,
        health=Counter(sensor.health for sensor in sensors),
        roads=sorted(roads, key=lambda road: road.trouble, reverse=True)[:LISTED_ROADS],
        road_count=len(roads),
        charts={name: _space_time(backend, name, 300) for name in sorted(road.name for road in charted)},
    )


@router.get("/traffic/roads")
def all_roads(request: Request, backend: Served) -> Response:
    return _page(
        request, backend, "roads.html", roads=_roads(sensor_rows(backend.store, backend.streams.setup("traffic")))
    )


@router.get("/traffic/road")
def road(request: Request, backend: Served, name: str) -> Response:
    if not (sensors := sensor_rows(backend.store, backend.streams.setup("traffic"), name)):
        raise NotFoundError(f"There is no road {name!r} on the sensor map.")
    incidents = [each for each in backend.alerts.all_open("traffic", INCIDENT) if each.evidence.get("road") == name]
    chart, slowest = _space_time(backend, name, 420), slowest_in_queues(incidents, sensors)
    return _page(
        request, backend, "road.html", name=name, sensors=sensors, slowest=slowest, incidents=incidents, chart=chart
    )


@router.get("/traffic/sensors")
def health(
    request: Request,
    backend: Served,
    health: Health | Literal[""] = "",
    q: str = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    found = sensor_rows(backend.store, backend.streams.setup("traffic"), search=q.strip())
    shown = sorted((row for row in found if health in ("", row.health)), key=lambda row: row.health == "healthy")
    return _page(
        request,
        backend,
        "sensors.html",
        sensors=shown[(page - 1) * PAGE_SENSORS : page * PAGE_SENSORS],
        counts=dict.fromkeys(HEALTH, 0) | Counter(row.health for row in found),
        has_more=len(shown) > page * PAGE_SENSORS,
        health=health,
        q=q,
        page=page,
    )


@router.get("/traffic/sensor")
def sensor(request: Request, backend: Served, sensor_id: Annotated[str, Query(alias="id")]) -> Response:
    setup, figures = backend.streams.setup("traffic"), {}
    row = sensor_row(backend.store, setup, sensor_id)
    alerts = backend.alerts.page(Filter([INCIDENT, *OTHER_KINDS[:2]], entity=sensor_id), 20, stream="traffic").alerts
    if row.last_time:
        readings = traffic_queries.recent_readings(backend.store, [sensor_id])
        for measure in sorted(MEASURES, key=lambda name: name != "speed"):
            if readings[measure].count() > 1:
                figure = charts.observed_and_expected(readings, measure, _openings(alerts), setup.site.timezone)
                figures[charts.TITLES[measure]] = by_the_hour(figure, 280)
    return _page(request, backend, "sensor.html", sensor=row, alerts=alerts, charts=figures, titles=charts.TITLES)


def slowest_in_queues(incidents: Sequence[Alert], sensors: list[SensorRow]) -> dict[str, SensorRow]:
    """By alert id. A queue clears from its head, so the incident's own sensor runs free while drivers still wait."""
    places, slowest = {sensor.sensor_id: place for place, sensor in enumerate(sensors)}, {}
    for alert in incidents:
        if alert.entity in places:
            extent, own = alert.evidence.get("extent", {}), places[alert.entity]
            ends = [own, *(places.get(extent.get(end), own) for end in ("from", "to"))]
            queue = sensors[min(ends) : max(ends) + 1]
            timed = [sensor for sensor in queue if sensor.health == "healthy" and "speed" in sensor.observed]
            slowest[alert.id] = min(timed, key=lambda sensor: sensor.observed["speed"], default=sensors[own])
    return slowest


def _page(request: Request, backend: Backend, template: str, **context: Any) -> Response:
    timezone = backend.streams.setup("traffic").site.timezone
    return render(request, template, stream=backend.status.of("traffic"), timezone=timezone, **context)


def _roads(sensors: list[SensorRow]) -> list[Road]:
    return [Road(name, list(own)) for name, own in groupby(sensors, lambda sensor: sensor.road) if name is not None]


def _space_time(backend: Backend, name: str, height: int) -> go.Figure | None:
    """None until there are readings at two times."""
    setup = backend.streams.setup("traffic")
    along = [sensor for sensor in setup.sensors.sensors if sensor.road == name]
    if not along or not backend.status.of("traffic").clock:
        return None
    readings = traffic_queries.recent_readings(backend.store, [sensor.sensor_id for sensor in along])
    if readings["timestamp"].n_unique() < 2:
        return None
    alerts = _openings(backend.alerts.beside(along[0].sensor_id, since=readings["timestamp"][0]))
    figure = charts.space_time(readings, along, alerts, timezone=setup.site.timezone)
    return by_the_hour(figure, height).update_yaxes(title_text="Km, traffic moves up")


def _openings(alerts: Sequence[Alert]) -> list[Alert]:
    """The store keeps each alert as it last stood, and the charts mark where one opened."""
    return [msgspec.structs.replace(alert, status="open", time=alert.started_at) for alert in alerts]
