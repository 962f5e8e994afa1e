"""Memory follows the number of customers, not the number of events. `make soak` runs it."""

import os
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import redis
from confluent_kafka.admin import AdminClient

from devtools.servers import Redis
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.times import DAY
from ebbwatch.log import open_publisher
from ebbwatch.producers.frames import send_frame
from tests.consumers import forked
from tests.consumers.support import changed, counts
from tests.support import until

EVENTS = int(os.environ.get("SOAK_EVENTS", 20_000_000))
CUSTOMERS, DAYS, STEPS = EVENTS // 400, 2_000, 20
START_MS = 15_000 * DAY


def orders(step):
    size, span_ms, chance = EVENTS // STEPS, DAYS // STEPS * DAY, np.random.default_rng(step)
    columns = {
        "timestamp": START_MS + step * span_ms + np.sort(chance.integers(span_ms, size=size)),
        "customer_id": (chance.random(size) ** 1.5 * CUSTOMERS).astype(int),  # some buy far more often than others
        "order_id": step * size + np.arange(size),
        "amount": chance.lognormal(3, 0.5, size).round(2),
    }
    types = {"timestamp": pl.Datetime("ms", "UTC"), "customer_id": pl.String, "order_id": pl.String}
    return pl.DataFrame(columns).cast(types)


@pytest.mark.long
@pytest.mark.timeout(7200)
def test_worker_and_redis_memory_level_off(live_settings, shop_model, start_server, environment_of, tmp_path):
    server = start_server(Redis)
    settings, client = changed(live_settings, state=server.url, partitions=32), redis.Redis.from_url(server.url)
    admin, memory_mb = AdminClient({"bootstrap.servers": settings.kafka}), []
    worker = forked.start(["consume", "orders", "--model", shop_model], environment_of(settings), tmp_path / "worker")
    try:
        with open_publisher(settings, "orders") as publisher:
            for step in range(STEPS):
                send_frame(publisher, "orders", orders(step), SensorMap())
                publisher.flush()
                sent = (step + 1) * (EVENTS // STEPS)
                until(lambda sent=sent: time.sleep(0.5) or counts(settings) == {"applied": sent}, timeout_s=900)
                pages = int(Path(f"/proc/{worker.pid}/statm").read_text().split()[1])
                memory_mb.append((pages * os.sysconf("SC_PAGE_SIZE") / 1e6, client.info()["used_memory"] / 1e6))
                print(f"day {(step + 1) * DAYS // STEPS}, {sent:,} events: worker, Redis MB", np.round(memory_mb[-1]))
    finally:
        worker.kill()
        admin.delete_topics([settings.topic("orders")])[settings.topic("orders")].result()
    # The ledger is full after a fifth of the run. The change log swings between snapshots, so compare means.
    middle, last = np.mean(memory_mb[8:14], axis=0), np.mean(memory_mb[14:], axis=0)
    assert (last < 1.1 * middle).all(), (middle, last)
