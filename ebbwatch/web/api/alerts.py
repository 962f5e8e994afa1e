"""Alerts: lists, the live feed, and what people say of them."""

import asyncio
import time
from collections.abc import AsyncIterator
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from fastapi import APIRouter, Body, Header, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from ebbwatch.events.alerts import Severity
from ebbwatch.events.stream import STREAMS
from ebbwatch.web.api.common import CSV, DONE, Cursor, Limit, Served, answers, as_csv, as_done, as_json
from ebbwatch.web.backend.alerts import AlertPage, Filter, MarkedAlert, Verdict
from ebbwatch.web.backend.sensors import FeatureCollection, as_geojson

LOOK_SECONDS, KEEP_ALIVE_SECONDS = 0.05, 15
GEOJSON = "application/geo+json"

if TYPE_CHECKING:
    Kind = str
else:
    Kind = StrEnum("Kind", {kind: kind for kind in STREAMS.alert_kinds})
Kinds = Annotated[list[Kind] | None, Query(description="Only these kinds. Repeat it for several.")]

router = APIRouter(tags=["Alerts"])


@router.get("/v1/alerts", responses=answers(AlertPage))
def list_alerts(
    backend: Served,
    kind: Kinds = None,
    status: Annotated[Literal["open", "resolved"] | None, Query(description="An updated alert is open.")] = None,
    severity: Severity | None = None,
    entity: Annotated[str | None, Query(description="A sensor, customer or record id.")] = None,
    since: Annotated[datetime | None, Query(description="Opened at or after this time.")] = None,
    until: Annotated[datetime | None, Query(description="Opened before this time.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Response:
    """The open and the recent alerts, each as it last stood, newest first."""
    return as_json(backend.alerts.page(Filter(kind or (), status, severity, entity, since, until), limit, cursor))


@router.get("/v1/alerts/stream", responses=answers(str, media_type="text/event-stream"))
async def follow_alerts(
    backend: Served,
    kind: Kinds = None,
    last_event_id: Annotated[int | None, Header(description="Go on after this event.")] = None,
) -> Response:
    """Server-sent events: a message for each alert that opens, changes or resolves, and `gap` if some were missed."""

    async def events(number: int) -> AsyncIterator[bytes]:
        yield b"retry: 2000\nid: %d\n\n" % number
        sent_at = time.monotonic()
        while not backend.stopping.is_set():
            later, number, missed = backend.feed.after(number)
            parts = [b'event: gap\ndata: {"detail": "Some alerts were missed. Read /v1/alerts."}\n\n'] * missed
            parts += [
                b"id: %d\ndata: %b\n\n" % (own, msgspec.json.encode(alert))
                for own, alert in later
                if not kind or alert.kind in kind
            ]
            if parts or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
                sent_at = time.monotonic()
                yield b"".join(parts) + b"id: %d\n\n" % number * (missed or not parts)
            await asyncio.sleep(LOOK_SECONDS)

    if last_event_id is not None:
        await run_in_threadpool(backend.forget_erased)
    start = backend.feed.latest if last_event_id is None else last_event_id
    return StreamingResponse(events(start), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


@router.get("/v1/alerts/{alert_id}", responses=answers(MarkedAlert))
def get_alert(alert_id: str, backend: Served) -> Response:
    """One alert, as it last stood."""
    return as_json(backend.alerts.get(alert_id))


@router.post("/v1/alerts/{alert_id}/acknowledge", responses=DONE)
def acknowledge_alert(alert_id: str, backend: Served) -> Response:
    """Say that someone has seen the alert. It stays open until it resolves."""
    return as_done(backend.alerts.acknowledge(alert_id))


@router.post("/v1/alerts/{alert_id}/verdict", responses=DONE)
def mark_alert(alert_id: str, verdict: Annotated[Verdict, Body(embed=True)], backend: Served) -> Response:
    """Mark the alert `real` or `false`. A later verdict replaces an earlier one."""
    return as_done(backend.alerts.judge(alert_id, verdict))


@router.get("/v1/incidents.geojson", responses=answers(FeatureCollection, media_type=GEOJSON))
def open_incidents(backend: Served) -> Response:
    """The open incidents, for a map."""
    incidents = backend.alerts.all_open("traffic", "traffic.incident")
    return as_json(as_geojson(incidents, backend.streams.setup("traffic").sensors), media_type=GEOJSON)


@router.get("/v1/incidents.csv", responses=CSV)
def incident_log(backend: Served) -> Response:
    """The traffic alerts that were marked real, as a log for `ebbwatch traffic train --incidents`."""
    return as_csv(backend.alerts.incident_log(), "incidents")
