"""Sending a frame of events to a stream, at once or in scaled time."""

import io
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ebbwatch.compiled import Ints
from ebbwatch.engine.replay import spread
from ebbwatch.engine.timeline import closing_time
from ebbwatch.events.decoding import STREAMS
from ebbwatch.events.schemas import TICK, UNMAPPED, Control
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import SECOND, now_ms
from ebbwatch.events.timing import TOLERANCE_MS
from ebbwatch.producers.publisher import Publisher
from ebbwatch.producers.routing import FollowedMap, is_unmapped
from ebbwatch.progress import Progress

ENTITY = {"traffic": "sensor_id", "orders": "customer_id", "records": "id"}
BATCH_EVENTS = 100_000
SHORTEST_SLEEP_S, LONGEST_SLEEP_S = 0.01, 1.0


@dataclass(frozen=True)
class Pace:
    """Event time, running `speed` times as fast as the wall clock."""

    speed: float
    start_ms: int
    started: float = field(default_factory=time.monotonic)

    def runs(self, times: Ints) -> Iterator[tuple[int, int]]:
        """Each run of rows as it falls due."""
        start = 0
        while start < len(times):
            now_ms = self.start_ms + (time.monotonic() - self.started) * self.speed * SECOND
            stop = min(int(np.searchsorted(times, int(min(now_ms, times[-1])), "right")), start + BATCH_EVENTS)
            if stop > start:
                yield start, stop
                start = stop
            else:
                wait_s = (times[start] - now_ms) / SECOND / self.speed
                time.sleep(min(max(wait_s, SHORTEST_SLEEP_S), LONGEST_SLEEP_S))


def event_times(frame: pl.DataFrame, stream: str) -> Ints:
    """Records have no time of their own, so they stand a second apart."""
    return np.arange(len(frame)) * SECOND if stream == "records" else frame["timestamp"].dt.epoch("ms").to_numpy()


def send_frame(
    publisher: Publisher,
    stream: str,
    frame: pl.DataFrame,
    sensors: SensorMap | FollowedMap,
    pace: Pace | None = None,
    progress: Progress | None = None,
) -> None:
    """Queue events that are sorted by time."""
    at_once = ((start, min(start + BATCH_EVENTS, len(frame))) for start in range(0, len(frame), BATCH_EVENTS))
    for start, stop in pace.runs(event_times(frame, stream)) if pace else at_once:
        _send_run(publisher, stream, frame[start:stop], sensors if isinstance(sensors, SensorMap) else sensors(), start)
        if pace:
            publisher.flush()  # a failure is raised now, not at the end of a long replay
        if progress:
            progress(stop, len(frame))


def send_closing_tick(publisher: Publisher, stream: str, frame: pl.DataFrame, sensors: SensorMap) -> None:
    """Move every partition to just after the last event, as the end of a file run does."""
    times = np.array([now_ms()]) if stream == "records" else event_times(frame, stream)
    if len(frame) and len(times := times[times <= now_ms() + TOLERANCE_MS]):
        details = {"since": int(times[0])} | ({UNMAPPED: True} if is_unmapped(stream, sensors) else {})
        publisher.send_control(Control(TICK, time=closing_time(times, STREAMS[stream].timing), details=details))


def _send_run(publisher: Publisher, stream: str, run: pl.DataFrame, sensors: SensorMap, first_row: int) -> None:
    keys = run[ENTITY[stream]].cast(pl.String)
    if stream == "orders" and "order_id" in run:  # as Orders.key
        keys = keys.fill_null(run["order_id"])
    partitions = spread(
        sensors.partitions(Texts.of_series(keys), publisher.partitions), publisher.partitions, first_row
    )
    if sensors:
        keys = keys.replace({sensor.sensor_id: sensor.road for sensor in sensors.sensors})
    if is_unmapped(stream, sensors):
        run = run.with_columns(pl.lit(True).alias(UNMAPPED))
    run.write_ndjson(lines := io.BytesIO())
    publisher.send(partitions.tolist(), keys.to_list(), lines.getvalue().split(b"\n")[:-1])
