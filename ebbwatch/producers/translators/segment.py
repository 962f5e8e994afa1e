"""Segment's e-commerce events."""

from functools import lru_cache
from typing import Any

from ebbwatch.producers.translators.base import (
    OrderChange,
    ShopTranslator,
    UntranslatableError,
    at_paths,
    first,
    first_id,
    number,
    objects,
)
from ebbwatch.streams.orders.spec import WHOLE_REFUND

_KINDS: dict[str, Any] = {
    "order completed": "purchase",
    "completed order": "purchase",
    "order refunded": "refund",
    "refunded order": "refund",
    "order cancelled": "cancellation",
    "order canceled": "cancellation",
}


@lru_cache(maxsize=1024)
def _kind(event: str) -> Any:
    return _KINDS.get(event.lower().replace("_", " ").strip())


class Segment(ShopTranslator):
    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]:
        if "batch" in body:
            calls = enumerate(objects(body["batch"]))
            return [change for at, call in calls for change in self._call(call, f"{origin}.{at}", arrived_ms)]
        if "type" not in body and "event" not in body:
            raise UntranslatableError("The message has no type or event, so it is not from Segment.")
        return self._call(body, origin, arrived_ms)

    def _call(self, call: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]:
        get, event = call.get, call.get("event")
        if not isinstance(event, str) or not (kind := _kind(event)):
            return []
        given = properties if isinstance(properties := get("properties"), dict) else {}
        delivery = first_id(get("messageId"), origin)
        fields = {
            "timestamp": get("timestamp") or get("originalTimestamp") or get("receivedAt") or arrived_ms,
            "customer_id": first_id(get("userId"), get("anonymousId")),
            "order_id": first_id(given.get("order_id"), given.get("orderId")),
            "amount": first(given.get("total"), given.get("revenue"), given.get("value")),
            "currency": given.get("currency"),
        }
        if self.paths:
            fields |= at_paths(call, self.paths)
        if fields["amount"] is None and kind != "cancellation" and (products := objects(given.get("products"))):
            fields["amount"] = sum(
                number(product.get("price"), "price of a product") * number(product.get("quantity", 1), "quantity")
                for product in products
            )
        if kind == "purchase":
            fields["order_id"] = first_id(fields["order_id"], delivery)
        elif kind == "refund":
            whole = WHOLE_REFUND if fields["amount"] is None else None  # an order is refunded in full only once
            fields["refund_id"] = first_id(fields.get("refund_id"), given.get("refund_id"), whole, delivery)
        else:
            fields["updated_at"] = fields["timestamp"]
        return [OrderChange(kind, fields, scope="segment")]
