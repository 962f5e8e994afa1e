"""Time every page and list of `ebbwatch serve` over HTTP, with a million customers and 5,000 sensors.

python -m benchmarks.console [--customers 1000000] [--sensors 5000] [--kafka] [--keep DIR] [--feed 100]

It prints JSON, and exits with 1 if a 95th percentile is over its budget. Filling the store takes some minutes;
with --keep, an embedded one is filled once and used again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np

from devtools.servers import Kafka, Redis
from ebbwatch.consumers.worker import Worker
from ebbwatch.demo.roads import simulate_roads
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.engine.processor import Setup
from ebbwatch.events.times import DAY, HOUR, to_ms
from ebbwatch.log import open_publisher
from ebbwatch.offline.customers.training import train
from ebbwatch.producers.frames import send_closing_tick, send_frame
from ebbwatch.settings import Settings

NOW = to_ms("2026-03-11") + 15 * HOUR
SHOP_DAYS, ROAD_DAYS, SENSORS_PER_ROAD = 150, 7, 10
PAGE_BUDGET_MS, CUSTOMER_BUDGET_MS = 300, 10
ONE_CUSTOMER = "/v1/customers/c{n}"
PATHS = [
    ONE_CUSTOMER,
    *("/traffic", "/traffic/roads", "/traffic/road?name=M{road}", "/traffic/sensors", "/traffic/sensor?id=M{road}-03"),
    *("/customers", "/customers/list", "/customers/list?segment=champions&by=clv", "/customers/one?id=c{n}"),
    *("/alerts", "/alerts?kind=customer.unusual_order&status=open", "/system"),
    *("/v1/customers", "/v1/customers?limit=500&cursor={deep}", "/v1/customers?by=net_spend&limit=500", "/v1/segments"),
    *("/v1/history?customer_id=c{n}", "/v1/sensors", "/v1/readings?sensor_id=M{road}-03", "/v1/incidents.geojson"),
    *("/v1/alerts", "/v1/alerts?status=open&limit=500", "/v1/alerts?severity=info", "/v1/alerts?entity=c{n}"),
    "/v1/status",
]


def fill(settings, customers, sensors):
    model = train(simulate_shop(NOW - 365 * DAY, 365, customers=3_000).orders)
    orders = simulate_shop(NOW - SHOP_DAYS * DAY, SHOP_DAYS, customers=customers).orders
    consume(settings, "orders", orders, Setup(model))
    roads = simulate_roads(
        NOW - ROAD_DAYS * DAY,
        ROAD_DAYS,
        roads=sensors // SENSORS_PER_ROAD,
        sensors_per_road=SENSORS_PER_ROAD,
        interval_s=300,
    )
    consume(settings, "traffic", roads.readings, Setup(given_sensors=roads.sensors))


def consume(settings, stream, events, setup):
    print(f"Scoring {len(events):,} events of {stream}.", file=sys.stderr)
    with open_publisher(settings, stream) as publisher:
        send_frame(publisher, stream, events, setup.sensors)
        send_closing_tick(publisher, stream, events, setup.sensors)
    with Worker(settings, stream, setup) as worker:
        worker.run(drain=True)


@contextmanager
def running(settings, *arguments):
    """A command in a process of its own, as users run it."""
    chosen = settings.model_dump(exclude_unset=True)
    environment = os.environ | {f"EBBWATCH_{name.upper()}": str(value) for name, value in chosen.items()}
    command = [sys.executable, "-m", "ebbwatch", *arguments]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def served(settings):
    with running(settings, "serve", "--port", "0") as server:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            yield client


def feed(client, customers, per_second, done):
    """Orders go on arriving while the pages are timed."""
    random = np.random.default_rng(1)
    while per_second and not done.wait(1):
        buyers = random.integers(customers, size=per_second).tolist()
        client.post(
            "/v1/events/orders", json=[{"timestamp": NOW, "customer_id": f"c{n}", "amount": 30} for n in buyers]
        )


def server_cpu_ms(client):
    return float(re.search(r"^process_cpu_seconds_total (.+)", client.get("/metrics").text, re.MULTILINE)[1]) * 1000


def measure(client, customers, sensors, requests):
    random, deep, figures = np.random.default_rng(0), "", {}
    for _ in range(20):
        deep = client.get("/v1/customers", params={"limit": 500, "cursor": deep}).json()["next"] or deep

    def answer_ms(path):
        url = path.format(
            n=random.integers(customers), road=1 + random.integers(sensors // SENSORS_PER_ROAD), deep=deep
        )
        started = time.perf_counter()
        client.get(url).raise_for_status()
        return (time.perf_counter() - started) * 1000

    for path in PATHS:
        first, cpu_ms, count = answer_ms(path), server_cpu_ms(client), requests * (10 if path == ONE_CUSTOMER else 1)
        median, p95 = np.percentile([answer_ms(path) for _ in range(count)], [50, 95]).tolist()
        spent = {"median": median, "p95": p95, "first": first, "server_cpu": (server_cpu_ms(client) - cpu_ms) / count}
        figures[path] = {name: round(value, 1) for name, value in spent.items()}
        print(f"{path:<52}", figures[path], file=sys.stderr)
    return figures


def seconds_until_ready(client):
    """After a start, the rankings that are not indexed and the forecast each read every customer once."""
    started = time.perf_counter()
    client.get("/v1/customers?by=clv").raise_for_status()
    while "Working out the forecast" in client.get("/customers").text:
        time.sleep(1)
    return round(time.perf_counter() - started, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--customers", type=int, default=1_000_000)
    parser.add_argument("--sensors", type=int, default=5_000)
    parser.add_argument("--requests", type=int, default=30, help="of each path")
    parser.add_argument("--feed", type=int, default=100, help="orders a second, meanwhile")
    parser.add_argument("--kafka", action="store_true", help="start Kafka, Redis and a consumer; otherwise embedded")
    parser.add_argument("--keep", type=Path, help="a folder for the embedded store")
    args = parser.parse_args()

    with ExitStack() as opened:
        scratch = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        if args.kafka:
            kafka, redis = opened.enter_context(Kafka(scratch)), opened.enter_context(Redis(scratch))
            settings = Settings.model_construct(kafka=kafka.address, state=redis.url)
        else:
            (args.keep or scratch).mkdir(parents=True, exist_ok=True)
            settings = Settings.model_construct(
                state=str((args.keep or scratch) / f"{args.customers}-{args.sensors}.db")
            )
        if not Path(settings.state).is_file():
            fill(settings, args.customers, args.sensors)
        if args.kafka:
            opened.enter_context(running(settings, "consume", "orders", "--metrics", "off"))
        client, done = opened.enter_context(served(settings)), threading.Event()
        ready_s = seconds_until_ready(client)
        feeder = threading.Thread(target=feed, args=[client, args.customers, args.feed, done])
        feeder.start()
        opened.callback(feeder.join)
        opened.callback(done.set)
        figures = measure(client, args.customers, args.sensors, args.requests)
        open_alerts = sum(sum(each["open_alerts"].values()) for each in client.get("/v1/status").json()["streams"])

    over = [
        path
        for path, ms in figures.items()
        if ms["p95"] > (CUSTOMER_BUDGET_MS if path == ONE_CUSTOMER else PAGE_BUDGET_MS)
    ]
    print(json.dumps({"ms": figures, "ready_s": ready_s, "open_alerts": open_alerts, "over_budget": over}, indent=2))
    sys.exit(bool(over))


if __name__ == "__main__":
    main()
