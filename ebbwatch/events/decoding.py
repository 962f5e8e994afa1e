"""Messages to columns. Each message is decoded alone, so a bad one costs the others nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from operator import length_hint
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np

from ebbwatch.compiled import Bools, Ints
from ebbwatch.events.columns import MAX_AMOUNT, MEASURES, Events, Orders, Readings, Records, to_micros
from ebbwatch.events.fields import Fields, Packed
from ebbwatch.events.ids import MAX_ID_BYTES
from ebbwatch.events.schemas import Control, Order, Reading, RecordHeader
from ebbwatch.events.times import EARLIEST, LATEST, NO_TIME
from ebbwatch.events.timing import ARRIVAL_TIMING, ORDER_TIMING, READING_TIMING, Timing

MAX_EVENT_BYTES = 64 * 1024
CHUNK_MESSAGES = 500  # are parsed and packed together, so that their objects live and die in the cache

E = TypeVar("E", bound=Events)
Faults = dict[str, Bools]  # a reason, and the events that it applies to


@dataclass(frozen=True)
class Decoded(Generic[E]):
    """Positions count the messages that were given."""

    events: E
    positions: Ints
    controls: dict[int, Control]
    rejected: dict[int, str]

    def split(self, sizes: list[int]) -> Iterator[Self]:
        """As if each run of so many messages had been decoded alone."""
        bounds = [0, *accumulate(sizes)]
        rows = self.positions.searchsorted(bounds).tolist()
        for (start, stop), (first, last) in zip(pairwise(bounds), pairwise(rows), strict=True):
            controls = {at - start: control for at, control in self.controls.items() if start <= at < stop}
            rejected = {at - start: reason for at, reason in self.rejected.items() if start <= at < stop}
            yield type(self)(self.events[first:last], self.positions[first:last] - start, controls, rejected)


@dataclass(frozen=True)
class Stream(Generic[E]):
    """One kind of input: its name, and how its messages become columns."""

    name: str
    parse: Callable[[Any], Any]
    to_chunk: Callable[[list[Any]], Any]
    to_columns: Callable[[list[Any], str], tuple[E, Faults]]  # from chunks and a time zone
    timing: Timing
    is_timed_by_log: bool = False  # its events have no time of their own, and take the one at which they arrived

    def decode(self, messages: Sequence[bytes | None], timezone: str = "UTC") -> Decoded[E]:
        chunks: list[Any] = []
        others: dict[int, Control | str] = {}
        for start in range(0, len(messages), CHUNK_MESSAGES):
            parsed, unparsed = self._parse_each(messages[start : start + CHUNK_MESSAGES])
            chunks.append(self.to_chunk(parsed))
            others |= {start + position: other for position, other in unparsed.items()}
        controls = {position: other for position, other in others.items() if isinstance(other, Control)}
        rejected = {position: other for position, other in others.items() if isinstance(other, str)}
        positions = np.delete(np.arange(len(messages)), list(others)) if others else np.arange(len(messages))

        events, faults = self.to_columns(chunks, timezone)
        faults[f"An id is over {MAX_ID_BYTES} bytes."] = events.entity.sizes > MAX_ID_BYTES
        faulty = np.logical_or.reduce(list(faults.values()))
        if faulty.any():
            for reason, applies in faults.items():
                rejected.update(dict.fromkeys(positions[applies].tolist(), reason))
            events, positions = events[~faulty], positions[~faulty]
        return Decoded(events, positions, controls, rejected)

    def _parse_each(self, messages: Sequence[bytes | None]) -> tuple[list[Any], dict[int, Control | str]]:
        """The events, and by position each other message's control or the reason why it is rejected."""
        parsed: list[Any] = []
        others: dict[int, Control | str] = {}
        unread = iter(messages)
        if max(map(length_hint, messages)) > MAX_EVENT_BYTES:
            unread = (None if length_hint(message) > MAX_EVENT_BYTES else message for message in messages)
        while True:
            try:
                parsed.extend(map(self.parse, unread))  # keeps what came before a failure
                return parsed, others
            except (*UNREADABLE, TypeError) as error:
                position = len(parsed) + len(others)
                if not (message := messages[position]):
                    others[position] = "The message is empty. Send one JSON object."
                elif len(message) > MAX_EVENT_BYTES:
                    others[position] = f"The message is over {MAX_EVENT_BYTES:,} bytes. Leave out unused fields."
                else:
                    others[position] = _as_control(message) or explain(error)


UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
NO_MEASURE = "The reading has no flow, speed, occupancy, density or travel_time."
BAD_AMOUNT = f"The amount is not a number within {MAX_AMOUNT:,.0f} of zero."
_BAD_TIME = "A time is not between 1971 and 2199. Send RFC 3339, or seconds or milliseconds since 1970."


def _as_control(message: bytes) -> Control | None:
    try:
        return msgspec.json.decode(message, type=Control)
    except UNREADABLE:
        return None


def explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "The JSON is nested too deeply. Send a flat object."
    if isinstance(error, msgspec.ValidationError):
        return f"The event does not fit the format: {error}."
    return f"The message is not UTF-8 JSON: {error}."


def _implausible(times: Ints) -> Bools:
    return (times > NO_TIME) & ((times < EARLIEST) | (times >= LATEST))


def _packed(parsed: list[msgspec.Struct]) -> Packed:
    return Packed.of(list(map(msgspec.structs.astuple, parsed)))


def _readings(chunks: list[Packed], timezone: str) -> tuple[Readings, Faults]:
    fields = Fields(Reading.__struct_fields__, chunks)
    measures = np.array([fields.numbers(measure) for measure in MEASURES])
    readings = Readings(fields.times("timestamp", timezone), fields.ids("sensor_id"), measures.T.copy())
    return readings, {
        NO_MEASURE: np.isnan(measures).all(axis=0),
        "A measure is infinite. Send a number, or leave it out.": np.isinf(measures).any(axis=0),
        "The reading has no sensor_id.": readings.entity.sizes == 0,
        _BAD_TIME: _implausible(readings.time),
    }


def _orders(chunks: list[Packed], timezone: str) -> tuple[Orders, Faults]:
    fields = Fields(Order.__struct_fields__, chunks)
    amount = fields.numbers("amount")
    out_of_range = ~(np.abs(amount) <= MAX_AMOUNT)
    amount[out_of_range] = 0
    is_refund = fields.texts("type").sizes == len("refund")  # the schema allows no other type of that length
    orders = Orders(
        fields.times("timestamp", timezone),
        fields.ids("customer_id"),
        to_micros(np.where(is_refund, -np.abs(amount), amount)),
        fields.ids("order_id"),
        fields.ids("refund_id"),
        fields.ids("currency"),
        fields.times("updated_at", timezone),
        fields.flags("history"),
    )
    return orders, {
        BAD_AMOUNT: out_of_range,
        _BAD_TIME: _implausible(orders.time) | _implausible(orders.updated),
    }


_decode_header = msgspec.json.Decoder(RecordHeader).decode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def _parse_record(message: bytes) -> dict[str, Any]:
    _decode_header(message)
    return _decode_object(message)


def _records(chunks: list[list[dict[str, Any]]], timezone: str) -> tuple[Records, Faults]:
    parsed = list(chain.from_iterable(chunks))
    ids = Fields(["id"], [Packed.of([(record["id"],) for record in parsed])]).ids("id")
    records = Records(np.full(len(parsed), NO_TIME), ids, np.fromiter(parsed, object, len(parsed)))
    return records, {"The record has no id.": records.entity.sizes == 0}


# Not strict, so that a number in quotes, as shop platforms send money, is a number.
TRAFFIC = Stream("traffic", msgspec.json.Decoder(Reading, strict=False).decode, _packed, _readings, READING_TIMING)
ORDERS = Stream("orders", msgspec.json.Decoder(Order, strict=False).decode, _packed, _orders, ORDER_TIMING)
RECORDS = Stream("records", _parse_record, list, _records, ARRIVAL_TIMING, is_timed_by_log=True)
STREAMS: dict[str, Stream[Any]] = {stream.name: stream for stream in (TRAFFIC, ORDERS, RECORDS)}
