"""Paging through a ranked view across partitions. A cursor is a place in the ranking, so new rows shift no page."""

import base64
import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import msgspec

from ebbwatch.errors import EbbwatchError
from ebbwatch.state.store import PartitionId, Store

Place = tuple[float, str]  # a rank and a key
TOP: Place = math.inf, ""
FIRST_READ, LARGEST_READ = 8, 2_000

Row = TypeVar("Row")


class Ranked(NamedTuple, Generic[Row]):
    place: Place
    row: Row
    partition_id: PartitionId


def descending(
    store: Store, partition_id: PartitionId, view: str, parse: Callable[[str], tuple[str, Row]], after: Place
) -> Iterator[Ranked[Row]]:
    """The rows below a place, read as they are needed. `parse` gives a row's key, and the row."""
    size = FIRST_READ
    while True:
        rows, before = store.top(partition_id, view, size, after[0]), after
        for rank, text in rows:
            key, row = parse(text)
            if (rank, key) < after:
                after = rank, key
                yield Ranked(after, row, partition_id)
        if len(rows) < size:
            return
        if size < LARGEST_READ or after[0] == before[0]:  # a read must outgrow a run of equal ranks
            size *= 2


def to_cursor(place: Place) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode().rstrip("=")


def from_cursor(cursor: str | None) -> Place:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=Place) if cursor else TOP
    except (ValueError, msgspec.DecodeError):
        raise EbbwatchError("That is not a cursor. Give the `next` of the page before.") from None
