"""What one bad event in each batch costs a worker, in CPU time, with its commit and its delivery to the rejects.

python -m benchmarks.bad_events
"""

import json
import tempfile
import time

from ebbwatch.consumers.worker import Worker
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.engine.processor import Setup
from ebbwatch.events.times import to_ms
from ebbwatch.log import open_publisher
from ebbwatch.settings import Settings

BATCH_EVENTS, BATCHES = 1_000, 100
BAD = {
    "none": [],
    "malformed": [b'{"timestamp": "2024'],
    "non-finite": [b'{"timestamp": 1700000000, "customer_id": "a", "amount": "NaN"}'],
    "nested": [b'{"a": ' + b"[" * 30_000 + b"]" * 30_000 + b"}"],
    "oversized": [b" " * 900_000],
}


def events_a_second(messages: list[bytes], bad: list[bytes]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings, spent_s = Settings(kafka=None, state=f"{folder}/state.db", partitions=1), 0.0
        with Worker(settings, "orders", Setup()) as worker, open_publisher(settings, "orders") as publisher:
            started_s = time.process_time()
            for start in range(0, len(messages), BATCH_EVENTS):
                batch, sending_s = bad + messages[start : start + BATCH_EVENTS], time.thread_time()
                publisher.send([0] * len(batch), [], batch)
                spent_s -= time.thread_time() - sending_s
                worker.step()
            worker.delivery.finish(worker.stopping)
            return len(messages) / (spent_s + time.process_time() - started_s)


if __name__ == "__main__":
    orders = simulate_shop(to_ms("2024-01-01"), 365, customers=12_000).orders.head(BATCH_EVENTS * BATCHES)
    lines = orders.write_ndjson().encode().splitlines()
    events_a_second(lines[: 3 * BATCH_EVENTS], BAD["non-finite"])  # loads the kernels
    rates = {name: events_a_second(lines, bad) for name, bad in BAD.items()}
    print(json.dumps({name: round(rate / rates["none"], 2) for name, rate in rates.items()}))
