"""A partition's books: its customers, its ledger and its currency, kept in a State."""

from collections.abc import Callable

import numpy as np

from ebbwatch.compiled import Bools, Ints, Rows
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import DAY, NO_TIME
from ebbwatch.models.customers import ledger as tables
from ebbwatch.models.customers.days import midnights
from ebbwatch.models.customers.ledger import NONE, SHORT_LIST, Ledger, Postings, index_long_lists
from ebbwatch.models.customers.money import Money, currency_code
from ebbwatch.models.customers.profiles import WINDOW_DAYS, instants, profiles_at
from ebbwatch.models.site import Site
from ebbwatch.state.tables import State
from ebbwatch.streams.orders.spec import Orders


class Books:
    def __init__(self, state: State, site: Site) -> None:
        self.money = Money.of(site, state.facts.get("currency", ""))
        self._state, self._midnights = state, midnights(site.timezone)
        self.customers = state.index("customers")
        self._accounts = state.table("accounts", tables.ACCOUNT, **tables.BLANK_ACCOUNT)
        self._entries = state.table("entries", tables.ENTRY)
        self._compacted = state.table("folded", tables.COMPACTED, **tables.BLANK_COMPACTED)
        self._daily_revenue = state.table("takings", tables.DAILY_REVENUE)
        self._pool = state.table("pool", tables.POOL, free=NONE)
        self._daily_revenue.reserve(tables.REVENUE_DAYS)
        self._pool.reserve(1)
        self._lookup: Ints = np.array([NONE, 0], np.int32)  # full, so that it is built when it is first needed
        self._reserve(orders=0)
        if self.money.currency and "currency" not in state.facts:
            self.adopt(self.money.currency)

    def first_currency(self, orders: Orders) -> tuple[int, str] | None:
        """While the books have no currency: the first order that names one, and its code."""
        if self.money.currency or not len(orders.currency.data) or not (named := orders.currency.sizes > 0).any():
            return None
        return int(named.argmax()), currency_code(orders.currency, int(named.argmax()))

    def adopt(self, currency: str) -> None:
        """Name the books' currency. Orders that were booked with none are taken to be in it."""
        self.money = Money(currency, self.money.rates)
        self._state.facts["currency"] = currency
        if (factor := self.money.unit / Money().unit) != 1:
            amounts = (self._entries, "amount"), (self._compacted, "spend"), (self._compacted, "refunded")
            for table, name in (*amounts, (self._daily_revenue, "revenue")):
                table.dirty |= table.rows[name] != 0
                table.rows[name] = np.rint(table.rows[name] * factor)

    def post(self, orders: Orders, hashes: Ints) -> tuple[Postings, Bools]:
        """Make room for orders and convert them. One that lacks a rate is marked, and posted as an empty guest."""
        amount, lacking = self.money.to_minor(orders.amount_micros, orders.currency)
        customer = self.customers.add(blanked(orders.entity, lacking) if lacking.any() else orders.entity)
        self._reserve(len(orders))
        self._pool.dirty[0] = True
        return Postings(
            customer, orders.time, amount, identities(orders, hashes), orders.updated, orders.history
        ), lacking

    def work(self, step: Callable[[int], int], rows: int) -> None:
        """Run a kernel that takes the row to start at, and stops early when it needs more room."""
        done = 0
        while done < rows:
            if self._lookup[-1] <= SHORT_LIST:
                self._grow_lookup()
            done = step(done)

    def profiles(self, customers: Ints, watermark: int) -> Rows:
        """Customers at the clock, or just after an order of theirs that it has not yet passed."""
        return profiles_at(self.ledger, customers, instants(self.ledger, customers, watermark))

    def orders_of(self, customer: int) -> Rows:
        """A customer's ledger entries, newest first."""
        return self._entries.rows[self._entry_numbers(customer)]

    def daily_revenue(self) -> Rows:
        return np.asarray(self._daily_revenue.rows[self._daily_revenue.rows["day"] != 0])

    def times(self) -> Ints:
        """When orders were placed, in order, as far as the books still tell."""
        compacted = self._compacted.rows
        times = np.concatenate([self._entries.rows["time"], compacted["first_purchase"], compacted["through"]])
        return np.sort(times[times > 0])

    @property
    def compacted_through(self) -> Ints:
        """Each customer's newest order that has left the ledger."""
        return np.array(self._compacted.rows["through"][: len(self.customers)])

    def distrust_compacted(self, watermark: int) -> None:
        customers = np.flatnonzero(is_too_recent_to_compact(self.compacted_through, watermark))
        self._compacted.rows["too_early"][customers] = self._compacted.dirty[customers] = True

    def awaiting_history(self) -> Ints:
        """`folded_through` where orders were folded too early and have not begun to come back; else NO_TIME."""
        through = np.where(self._compacted.rows["too_early"][: len(self.customers)], self.compacted_through, NO_TIME)
        for customer in np.flatnonzero(through > NO_TIME).tolist():
            if (self.orders_of(customer)["time"] <= through[customer]).any():
                through[customer] = NO_TIME
        return through

    def erase(self, customer: int) -> None:
        for at in self._entry_numbers(customer):
            self._entries.rows[at] = (0, 0, 0, 0, self._pool.rows["free"][0])
            self._pool.rows["free"] = at
            self._entries.dirty[at] = self._pool.dirty[0] = True
        for table in self._accounts, self._compacted:
            table.rows[customer], table.dirty[customer] = table.blank[0], True
        self.customers.forget(customer)
        self._state.must_rewrite = True

    def _entry_numbers(self, customer: int) -> list[int]:
        numbers, older, at = [], self._entries.rows["older"], int(self._accounts.rows["newest"][customer])
        while at != NONE:
            numbers.append(at)
            at = int(older[at])
        return numbers

    def _reserve(self, orders: int) -> None:
        self._accounts.reserve(len(self.customers))
        self._compacted.reserve(len(self.customers))
        self._entries.reserve(int(self._pool.rows["used"][0]) + orders)
        self.ledger = Ledger(
            *(self._accounts.rows, self._accounts.dirty, self._entries.rows, self._entries.dirty),
            *(self._compacted.rows, self._compacted.dirty, self._daily_revenue.rows, self._daily_revenue.dirty),
            *(self._pool.rows, self._lookup, self._midnights),
        )

    def _grow_lookup(self) -> None:
        sizes = self._accounts.rows["entries"]
        long = np.flatnonzero(sizes > SHORT_LIST)
        room = 2 * int(sizes[long].sum()) + len(sizes) // 4 + 1024
        self._lookup = np.full(room * 4 // 3, NONE, np.int32)
        self._lookup[-1] = room
        self._reserve(orders=0)
        index_long_lists(self.ledger, long)


def identities(orders: Orders, customer_hashes: Ints) -> Ints:
    """Hash customer, order_id and refund_id. A refund with no id of its own is still not the order that it names."""
    order, refund = orders.order_id.fingerprints(), orders.refund_id.fingerprints()
    refund = np.where(refund == 0, orders.amount_micros < 0, refund)
    mixed = (order * 0x2545F4914F6CDD1D + refund * 0x5851F42D4C957F2D + customer_hashes) >> 12 & (1 << 52) - 1
    return np.where(orders.order_id.sizes + orders.refund_id.sizes > 0, np.maximum(mixed, 1), 0)


def is_too_recent_to_compact(times: Ints, watermark: int) -> Bools:
    """Such orders belong in the windows of their customers' scores."""
    return times > max(watermark - max(WINDOW_DAYS) * DAY, NO_TIME)


def blanked(ids: Texts, where: Bools) -> Texts:
    return Texts(ids.data, ids.starts, np.where(where, ids.starts, ids.ends))
