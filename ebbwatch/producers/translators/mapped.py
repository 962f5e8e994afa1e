"""Any JSON object, by a mapping from fields to paths. Usual names need none, as in a file."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.columns import Columns
from ebbwatch.events.files.names import UNITS, name_and_unit
from ebbwatch.events.ids import plain
from ebbwatch.models.traffic.reports import MEASURES
from ebbwatch.producers.translators.base import OrderChange, Translator, UntranslatableError, as_id, at, first, number
from ebbwatch.streams.orders.spec import CANCELLED, REFUNDS, UNPAID, WHOLE_REFUND
from ebbwatch.streams.orders.spec import COLUMN_NAMES as ORDER_NAMES
from ebbwatch.streams.traffic.spec import COLUMN_NAMES as READING_NAMES

log = logging.getLogger(__name__)

FIELDS = {
    "orders": (
        "timestamp",
        "customer_id",
        "amount",
        "order_id",
        "type",
        "refund_id",
        "currency",
        "updated_at",
        "status",
    ),
    "traffic": ("timestamp", "sensor_id", *MEASURES),
}

_CANCELLED, _UNPAID = frozenset(CANCELLED.split()), frozenset(UNPAID.split())
_keyword = lru_cache(maxsize=256)(plain)

# For objects with certain keys: their stream, each field's path, and the scale of those in other units.
_Plan = tuple[str, list[tuple[str, str]], list[tuple[str, float]]]


class Mapped(Translator):
    def __init__(self, paths: Mapping[str, str], stream: str | None) -> None:
        """With no stream, an object that names a sensor is a reading, and any other is an order."""
        self._paths, self._stream = paths, stream
        self._described: set[str] = set()
        self._plan = lru_cache(maxsize=256)(self._make_plan)
        self._last_keys: list[str] | None = None  # comparing with these is quicker than a look-up
        self._last_plan: _Plan

    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int, key: Any = None) -> list[OrderChange]:
        """`key` identifies an order or a refund that has no id of its own."""
        stream, fields = self.fields(body)
        if stream == "records":
            record = body | fields
            return [OrderChange("records", record | {"id": first(record.get("id"), origin)})]
        return [OrderChange("traffic", fields)] if stream == "traffic" else _order(fields, origin, arrived_ms, key)

    def fields(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """An object's stream, and the fields that it has."""
        if (keys := list(body)) != self._last_keys:
            self._last_plan, self._last_keys = self._plan(tuple(keys)), keys
        stream, paths, scales = self._last_plan
        fields = {}
        for field, path in paths:
            fields[field] = body[path] if path in body else at(body, path)
        for field, scale in scales:
            if fields[field] is not None:
                fields[field] = round(number(fields[field], field) * scale, 9)
        return stream, fields

    def _make_plan(self, keys: tuple[str, ...]) -> _Plan:
        free = [key for key in keys if key not in self._paths.values()]
        readings = Columns("the message", free, READING_NAMES, {})
        measured = any(field in self._paths or readings.candidates(field) for field in MEASURES)
        is_reading = "sensor_id" in self._paths or (measured and readings.candidates("sensor_id"))
        stream = self._stream or ("traffic" if is_reading else "orders")
        if stream == "records":
            return stream, list(self._paths.items()), []
        columns = readings if stream == "traffic" else Columns("the message", free, ORDER_NAMES, {})
        try:
            found = {
                field: self._paths[field] if field in self._paths else columns.find(field) for field in FIELDS[stream]
            }
        except EbbwatchError as error:
            raise UntranslatableError(str(error)) from None
        paths = {field: path for field, path in found.items() if path}
        taken = ", ".join(field if field == path else f"{field} from {path!r}" for field, path in paths.items())
        if taken and taken not in self._described:
            self._described.add(taken)
            log.info("Taking %s: %s.", stream, taken)
        units = {field: UNITS.get(field, {}).get(name_and_unit(path)[1], 1) for field, path in paths.items()}
        return stream, list(paths.items()), [(field, scale) for field, scale in units.items() if scale != 1]


def is_refund(fields: dict[str, Any]) -> bool:
    if "type" in fields and isinstance(fields["type"], str) and _keyword(fields["type"]) in REFUNDS:
        return True
    if "refund_id" in fields and as_id(fields["refund_id"]) not in (None, ""):
        return True
    return (amount := fields.get("amount")) is not None and number(amount, "amount") < 0


@lru_cache(maxsize=256)
def _status(text: str) -> str:
    return plain(text).removeprefix("wc")


def _order(fields: dict[str, Any], origin: str, arrived_ms: int, key: Any) -> list[OrderChange]:
    status, order_id, refund = fields.pop("status", None), as_id(fields.get("order_id")), is_refund(fields)
    status = _status(status) if isinstance(status, str) else None
    fields.pop("type", None)
    if status in _UNPAID or (status in _CANCELLED and (refund or first(order_id, key) is None)):
        return []
    if refund:
        content = origin if order_id is None else f"{fields.get('timestamp')}:{fields.get('amount')}"
        return [OrderChange("refund", fields | {"refund_id": first(as_id(fields.get("refund_id")), key, content)})]
    if order_id is None:
        fields["order_id"] = first(key, origin)
    if status in _CANCELLED:
        return [OrderChange("cancellation", fields | {"updated_at": first(fields.get("updated_at"), arrived_ms)})]
    if fields.get("amount") is None:
        raise UntranslatableError("The message has no amount. Give its path, as in --field amount=order.total.")
    if status == "refunded":
        return [OrderChange("purchase", fields), OrderChange("refund", fields | {"refund_id": WHOLE_REFUND})]
    return [OrderChange("purchase", fields)]
