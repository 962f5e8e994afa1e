"""Where rejected events are kept: a compacted topic, or a table when embedded.

One that is replayed, discarded or erased leaves a receipt, because a worker may file it again: after a crash, or when
it rebuilds a lost Redis. A receipt lasts as long as that can happen.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import repeat
from zlib import crc32

import msgspec

from ebbwatch.events.alerts import Reject
from ebbwatch.events.decoding import STREAMS
from ebbwatch.events.ids import clean_id
from ebbwatch.log.cluster import Cluster, scan_topic
from ebbwatch.log.local import embedded
from ebbwatch.producers.publisher import BY_KEY, KafkaPublisher
from ebbwatch.settings import Settings
from ebbwatch.state.metadata import ARCHIVE_QUEUE
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store

TOMBSTONE = (
    "receipt"  # in place of a stream. A receipt has a reject's form, so that no reader of the topic trips on it.
)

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
        self.remove({key: each for key, each in kept if each.stream != "traffic" and customers_in(each) & customers})


class DeadLetterTable(DeadLetters):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = embedded(store)

    def add(self, rejects: Mapping[str, bytes]) -> None:
        self._store.put_many("rejects", dict(rejects))

    def encoded(self, latest: int | None = None) -> dict[str, bytes]:
        return self._store.latest_items("rejects", latest) if latest else self._store.items("rejects")

    def _delete(self, keys: Collection[str]) -> None:
        with self._store.transaction():
            for key in keys:
                self._store.delete("rejects", key)

    def _expired(self, tombstones: Mapping[str, Reject]) -> list[str]:
        partition_ids = [
            partition_id for stream in STREAMS for partition_id in Registry(self._store).partition_ids(stream)
        ]
        return [] if any(self._store.outbox_depths(ARCHIVE_QUEUE, partition_ids)) else list(tombstones)


class DeadLetterTopic(DeadLetters):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._publisher = KafkaPublisher(settings, "rejects")

    def add(self, rejects: Mapping[str, bytes]) -> None:
        self._write(rejects, list(rejects.values()))

    def encoded(self, latest: int | None = None) -> dict[str, bytes]:
        starts = [0] * self._publisher.partitions
        if latest:
            ends = Cluster(self._settings).offsets(self._settings.topic("rejects"), len(starts), at_end=True)
            starts = [max(ends[number] - latest, 0) for number in range(len(starts))]
        return read_topic(self._settings, starts)

    def close(self) -> None:
        self._publisher.close()

    def _delete(self, keys: Collection[str]) -> None:
        self._write(keys, [None] * len(keys))

    def _expired(self, tombstones: Mapping[str, Reject]) -> list[str]:
        cluster = Cluster(self._settings)
        counts = cluster.partition_counts()
        starts = cache(lambda topic: cluster.offsets(topic, counts[topic], at_end=False))

        def is_readable(topic: str, partition: int, offset: int) -> bool:
            return partition < counts.get(topic, 0) and offset >= starts(topic)[partition]

        return [key for key, each in tombstones.items() if (place := place_of(each.origin)) and not is_readable(*place)]

    def _write(self, keys: Iterable[str], bodies: list[bytes | None]) -> None:
        self._publisher.send(repeat(BY_KEY), keys, bodies)
        self._publisher.flush()


def read_topic(settings: Settings, offsets: Sequence[int]) -> dict[str, bytes]:
    """The latest value of each key of the rejects topic, from an offset in each partition."""
    kept: dict[str, bytes] = {}
    for message in scan_topic(settings, "rejects", dict(enumerate(offsets))):
        key = (message.key() or b"").decode(errors="replace")
        if (body := message.value()) is None:
            kept.pop(key, None)
        else:
            kept[key] = body
    return kept


def customers_in(reject: Reject) -> set[str]:
    customers = {reject.entity}
    for value in _CUSTOMER.findall(reject.payload):
        with suppress(msgspec.DecodeError):
            customers.add(clean_id(msgspec.json.decode(value)))
    return customers


def _in_natural_order(origin: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,18})", origin))]
