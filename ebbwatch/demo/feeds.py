"""The simulators as endless feeds. A feed that is started again repeats the same events, so they count once."""

from collections.abc import Iterator
from itertools import count

import polars as pl

from ebbwatch.events.times import DAY, to_datetime

ROAD_HISTORY_DAYS = 21
SHOP_HISTORY_DAYS = 365
SHOP_CUSTOMERS = 5_000
RECORDS = 2_000

_SHOP_DAYS = 5 * 365  # then a shop with other customers takes over


def simulated_feed(stream: str, now_ms: int) -> tuple[pl.DataFrame, Iterator[pl.DataFrame]]:
    """The events before now, and those from now on."""
    if stream == "records":
        batches = map(_records, count())
        return next(batches), batches
    if stream == "traffic":
        part, part_ms, start_ms = _road_day, DAY, (now_ms // DAY - ROAD_HISTORY_DAYS) * DAY
    else:
        part, part_ms, start_ms = _shop, _SHOP_DAYS * DAY, now_ms - SHOP_HISTORY_DAYS * DAY
    current = now_ms // part_ms
    events = pl.concat(map(part, range(start_ms // part_ms, current + 1)))
    events = events.filter(pl.col("timestamp") >= to_datetime(start_ms))
    happened = pl.col("timestamp") < to_datetime(now_ms)

    def future() -> Iterator[pl.DataFrame]:
        yield events.filter(~happened)
        yield from map(part, count(current + 1))

    return events.filter(happened), future()


def _road_day(number: int) -> pl.DataFrame:
    from ebbwatch.demo.roads import simulate_roads

    return simulate_roads(number * DAY, 1, seed=number).readings.with_columns(simulated=True)


def _shop(number: int) -> pl.DataFrame:
    from ebbwatch.demo.shop import simulate_shop

    orders = simulate_shop(number * _SHOP_DAYS * DAY, _SHOP_DAYS, customers=SHOP_CUSTOMERS, seed=number).orders
    return orders.with_columns(pl.col("customer_id", "order_id") + f"-{number}", simulated=True)


def _records(number: int) -> pl.DataFrame:
    from ebbwatch.demo.records import simulate_records

    records = simulate_records(RECORDS, seed=1_000 + number).drop("churned")
    return records.with_columns(pl.col("id").cast(pl.String) + f"-{number}")
