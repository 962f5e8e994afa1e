"""The simulators as endless feeds. A feed that is started again repeats the same events, so they count once."""

from collections.abc import Callable, Iterator
from itertools import count

import polars as pl

from ebbwatch.events.times import DAY, to_datetime

ROAD_HISTORY_DAYS = 21
SHOP_HISTORY_DAYS = 365
SHOP_CUSTOMERS = 5_000
RECORDS = 2_000

_SHOP_DAYS = 5 * 365  # then a shop with other customers takes over


Feed = tuple[pl.DataFrame, Iterator[pl.DataFrame]]  # the events before now, and those from now on


def roads(now_ms: int) -> Feed:
    return _feed(_road_day, DAY, (now_ms // DAY - ROAD_HISTORY_DAYS) * DAY, now_ms)


def shop(now_ms: int) -> Feed:
    return _feed(_shop, _SHOP_DAYS * DAY, now_ms - SHOP_HISTORY_DAYS * DAY, now_ms)


def records(now_ms: int) -> Feed:
    batches = map(_records, count())
    return next(batches), batches


def _feed(part: Callable[[int], pl.DataFrame], part_ms: int, start_ms: int, now_ms: int) -> Feed:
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

    batch = simulate_records(RECORDS, seed=1_000 + number).drop("churned")
    return batch.with_columns(pl.col("id").cast(pl.String) + f"-{number}")
