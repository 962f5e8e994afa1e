"""A file's orders in one ledger, which can describe any customer at any instant."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
import polars as pl

from ebbwatch.compiled import Ints, Rows
from ebbwatch.engine.replay import by_partition
from ebbwatch.engine.timeline import closing_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.columns import Orders
from ebbwatch.events.files import ReadOptions, Source, read_orders
from ebbwatch.events.times import DAY, Moment, to_datetime, to_ms
from ebbwatch.events.timing import ORDER_TIMING
from ebbwatch.models.customers.days import midnights
from ebbwatch.models.customers.ledger import ADDED, CHANGED, REPEATED, Postings, book_all
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.profiles import profiles_at
from ebbwatch.models.site import Site
from ebbwatch.state.tables import State
from ebbwatch.streams.orders.books import Books

CLOSED_DAYS = 4  # a long weekend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Log:
    """Orders that are sorted by time, and all convertible into the site's currency."""

    frame: pl.DataFrame
    site: Site
    end_ms: int  # the cutoff, or just after the last order
    rejected: int = 0
    duplicates: int = 0

    @classmethod
    def read(cls, source: Source, site: Site, options: ReadOptions | None = None) -> Self:
        loaded = read_orders(source, replace(options or ReadOptions(), timezone=site.timezone))
        if loaded.frame.is_empty():
            raise EbbwatchError("There are no orders to read. Check the file, and the reasons for any rows set aside.")
        times = loaded.frame["timestamp"].dt.epoch("ms").to_numpy()
        end_ms = closing_time(times, ORDER_TIMING)
        if strays := len(times) - int(times.searchsorted(end_ms + DAY)):
            log.warning(
                "%s orders, from %s on, lie in the future or far beyond the rest, so their dates are taken to be "
                "wrong. Scores are for %s and leave them out.",
                *(f"{strays:,}", to_datetime(times[-strays]).date(), to_datetime(end_ms).date()),
            )
        return cls(loaded.frame, _with_currency(site, loaded.frame), end_ms, len(loaded.rejects), loaded.duplicates)

    def before(self, cutoff: Moment | int | None) -> Self:
        """What was known before an instant. An order with no version from before it keeps its first."""
        if cutoff is None:
            return self
        cutoff_ms = cutoff if isinstance(cutoff, int) else to_ms(cutoff, self.site.timezone)
        instant = to_datetime(cutoff_ms)
        frame = self.frame.filter(pl.col("timestamp") < instant)
        if "updated_at" in frame:
            known = pl.col("updated_at").fill_null(pl.col("timestamp"))
            refund = pl.coalesce(pl.col("^refund_id$"), (pl.col("amount") < 0).cast(pl.String))
            frame = frame.filter((known < instant) | (known == known.min().over("customer_id", "order_id", refund)))
        if frame.is_empty():
            first = self.frame["timestamp"][0]
            raise EbbwatchError(
                f"No order is before {instant:%Y-%m-%d}. Give a date after the first, {first:%Y-%m-%d}."
            )
        return replace(self, frame=frame, end_ms=cutoff_ms)

    def groups(self, size: int) -> list[Ints]:
        """Row numbers in groups of about `size`, with all of a customer's orders in one. Guests go anywhere."""
        count = -(-len(self.frame) // size)
        customer = pl.col("customer_id")
        group = pl.when(customer != "").then((customer.hash() % count).cast(pl.Int16)).otherwise(-1)
        return [rows for _, rows in by_partition(self.frame.select(group).to_series().to_numpy(), count)]


class History:
    """The same books as a stream keeps, with no clock: nothing is folded, and nothing is too old."""

    def __init__(self, orders: Log) -> None:
        self.log, self.site, self.end_ms = orders, orders.site, orders.end_ms
        self.books = Books(State(), orders.site)
        self.money = self.books.money
        events = Orders.of_frame(orders.frame)
        self._posted, _ = self.books.post(events, events.entity.fingerprints())
        # Customer by customer, so that each one's entries lie together in memory.
        self.guests = self._posted.customer < 0
        by_customer = np.sort(self._posted.customer << 32 | np.arange(len(events)))[self.guests.sum() :] & 0xFFFFFFFF
        postings = Postings(*(column[by_customer] for column in self._posted))
        results = np.empty(len(by_customer), np.uint8)
        self.books.work(lambda start: book_all(self.books.ledger, postings, results, start), len(results))

        self.customer = postings.customer[results == ADDED]  # of each ledger entry
        entries = self.books.ledger.entries[: len(self.customer)]
        self.time, self.amount = entries["time"], entries["amount"]
        tally = np.bincount(results, minlength=3).tolist()
        self.counts = {
            "applied": tally[ADDED] + tally[CHANGED],
            "duplicate": tally[REPEATED] + orders.duplicates,
            "late": 0,
            "guest": int(self.guests.sum()),
            "rejected": orders.rejected,
        }

    def __len__(self) -> int:
        return len(self.books.customers)

    @cached_property
    def first_purchase(self) -> Ints:
        """Of each customer; the largest integer for one who has none."""
        first, bought = np.full(len(self), np.iinfo(np.int64).max), self.amount > 0
        np.minimum.at(first, self.customer[bought], self.time[bought])
        return first

    @property
    def start_ms(self) -> int:
        """When trade began, leaving out the odd stray that lies over a year before all the rest."""
        times = self._posted.time[: len(self._posted.time) // 100 + 1]
        leaps = np.flatnonzero(np.diff(times) > 365 * DAY)
        return int(times[leaps[-1] + 1 if len(leaps) else 0])

    @property
    def traded_until(self) -> int:
        """The end of the data. A cutoff long after the last order is not a time in which nobody bought."""
        last = closing_time(self._posted.time, ORDER_TIMING)
        return self.end_ms if self.end_ms <= last + CLOSED_DAYS * DAY else last

    def buyers(self, as_of: int) -> Ints:
        """Customers with a purchase before an instant."""
        return np.flatnonzero(self.first_purchase < as_of)

    def profiles(self, customers: Ints, as_of: Ints | int) -> Rows:
        return profiles_at(self.books.ledger, customers, as_of)

    def between(self, customers: Ints, start: Ints | int, stop: Ints | int) -> tuple[Ints, Ints]:
        """Customers' purchases, and their net spend in minor units, from `start` and before `stop`."""
        orders, spend = self._running_totals
        first, last = (self._position(customers, time) for time in (start, stop))
        return orders[last] - orders[first], spend[last] - spend[first]

    def sales(self) -> pl.DataFrame:
        """Each order once, guests' too: `time`, local `day`, `customer` (-1 for a guest) and `amount`."""
        posted, guests = self._posted, self.guests
        columns = {
            "time": np.concatenate([self.time, posted.time[guests]]),
            "customer": np.concatenate([self.customer, posted.customer[guests]]),
            "amount": np.concatenate([self.amount, posted.amount[guests]]) / self.money.unit,
        }
        days = np.searchsorted(midnights(self.site.timezone), columns["time"], side="right") - 1
        sales = pl.DataFrame(columns).with_columns(day=pl.Series(days, dtype=pl.Int32).cast(pl.Date))
        return sales.filter(pl.col("time").is_between(self.start_ms, self.end_ms, closed="left"))

    @cached_property
    def _order(self) -> tuple[Ints, Ints, Ints]:
        """The entries by customer and time, as one sorted key; and the distinct times, whose ranks the key holds."""
        times, ranks = np.unique(self.time, return_inverse=True)
        keys = self.customer * (len(times) + 1) + ranks
        order = np.argsort(keys, kind="stable")
        return order, keys[order], times

    @cached_property
    def _running_totals(self) -> tuple[Ints, Ints]:
        amount = np.concatenate([[0], self.amount[self._order[0]]])
        return (amount > 0).cumsum(), amount.cumsum()

    def _position(self, customers: Ints, time: Ints | int) -> Ints:
        _, keys, times = self._order
        return np.searchsorted(keys, customers * (len(times) + 1) + np.searchsorted(times, time))


def _with_currency(site: Site, frame: pl.DataFrame) -> Site:
    """Name the file's one currency, or check that every other has a rate."""
    named = frame.select(pl.coalesce(pl.col("^currency$"), pl.lit("")).unique().str.to_uppercase()).to_series()
    codes = sorted(set(named) - {""})
    money = Money.of(site)
    currency = money.currency or (codes[0] if codes else "")
    if lacking := [code for code in codes if code != currency and code not in money.rates]:
        rates = " ".join(f"--rate {code}=N" for code in lacking[:5])
        raise EbbwatchError(
            f"The orders are in {', '.join(codes[:10])}, and currencies are never added without your rates. "
            f"Add --currency {currency} {rates}, where N is one unit's worth in {currency}."
        )
    return msgspec.structs.replace(site, currency=currency or None)
