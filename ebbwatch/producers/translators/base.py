"""A message from someone else's topic, and what a translator makes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.ids import NO_ID
from ebbwatch.events.stream import UNREADABLE, explain

_FRAME_BYTES = {0: 5, 1: 17}  # Schema Registry puts a version byte, then a schema's number or GUID, before the body
_NO_IDS = frozenset(["", *NO_ID])


class UntranslatableError(EbbwatchError):
    """The message is set aside, with this as its reason."""


class SourceMessage(msgspec.Struct, gc=False):
    origin: str  # its topic, partition and offset
    value: bytes
    arrived_ms: int = 0  # when it entered the topic


class OrderChange(msgspec.Struct, gc=False):
    """An event's fields. A refund or a cancellation may name only its order, and is completed from that order.

    A withdrawal takes an order from a customer who no longer has it.
    """

    kind: Literal["purchase", "refund", "cancellation", "withdrawal", "traffic", "records"]
    fields: dict[str, Any]
    alias: Any = None  # the id by which refunds name the order, if that is not its order_id


class Translator(ABC):
    _decode: Callable[[bytes], Any] = msgspec.json.Decoder().decode

    def parse(self, value: bytes) -> dict[str, Any]:
        framing = _FRAME_BYTES.get(value[0])
        try:
            body = self._decode(value[framing:] if framing else value)
        except UNREADABLE as error:
            avro = "The message is Avro or Protobuf. Give the bridge a topic of JSON."
            raise UntranslatableError(avro if framing else explain(error)) from None
        if not isinstance(body, dict):
            raise UntranslatableError("The message is not a JSON object.")
        return body

    @abstractmethod
    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int) -> list[OrderChange]: ...


def at(body: Any, path: str) -> Any:
    """The value at a dotted path such as customer.id or items.0.price; None if there is none."""
    if isinstance(body, dict) and path in body:
        return body[path]
    for step in path.split("."):
        if isinstance(body, dict):
            body = body.get(step)
        else:
            body = body[int(step)] if isinstance(body, list) and step.isdecimal() and int(step) < len(body) else None
    return body


def first(*values: Any) -> Any:
    for value in values:
        if value is not None and value != "":
            return value
    return None


def as_id(value: Any) -> Any:
    """None for what `clean_id` would leave nothing of, such as "null", so that the event is given an id."""
    return None if isinstance(value, str) and value.strip() in _NO_IDS else value


def at_paths(body: dict[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    return {field: at(body, path) for field, path in paths.items()}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise UntranslatableError(f"The {name} is {str(value)[:60]!r}, which is not a number.") from None
