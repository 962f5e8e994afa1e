"""Customers, their lists and their exports."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Response

from ebbwatch.models.customers.segments import SEGMENTS
from ebbwatch.streams.orders import queries as order_queries
from ebbwatch.web.api.common import CSV, DONE, Cursor, Limit, Served, answers, as_csv, as_done, as_json
from ebbwatch.web.backend.customers import Customer, CustomerPage, Ranking

if TYPE_CHECKING:
    Segment = str
else:
    Segment = StrEnum("Segment", {name: name for name in SEGMENTS})

router = APIRouter(tags=["Customers"])


class SegmentSize(msgspec.Struct):
    segment: str
    customers: int
    action: str


class Segments(msgspec.Struct):
    segments: list[SegmentSize]


@router.get("/v1/customers", responses=answers(CustomerPage))
def list_customers(
    backend: Served,
    by: Annotated[Ranking | None, Query(description="Rank by this, highest first.")] = None,
    segment: Segment | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Response:
    """The at-risk list by value, live and with reasons. With `by` or `segment`, the top thousand as last ranked."""
    return as_json(backend.customers.page(by, segment, limit, cursor))


@router.get("/v1/customers/{customer_id:id}", responses=answers(Customer))
def get_customer(customer_id: str, backend: Served) -> Response:
    """One customer's totals and scores."""
    return as_json(backend.customers.get(customer_id))


@router.delete("/v1/customers/{customer_id:id}", responses=DONE)
def erase_customer(customer_id: str, backend: Served) -> Response:
    """Erase the customer's orders, scores, alerts and rejected events for good."""
    return as_done(backend.erase(customer_id))


@router.get("/v1/history", responses=answers(dict[str, Any]))
def customer_history(backend: Served, customer_id: Annotated[str, Query()]) -> Response:
    """One customer in every column of `ebbwatch customers export`, with reasons, and their orders as `ledger`."""
    return as_json(backend.customers.history(customer_id))


@router.get("/v1/segments", responses=answers(Segments))
def list_segments(backend: Served) -> Response:
    """The size of each segment, and what to do about it."""
    return as_json(Segments(msgspec.convert(order_queries.segment_sizes(backend.store).to_dicts(), list[SegmentSize])))


@router.get("/v1/at-risk.csv", responses=CSV)
def export_at_risk(backend: Served) -> Response:
    """The whole at-risk list, with reasons."""
    return as_csv(backend.customers.export_at_risk(), "at-risk")


@router.get("/v1/customers.csv", responses=CSV)
def export_customers(backend: Served, segment: Segment | None = None, reasons: bool = False) -> Response:
    """Every customer, or a segment, as `ebbwatch customers export` writes them."""
    return as_csv(backend.customers.export(segment, reasons), (segment or "customers").replace(" ", "-"))
