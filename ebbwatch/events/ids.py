"""Ids are text, whatever type a spreadsheet or a JSON encoder gave them."""

import re

import numpy as np

from ebbwatch.compiled import Bools, Bytes, Ints, kernel
from ebbwatch.events.texts import Texts

MAX_ID_BYTES = 256
NO_ID = ("None", "null", "NULL", "NaN", "nan", "undefined")  # what programs print for a missing value
WHOLE_NUMBER = r"^(-?\d+)\.0+$"

_WHOLE_NUMBER = re.compile(WHOLE_NUMBER)
_NO_ID_TAILS = np.array([int.from_bytes(word.encode()[-8:]) for word in NO_ID])
_POINT_ZERO, _SPACE = int.from_bytes(b".0"), ord(" ")


def clean_id(value: str | int | float | None) -> str:
    """17850, 17850.0 and " 17850.0" are all "17850". Leading zeros stay. A missing id is empty."""
    text = str(value).strip(" \t\r\n")
    return "" if text in NO_ID else _WHOLE_NUMBER.sub(r"\1", text) if ".0" in text else text


def may_need_cleaning(ids: Texts) -> Bools:
    """False only where `clean_id` would change nothing, which spares nearly all ids the trip through Python."""
    return _look_unclean(ids.data, ids.starts, ids.ends, _NO_ID_TAILS, np.empty(len(ids), np.bool_))


@kernel
def _look_unclean(data: Bytes, starts: Ints, ends: Ints, no_id_tails: Ints, out: Bools) -> Bools:
    for row in range(len(starts)):
        tail, unclean = np.int64(0), False  # the last eight bytes so far
        for at in range(starts[row], ends[row]):
            tail = tail << 8 | np.int64(data[np.uint64(at)])
            unclean |= tail & 0xFFFF == _POINT_ZERO
        for word in range(len(no_id_tails)):
            unclean |= tail == no_id_tails[word]
        out[row] = ends[row] > starts[row] and (unclean or min(data[starts[row]], data[ends[row] - 1]) <= _SPACE)
    return out
