"""A message from someone else's topic, and what a translator makes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.ids import clean_id
from ebbwatch.events.stream import UNREADABLE, Stream, explain
from ebbwatch.streams.orders.spec import HISTORY, ORDERS

_FRAME_BYTES = {0: 5, 1: 17}  # Schema Registry puts a version byte, then a schema's number or GUID, before the body


class UntranslatableError(EbbwatchError):
    """The message is rejected, with this as its reason."""


class SourceMessage(msgspec.Struct, gc=False):
    origin: str  # its topic, partition and offset
    value: bytes
    arrived_ms: int = 0  # when it entered the topic


class OrderChange(msgspec.Struct, gc=False):
    """An order event's fields. A refund or a cancellation may name only its order, and is completed from that order.

    A withdrawal takes an order from a customer who no longer has it.
    """

    kind: Literal["purchase", "refund", "cancellation", "withdrawal"]
    fields: dict[str, Any]
    alias: Any = None  # the id by which refunds name the order, if that is not its order_id
    # Where the order's id is unique, so that the same id under another customer means that the order has moved.
    # With None, two customers may each have an order of that id, as in a file.
    scope: str | None = None


class Event(NamedTuple):
    """One that needs nothing from earlier messages."""

    stream: Stream[Any]
    fields: dict[str, Any]


Change = OrderChange | Event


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
    def translate(self, body: dict[str, Any], origin: str, arrived_ms: int) -> Sequence[Change]: ...

    def review(self, changes: Sequence[Change]) -> None:  # noqa: B027
        """Amend a batch's changes in place, for what no one message can tell."""


def field_names(stream: Stream[Any]) -> list[str]:
    """Those that a message may give. Only `customers load` marks an order as history."""
    names = [name for name in stream.schema.__struct_fields__ if name != HISTORY]
    return [*names, "status"] if stream is ORDERS else names


def check_paths(paths: Mapping[str, str], *streams: Stream[Any]) -> None:
    known = dict.fromkeys(name for stream in streams for name in field_names(stream))
    if unknown := [field for field in paths if field not in known]:
        raise EbbwatchError(f"--field {unknown[0]} names no field. The fields are {', '.join(known)}.")


class ShopTranslator(Translator):
    """For a platform whose messages are all about orders, and have a known shape."""

    def __init__(self, paths: Mapping[str, str], stream: Stream[Any] | None = None) -> None:
        if stream not in (None, ORDERS):
            raise EbbwatchError(f"A {type(self).__name__.lower()} topic holds orders. Leave out --stream.")
        check_paths(paths, ORDERS)
        self.paths = paths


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


def first_id(*values: Any) -> Any:
    return next((value for value in values if clean_id(value)), None)


def at_paths(body: dict[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    return {field: at(body, path) for field, path in paths.items()}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise UntranslatableError(f"The {name} is {str(value)[:60]!r}, which is not a number.") from None
