"""Where rejected events are kept: a compacted topic, or a table when embedded.

One that is replayed, discarded or erased leaves a tombstone, because a worker may file it again: after a crash, or when
it rebuilds a lost Redis. A tombstone lasts as long as that can happen.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from zlib import crc32

import msgspec

from ebbwatch.events.alerts import Reject
from ebbwatch.events.ids import clean_id
from ebbwatch.events.stream import STREAMS

# A tombstone has a reject's form, so that no reader of the topic trips on it. This stands in place of its stream.
TOMBSTONE = "receipt"

_decode = msgspec.json.Decoder(Reject).decode
_ORIGIN = re.compile(r"(.+)\[(\d+)\]@(\d+)")
# A payload that could not be decoded, or that the bridge refused, may still name its customer.
_FIELD = r'"(?:customer_?id|user_?id|customer"\s*:\s*\{[^{}]*?"id)"\s*:\s*'
_CUSTOMER = re.compile(_FIELD + r'("(?:[^"\\]|\\.)*"|[-+.\deE]+)', re.IGNORECASE)


def place_of(origin: str) -> tuple[str, int, int] | None:
    """Topic, partition and offset."""
    return (found[1], int(found[2]), int(found[3])) if (found := _ORIGIN.fullmatch(origin)) else None


def checksum(payload: bytes) -> str:
    """It tells a message from another at the same offset of a recreated topic."""
    return f"{crc32(payload):08x}"


def checksum_of(reject: Reject) -> str:
    """A bridge that reads its topic again with other options may find another fault, which is news."""
    if reject.stream == TOMBSTONE:
        return reject.payload
    return checksum((reject.payload + (reject.reason if reject.stream == "bridge" else "")).encode())


def decoded(bodies: Mapping[str, bytes]) -> dict[str, Reject]:
    found = {}
    for key, body in bodies.items():
        with suppress(msgspec.DecodeError):  # something else wrote it
            found[key] = _decode(body)
    return found


class DeadLetters(ABC):
    """Keyed by origin, so one that is delivered twice is kept once."""

    def __init__(self) -> None:
        self._tombstones: dict[str, Reject] = {}  # as of the last `read`
        self._filed_again: list[str] = []

    @abstractmethod
    def add(self, rejects: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def encoded(self, latest: int | None = None) -> dict[str, bytes]:
        """All, or only those among the `latest` entries that were written."""

    @abstractmethod
    def _delete(self, keys: Collection[str]) -> None: ...

    @abstractmethod
    def _expired(self, tombstones: Mapping[str, Reject]) -> list[str]:
        """The keys of those whose rejects no worker can file again."""

    def close(self) -> None:  # noqa: B027
        pass

    def read(self, stream: str | None = None, reason: str = "", latest: int | None = None) -> dict[str, Reject]:
        """In order of origin. `reason` is a part of the reason, in any case."""
        kept = decoded(self.encoded(latest))
        self._tombstones = {key: kept.pop(key) for key, each in list(kept.items()) if each.stream == TOMBSTONE}
        settled = {each.origin: each.payload for each in self._tombstones.values()}
        self._filed_again = [key for key in kept.keys() & settled.keys() if settled[key] == checksum_of(kept[key])]
        return {
            key: kept[key]
            for key in sorted(kept.keys() - self._filed_again, key=_in_natural_order)
            if stream in (None, kept[key].stream) and reason.casefold() in kept[key].reason.casefold()
        }

    def remove(self, rejects: Mapping[str, Reject]) -> None:
        """Remove some that `read` gave, for good."""
        tombstones = {
            f"{TOMBSTONE} {key}": msgspec.json.encode(Reject(TOMBSTONE, "It was dealt with.", key, checksum_of(reject)))
            for key, reject in rejects.items()
        }
        self.add(tombstones)
        self._delete([*rejects, *self._filed_again])
        if self._tombstones:  # last, so that nothing that one hides outlasts it
            self._delete([key for key in self._expired(self._tombstones) if key not in tombstones])

    def erase(self, customers: set[str]) -> None:
        kept = self.read().items()
        self.remove({key: each for key, each in kept if customers_in(each) & customers})


def customers_in(reject: Reject) -> set[str]:
    if reject.stream in STREAMS and not STREAMS[reject.stream].names_people:
        return set()
    customers = {reject.entity}
    for value in _CUSTOMER.findall(reject.payload):
        with suppress(msgspec.DecodeError):
            customers.add(clean_id(msgspec.json.decode(value)))
    return customers


def _in_natural_order(origin: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,18})", origin))]
