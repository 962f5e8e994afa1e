"""Prints events a second for each stream and contender as JSON.

--latency gives the time from event to alert instead, and --takeover what a million customers cost to hold and to load.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.stream import latency, workloads
from benchmarks.stream.contenders import PEERS, drain, peer_python
from devtools.servers import Kafka, Redis
from ebbwatch.log import open_publisher
from ebbwatch.log.cluster import ensure_topic
from ebbwatch.producers.frames import send_closing_tick, send_frame
from ebbwatch.settings import Settings

CONTENDERS = ("ebbwatch", "limit", *PEERS)
WARM_UP_EVENTS = 200_000


class TunedKafka(Kafka):
    """With the optimising compiler, as in production. A test's broker would take most of a core at 10,000 a second."""

    JVM = tuple(option for option in Kafka.JVM if "Tiered" not in option)


def throughput(names: list[str], servers: Settings, workload: workloads.Workload, rounds: int) -> dict[str, int]:
    """Each contender's best round: a shared machine only ever slows a run down."""
    warm_up = workloads.Workload(workload.stream, workload.events[:WARM_UP_EVENTS], workload.folder, workload.sensors)
    drain("ebbwatch", fill(servers, "warm", warm_up), warm_up)  # Numba compiles on first use
    settings, rates = fill(servers, "timed", workload), {}
    drain("limit", settings, workload)  # and so does the broker's JVM
    for name in names * rounds:
        run = drain(name, settings, workload)
        rates[name] = max(rates.get(name, 0), round(run.events / run.seconds))
        cost = f"{run.cpu_seconds / run.events * 1e6:.1f} CPU microseconds each"
        print(f"{workload.stream}, {name}: {run.events:,} events in {run.seconds:.1f} s, {cost}", file=sys.stderr)
    return rates


def takeover(servers: Settings, workload: workloads.Workload) -> dict[str, float]:
    settings = fill(servers, "timed", workload)
    drain("ebbwatch", settings, workload)
    given = settings.model_dump_json(include={"kafka", "state", "namespace"})
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.stream.takeover", given]))


def fill(servers: Settings, namespace: str, workload: workloads.Workload) -> Settings:
    settings = servers.model_copy(update={"namespace": namespace})
    ensure_topic(settings, "alerts", 1)
    with open_publisher(settings, workload.stream) as publisher:
        send_frame(publisher, workload.stream, workload.events, workload.sensors)
        send_closing_tick(publisher, workload.stream, workload.events, workload.sensors)
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--customers", type=int, default=1_000_000)
    parser.add_argument("--sensors", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--skewed", action="store_true")
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--takeover", action="store_true")
    parser.add_argument("--streams", nargs="+", choices=("orders", "traffic"), default=("orders", "traffic"))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    given = parser.parse_args()
    for name in () if given.takeover else set(given.contenders) & set(PEERS):
        peer_python(name)

    with tempfile.TemporaryDirectory() as scratch, TunedKafka(Path(scratch)) as kafka, Redis(Path(scratch)) as redis:
        servers, results = Settings(kafka=kafka.address, state=redis.url, partitions=32), {}
        if given.takeover:
            results = takeover(servers, workloads.orders(Path(scratch), given.customers, given.skewed))
        elif given.latency:
            latency.warm_up_broker(servers)
            workload = workloads.orders(Path(scratch), 1_000, skewed=False)
            for name in (name for name in given.contenders if name != "limit"):
                results[name] = latency.measure(name, servers.model_copy(update={"namespace": name}), workload)
        else:
            builders = {"orders": (workloads.orders, given.customers), "traffic": (workloads.traffic, given.sensors)}
            for stream in given.streams:
                build, size = builders[stream]
                workload = build(Path(scratch), size, given.skewed)
                results[stream] = throughput(list(given.contenders), servers, workload, given.rounds)
    print(json.dumps(results))


main()
