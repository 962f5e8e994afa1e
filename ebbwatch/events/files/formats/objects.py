"""JSON Lines, or one JSON array of objects."""

import re
from itertools import chain
from typing import Any

import msgspec
import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.formats.sheet import Sheet, count_from, mark_in_text
from ebbwatch.events.files.loaded import rejected_row
from ebbwatch.events.stream import UNREADABLE, explain

MAX_CELLS_PER_BYTE = 20  # objects that share no keys would make a table of almost nothing but gaps

_ARRAY = re.compile(rb"\s*\[\s*(\{|\]\s*$)")
_LINES = re.compile(rb'\s*+([^\n]*+\s*+){0,3}?\{\s*+"[^"]*+"\s*+:')  # the first lines may be bad ones

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def is_json(text: bytes) -> bool:
    return bool(_ARRAY.match(text) or _LINES.match(text, 0, 4096))


def read_objects(name: str, text: bytes) -> Sheet:
    if _ARRAY.match(text):
        try:
            rows = msgspec.json.decode(text, type=list[dict[str, Any]])
        except UNREADABLE as error:
            raise EbbwatchError(f"{name} is not a whole JSON array of objects ({error}), so export it again.") from None
        return Sheet(name, _frame(name, rows, len(text)), count_from(1, len(rows)), "item")

    rows, numbers, rejects = [], [], []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            rows.append(_decode_object(line))
            numbers.append(number)
        except UNREADABLE as error:
            if line.strip():
                rejects.append(rejected_row(f"{name}, line {number}", explain(error), line.decode()))
    frame = _frame(name, rows, len(text))
    return Sheet(name, frame, pl.Series(numbers, dtype=pl.UInt32), rejects=rejects, mark=mark_in_text(frame) or "point")


def _frame(name: str, rows: list[dict[str, Any]], size: int) -> pl.DataFrame:
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    if len(keys) * len(rows) > MAX_CELLS_PER_BYTE * size:
        raise EbbwatchError(f"{name} has {len(keys):,} different keys, so give its objects the same ones.")
    return Sheet.named([_column([row.get(key) for row in rows]) for key in keys], keys)


def _column(values: list[Any]) -> pl.Series:
    """Typed where every value has one type. Otherwise text, which keeps every digit of a long id."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {float}, {bool}):
        return pl.Series(values)
    encode = msgspec.json.encode
    texts = [value if value is None or isinstance(value, str) else encode(value).decode() for value in values]
    return pl.Series(texts, dtype=pl.String)
