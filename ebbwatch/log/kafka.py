"""The log on Kafka."""

import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby, repeat
from typing import Any

import numpy as np
from confluent_kafka import (
    TIMESTAMP_LOG_APPEND_TIME,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)

from ebbwatch.compiled import Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Reject
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import now_ms
from ebbwatch.log.cluster import Cluster, confluent_config, ensure_topic, scan_topic, unreachable
from ebbwatch.log.dead_letters import DeadLetters, place_of
from ebbwatch.log.port import EndOffsets, Log, LogReader, Messages, Publisher
from ebbwatch.settings import Settings

BATCH_MESSAGES = 100_000
CHUNK_MESSAGES = 1_000  # taken from the client at a time, so that they are read and freed while in the cache
LINGER_SECONDS = 0.003  # the client waits this long to fill a chunk, so it bounds latency on a quiet topic
LEAVE_SECONDS = 5
DELIVERY_SECONDS = 60
BY_KEY = -1  # in place of a partition, on Kafka

CONSUMER_CONFIG = {
    "partition.assignment.strategy": "cooperative-sticky",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "enable.partition.eof": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,  # the default pauses for a second whenever the local queue fills
    "queued.min.messages": BATCH_MESSAGES,
    "fetch.max.bytes": 4 << 20,  # compressed. The default's 50 MB become most of a gigabyte in the client.
}

FORBIDDEN = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)

log = logging.getLogger(__name__)


@dataclass
class _Arrived:
    """What is kept of one partition's messages."""

    values: list[Any] = field(default_factory=list)
    offsets: list[Any] = field(default_factory=list)
    arrivals_ms: list[Ints] = field(default_factory=list)
    next_offset: int = 0

    def messages(self, topic: str, partition: int) -> Messages:
        arrivals_ms = np.concatenate(self.arrivals_ms or [np.zeros(0, np.int64)])
        return Messages(topic, partition, self.values, self.offsets, arrivals_ms, self.next_offset)


class KafkaReader(LogReader):
    """A member of the stream's consumer group. Kafka shares out the partitions; the store says where to read from."""

    def __init__(self, settings: Settings, stream: str) -> None:
        super().__init__()
        self._settings, self._topic = settings, settings.topic(stream)
        self._is_timed_by_log = STREAMS[stream].is_timed_by_log
        self.partitions = ensure_topic(settings, stream)
        self._cluster = Cluster(settings)
        if refusal := self._cluster.stamp_on_arrival(self._topic):
            log.warning("%s", refusal)
        # The client is only ever given numbers, never "the end" or "the start". It looks those up in the background,
        # and a seek during the look-up is later undone by it, which would skip or repeat events.
        self._ends = self._cluster.offsets(self._topic, self.partitions, at_end=True)
        session_ms = int(settings.session_s * 1000)
        group = {"group.id": self._topic, "session.timeout.ms": session_ms, "heartbeat.interval.ms": session_ms // 10}
        self._consumer = Consumer(confluent_config(settings) | CONSUMER_CONFIG | group)
        self._consumer.subscribe([self._topic], on_assign=self._given, on_revoke=self._taken, on_lost=self._taken)

    def poll(self, timeout_s: float) -> list[Messages]:
        arrived: dict[Any, _Arrived] = {}
        if first := self._consumer.consume(1, timeout_s):
            self._take(first[0].partition(), first, arrived)
            for _ in range(BATCH_MESSAGES // CHUNK_MESSAGES):
                chunk = self._consumer.consume(CHUNK_MESSAGES, LINGER_SECONDS)
                for partition, run in groupby(chunk, Message.partition):
                    self._take(partition, list(run), arrived)
                if len(chunk) < CHUNK_MESSAGES:
                    break
        return [each.messages(self._topic, partition) for partition, each in arrived.items()]

    def seek(self, partition: int, offset: int) -> None:
        self.caught_up.discard(partition)
        try:
            self._consumer.seek(TopicPartition(self._topic, partition, max(offset, 0)))
        except KafkaException as error:
            raise unreachable(self._settings, error.args[0].str()) from None

    def end_offsets(self) -> EndOffsets:
        topic_id, partitions = self._cluster.describe(self._topic)
        self._ends = self._cluster.offsets(self._topic, partitions, at_end=True)
        return EndOffsets(topic_id, self._ends)

    def starts(self) -> dict[int, int]:
        return self._cluster.offsets(self._topic, self.partitions, at_end=False)

    def commit_offsets(self, offsets: dict[int, int]) -> None:
        """For lag tools only: nothing reads these back."""
        with suppress(KafkaException):
            self._consumer.commit(offsets=[TopicPartition(self._topic, *position) for position in offsets.items()])

    def close(self) -> None:
        """Leave the group, so that the partitions move at once. With no broker the client would try for ever."""
        leaving = threading.Thread(target=self._consumer.close, name="ebbwatch-leaving", daemon=True)
        leaving.start()
        leaving.join(LEAVE_SECONDS)

    def _given(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """Park the partitions near their ends, until the worker has claimed them and seeks."""
        numbers = {each.partition for each in partitions}
        consumer.incremental_assign([TopicPartition(self._topic, each, self._ends.get(each, 0)) for each in numbers])
        self.assigned |= numbers
        self.joined = True

    def _taken(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        numbers = {each.partition for each in partitions}
        self.revoked |= numbers
        self.assigned -= numbers
        self.caught_up -= numbers

    def _take(self, partition: Any, run: list[Any], arrived: dict[Any, _Arrived]) -> None:
        self.caught_up.discard(partition)
        last = run[-1]
        if any(map(Message.error, run)):
            if not (run := [message for message in run if not self._is_notice(message)]):
                return
            last, run = run[-1], [message for message in run if not message.error()]
        batch = arrived.get(partition) or arrived.setdefault(partition, _Arrived())
        # The end of a partition may lie past its last message: transaction markers take offsets too.
        if at_end := bool(last.error()):
            self.caught_up.add(partition)
        batch.next_offset = last.offset() + (not at_end)
        batch.values += map(Message.value, run)
        batch.offsets += map(Message.offset, run)
        if run:
            batch.arrivals_ms.append(self._arrivals_ms(run))

    def _arrivals_ms(self, run: list[Any]) -> Ints:
        """The broker's stamps. A sender's own stamp is as wrong as its clock, so then only ours bounds the arrival."""
        first, last = run[0].timestamp(), run[-1].timestamp()
        if first == last and first[0] == TIMESTAMP_LOG_APPEND_TIME:  # appended together, as most of a busy topic is
            return np.full(len(run), first[1])
        kinds, stamps = np.array(list(map(Message.timestamp, run))).T
        # An event that takes its time from the log keeps its sender's, so that a replay gives it the same.
        bounds = np.minimum(stamps, now_ms()) if self._is_timed_by_log else now_ms()
        return np.where(kinds == TIMESTAMP_LOG_APPEND_TIME, stamps, bounds)

    def _is_notice(self, message: Message) -> bool:
        """Whether this is the client's report of a fault, and neither a message nor the end of a partition."""
        error = message.error()
        if error is None or error.code() == KafkaError._PARTITION_EOF:
            return False
        if error.fatal() or error.code() in FORBIDDEN:
            raise EbbwatchError(f"Cannot consume {self._topic}: {error.str()}. Check the user's rights in Kafka.")
        if error.code() == KafkaError._AUTO_OFFSET_RESET:  # a new claim finds out why, and reports it
            self.revoked.add(message.partition() or 0)
        else:
            log.warning("Kafka: %s", error.str())
        return True


class KafkaPublisher(Publisher):
    def __init__(self, settings: Settings, stream: str, offsets_wanted: bool = True) -> None:
        """Unless `offsets_wanted`, `flush` returns none, which saves a call into Python for each message."""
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


class KafkaLog(Log):
    is_shared = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def publisher(self, topic: str) -> Publisher:
        return KafkaPublisher(self._settings, topic)

    def reader(self, stream: str) -> LogReader:
        return KafkaReader(self._settings, stream)

    def dead_letters(self) -> DeadLetters:
        return DeadLetterTopic(self._settings)

    def end_offsets(self, stream: str) -> dict[int, int]:
        return self._offsets(stream, at_end=True)

    def start_offsets(self, stream: str) -> dict[int, int]:
        return self._offsets(stream, at_end=False)

    def scan(self, stream: str, partition: int) -> Iterator[bytes | None]:
        return (message.value() for message in scan_topic(self._settings, stream, {partition: 0}))

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._settings)

    def _offsets(self, stream: str, at_end: bool) -> dict[int, int]:
        topic = self._settings.topic(stream)
        partitions = self._cluster.partition_counts().get(topic)
        return self._cluster.offsets(topic, partitions, at_end) if partitions else {}
