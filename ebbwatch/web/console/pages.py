"""Rendering a page, and how values are worded on one."""

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2.runtime import Context

from ebbwatch.events.alerts import Alert
from ebbwatch.events.stream import STREAMS
from ebbwatch.reports.page import TEMPLATES
from ebbwatch.streams.traffic.formatter import duration
from ebbwatch.web.access import Right
from ebbwatch.web.console.assets import asset_url

MISSING = "\N{EN DASH}"
KIND_NAMES = {
    "traffic.incident": "Incident",
    "traffic.anomaly": "Unusual traffic",
    "traffic.sensor_fault": "Sensor fault",
    "customer.churn_risk": "Churn risk",
    "customer.unusual_order": "Unusual order",
    "record.flagged": "Flagged record",
    "feed.silent": "Silent feed",
    "feed.late": "Late readings",
    "model.drift": "Model drift",
}
# Those of a stream that another package adds are named after their kind.
KIND_NAMES |= {kind: re.sub("[._]", " ", kind).capitalize() for kind in STREAMS.alert_kinds if kind not in KIND_NAMES}
_ENTITY_PAGES = {"traffic": "/traffic/sensor", "customer": "/customers/one"}


def render(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    """`timezone` in the context is the one that the page's times are shown in."""
    shared = {
        "path": request.scope["path"],
        "notice": request.app.state.notice,
        "may_write": Right.WRITE in request.state.rights,
        "signed_in": bool(request.app.state.access.tokens and request.state.rights),
        "timezone": "UTC",
        "base": request.base_url,
        "now": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
    }
    return HTMLResponse(_templates.get_template(template).render(shared | context), status)


def error_page(request: Request, status: int, detail: str) -> HTMLResponse:
    return render(request, "error.html", status, detail=detail, code=status)


def link(path: str, **query: object) -> str:
    """Ids travel in the query, where any text is safe."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def _entity_link(alert: Alert) -> str | None:
    page = _ENTITY_PAGES.get(alert.kind.partition(".")[0])
    return page and link(page, id=alert.entity)


@jinja2.pass_context
def _when(context: Context, moment: datetime | None, form: str = "%d %b %H:%M") -> str:
    return moment.astimezone(ZoneInfo(context["timezone"])).strftime(form) if moment else MISSING


def _number(value: float | None, form: str = ",.0f") -> str:
    return MISSING if value is None else format(value, form)


def _chance(value: float | None) -> str:
    """Rounding must not turn a likelihood into a certainty."""
    return MISSING if value is None else ">99%" if value > 0.99 else "<1%" if value < 0.01 else f"{value:.0%}"


_templates = jinja2.Environment(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), TEMPLATES]),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"asset": asset_url, "link": link, "entity_link": _entity_link, "KIND_NAMES": KIND_NAMES}
_templates.filters |= {
    "when": _when,
    "number": _number,
    "chance": _chance,
    "duration": lambda span: duration(span.total_seconds() * 1000),
    "split": str.split,
    "segment": lambda text: quote(text, safe=""),
}
