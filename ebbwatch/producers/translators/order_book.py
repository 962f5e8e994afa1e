"""The orders that bridges have seen, so that a refund that names only an order finds its customer."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any
from zlib import crc32

import msgspec

from ebbwatch.events.ids import clean_id
from ebbwatch.producers.translators.base import OrderChange, SourceMessage, UntranslatableError, first, number
from ebbwatch.state.store import Store
from ebbwatch.streams.orders.spec import ORDERS

WAITING = "bridge-waiting"
KEPT_DAYS = 400
PARTS = 32  # so that a scan holds only a part in memory
TABLES = [f"bridge-orders-{part}" for part in range(PARTS)]

_SOUND_ORDER = {"timestamp": "2000-01-01T00:00:00Z", "amount": 0}
_LOOKED_UP = {"purchase": ["order"], "refund": ["order", "after"], "cancellation": ["order", "after"]}

Fields = dict[str, Any]
Entries = dict[str, dict[str, str]]  # by table, then by key


class _Order(msgspec.Struct, array_like=True, gc=False):
    seen_day: int
    customer_id: str
    order_id: Any
    timestamp: Any
    amount: Any
    currency: Any


class _Aftermath(msgspec.Struct, array_like=True):
    """Kept apart from the order, so that a purchase is one write and no read."""

    seen_day: int
    customer_id: str
    refunds: dict[str, Any] = {}  # each one's time, by its id
    cancelled_at: Any = None


class Waiting(msgspec.Struct):
    """A change whose order has not been seen."""

    change: OrderChange
    source: SourceMessage
    since_ms: int


class OrderBook:
    """For a batch: offer each change to `took` or `expect`, then `fetch`, and ask for the expected ones' `events`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: Entries = defaultdict(dict)
        self._of_guests: set[str] = set()
        self._fetched: dict[str, bytes | None] = {}
        self._day = _today()

    def took(self, change: OrderChange) -> bool:
        """Record a customer's purchase, whose one event is its fields, unless it must follow an expected change."""
        fields = change.fields
        if change.kind != "purchase" or not (customer := clean_id(fields.get("customer_id"))):
            return False
        if (key := f"order:{_name(change)}") in self._fetched:
            return False
        self._unsaved[_table(key)][key] = _encode(self._order(customer, fields)).decode()
        return True

    def expect(self, changes: Iterable[OrderChange]) -> None:
        for change in changes:
            for prefix in _LOOKED_UP.get(change.kind, ()):
                self._fetched[f"{prefix}:{_name(change)}"] = None

    def fetch(self) -> None:
        """Read, in one round trip, all that the expected changes may need."""
        wanted = defaultdict(list)
        for key in self._fetched:
            wanted[_table(key)].append(key)
        self._fetched = dict(zip(chain(*wanted.values()), self._store.get_across(wanted), strict=True))

    def events(self, change: OrderChange) -> list[Fields] | None:
        """The order events that a change comes to. None if it needs an order that has not been seen."""
        fields, name = change.fields, _name(change)
        customer = clean_id(fields.get("customer_id"))
        if change.kind == "withdrawal":
            return [fields]
        if change.kind == "purchase":
            # The ledger counts a customer's repeats once. It would miss a guest's whose time or owner has changed.
            known = None if customer else self._get(f"order:{name}", _Order)
            if known and not _corrects(fields, timestamp=known.timestamp, amount=known.amount, currency=known.currency):
                return []
            self._put(f"order:{name}", self._order(customer, fields))
            return [fields]
        order = self._get(f"order:{name}", _Order) if name else None
        if order is None and change.kind == "cancellation" and fields.get("timestamp") and "customer_id" in fields:
            self._put(f"order:{name}", order := self._order(customer, fields))
        if order is None:
            complete = change.kind == "refund" and fields.get("amount") is not None
            if name and not (complete and customer):
                return None
            if not complete:
                raise UntranslatableError(f"The {change.kind} names no order. Send its order_id.")
            order = _Order(self._day, customer, fields.get("order_id"), None, None, None)
        after = self._get(f"after:{name}", _Aftermath) or _Aftermath(self._day, order.customer_id)
        events = _refund(order, after, fields) if change.kind == "refund" else _cancel(order, after, fields)
        if name:
            self._put(f"after:{name}", after)
        return events

    def take_unsaved(self) -> tuple[Entries, Entries]:
        """Customers' entries and guests', for `Store.put_across`. Save both before the next `fetch`."""
        customers, guests = self._unsaved, defaultdict[str, dict[str, str]](dict)
        for key in self._of_guests:
            guests[_table(key)][key] = customers[_table(key)].pop(key)
        self._unsaved, self._of_guests, self._fetched, self._day = defaultdict(dict), set(), {}, _today()
        return customers, guests

    def _order(self, customer: str, fields: Fields) -> _Order:
        return _Order(
            self._day,
            customer,
            fields.get("order_id"),
            fields.get("timestamp"),
            fields.get("amount"),
            fields.get("currency"),
        )

    def _put(self, key: str, entry: _Order | _Aftermath) -> None:
        self._unsaved[_table(key)][key] = _encode(entry).decode()
        if not entry.customer_id:
            self._of_guests.add(key)

    def _get(self, key: str, kind: type[Any]) -> Any:
        entry = self._unsaved.get(_table(key), {}).get(key) or self._fetched[key]
        return entry and msgspec.json.decode(entry, type=kind)


def forget_customer(store: Store, customer_id: str) -> None:
    erased = clean_id(customer_id)
    _forget(store, lambda _, customer: customer == erased)
    for key, entry in store.items(WAITING).items():
        if clean_id(msgspec.json.decode(entry, type=Waiting).change.fields.get("customer_id")) == erased:
            store.delete(WAITING, key)


def forget_old_orders(store: Store) -> None:
    oldest = _today() - KEPT_DAYS
    _forget(store, lambda seen_day, _: seen_day < oldest)


def _forget(store: Store, unwanted: Callable[[int, str], bool]) -> None:
    for table in TABLES:
        for key, entry in store.items(table).items():
            if unwanted(*msgspec.json.decode(entry)[:2]):
                store.delete(table, key)


def _refund(order: _Order, after: _Aftermath, fields: Fields) -> list[Fields]:
    """With no amount, it is of the whole order."""
    amount = -abs(number(first(fields.get("amount"), order.amount), "refund's amount"))
    name = clean_id(fields["refund_id"])
    if not order.customer_id and name in after.refunds and not _corrects(fields, timestamp=after.refunds[name]):
        return []
    after.refunds[name] = fields.get("timestamp")
    refund = fields | _owner(order) | {"amount": amount, "currency": first(fields.get("currency"), order.currency)}
    return [refund if after.cancelled_at is None else refund | {"amount": 0, "updated_at": after.cancelled_at}]


def _cancel(order: _Order, after: _Aftermath, fields: Fields) -> list[Fields]:
    """The order and its refunds all become nothing, so that the money is not taken off twice."""
    after.cancelled_at = fields["updated_at"]
    void = _owner(order) | {"amount": 0, "currency": order.currency, "updated_at": after.cancelled_at}
    refunds = [void | {"refund_id": refund_id, "timestamp": when} for refund_id, when in after.refunds.items()]
    return [void | {"timestamp": order.timestamp}, *refunds]


def _corrects(fields: Fields, **earlier: Any) -> bool:
    """Whether an earlier copy differed and was rejected for it, so that this one is no repeat."""
    differing = {name: value for name, value in earlier.items() if value is not None and value != fields.get(name)}
    return bool(differing and ORDERS.decode([_encode(_SOUND_ORDER | differing)]).rejected)


def _owner(order: _Order) -> Fields:
    return {"customer_id": order.customer_id or None, "order_id": order.order_id}


def _name(change: OrderChange) -> str:
    return clean_id(change.fields.get("order_id") if change.alias is None else change.alias)


def _table(key: str) -> str:
    return TABLES[crc32(key.encode()) % PARTS]


def _today() -> int:
    return int(time.time()) // 86_400


_encode = msgspec.json.Encoder().encode
