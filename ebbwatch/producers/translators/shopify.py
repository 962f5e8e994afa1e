"""The bodies of Shopify's orders/* and refunds/create webhooks."""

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

_NEVER_PAID = ("voided", "expired")
_PAID_OUT = ("success", "pending", None)  # no webhook follows when a pending refund succeeds


class Shopify(ShopTranslator):
    """Its paths lead from an order."""

    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]:
        changes = self._changes(body, origin, arrived_ms)
        if self.paths.get("order_id") == "name" and changes and changes[-1].kind != "purchase":
            changes.append(_in_place_of_export(changes[-1]))
        for change in changes:
            change.scope = "shopify"
        return changes

    def _changes(self, body: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]:
        if len(body) == 1 and isinstance(wrapped := body.get("order", body.get("refund")), dict):
            body = wrapped  # as the REST API returns it
        if body.get("test") is True:
            return []
        if "order_id" in body and ("transactions" in body or "refund_line_items" in body):
            return _refund(body, body["order_id"], origin, arrived_ms)
        if "total_price" not in body:
            raise UntranslatableError("The message is neither a Shopify order with a total_price nor a refund.")
        if "abandoned_checkout_url" in body:
            return []
        return self._order(body, origin, arrived_ms)

    def _order(self, order: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]:
        get = order.get
        order_id, customer = first_id(get("id"), origin), get("customer")
        fields = {
            "timestamp": get("processed_at") or get("created_at"),
            "customer_id": customer.get("id") if isinstance(customer, dict) else None,
            "order_id": order_id,
            "amount": order["total_price"],  # current_total_price has refunds taken off already
            "currency": get("currency"),
            "updated_at": get("updated_at") or first(get("cancelled_at")),
        }
        if self.paths:
            fields |= at_paths(order, self.paths)
            if "email" in self.paths.get("customer_id", "") and isinstance(fields["customer_id"], str):
                fields["customer_id"] = fields["customer_id"].lower()  # as in an export
        if get("cancelled_at") or get("financial_status") in _NEVER_PAID:
            return [
                OrderChange("cancellation", fields | {"updated_at": first(fields["updated_at"], arrived_ms)}, order_id)
            ]
        changes = [OrderChange("purchase", fields, order_id)]
        if refunds := get("refunds"):
            for place, refund in enumerate(objects(refunds)):
                changes += _refund(refund, order_id, f"{origin}.{place}", arrived_ms)
        return changes


def _in_place_of_export(change: OrderChange) -> OrderChange:
    """Sets an export's one total of an order's refunds to zero, whichever of the two arrives first.

    Nothing is lost: a refund is sent only once its order has been seen, and an order lists all its refunds so far.
    """
    when = first(change.fields.get("updated_at"), change.fields["timestamp"])
    order_id = first(change.alias, change.fields["order_id"])
    fields = {"timestamp": when, "updated_at": when, "order_id": order_id, "refund_id": WHOLE_REFUND, "amount": 0}
    return OrderChange("refund", fields)


def _refund(refund: dict[str, Any], order_id: Any, origin: str, arrived_ms: int) -> list[OrderChange]:
    """Nothing for one that only restocks."""
    payments = [
        payment
        for payment in objects(refund.get("transactions"))
        if payment.get("kind", "refund") == "refund" and payment.get("status") in _PAID_OUT
    ]
    if not (amount := sum(number(payment.get("amount"), "refund's amount") for payment in payments)):
        return []
    fields = {
        "timestamp": first(refund.get("processed_at"), refund.get("created_at"), arrived_ms),
        "order_id": order_id,
        "refund_id": first_id(refund.get("id"), origin),
        "amount": amount,
        "currency": payments[0].get("currency"),
    }
    return [OrderChange("refund", fields)]
