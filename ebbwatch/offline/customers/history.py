"""A file's orders in one ledger, which can describe any customer at any instant."""

from functools import cached_property

import numpy as np
import polars as pl

from ebbwatch.compiled import Ints, Rows
from ebbwatch.engine.timeline import closing_time
from ebbwatch.events.times import DAY
from ebbwatch.events.timing import ORDER_TIMING
from ebbwatch.models.customers.days import midnights
from ebbwatch.models.customers.ledger import ADDED, CHANGED, REPEATED, Postings
from ebbwatch.models.customers.profiles import profiles_at
from ebbwatch.state.tables import State
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.order_log import OrderLog
from ebbwatch.streams.orders.spec import ORDERS

CLOSED_DAYS = 4  # a long weekend


class History:
    """The same books as a stream keeps, with no watermark: nothing is compacted, and nothing is too old."""

    def __init__(self, orders: OrderLog) -> None:
        self.log, self.site, self.end_ms = orders, orders.site, orders.end_ms
        self.books = Books(State(), orders.site)
        self.money = self.books.money
        events = ORDERS.of_frame(orders.frame)
        self._posted, _ = self.books.post(events, events.entity.fingerprints())
        # Customer by customer, so that each one's entries lie together in memory.
        by_customer = np.sort(self._posted.customer << 32 | np.arange(len(events))) & 0xFFFFFFFF
        postings = Postings(*(column[by_customer] for column in self._posted))
        guests = int((postings.customer < 0).sum())
        results = self.books.book_all(postings)[guests:]

        self.customer = postings.customer[guests:][results == ADDED]  # of each ledger entry
        entries = self.books.ledger.entries[: len(self.customer)]
        self.time, self.amount = entries["time"], entries["amount"]
        outcomes = np.bincount(results, minlength=3).tolist()
        self.counts = {
            "applied": outcomes[ADDED] + outcomes[CHANGED],
            "duplicate": outcomes[REPEATED] + orders.duplicates,
            "late": 0,
            "guest": guests,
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
        guests = self.books.guests.entries[: self.books.guests.pool["used"][0]]
        columns = {
            "time": np.concatenate([self.time, guests["time"]]),
            "customer": np.concatenate([self.customer, np.full(len(guests), -1)]),
            "amount": np.concatenate([self.amount, guests["amount"]]) / self.money.unit,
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
