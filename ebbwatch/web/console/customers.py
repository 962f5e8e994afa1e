"""The marketer's pages."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ebbwatch.errors import EbbwatchError
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.segments import ACTIONS
from ebbwatch.offline.customers.charts import forecast as forecast_chart
from ebbwatch.state import queries
from ebbwatch.streams.orders import queries as order_queries
from ebbwatch.web.api.common import Cursor, Served
from ebbwatch.web.api.customers import Segment
from ebbwatch.web.backend import Backend
from ebbwatch.web.backend.alerts import Filter
from ebbwatch.web.backend.customers import Ranking
from ebbwatch.web.console import charts
from ebbwatch.web.console.pages import render

PAGE_CUSTOMERS, OVERVIEW_CUSTOMERS = 50, 10
WAIT_SECONDS = 0.2  # for a figure that needs every customer; the page's next update brings it otherwise
KINDS = ("customer.churn_risk", "customer.unusual_order")

router = APIRouter()


@router.get("/customers")
def overview(request: Request, backend: Served) -> Response:
    count, forecast, no_forecast = backend.customers.count, None, None
    page = backend.customers.page(None, None, OVERVIEW_CUSTOMERS, None, WAIT_SECONDS)
    try:
        forecast = backend.customers.forecast.get(0) if count else None
    except EbbwatchError as error:
        no_forecast = str(error)
    at_risk = queries.total_gauges(queries.read_metadata(backend.store, "orders")).get("value_at_risk", {})
    in_one_currency = len(at_risk.keys() - {"total"}) <= 1
    return _page(
        request,
        backend,
        "customers.html",
        count=count,
        page=page,
        value_at_risk=sum(at_risk.values()) if at_risk and in_one_currency else None,
        segments=order_queries.segment_sizes(backend.store).to_dicts(),
        revenue=forecast and forecast.total["forecast"].sum(),
        forecast=forecast
        and forecast_chart(forecast.past.tail(52), forecast.total, forecast.money.currency).update_layout(height=440),
        no_forecast=no_forecast,
    )


@router.get("/customers/list")
def ranked(
    request: Request, backend: Served, by: Ranking | None = None, segment: Segment | None = None, cursor: Cursor = None
) -> Response:
    page = backend.customers.page(by, segment, PAGE_CUSTOMERS, cursor, WAIT_SECONDS)
    return _page(
        request,
        backend,
        "customer_list.html",
        page=page,
        by=by,
        segment=segment,
        cursor=cursor,
        advice=ACTIONS.get(segment or ""),
    )


@router.get("/customers/one")
def one(request: Request, backend: Served, customer_id: Annotated[str, Query(alias="id")]) -> Response:
    customer = backend.customers.history(customer_id)
    money, timezone = Money(customer["currency"] or ""), backend.streams.setup("orders").site.timezone
    return _page(
        request,
        backend,
        "customer.html",
        customer=customer,
        money=money,
        chart=charts.ledger(customer["ledger"], customer["as_of"], money, timezone),
        alerts=backend.alerts.page(Filter(KINDS, entity=customer["customer_id"]), 10, stream="orders").alerts,
    )


def _page(request: Request, backend: Backend, template: str, **context: Any) -> Response:
    setup = backend.streams.setup("orders")
    shared: dict[str, Any] = {
        "stream": backend.status.of("orders"),
        "timezone": setup.site.timezone,
        "money": backend.customers.money,
        "horizons": setup.model and setup.model.manifest.parameters,
    }
    return render(request, template, **shared | context)
