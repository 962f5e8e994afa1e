"""From sending an order to reading its alert on the topic, under a steady load."""

import threading
import time
from itertools import count

import msgspec
import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.stream.contenders import start_ebbwatch, start_peer
from benchmarks.stream.workloads import Workload
from ebbwatch.events.times import DAY, to_datetime
from ebbwatch.log.cluster import ensure_topic
from ebbwatch.settings import Settings

EVENTS_A_SECOND = 10_000
# The client makes a request for each partition and round. Many more, and the broker would need both cores for itself.
ROUNDS_A_SECOND = 20
PLANTED_A_ROUND = 5  # customers whose fifth order must raise an alert
BROKER_SECONDS, WARM_UP_SECONDS, SECONDS = 30, 8, 20
CUSTOMERS = 1_000_000


def warm_up_broker(settings: Settings) -> None:
    """Its JVM compiles for a while, which would count against whoever came first."""
    ensure_topic(settings, "orders")
    feed, done = _Feed(settings), threading.Event()
    consumer = Consumer({"bootstrap.servers": settings.kafka, "group.id": "warm"})
    consumer.subscribe([settings.topic("orders")])

    def read() -> None:
        while not done.is_set():
            consumer.consume(1_000, 0.1)

    reader = threading.Thread(target=read)
    reader.start()
    feed.run("broker", BROKER_SECONDS)
    feed.producer.flush()
    done.set()
    reader.join()
    consumer.close()


def measure(name: str, settings: Settings, workload: Workload) -> dict[str, float]:
    ensure_topic(settings, "orders")
    alerts = _Alerts(settings)
    feed = _Feed(settings)
    if name == "ebbwatch":
        process = start_ebbwatch(settings, workload)
    else:
        process = start_peer(name, settings, workload, events=10**12, most_seconds=10**6, batch_ms=20)
    try:
        feed.plant("first")
        alerts.wait_for({"first"}, 120)
        feed.run("warm", WARM_UP_SECONDS)
        sent = feed.run("timed", SECONDS)
        feed.producer.flush()
        alerts.wait_for(set(sent), 60)
    finally:
        process.kill()
        process.wait()
        alerts.close()
    waits_ms = [(alerts.seen[customer] - at) * 1000 for customer, at in sent.items() if customer in alerts.seen]
    median, tail = np.percentile(waits_ms, [50, 99]).round().tolist() if waits_ms else (None, None)
    return {"p50_ms": median, "p99_ms": tail, "missed": len(sent) - len(waits_ms)}


class _Feed:
    def __init__(self, settings: Settings) -> None:
        self.producer = Producer({"bootstrap.servers": settings.kafka, "partitioner": "murmur2_random"})
        self._topic, self._numbers, self._random = settings.topic("orders"), count(), np.random.default_rng(0)

    def run(self, label: str, seconds: int) -> dict[str, float]:
        """Returns when each planted customer's unusual order was sent."""
        sent, started = {}, time.perf_counter()
        for number in range(seconds * ROUNDS_A_SECOND):
            time.sleep(max(0, started + number / ROUNDS_A_SECOND - time.perf_counter()))
            others = EVENTS_A_SECOND // ROUNDS_A_SECOND - 5 * PLANTED_A_ROUND
            for customer in self._random.integers(CUSTOMERS, size=others).tolist():
                self._send(f"c{customer}", 40)
            for planted in (f"{label}{number}-{each}" for each in range(PLANTED_A_ROUND)):
                sent[planted] = self.plant(planted)
        return sent

    def plant(self, customer: str) -> float:
        for days_ago in 4, 3, 2, 1:
            self._send(customer, 40, days_ago)
        sent_at = time.perf_counter()
        self._send(customer, 9_000)
        self.producer.poll(0)
        return sent_at

    def _send(self, customer: str, amount: float, days_ago: int = 0) -> None:
        order = {"timestamp": to_datetime(time.time_ns() // 1_000_000 - days_ago * DAY), "customer_id": customer}
        order |= {"amount": amount, "order_id": str(next(self._numbers))}
        self.producer.produce(self._topic, msgspec.json.encode(order), customer)


class _Alerts:
    """When each entity's first alert could be read."""

    def __init__(self, settings: Settings) -> None:
        self.seen: dict[str, float] = {}
        self._consumer = Consumer({"bootstrap.servers": settings.kafka, "group.id": "latency"})
        numbers = range(ensure_topic(settings, "alerts", 1))
        self._consumer.assign([TopicPartition(settings.topic("alerts"), each, OFFSET_BEGINNING) for each in numbers])
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def wait_for(self, entities: set[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not entities <= self.seen.keys() and time.monotonic() < deadline:
            time.sleep(0.1)

    def close(self) -> None:
        self._closing.set()
        self._reader.join()
        self._consumer.close()

    def _read(self) -> None:
        while not self._closing.is_set():
            if (message := self._consumer.poll(0.1)) and not message.error():
                self.seen.setdefault(msgspec.json.decode(message.value())["entity"], time.perf_counter())
