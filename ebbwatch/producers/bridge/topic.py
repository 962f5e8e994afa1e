"""The topic that a bridge reads. Its consumer group's offsets move only when told to."""

import logging
from collections.abc import Callable
from itertools import filterfalse
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from ebbwatch.errors import EbbwatchError
from ebbwatch.log.cluster import CONNECT_SECONDS, confluent_config, unreachable
from ebbwatch.producers.translators.base import SourceMessage
from ebbwatch.settings import Settings

BATCH_MESSAGES = 20_000  # a crash repeats a batch
LINGER_SECONDS = 0.02
SESSION_MS = 10_000  # how long a dead bridge keeps its partitions

log = logging.getLogger(__name__)


class SourceTopic:
    def __init__(self, settings: Settings, name: str, from_start: bool, before_rebalance: Callable[[], None]) -> None:
        self.name = name
        self._consumer = Consumer(
            confluent_config(settings)
            | {
                "group.id": settings.topic(f"bridge.{name}"),
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "earliest",
                "session.timeout.ms": SESSION_MS,
                "heartbeat.interval.ms": SESSION_MS // 10,
                "fetch.wait.max.ms": 100,
                "fetch.queue.backoff.ms": 10,
                "on_commit": _committed,
            }
        )
        try:
            topics = self._consumer.list_topics(timeout=CONNECT_SECONDS).topics
            if name not in topics:
                others = ", ".join(sorted(topic for topic in topics if not topic.startswith("_"))[:10]) or "none"
                raise EbbwatchError(f"Kafka has no topic {name!r}. Check its spelling; the first topics are: {others}.")
            every = [TopicPartition(name, number) for number in topics[name].partitions]
            self._ends = {
                each.partition: self._consumer.get_watermark_offsets(each, CONNECT_SECONDS)[1] for each in every
            }
            self.is_new = all(each.offset < 0 for each in self._consumer.committed(every, 5 * CONNECT_SECONDS))
        except KafkaException as error:
            self.close()
            raise unreachable(settings, error.args[0].str()) from None
        except EbbwatchError:
            self.close()
            raise
        self._prefixes: dict[int, str] = {}  # of each partition's origins
        self._to_rewind = set(self._ends) if from_start else set()
        self._unread: set[int] | None = None  # the assigned partitions that have not reached their end
        self._consumer.subscribe([name], on_assign=self._assigned, on_revoke=lambda *_: before_rebalance())

    @property
    def drained(self) -> bool:
        """Whether everything that the topic held at the start has been read."""
        return self._unread == set()

    def poll(self, timeout_s: float) -> list[SourceMessage]:
        polled: list[Any] = self._consumer.consume(1, timeout_s)
        if polled:
            polled += self._consumer.consume(BATCH_MESSAGES, LINGER_SECONDS)
        prefixes = self._prefixes
        sources = [
            SourceMessage(prefixes[each.partition()] + str(each.offset()), each.value() or b"", each.timestamp()[1])
            for each in filterfalse(Message.error, polled)
        ]
        for notice in filter(Message.error, polled) if len(sources) < len(polled) else ():
            if notice.error().code() != KafkaError._PARTITION_EOF:
                log.warning("Kafka: %s", notice.error().str())
            elif self._unread:
                self._unread.discard(notice.partition())
        if self._unread:
            positions = self._consumer.position([TopicPartition(self.name, number) for number in self._unread])
            self._unread -= {each.partition for each in positions if each.offset >= self._ends.get(each.partition, 0)}
        return sources

    def place(self) -> list[TopicPartition]:
        """Just after all that `poll` has returned."""
        return [each for each in self._consumer.position(self._consumer.assignment()) if each.offset >= 0]

    def commit(self, place: list[TopicPartition]) -> None:
        """If this fails, the messages before `place` come again, and count once. Closing waits for it."""
        if place:
            self._consumer.commit(offsets=place, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._unread = {each.partition for each in partitions}
        self._prefixes |= {number: f"{self.name}[{number}]@" for number in self._unread}
        rewound = self._to_rewind & self._unread
        self._to_rewind -= rewound
        consumer.assign(
            [
                TopicPartition(self.name, each.partition, OFFSET_BEGINNING) if each.partition in rewound else each
                for each in partitions
            ]
        )


def _committed(error: Any, _: object) -> None:
    if error:
        log.warning("Kafka did not record the bridge's place: %s", error.str())
