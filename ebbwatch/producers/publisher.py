"""Appending encoded messages to a stream's partitions: on Kafka, or in the inbox when embedded."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, Self

import msgspec

from ebbwatch.events.schemas import Control
from ebbwatch.log.cluster import confluent_config, ensure_topic, unreachable
from ebbwatch.log.local import LocalLog
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.registry import Registry

DELIVERY_SECONDS = 60
BY_KEY = -1  # in place of a partition, on Kafka


class Publisher(ABC):
    partitions: int

    @abstractmethod
    def send(self, partitions: Iterable[int], keys: Iterable[str | None], values: Sequence[bytes]) -> None:
        """Queue messages. Their order holds within a partition."""

    @abstractmethod
    def flush(self) -> dict[int, int]:
        """Wait until all that was queued is durable, or raise. Returns the offset after each partition's last."""

    @abstractmethod
    def close(self) -> None: ...

    def send_control(self, control: Control, partitions: Sequence[int] | None = None) -> None:
        """Queue a control record for some partitions, or for all."""
        targets = range(self.partitions) if partitions is None else partitions
        self.send(targets, repeat(None), [msgspec.json.encode(control)] * len(targets))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self.flush()
        finally:
            self.close()


def open_publisher(settings: Settings, stream: str) -> Publisher:
    return KafkaPublisher(settings, stream) if settings.kafka else LocalPublisher(settings, stream)


class KafkaPublisher(Publisher):
    def __init__(self, settings: Settings, stream: str, offsets_wanted: bool = True) -> None:
        """Unless `offsets_wanted`, `flush` returns none, which saves a call into Python for each message."""
        from confluent_kafka import Producer

        self._settings, self._topic = settings, settings.topic(stream)
        self.partitions = ensure_topic(settings, stream)
        self._ends: dict[int, int] = {}
        self._failure: str | None = None
        self._producer = Producer(
            confluent_config(settings)
            | {
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "compression.type": "lz4",
                "message.timeout.ms": DELIVERY_SECONDS * 1000,
                "on_delivery": self._delivered,
                "delivery.report.only.error": not offsets_wanted,
            }
        )

    def send(self, partitions: Iterable[int], keys: Iterable[str | None], values: Sequence[bytes | None]) -> None:
        produce, topic = self._producer.produce, self._topic
        for value, key, partition in zip(values, keys, partitions, strict=False):
            while True:
                try:
                    produce(topic, value, key, partition)
                    break
                except BufferError:
                    self._producer.poll(0.05)
                    self._raise_failure()
        self._producer.poll(0)

    def flush(self) -> dict[int, int]:
        while self._producer.flush(0.5):  # in steps, so that Ctrl-C is heard
            pass
        self._raise_failure()
        ends, self._ends = self._ends, {}
        return ends

    def close(self) -> None:
        self._producer.purge()
        self._producer.poll(0)

    def _delivered(self, error: Any, message: Any) -> None:
        if error:
            self._failure = error.str()
        else:
            self._ends[message.partition()] = (message.offset() or 0) + 1

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise unreachable(self._settings, f"a message was not delivered ({failure})")


class LocalPublisher(Publisher):
    def __init__(self, settings: Settings, stream: str) -> None:
        self._store = open_store(settings)
        self._local_log = LocalLog(self._store, stream)
        self.partitions = Registry(self._store).fix_partitions(stream, settings.partitions)
        self._ends: dict[int, int] = {}

    def send(self, partitions: Iterable[int], keys: Iterable[str | None], values: Sequence[bytes]) -> None:
        grouped = defaultdict(list)
        for value, partition in zip(values, partitions, strict=False):
            grouped[partition].append(value)
        self._ends |= self._local_log.append(grouped)

    def flush(self) -> dict[int, int]:
        ends, self._ends = self._ends, {}
        return ends

    def close(self) -> None:
        self._store.close()
