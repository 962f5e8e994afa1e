"""Cutting a request's body into messages."""

import codecs
import io
from itertools import islice

import msgspec
import numpy as np

from ebbwatch.compiled import Bytes, kernel
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.decoding import UNREADABLE
from ebbwatch.web.backend.errors import TooLargeError

MAX_EVENTS = 100_000

_QUOTE, _BACKSLASH, _COMMA, _OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,[]{}'

_decode_one = msgspec.json.Decoder(msgspec.Raw).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def split_body(body: bytes, is_lines: bool, most: int) -> list[bytes]:
    """The messages in one JSON value, an array or JSON Lines. `is_lines` is what the sender said it is."""
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    too_many = f"The request holds over {most:,} events. Send them in several requests."
    is_array = body.startswith(b"[")
    if is_array and len(body) > 2 * most and _is_longer(np.frombuffer(body, np.uint8), most):
        raise TooLargeError(too_many)
    try:
        return list(map(bytes, _decode_array(body))) if is_array else [bytes(_decode_one(body))]
    except UNREADABLE as error:
        if not body or (is_array and not is_lines):
            fault = f"The array is not JSON: {error}." if body else "The body is empty."
            raise EbbwatchError(f"{fault} Send one JSON object, an array of them, or JSON Lines.") from None
    lines = list(islice(filter(None, map(bytes.strip, io.BytesIO(body))), most + 1))
    if len(lines) > most:
        raise TooLargeError(too_many)
    return lines


@kernel
def _is_longer(array: Bytes, most: int) -> bool:
    """Whether a JSON array has over `most` items. Decoding it to see would take 25 times its size."""
    commas, depth, in_text, escaped = 0, 0, False, False
    for byte in array:
        if in_text:
            in_text, escaped = escaped or byte != _QUOTE, not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_text = True
        elif byte == _OPEN_ARRAY or byte == _OPEN_OBJECT:  # noqa: SIM109
            depth += 1
        elif byte == _CLOSE_ARRAY or byte == _CLOSE_OBJECT:  # noqa: SIM109
            depth -= 1
        elif byte == _COMMA and depth == 1:
            commas += 1
        if commas >= most or depth == 0:
            break
    return commas >= most
