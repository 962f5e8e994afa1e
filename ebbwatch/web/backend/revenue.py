"""The revenue forecast of a running shop, from the daily revenue that its partitions keep."""

from datetime import date, timedelta
from itertools import pairwise
from typing import cast
from zoneinfo import ZoneInfo

import numpy as np
import pandas  # noqa: F401  # the forecast would import it on its thread, and Plotly fails on one that is half imported
import polars as pl

from ebbwatch.engine.stored import read_partitions
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.times import LATEST, NEVER, NO_TIME, to_datetime
from ebbwatch.models.customers.ledger import REVENUE_DAYS
from ebbwatch.models.customers.money import Money
from ebbwatch.offline.customers.forecasting import Forecast, forecast_daily
from ebbwatch.state.store import Store
from ebbwatch.streams.orders.processor import OrdersProcessor
from ebbwatch.streams.orders.queries import mixed_currencies, shop_time


def revenue_forecast(store: Store) -> Forecast:
    """Thirteen weeks on. The first and the latest day of orders may be incomplete, so they are left out."""
    parts, currencies, timezone, loaded_until, live_since = [], set(), "UTC", NO_TIME, NEVER
    for partition in read_partitions(store, OrdersProcessor):
        processor = cast(OrdersProcessor, partition.processor)
        books, timezone = processor.books, processor.setup.site.timezone
        loaded_until = max(loaded_until, processor.loaded_until)
        live_since = min(live_since, partition.watermark.live_since)
        daily_revenue = books.daily_revenue()
        days = np.ascontiguousarray(daily_revenue["day"])
        parts.append(pl.DataFrame({"day": days, "revenue": daily_revenue["revenue"] / books.money.unit}))
        currencies |= {books.money.currency} - {""}
    if len(currencies) > 1:
        raise EbbwatchError(mixed_currencies(sorted(currencies)))
    today = _local_day(shop_time(store), timezone)
    day = pl.col("day")
    daily = (
        pl.concat(parts)
        .with_columns(day.cast(pl.Date))
        .filter(day.is_between(today - timedelta(REVENUE_DAYS - 1), today))
    )
    first, last = daily.select(first=day.min(), last=day.max()).row(0) if len(daily) else (today, today)
    # Nobody was listening between the end of loaded history and the next order, or just before the feed went live.
    seams = _local_day(loaded_until - 1, timezone), _local_day(live_since, timezone) - timedelta(1)
    gaps = [(since, until) for since, until in pairwise(daily["day"].unique().sort()) if (until - since).days > 1]
    unknown = [(since, until) for since, until in gaps if any(since <= seam < until for seam in seams)]
    try:
        return forecast_daily(daily, first + timedelta(1), last, Money(min(currencies, default="")), unknown=unknown)
    except EbbwatchError as error:
        raise EbbwatchError(f"{str(error).partition('. ')[0]}.") from None  # its advice is about flags


def _local_day(time_ms: int, timezone: str) -> date:
    return to_datetime(min(max(time_ms, 0), LATEST)).astimezone(ZoneInfo(timezone)).date()
