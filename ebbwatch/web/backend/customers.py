"""Customers: one at a time, in ranked lists, and as a forecast of their spending."""

import heapq
import threading
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from operator import itemgetter
from typing import Any, Literal, get_args

import msgspec
import polars as pl

from ebbwatch.consumers.commands import submit
from ebbwatch.errors import EbbwatchError, NotFoundError, UnavailableError
from ebbwatch.events.controls import ERASE, Control
from ebbwatch.events.ids import MAX_ID_BYTES, clean_id
from ebbwatch.events.texts import Texts
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.segments import ACTIONS
from ebbwatch.settings import Settings
from ebbwatch.state import queries
from ebbwatch.state.metadata import SCORES
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store
from ebbwatch.streams.orders import queries as order_queries
from ebbwatch.web.backend.background import Background
from ebbwatch.web.backend.ranked import TOP, Place, Ranked, descending, from_cursor, to_cursor
from ebbwatch.web.backend.revenue import revenue_forecast
from ebbwatch.web.backend.streams import Streams

LEADERS = 1_000  # kept of each ranking that the consumers do not index

Ranking = Literal["value_at_risk", "churn_probability", "clv", "net_spend", "orders"]


class Customer(msgspec.Struct):
    """Scores are null with no model. Only customers on the at-risk list have `reasons`; the history has anyone's."""

    customer_id: str
    orders: int
    net_spend: float
    last_purchase: datetime | None
    as_of: datetime
    segment: str | None = None
    churn_probability: float | None = None
    clv: float | None = None
    value_at_risk: float | None = None
    reasons: str | None = None
    action: str | None = None

    def __post_init__(self) -> None:
        self.action = ACTIONS.get(self.segment or "")


class CustomerPage(msgspec.Struct):
    customers: list[Customer]
    next: str | None


class Customers:
    def __init__(self, settings: Settings, store: Store, streams: Streams) -> None:
        self._settings, self._store, self._streams = settings, store, streams
        self.leaders = Background(self._rank_everyone, rest_s=1)
        self._exporting = threading.Lock()  # an export holds every customer in memory
        self.forecast = Background(lambda: revenue_forecast(store), rest_s=10)

    @property
    def count(self) -> int:
        return int(
            queries.total_gauges(queries.read_metadata(self._store, "orders")).get("customers", {}).get("total", 0)
        )

    @property
    def money(self) -> Money:
        gauges = queries.total_gauges(queries.read_metadata(self._store, "orders"))
        named = gauges.get("value_at_risk", {}).keys() - {"total"}
        return Money(named.pop() if len(named) == 1 else (self._streams.setup("orders").site.currency or "").upper())

    def get(self, customer_id: str) -> Customer:
        if Registry(self._store).partition_ids("orders") and (
            row := order_queries.look_up(self._store, _checked(customer_id))
        ):
            return msgspec.convert(row, Customer)
        raise _unknown(customer_id)

    def history(self, customer_id: str) -> dict[str, Any]:
        try:
            return order_queries.explain(self._store, _checked(customer_id))
        except UnavailableError:
            raise
        except EbbwatchError:
            raise _unknown(customer_id) from None

    def page(
        self, by: Ranking | None, segment: str | None, limit: int, cursor: str | None, wait_s: float | None = None
    ) -> CustomerPage | None:
        """With neither `by` nor `segment`, the at-risk list. None if a ranking is not ready within `wait_s`."""
        after = from_cursor(cursor)
        if by is None and segment is None and self._streams.setup("orders").model:
            rows: Iterator[tuple[Place, Customer]] = (each[:2] for each in self._at_risk(after))
        elif not self.count:
            rows = iter(())
        elif (leaders := self.leaders.get(wait_s)) is None:
            return None
        else:
            by = by or ("value_at_risk" if self._streams.setup("orders").model else "net_spend")
            rows = self._still_customers(leaders[by, segment], by, after) if (by, segment) in leaders else iter(())
        found = list(islice(rows, limit + 1))
        return CustomerPage([row for _, row in found[:limit]], to_cursor(found[-2][0]) if found[limit:] else None)

    def export_at_risk(self) -> pl.DataFrame:
        """The list as it is shown, to its end."""
        with self._exporting:
            lines = msgspec.json.Encoder().encode_lines([each.row for each in self._at_risk(TOP)])
            return pl.read_ndjson(lines, schema=_COLUMNS) if lines else pl.DataFrame(schema=_COLUMNS)

    def export(self, segment: str | None, reasons: bool) -> pl.DataFrame:
        if not self.count:
            return pl.DataFrame(schema=_COLUMNS)
        with self._exporting:
            everyone = order_queries.export(self._store, reasons)
        return everyone.filter(segment=segment) if segment else everyone

    def erase(self, customer_id: str) -> bool:
        """True once it is committed. An id that is not in the books is erased too: its orders may be on their way."""
        return submit(self._settings, "orders", Control(ERASE, _checked(customer_id)))

    def _at_risk(self, after: Place) -> Iterator[Ranked[Customer]]:
        partition_ids = Registry(self._store).partition_ids("orders")
        rankings = [descending(self._store, partition_id, SCORES, _parse, after) for partition_id in partition_ids]
        return heapq.merge(*rankings, key=itemgetter(0), reverse=True)

    def _still_customers(self, leaders: pl.DataFrame, by: str, after: Place) -> Iterator[tuple[Place, Customer]]:
        """A ranking may be older than an erasure."""
        partition_ids = Registry(self._store).partition_ids("orders")
        homes = Texts.of_series(leaders["customer_id"]).partitions(len(partition_ids)).tolist()
        for row, home in zip(leaders.iter_rows(named=True), homes, strict=True):
            place = row[by], row["customer_id"]
            if place < after and (text := self._store.lookup(partition_ids[home], SCORES, row["customer_id"])):
                yield place, Customer(**row, reasons=_decode(text).reasons)

    def _rank_everyone(self) -> dict[tuple[str, str | None], pl.DataFrame]:
        everyone = order_queries.export(self._store).select(
            name for name in _COLUMNS if name not in ("reasons", "action")
        )
        groups = {None: everyone} | {name: part for (name,), part in everyone.drop_nulls("segment").group_by("segment")}
        return {
            (by, segment): group.drop_nulls(by)
            .top_k(LEADERS, by=[by, "customer_id"])
            .sort(by, "customer_id", descending=True)
            for segment, group in groups.items()
            for by in get_args(Ranking)
        }


_COLUMNS = {
    "customer_id": pl.String,
    "orders": pl.Int64,
    "net_spend": pl.Float64,
    "last_purchase": pl.String,
    "segment": pl.String,
    **dict.fromkeys(("churn_probability", "clv", "value_at_risk"), pl.Float64),
    **dict.fromkeys(("reasons", "action", "as_of"), pl.String),
}
_decode = msgspec.json.Decoder(Customer).decode


def _parse(text: str) -> tuple[str, Customer]:
    customer = _decode(text)
    return customer.customer_id, customer


def _checked(customer_id: str) -> str:
    if 0 < len((cleaned := clean_id(customer_id)).encode()) <= MAX_ID_BYTES:
        return cleaned
    raise _unknown(customer_id)


def _unknown(customer_id: str) -> NotFoundError:
    return NotFoundError(f"There is no customer {customer_id[:MAX_ID_BYTES]!r}.")
