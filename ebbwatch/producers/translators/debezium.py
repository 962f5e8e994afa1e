"""Debezium's change events, in which a row of a table is an order, a reading or a record."""

import base64
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from ebbwatch.events.ids import clean_id
from ebbwatch.events.stream import UNREADABLE, Stream, explain
from ebbwatch.events.times import DAY, EPOCH
from ebbwatch.producers.translators.base import (
    Change,
    OrderChange,
    Translator,
    UntranslatableError,
    at,
    first,
    first_id,
    objects,
)
from ebbwatch.producers.translators.mapped import Mapped, is_refund
from ebbwatch.streams.orders.spec import ORDERS

# Times with no zone, by the last part of their type's name, and how many milliseconds their unit is.
_WALL_TIMES = {"Date": DAY, "Timestamp": 1, "MicroTimestamp": 1e-3, "NanoTimestamp": 1e-6}

_NoObject = list[Any] | str | float | bool | None


class _Position(TypedDict, total=False):
    ts_ms: Any


class _Envelope(TypedDict, total=False):
    """Only what is used, as most of a message is its source and its schema."""

    op: Any
    ts_ms: Any
    ddl: Any
    status: Any
    before: Any
    after: Any
    source: _Position | _NoObject
    schema: msgspec.Raw
    payload: Any


class Debezium(Translator):
    _decode = msgspec.json.Decoder(_Envelope | _NoObject).decode

    def __init__(self, paths: Mapping[str, str], stream: Stream[Any] | None) -> None:
        self._mapped = Mapped({field: path.removeprefix("after.") for field, path in paths.items()}, stream)

    def review(self, changes: Sequence[Change]) -> None:
        self._mapped.review(changes)

    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int) -> list[Change]:
        envelope = body["payload"] if "payload" in body and "op" not in body else body
        if not isinstance(envelope, dict) or (operation := envelope.get("op")) not in ("c", "u", "r", "d"):
            if envelope is None or (isinstance(envelope, dict) and {"op", "ts_ms", "ddl", "status"} & envelope.keys()):
                return []  # a heartbeat, a truncation or a change of schema
            raise UntranslatableError("The message is no Debezium envelope. For rows alone, use `bridge json`.")
        types = _column_types(bytes(body["schema"])) if "schema" in body else None
        changed_ms = source.get("ts_ms") if isinstance(source := envelope.get("source"), dict) else None
        if not isinstance(changed_ms := changed_ms or first(changed_ms, envelope.get("ts_ms"), arrived_ms), int):
            raise UntranslatableError("The envelope's ts_ms is not a number.")
        row = _plain_row(envelope.get("before" if operation == "d" else "after"), types)
        key = first_id(row.get("id"), row.get("ID"))  # it identifies whatever has no other id
        try:
            if operation == "d":
                changes = self._deletion(row, key, arrived_ms)
            else:
                changes = self._mapped.translate(row, origin, arrived_ms, key)
        except UntranslatableError as error:
            advice = " For a DECIMAL column, turn schemas on or set decimal.handling.mode=string."
            raise UntranslatableError(f"{error}{advice if 'not a number' in str(error) else ''}") from None
        latest, before = next(iter(changes), None), operation == "u" and envelope.get("before")
        if before and isinstance(latest, OrderChange) and latest.kind == "purchase":
            changes = [*self._former_owner(_plain_row(before, types), latest), *changes]
        for change in changes:
            if isinstance(change, OrderChange):
                change.fields["updated_at"], change.scope = changed_ms, f"row {clean_id(key)}"
            elif change.stream.is_timed_by_log:
                continue
            if isinstance(time := change.fields.get("timestamp"), int):
                change.fields["timestamp"] = _in_milliseconds(time)
        return changes

    def _deletion(self, row: dict[str, Any], key: Any, arrived_ms: int) -> list[Change]:
        """The row may hold nothing but its key."""
        stream, fields = self._mapped.fields(row)
        if stream is not ORDERS:
            return []
        order_id = first_id(fields.get("order_id"), key)
        if is_refund(fields):
            refund = {"order_id": order_id, "refund_id": first_id(fields.get("refund_id"), key), "amount": 0}
            return [OrderChange("refund", refund | {"timestamp": arrived_ms})]
        return [OrderChange("cancellation", {"order_id": order_id})]

    def _former_owner(self, before: dict[str, Any], purchase: OrderChange) -> list[OrderChange]:
        """The order book may never have seen the order, as when it was loaded from a file."""
        former = self._mapped.fields(before)[1]
        owner = clean_id(former.get("customer_id"))
        is_only_key = not owner and former.get("amount") is None  # so it does not say that the order was a guest's
        if is_only_key or owner == clean_id(purchase.fields.get("customer_id")):
            return []
        return [OrderChange("withdrawal", purchase.fields | {"customer_id": owner or None, "amount": 0})]


@lru_cache(maxsize=16)
def _column_types(written: bytes) -> dict[str, dict[str, Any]]:
    try:
        schema = msgspec.json.decode(written)
    except UNREADABLE as error:
        raise UntranslatableError(explain(error)) from None
    after = next((part for part in objects(at(schema, "fields")) if part.get("field") == "after"), None)
    return {str(column.get("field")): column for column in objects(at(after, "fields")) if "name" in column}


def _plain_row(row: Any, types: dict[str, dict[str, Any]] | None) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise UntranslatableError("The envelope holds no row as a JSON object.")
    if not types:
        return row
    try:
        return row | {name: _plain(row[name], column) for name, column in types.items() if row.get(name) is not None}
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise UntranslatableError(f"A column does not fit the message's schema: {error}.") from None


def _plain(value: Any, column: dict[str, Any]) -> Any:
    logical = str(column["name"]).rpartition(".")[2]
    if logical == "Decimal" and isinstance(value, str):
        return _decimal(value, int(column["parameters"]["scale"]))
    if logical == "VariableScaleDecimal":
        return _decimal(value["value"], int(value["scale"]))
    if logical in _WALL_TIMES and isinstance(value, int):
        return (EPOCH + timedelta(milliseconds=value * _WALL_TIMES[logical])).replace(tzinfo=None).isoformat()
    return value


def _decimal(packed: str, scale: int) -> float:
    unscaled = int.from_bytes(base64.b64decode(packed, validate=True), signed=True)
    return float(f"{unscaled}e{-scale}") if scale else unscaled


def _in_milliseconds(time: int) -> int:
    """With no schema, a time's size shows whether it counts days, microseconds or nanoseconds."""
    return time * DAY if time < 1e5 else time // 10**6 if time > 1e17 else time // 10**3 if time > 1e14 else time
