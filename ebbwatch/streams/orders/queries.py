"""Reading a running shop's customers from the store, without disturbing its consumers."""

import logging
from collections.abc import Iterator
from typing import Any, cast

import msgspec
import numpy as np
import polars as pl

from ebbwatch.consumers.repair import strays
from ebbwatch.engine.stored import partition_of, read_partitions
from ebbwatch.engine.timeline import stream_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.ids import clean_id
from ebbwatch.events.index import ABSENT
from ebbwatch.events.times import to_datetime
from ebbwatch.events.timing import ORDER_TIMING
from ebbwatch.models.customers.money import digits_of
from ebbwatch.models.customers.segments import ACTIONS
from ebbwatch.state import queries
from ebbwatch.state.metadata import SCORES
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import PartitionId, Store
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.currency import CURRENCY
from ebbwatch.streams.orders.processor import OrdersProcessor
from ebbwatch.streams.orders.rows import customer_rows, ranked
from ebbwatch.streams.orders.spec import ORDERS

log = logging.getLogger(__name__)


def processors(store: Store, partition_ids: list[PartitionId] | None = None) -> Iterator[OrdersProcessor]:
    """A private copy of each partition's, one at a time."""
    return (cast(OrdersProcessor, each.processor) for each in read_partitions(store, OrdersProcessor, partition_ids))


def export(store: Store, reasons: bool = False) -> pl.DataFrame:
    """The rows of `score`, at the stream's time and with the model that its consumers use."""
    now = shop_time(store)
    if left_out := strays(store, ORDERS.name):
        log.warning("%s", left_out)
    agreed = Registry(store).agreed(CURRENCY)
    parts = [
        customer_rows(each.books, each.scorer, now, reasons).with_columns(
            currency=pl.lit(currency_of(each.books, agreed), pl.String)
        )
        for each in processors(store)
    ]
    if not parts:
        raise EbbwatchError("No orders have been consumed yet. Run `ebbwatch consume orders`.")
    customers = pl.concat(parts)
    if len(currencies := customers["currency"].drop_nulls().unique().sort()) > 1:
        log.warning("%s Each row's amounts are in its `currency`.", mixed_currencies(currencies.to_list()))
    return ranked(customers)


def explain(store: Store, customer_id: str) -> dict[str, Any]:
    """One customer's row with reasons, and as `ledger` their orders of the last 400 days. It loads their partition."""
    customer_id = clean_id(customer_id)
    for processor in processors(store, [partition_of(store, ORDERS.name, customer_id)]):
        books, watermark = processor.books, shop_time(store)
        customer = books.customers.row(customer_id)
        if customer != ABSENT and len(
            rows := customer_rows(books, processor.scorer, watermark, True, np.array([customer]))
        ):
            entries = books.orders_of(customer)[["time", "amount"]].tolist()
            ledger = [{"timestamp": to_datetime(time), "amount": amount / books.money.unit} for time, amount in entries]
            return rows.row(0, named=True) | {
                "currency": currency_of(books, Registry(store).agreed(CURRENCY)),
                "ledger": ledger,
            }
    raise EbbwatchError(f"There is no customer {customer_id!r}. `ebbwatch customers export` lists the ids.")


def look_up(store: Store, customer_id: str) -> dict[str, Any] | None:
    """A customer's row in the `scores` view: one read, however many customers there are."""
    customer_id = clean_id(customer_id)
    row = store.lookup(partition_of(store, ORDERS.name, customer_id), SCORES, customer_id)
    return _from_view(row) if row else None


def segment_sizes(store: Store) -> pl.DataFrame:
    """`segment`, `customers` and `action`, from the consumers' latest gauges."""
    sizes = queries.total_gauges(queries.read_metadata(store, "orders")).get("segment_customers", {})
    customers = [round(sizes.get(segment, 0)) for segment in ACTIONS]
    return pl.DataFrame({"segment": list(ACTIONS), "customers": customers, "action": list(ACTIONS.values())})


def currency_of(books: Books, agreed: str | None) -> str | None:
    """Books that have had no order that names one are in the namespace's currency, unless their cents rule it out."""
    if books.money.currency or not agreed:
        return books.money.currency or None
    return None if books.holds_fractions(digits_of(agreed)) else agreed


def shop_time(store: Store) -> int:
    return stream_time(queries.read_metadata(store, "orders"), ORDER_TIMING).now


def mixed_currencies(currencies: list[str]) -> str:
    return (
        f"Partitions keep their books in {' and '.join(currencies)}. "
        "Run `ebbwatch customers currency CODE`, with a --rate for each other currency."
    )


def _from_view(text: str) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.json.decode(text)
    return row | {"action": ACTIONS.get(row.get("segment", ""))}
