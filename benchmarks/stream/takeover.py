"""A worker takes over a drained orders stream, then lives through a day. Run as a process, so that it weighs alone."""

import json
import re
import sys
import time
from pathlib import Path

import redis

from ebbwatch.consumers.service import tuned_interpreter
from ebbwatch.consumers.worker import Worker
from ebbwatch.engine.processor import Setup
from ebbwatch.events.controls import TICK, Control
from ebbwatch.log import open_publisher
from ebbwatch.settings import Settings
from ebbwatch.streams.orders.loop import SLOT_MS, SLOTS


@tuned_interpreter()
def measure(settings: Settings) -> dict[str, float]:
    with Worker(settings, "orders", Setup()) as worker, open_publisher(settings, "orders") as publisher:
        worker.engine.claim(0)  # loads the model and the kernels, as a running worker has
        worker.engine.owned[0].refresh()
        worker.engine.release([0])
        while not worker.source.assigned:
            worker.step(0.01)
        before, started = _resident_bytes(), time.perf_counter()
        worker.step()
        load_s, owned = time.perf_counter() - started, worker.engine.owned.values()
        worker.flush()

        clock, longest_s = max(each.metadata.clock for each in owned), 0.0
        for slot in range(1, SLOTS + 1):
            publisher.send_control(Control(TICK, time=clock + slot * SLOT_MS))
            ends = publisher.flush()
            while any(each.offset < ends[each.partition_id.partition] for each in owned):
                started = time.perf_counter()
                worker.step(0.001)
                longest_s = max(longest_s, time.perf_counter() - started)
        worker.flush()
        customers = sum(each.metadata.gauges["customers"]["total"] for each in owned)
        orders = sum(each.metadata.counts["applied"] for each in owned)
        server = redis.Redis.from_url(settings.state)
        stored = sum(server.memory_usage(key, samples=0) for key in server.keys(f"{settings.namespace}:*"))
        return {
            "customers": customers,
            "orders_each": round(orders / customers, 1),
            "budget_bytes_each": round(600 + 32 * orders / customers),
            "redis_bytes_each": round(stored / customers),
            "worker_bytes_each": round((_resident_bytes() - before) / customers),
            "load_s": round(load_s, 1),
            "longest_step_in_a_day_ms": round(longest_s * 1000),
        }


def _resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    print(json.dumps(measure(Settings(**json.loads(sys.argv[1])))))
