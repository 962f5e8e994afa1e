"""The bridge's loop. Its place in the topic moves on only once a batch's events and rejects are durable."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple, Self

import msgspec
from confluent_kafka import TopicPartition

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.stream import STREAMS, explain
from ebbwatch.events.times import DAY, SECOND
from ebbwatch.producers.bridge.outlets import Outlets
from ebbwatch.producers.bridge.topic import SourceTopic
from ebbwatch.producers.translators.base import OrderChange, SourceMessage, Translator, UntranslatableError
from ebbwatch.producers.translators.debezium import Debezium
from ebbwatch.producers.translators.mapped import FIELDS, Mapped
from ebbwatch.producers.translators.order_book import WAITING, Entries, OrderBook, Waiting, forget_old_orders
from ebbwatch.producers.translators.segment import Segment
from ebbwatch.producers.translators.shopify import Shopify
from ebbwatch.settings import Settings
from ebbwatch.state import open_store

OUTCOMES = ("sent", "skipped", "waiting", "rejected")
WAIT_DAYS = 7
RETRY_SECONDS = 5
HOPELESS_MESSAGES = 20  # so many failures and no success, at a first start, mean a wrong format and not bad messages

log = logging.getLogger(__name__)


class _UnderWay(NamedTuple):
    """A batch that Kafka and the store are taking in while the next is read."""

    customers_saved: Future[None]
    guests: Entries
    place: list[TopicPartition]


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
        self._paths = paths or {}
        self._translator = _translator(kind, self._paths, stream)
        self._under_way: _UnderWay | None = None
        with ExitStack() as opened:
            self._topic = opened.enter_context(closing(SourceTopic(settings, topic, from_start, self._finish)))
            self._store = opened.enter_context(open_store(settings))
            self._outlets = opened.enter_context(closing(Outlets(settings, sensors, self._doubt_guests)))
            self._saver = opened.enter_context(ThreadPoolExecutor(1, "ebbwatch-book"))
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
        others, rejects = self._queue_purchases(sources), self._outlets.rejects
        self._finish()
        self._book.fetch()
        waiting: dict[str, bytes] = {}
        outcomes: dict[str, str] = {}  # of the messages that were not sent
        for source, changes in others:
            if not changes:
                outcomes[source.origin] = "skipped"
            try:
                for change in changes:
                    if not self._queue(change, source):
                        outcomes[source.origin] = "waiting"
                        key = f"{source.origin} {change.fields.get('refund_id')}"
                        waiting[key] = msgspec.json.encode(Waiting(change, source, time.time_ns() // 1_000_000))
            except (UntranslatableError, RecursionError) as error:
                self._reject(source, error)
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

    def _queue_purchases(self, sources: list[SourceMessage]) -> list[tuple[SourceMessage, list[OrderChange]]]:
        """Most messages are a customer's purchase, which needs nothing from the store. Returns the others."""
        parse, translate = self._translator.parse, self._translator.translate
        took, queue, others = self._book.took, self._outlets.queue, []
        for source in sources:
            try:
                changes = translate(parse(source.value), source.origin, source.arrived_ms) if source.value else []
                if len(changes) == 1 and took(changes[0]):
                    queue("orders", changes[0].fields, source)
                else:
                    self._book.expect(changes)
                    others.append((source, changes))
            except (UntranslatableError, RecursionError) as error:
                self._reject(source, error)
        return others

    def _retry_waiting(self) -> None:
        """Any bridge may have seen the order by now, on any topic."""
        self._finish()
        stored = {key: msgspec.json.decode(each, type=Waiting) for key, each in self._store.items(WAITING).items()}
        self._book.expect(waiting.change for waiting in stored.values())
        self._book.fetch()
        done = {}
        for key, waiting in stored.items():
            try:
                if not self._queue(waiting.change, waiting.source):
                    if time.time() * SECOND < waiting.since_ms + WAIT_DAYS * DAY:
                        continue
                    raise UntranslatableError(f"No bridge has seen its order in {WAIT_DAYS} days.")
            except (UntranslatableError, RecursionError) as error:
                self._reject(waiting.source, error)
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
        stream = change.kind if change.kind in STREAMS else "orders"
        events = self._book.events(change) if stream == "orders" else [change.fields]
        for event in events or ():
            self._outlets.queue(stream, event, source)
        return events is not None

    def _reject(self, source: SourceMessage, error: Exception) -> None:
        self._outlets.reject(source, explain(error) if isinstance(error, RecursionError) else str(error))

    def _hand_over(self, place: list[TopicPartition]) -> None:
        self._outlets.publish_rejects()
        customers, guests = self._book.take_unsaved()
        self._under_way = _UnderWay(self._saver.submit(self._store.put_across, customers), guests, place)

    def _finish(self) -> None:
        """Guests enter the book only once their events are durable, as one that is in it is not sent again."""
        batch, self._under_way = self._under_way, None
        if batch:
            self._outlets.flush()
            batch.customers_saved.result()
            self._store.put_across(batch.guests)
            self._topic.commit(batch.place)

    def _doubt_guests(self, count: int) -> None:
        if self._counts:
            return
        doubt = (
            f"None of the first {count:,} orders names a customer. Give the path, as in --field customer_id=user.id."
        )
        if self._topic.is_new and count >= HOPELESS_MESSAGES and "customer_id" not in self._paths:
            raise EbbwatchError(doubt)
        log.warning(doubt)


def _translator(kind: str, paths: Mapping[str, str], stream: str | None) -> Translator:
    shops: dict[str, Translator] = {"segment": Segment(paths), "shopify": Shopify(paths)}
    if kind in shops and stream not in (None, "orders"):
        raise EbbwatchError(f"A {kind} topic holds orders. Leave out --stream.")
    known = FIELDS["orders"] if kind in shops else FIELDS.get(stream or "", (*FIELDS["orders"], *FIELDS["traffic"]))
    if stream != "records" and (unknown := [field for field in paths if field not in known]):
        raise EbbwatchError(f"--field {unknown[0]} names no field. The fields are {', '.join(dict.fromkeys(known))}.")
    if kind in shops:
        return shops[kind]
    if kind not in ("debezium", "json"):
        raise EbbwatchError(f"There is no bridge for {kind!r}. Give segment, shopify, debezium or json.")
    return Debezium(paths, stream) if kind == "debezium" else Mapped(paths, stream)
