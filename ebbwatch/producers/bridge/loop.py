"""The bridge's loop. Its place in the topic moves on only once a batch's events and rejects are durable."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import msgspec
import numpy as np
from confluent_kafka import TopicPartition

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Reject
from ebbwatch.events.ids import clean_id
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.stream import MAX_EVENT_BYTES, STREAMS, Stream, explain
from ebbwatch.events.times import DAY, SECOND, now_ms
from ebbwatch.log.kafka import BY_KEY, KafkaPublisher
from ebbwatch.producers.bridge.topic import SourceTopic
from ebbwatch.producers.routing import FollowedMap, publish
from ebbwatch.producers.translators.base import (
    Change,
    Event,
    OrderChange,
    SourceMessage,
    Translator,
    UntranslatableError,
)
from ebbwatch.producers.translators.debezium import Debezium
from ebbwatch.producers.translators.mapped import Mapped
from ebbwatch.producers.translators.order_book import WAITING, OrderBook, Waiting, forget_old_orders
from ebbwatch.producers.translators.segment import Segment
from ebbwatch.producers.translators.shopify import Shopify
from ebbwatch.settings import Settings
from ebbwatch.state import open_store

TRANSLATORS: dict[str, Callable[[Mapping[str, str], Stream[Any] | None], Translator]] = {
    "segment": Segment,
    "shopify": Shopify,
    "debezium": Debezium,
    "json": Mapped,
}
OUTCOMES = ("sent", "skipped", "waiting", "rejected")
WAIT_DAYS = 7
RETRY_SECONDS = 5
SHOWN_REJECTS = 3
HOPELESS_MESSAGES = 20  # so many failures and no success, at a first start, mean a wrong format and not bad messages

log = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode


class Bridge:
    """Counts each message as sent, skipped (it is no event), waiting (for its order) or rejected."""

    def __init__(
        self,
        settings: Settings,
        kind: str,
        topic: str,
        paths: Mapping[str, str] | None = None,
        *,
        stream: str | None = None,
        sensors: SensorMap | None = None,
        from_start: bool = False,
    ) -> None:
        if not settings.kafka:
            raise EbbwatchError("The bridge reads a Kafka topic. Set EBBWATCH_KAFKA to the bootstrap servers.")
        if topic in map(settings.topic, STREAMS):
            raise EbbwatchError(f"{topic} is where the bridge writes. Name the topic that your application writes.")
        if kind not in TRANSLATORS:
            raise EbbwatchError(f"There is no bridge for {kind!r}. Give one of {', '.join(TRANSLATORS)}.")
        self._paths = paths or {}
        self._translator = TRANSLATORS[kind](self._paths, STREAMS[stream] if stream else None)
        self._under_way: list[TopicPartition] | None = None  # where the batch ends that Kafka is still taking in
        with ExitStack() as opened:
            self._topic = opened.enter_context(closing(SourceTopic(settings, topic, from_start, self._finish)))
            self._store = opened.enter_context(open_store(settings))
            self._outlets = opened.enter_context(closing(Outlets(settings, sensors)))
            self._opened = opened.pop_all()
        self._book = OrderBook(self._store)
        self._waiting_here: set[str] = set()
        self._counts: Counter[str] = Counter()
        self.stopping = threading.Event()

    @property
    def counts(self) -> dict[str, int]:
        return {outcome: self._counts[outcome] for outcome in OUTCOMES}

    def run(self, drain: bool = False) -> None:
        retry_at, tidy_at = 0.0, time.monotonic() + 60
        while not (self.stopping.is_set() or (drain and self._topic.drained)):
            if sources := self._topic.poll(0 if self._under_way else 0.5):
                self._pass_on(sources)
            else:
                self._finish()
            if time.monotonic() >= retry_at:
                self._retry_waiting()
                retry_at = time.monotonic() + RETRY_SECONDS
            if time.monotonic() >= tidy_at:
                forget_old_orders(self._store)
                tidy_at += DAY / SECOND
        self._retry_waiting()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._under_way = None  # after a failure: its messages come again
        self._opened.close()

    def _pass_on(self, sources: list[SourceMessage]) -> None:
        translated, rejects = self._translate(sources), self._outlets.rejects
        self._finish()  # Kafka has been taking in the last batch meanwhile
        self._book.prepare([change for _, changes in translated for change in changes if not isinstance(change, Event)])
        waiting: dict[str, bytes] = {}
        outcomes: dict[str, str] = {}  # of the messages that were not sent
        for source, changes in translated:
            if not changes:
                outcomes[source.origin] = "skipped"
            for change in changes:
                try:
                    if isinstance(change, Event):
                        self._outlets.queue(change.stream, change.fields, source)
                    elif not self._queue(change, source):
                        outcomes[source.origin] = "waiting"
                        key = f"{source.origin} {change.fields.get('refund_id')}"
                        waiting[key] = _encode(Waiting(change, source, now_ms()))
                except (UntranslatableError, RecursionError) as error:
                    self._reject(source, error, change)
        if not self._counts:
            self._doubt_guests(self._outlets.queued(OrderBook.stream))
        self._outlets.publish()
        outcomes |= dict.fromkeys(rejects, "rejected")
        if self._topic.is_new and not self._counts and len(rejects) == len(sources) >= HOPELESS_MESSAGES:
            example = next(iter(rejects.values()))
            raise EbbwatchError(f"None of the first {len(sources):,} messages fits. {example.origin}: {example.reason}")
        self._store.put_many(WAITING, waiting)
        self._hand_over(self._topic.place())
        self._waiting_here.update(origin for origin, outcome in outcomes.items() if outcome == "waiting")
        self._counts.update(outcomes.values())
        self._counts["sent"] += len(sources) - len(outcomes)

    def _translate(self, sources: list[SourceMessage]) -> list[tuple[SourceMessage, Sequence[Change]]]:
        parse, translate, translated = self._translator.parse, self._translator.translate, []
        for source in sources:
            try:
                changes = translate(parse(source.value), source.origin, source.arrived_ms) if source.value else []
                translated.append((source, changes))
            except (UntranslatableError, RecursionError) as error:
                self._reject(source, error)
        self._translator.review([change for _, changes in translated for change in changes])
        return translated

    def _retry_waiting(self) -> None:
        """Any bridge may have seen the order by now, on any topic."""
        self._finish()
        stored = {key: msgspec.json.decode(each, type=Waiting) for key, each in self._store.items(WAITING).items()}
        self._book.prepare([waiting.change for waiting in stored.values()])
        done = {}
        for key, waiting in stored.items():
            try:
                if not self._queue(waiting.change, waiting.source):
                    if time.time() * SECOND < waiting.since_ms + WAIT_DAYS * DAY:
                        continue
                    raise UntranslatableError(f"No bridge has seen its order in {WAIT_DAYS} days.")
            except (UntranslatableError, RecursionError) as error:
                self._reject(waiting.source, error, waiting.change)
            done[key] = waiting.source.origin
        self._outlets.publish()
        for origin in self._waiting_here.intersection(done.values()):
            self._waiting_here.remove(origin)
            self._counts.update({"waiting": -1, "rejected" if origin in self._outlets.rejects else "sent": 1})
        self._hand_over([])
        self._finish()
        for key in done:
            self._store.delete(WAITING, key)

    def _queue(self, change: OrderChange, source: SourceMessage) -> bool:
        """False if it must wait for its order."""
        events = self._book.events(change)
        for event in events or ():
            self._outlets.queue(OrderBook.stream, event, source)
        return events is not None

    def _reject(self, source: SourceMessage, error: Exception, change: Change | None = None) -> None:
        reason = explain(error) if isinstance(error, RecursionError) else str(error)
        self._outlets.reject(source, reason, change.fields if change else {})

    def _hand_over(self, place: list[TopicPartition]) -> None:
        self._outlets.publish_rejects()
        self._under_way = place

    def _finish(self) -> None:
        """The book is saved only once the events are durable.

        Saved sooner, it could show an order under its new customer after a crash that lost the withdrawal from the old
        one, and the message would not cause that withdrawal again.
        """
        place, self._under_way = self._under_way, None
        if place is not None:
            self._outlets.flush()
            self._book.save()
            self._topic.commit(place)

    def _doubt_guests(self, orders: list[bytes]) -> None:
        if not orders or OrderBook.stream.decode(orders).events.entity.sizes.any():
            return
        doubt = (
            f"None of the first {len(orders):,} orders names a customer. "
            "Give the path, as in --field customer_id=user.id."
        )
        if self._topic.is_new and len(orders) >= HOPELESS_MESSAGES and "customer_id" not in self._paths:
            raise EbbwatchError(doubt)
        log.warning(doubt)


class Outlets:
    """Where a bridge's events and rejects go. Nothing is sent before `publish`, or durable before `flush`."""

    def __init__(self, settings: Settings, sensors: SensorMap | None) -> None:
        self._settings, self._given_sensors = settings, sensors
        self._publishers: dict[str, KafkaPublisher] = {}
        self._maps: dict[str, FollowedMap] = {}
        self._queued: dict[Stream[Any], tuple[list[bytes], list[SourceMessage]]] = defaultdict(lambda: ([], []))
        self._rejects_to_show = SHOWN_REJECTS
        self.rejects: dict[str, Reject] = {}  # not yet published, by origin

    def queue(self, stream: Stream[Any], event: dict[str, Any], source: SourceMessage) -> None:
        values, sources = self._queued[stream]
        event.setdefault("origin", source.origin)
        values.append(_encode(event))
        sources.append(source)

    def queued(self, stream: Stream[Any]) -> list[bytes]:
        return self._queued[stream][0] if stream in self._queued else []

    def reject(self, source: SourceMessage, reason: str, fields: dict[str, Any]) -> None:
        """Filed under no stream, because `rejects replay` must not send it on untranslated."""
        payload = source.value[:MAX_EVENT_BYTES].decode(errors="backslashreplace")
        customer = clean_id(fields.get("customer_id"))  # so that an erasure finds it
        self.rejects[source.origin] = Reject("bridge", reason, source.origin, payload, customer)

    def publish(self) -> None:
        """Those that a consumer would take. In order of time, as the source's partitions are read in no order."""
        for stream, (values, sources) in self._queued.items():
            decoded = stream.decode(values)
            for position, reason in (decoded.rejected | dict.fromkeys(decoded.controls, "It is no event.")).items():
                self.reject(sources[position], reason, msgspec.json.decode(values[position]))
            if len(decoded.events):
                publisher, sensors = self._publisher(stream.name), self._sensors(stream.name)
                order = np.argsort(decoded.events.time, kind="stable")
                in_order = [values[at] for at in decoded.positions[order].tolist()]
                publish(publisher, stream.name, sensors, decoded.events.key[order], in_order)
        self._queued.clear()

    def publish_rejects(self) -> None:
        if rejects := list(self.rejects.values()):
            for reject in rejects[: self._rejects_to_show]:
                log.warning("Rejected %s: %s", reject.origin, reject.reason)
                self._rejects_to_show -= 1
            self._publisher("rejects").send([BY_KEY] * len(rejects), self.rejects, list(map(_encode, rejects)))
        self.rejects = {}

    def flush(self) -> None:
        for publisher in self._publishers.values():
            publisher.flush()

    def close(self) -> None:
        for publisher in self._publishers.values():
            publisher.close()

    def _publisher(self, name: str) -> KafkaPublisher:
        if name not in self._publishers:
            self._publishers[name] = KafkaPublisher(self._settings, name, offsets_wanted=False)
        return self._publishers[name]

    def _sensors(self, stream: str) -> SensorMap:
        if stream not in self._maps:
            self._maps[stream] = FollowedMap(self._settings, stream, self._given_sensors)
        return self._maps[stream]()
