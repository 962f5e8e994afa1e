"""Time `produce` beside a plain confluent-kafka loop over the same file. Needs `make services`.

. .services/env; python -m benchmarks.sending [--events 300000]
"""

import argparse
import csv
import json
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import redis
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from ebbwatch.demo.shop import simulate_shop
from ebbwatch.events.files import write_frame
from ebbwatch.log.cluster import ensure_topic
from ebbwatch.producers.produce import produce
from ebbwatch.settings import load_settings

START_MS = 1_704_067_200_000


@contextmanager
def scratch_namespace(**choices):
    """Settings for a new namespace, whose topics and keys are deleted afterwards."""
    settings = load_settings(namespace=f"bench-{uuid.uuid4().hex[:8]}", **choices)
    admin, client = AdminClient({"bootstrap.servers": settings.kafka}), redis.Redis.from_url(settings.state)
    try:
        yield settings
    finally:
        if keys := list(client.scan_iter(f"{settings.namespace}:*", 10_000)):
            client.unlink(*keys)
        for topic in admin.list_topics().topics:
            if topic.startswith(settings.topic("")):
                admin.delete_topics([topic])[topic].result()


def plain_send(settings, name, events):
    options = {"enable.idempotence": True, "partitioner": "murmur2_random", "queue.buffering.max.messages": 0}
    producer, topic = Producer({"bootstrap.servers": settings.kafka, **options}), settings.topic(name)
    for key, event in events:
        producer.produce(topic, json.dumps(event), key)
        producer.poll(0)
    producer.flush()


def file_events(path):
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            yield row["customer_id"], row | {"amount": float(row["amount"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=300_000)
    events = parser.parse_args().events
    orders = simulate_shop(START_MS, 365, customers=events // 3).orders.head(events)

    def rate(job, *given):
        started = time.perf_counter()
        job(settings, *given)
        return round(len(orders) / (time.perf_counter() - started))

    with scratch_namespace(partitions=8) as settings, tempfile.TemporaryDirectory() as folder:
        ensure_topic(settings, "plain")
        produce(settings, "orders", orders.head(10))  # makes its topic, and loads the compiled kernels
        write_frame(orders, path := Path(folder, "orders.csv"))
        rates = {"ebbwatch": rate(produce, "orders", path), "plain": rate(plain_send, "plain", file_events(path))}
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
