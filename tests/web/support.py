"""A running server, and small stories to send to it."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import httpx
import msgspec
import polars as pl

from ebbwatch.consumers.worker import Worker
from ebbwatch.demo.roads import simulate_roads
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.times import to_ms
from ebbwatch.web.backend.workers import EmbeddedWorkers
from ebbwatch.web.server import serving, setups_of
from tests.support import until

MARKUP = "<img src=x onerror=alert(1)>\"'&/%{x}"
READ, WRITE = "read-token-for-tests", "write-token-for-tests"


class Site(httpx.Client):
    def __init__(self, running):
        super().__init__(base_url=running.url, timeout=60, trust_env=False)
        self.url, self.backend = running.url, running.backend

    def read(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()

    def send_events(self, stream, frame):
        """Send a frame, and wait until it has been scored."""
        expected = self.count(stream) + len(frame)
        receipt = self.post(f"/v1/events/{stream}", content=frame.write_ndjson()).json()
        assert receipt == {"accepted": len(frame), "rejected": []}
        until(lambda: self.count(stream) >= expected)

    def count(self, stream):
        return sum(self.backend.status.of(stream).events.values())


@contextmanager
def running_site(settings, models=(), sensors=None):
    """On Kafka, consumers run beside the server, as `ebbwatch consume` would."""
    setups = setups_of(settings, models, sensors)
    with ExitStack() as opened:
        if settings.kafka:
            consumers = opened.enter_context(closing(EmbeddedWorkers()))
            for stream, setup in setups.items():
                consumers.start(Worker(settings, stream, setup))
            until(lambda: all(worker.ready for worker in consumers.running.values()))
        yield opened.enter_context(Site(opened.enter_context(serving(settings, setups, port=0))))


@dataclass(frozen=True)
class Crash:
    """A road whose names hold markup: its past, the hours into an incident, and the recovery."""

    sensors: SensorMap
    past: pl.DataFrame
    log: pl.DataFrame
    onset: pl.DataFrame
    recovery: pl.DataFrame
    sensor_id: str


def crash():
    roads = simulate_roads(to_ms("2026-03-02"), 12, sensors_per_road=6, seed=3)
    named = pl.col("sensor_id") + MARKUP
    readings, log, time = roads.readings.with_columns(named), roads.incidents.with_columns(named), pl.col("timestamp")
    start, end, sensor_id, _ = log.filter(pl.col("start").dt.hour().is_between(10, 14)).row(-1)
    begin, middle = start - timedelta(hours=2), start + timedelta(minutes=12)
    return Crash(
        SensorMap(
            msgspec.structs.replace(each, sensor_id=each.sensor_id + MARKUP, road=each.road + MARKUP)
            for each in roads.sensors.sensors
        ),
        readings.filter(time < begin),
        log.filter(pl.col("end") < begin),
        readings.filter(time >= begin, time < middle),
        readings.filter(time >= middle, time < end + timedelta(minutes=40)),
        sensor_id,
    )
