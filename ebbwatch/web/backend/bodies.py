"""Cutting a request's body into messages."""

import codecs
import io
from itertools import count, islice

import msgspec

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.stream import UNREADABLE
from ebbwatch.web.backend.errors import TooLargeError

MAX_EVENTS = 100_000

_decode_one = msgspec.json.Decoder(msgspec.Raw).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def split_body(body: bytes, is_lines: bool, most: int) -> list[bytes]:
    """The messages in one JSON value, an array or JSON Lines. `is_lines` is what the sender said it is."""
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    too_many = f"The request holds over {most:,} events. Send them in several requests."
    is_array = body.startswith(b"[")
    try:
        if is_array and body.count(b",") >= most:
            _check_length(body, most, TooLargeError(too_many))
        return list(map(bytes, _decode_array(body))) if is_array else [bytes(_decode_one(body))]
    except UNREADABLE as error:
        if not body or (is_array and not is_lines):
            fault = f"The array is not JSON: {error}." if body else "The body is empty."
            raise EbbwatchError(f"{fault} Send one JSON object, an array of them, or JSON Lines.") from None
    lines = list(islice(filter(None, map(bytes.strip, io.BytesIO(body))), most + 1))
    if len(lines) > most:
        raise TooLargeError(too_many)
    return lines


class _Item:
    """A type that msgspec does not know, so that it calls back for each one."""


def _check_length(array: bytes, most: int, too_large: TooLargeError) -> None:
    """Stops at the first item too many. Decoding them all to count them would take 25 times the body's size."""
    items, item = count(), _Item()

    def seen(_: type, __: object) -> _Item:
        if next(items) >= most:
            raise too_large
        return item

    msgspec.json.decode(array, type=list[_Item], dec_hook=seen)
