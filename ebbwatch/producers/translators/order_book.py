"""The orders that bridges have seen, so that a refund finds its order's customer, and an order can leave one.

The ledger chooses among the versions of one customer's order. It cannot choose between two customers, who may be on
different partitions. So when an order has had two, the book sends the one who lost it a version of amount 0.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ebbwatch.events.ids import clean_id
from ebbwatch.events.times import EARLIEST, NO_TIME, SECOND
from ebbwatch.producers.translators.base import OrderChange, SourceMessage, UntranslatableError, first, number
from ebbwatch.state.store import Store
from ebbwatch.streams.orders.spec import ORDERS

WAITING = "bridge-waiting"
KEPT_DAYS = 400
PARTS = 32  # so that a scan holds only a part in memory
TABLES = [f"bridge-orders-{part}" for part in range(PARTS)]

Fields = dict[str, Any]
Version = tuple[int, int]  # updated_at and the time, in milliseconds: what the ledger ranks versions by


class _Entry(msgspec.Struct, array_like=True, gc=False):
    """The latest version of an order or of a refund. Stored by position, so new fields go last, with a default."""

    seen_day: int
    customer_id: str  # empty for a guest
    order_id: Any
    timestamp: Any
    amount: Any
    currency: Any
    updated_at: Any = None
    refund_id: Any = None
    version: Version = (NO_TIME, NO_TIME)
    scope: str | None = None

    def event(self) -> Fields:
        fields = {
            "timestamp": self.timestamp,
            "customer_id": self.customer_id or None,
            "order_id": self.order_id,
            "refund_id": self.refund_id,
            "amount": self.amount,
            "currency": self.currency,
            "updated_at": self.updated_at,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def withdrawal(self, customer_id: str) -> Fields:
        """This version for a customer who no longer has it. It ties with theirs at worst, and arrives later."""
        return replace(self, customer_id=customer_id, amount=0).event()


class _Aftermath(msgspec.Struct, array_like=True):
    """An order's refunds and cancellation. Kept apart from the order, as most orders have neither."""

    seen_day: int
    customer_id: str
    refund_times: dict[str, Any] = {}  # all that 0.2.0 kept of a refund
    cancelled_at: Any = None
    refunds: dict[str, _Entry] = {}

    def __post_init__(self) -> None:
        for name, when in self.refund_times.items():
            self.refunds[name] = _Entry(self.seen_day, self.customer_id, None, when, None, None, refund_id=name)
        self.refund_times = {}

    def enter(self, refund: _Entry, order: _Entry) -> list[Fields]:
        """Put a refund with its order. That of a cancelled order is nothing, or the money is taken off twice."""
        refund = replace(refund, customer_id=order.customer_id, order_id=order.order_id)
        name = clean_id(refund.refund_id)
        self.refunds[name], events = _merge(self.refunds.get(name), refund)
        if self.cancelled_at is None:
            return events
        return [event | {"amount": 0, "updated_at": self.cancelled_at} for event in events]


class Waiting(msgspec.Struct):
    """A change whose order has not been seen."""

    change: OrderChange
    source: SourceMessage
    since_ms: int


class OrderBook:
    """For a batch: `prepare` its changes, ask for each one's `events` in order, and `save` once those are durable."""

    stream = ORDERS

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[str, Any] = {}  # by key, as fetched or as changed since
        self._unsaved: set[str] = set()
        self._checked: dict[int, Version | str] = {}  # by each change's id(): its version, or why it is rejected
        self._day = _today()

    def prepare(self, changes: Sequence[OrderChange]) -> None:
        """Check the changes by the stream's rules, and read all that they may need in one round trip."""
        self._checked, self._day = dict(zip(map(id, changes), _check(changes), strict=True)), _today()
        wanted = defaultdict(list)
        for name in set(map(_name, changes)) - {""}:
            for key in f"order:{name}", f"after:{name}":
                wanted[_table(key)].append(key)
        self._entries = {
            key: _decode(key, stored)
            for key, stored in zip(chain(*wanted.values()), self._store.get_across(wanted), strict=True)
            if stored
        }

    def events(self, change: OrderChange) -> list[Fields] | None:
        """The order events that a change comes to. None if it needs an order that has not been seen."""
        if isinstance(version := self._checked[id(change)], str):
            raise UntranslatableError(version)  # before it can take the place of a sound version
        name, get = _name(change), change.fields.get
        given = _Entry(
            seen_day=self._day,
            customer_id=clean_id(get("customer_id")),
            order_id=get("order_id"),
            timestamp=get("timestamp"),
            amount=get("amount"),
            currency=get("currency"),
            updated_at=get("updated_at"),
            refund_id=get("refund_id"),
            version=version,
            scope=change.scope,
        )
        order, after = (self._entries.get(f"{prefix}:{name}") for prefix in ("order", "after"))
        if (known := order or after) and not _is_about(change, known.customer_id, order and order.scope):
            if change.kind != "purchase":
                name = ""  # the book goes on describing the other customer's order
            elif after:
                self._put("after", name, _Aftermath(self._day, given.customer_id))
            order = None
        if change.kind == "purchase":
            return self._purchase(name, order, given)
        if change.kind == "withdrawal":
            return [] if order else [given.event()]  # the purchase that follows withdraws a known order
        if order is None:
            if change.kind == "refund":
                is_complete = given.amount is not None and bool(given.customer_id or not name)
            else:
                is_complete = bool(given.timestamp) and "customer_id" in change.fields
            if not is_complete:
                if _name(change):
                    return None
                raise UntranslatableError(f"The {change.kind} names no order. Send its order_id.")
        return (self._refund if change.kind == "refund" else self._cancel)(name, order or given, given)

    def save(self) -> None:
        tables: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._unsaved:
            tables[_table(key)][key] = _encode(self._entries[key]).decode()
        self._store.put_across(tables)
        self._unsaved = set()

    def _purchase(self, name: str, known: _Entry | None, given: _Entry) -> list[Fields]:
        order, events = _merge(known, given)
        self._put("order", name, order)
        if given.scope and (after := self._entries.get(f"after:{name}")):
            for refund in list(after.refunds.values()):
                # One whose amount is not known stays where it is, and so counts once, until it is sent again.
                if refund.customer_id != order.customer_id and refund.amount is not None:
                    events += self._aftermath(name, order).enter(refund, order)
                if given.customer_id != order.customer_id:  # it may have been sent there just before a crash
                    events.append(replace(refund, order_id=order.order_id).withdrawal(given.customer_id))
        return events

    def _refund(self, name: str, order: _Entry, given: _Entry) -> list[Fields]:
        """With no amount, it is of the whole order."""
        amount = -abs(number(first(given.amount, order.amount), "refund's amount"))
        refund = replace(given, amount=amount, currency=first(given.currency, order.currency))
        return self._aftermath(name, order).enter(refund, order)

    def _cancel(self, name: str, order: _Entry, given: _Entry) -> list[Fields]:
        """The order and its refunds all become nothing."""
        version = given.version[0], order.version[1]
        void = replace(order, seen_day=self._day, amount=0, updated_at=given.updated_at, version=version)
        latest, events = _merge(order, void)
        if latest is void:
            self._put("order", name, void)
            after = self._aftermath(name, order)
            after.cancelled_at = given.updated_at
            events += [event for refund in list(after.refunds.values()) for event in after.enter(refund, order)]
        return events

    def _aftermath(self, name: str, order: _Entry) -> _Aftermath:
        """For the caller to change."""
        after: _Aftermath = self._entries.get(f"after:{name}") or _Aftermath(self._day, order.customer_id)
        after.customer_id = order.customer_id
        self._put("after", name, after)
        return after

    def _put(self, prefix: str, name: str, entry: _Entry | _Aftermath) -> None:
        if name:
            self._entries[key := f"{prefix}:{name}"] = entry
            self._unsaved.add(key)


def forget_customer(store: Store, customer_id: str) -> None:
    erased = clean_id(customer_id)
    _forget(store, lambda entry: erased in _customers_in(entry))
    for key, entry in store.items(WAITING).items():
        if clean_id(msgspec.json.decode(entry, type=Waiting).change.fields.get("customer_id")) == erased:
            store.delete(WAITING, key)


def forget_old_orders(store: Store) -> None:
    oldest = _today() - KEPT_DAYS
    _forget(store, lambda entry: entry.seen_day < oldest)


def _forget(store: Store, unwanted: Callable[[_Entry | _Aftermath], bool]) -> None:
    for table in TABLES:
        for key, stored in store.items(table).items():
            if unwanted(_decode(key, stored)):
                store.delete(table, key)


def _customers_in(entry: _Entry | _Aftermath) -> list[str]:
    refunds = entry.refunds.values() if isinstance(entry, _Aftermath) else ()
    return [entry.customer_id, *(refund.customer_id for refund in refunds)]


def _check(changes: Sequence[OrderChange]) -> list[Version | str]:
    """Each change's version, or why the stream would reject it."""
    if not changes:
        return []
    decoded = ORDERS.decode(list(map(_as_message, changes)))
    versions = zip(decoded.events.updated.tolist(), decoded.events.time.tolist(), strict=True)
    found = dict(zip(decoded.positions.tolist(), versions, strict=True))
    return [found.get(position) or decoded.rejected[position] for position in range(len(changes))]


def _as_message(change: OrderChange) -> bytes:
    """With stand-ins for the fields that its order will supply."""
    fields = change.fields
    if change.kind == "cancellation":
        fields = fields | {"timestamp": fields.get("timestamp") or EARLIEST / SECOND, "amount": 0}
    elif change.kind == "refund":
        fields = fields | {"amount": first(fields.get("amount"), 0)}
    try:
        return _encode(fields)
    except RecursionError:
        return b"[]"  # rejected, as the fields would be


def _is_about(change: OrderChange, owner: str, scope: str | None) -> bool:
    """Whether a change is to this owner's order, and not to another customer's that has the same id."""
    if (customer := clean_id(change.fields.get("customer_id"))) == owner:
        return True
    if change.kind in ("purchase", "withdrawal"):
        return change.scope is not None and scope in (change.scope, None)
    return change.scope is not None or not customer


def _merge(known: _Entry | None, given: _Entry) -> tuple[_Entry, list[Fields]]:
    """The later of two versions, and the events that leave only its customer with the money."""
    if known is None:
        return given, [given.event()]
    later = given if given.version >= known.version else known
    if known.customer_id == given.customer_id:
        return later, [given.event()]
    if later is given:
        return given, [given.withdrawal(known.customer_id), given.event()]
    return known, [known.withdrawal(given.customer_id)]


def _name(change: OrderChange) -> str:
    return clean_id(change.fields.get("order_id") if change.alias is None else change.alias)


def _table(key: str) -> str:
    return TABLES[crc32(key.encode()) % PARTS]


def _decode(key: str, stored: bytes) -> _Entry | _Aftermath:
    return _decode_order(stored) if key.startswith("order:") else _decode_aftermath(stored)


def _today() -> int:
    return int(time.time()) // 86_400


_encode = msgspec.json.Encoder().encode
_decode_order = msgspec.json.Decoder(_Entry).decode
_decode_aftermath = msgspec.json.Decoder(_Aftermath).decode
