"""Every stream's alerts, in one list."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from ebbwatch.events.stream import STREAMS
from ebbwatch.web.api.alerts import Kind
from ebbwatch.web.api.common import Cursor, Served
from ebbwatch.web.backend.alerts import Filter
from ebbwatch.web.console.pages import render

PAGE_ALERTS = 50

router = APIRouter()


@router.get("/alerts")
def alerts(
    request: Request,
    backend: Served,
    kind: Kind | Literal[""] = "",
    status: Literal["", "open", "resolved"] = "",
    entity: str = "",
    cursor: Cursor = None,
) -> Response:
    wanted = Filter([kind] if kind else (), status or None, entity=entity.strip() or None)
    return render(
        request,
        "alerts.html",
        page=backend.alerts.page(wanted, PAGE_ALERTS, cursor),
        chosen={"kind": kind, "status": status, "entity": entity},
        cursor=cursor,
        stale=list(dict.fromkeys(reason for stream in STREAMS for reason in backend.status.of(stream).stale)),
        timezone=backend.streams.timezone,
    )
