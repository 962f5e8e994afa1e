"""Filling a stream from files, from a frame or from the simulators."""

import logging
import time
from dataclasses import dataclass, field, replace

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import Loaded, ReadOptions, Source, read_orders, read_readings, read_table
from ebbwatch.events.files.tables import names_rows
from ebbwatch.events.files.values.ids import parse_ids
from ebbwatch.events.sensors import SensorMap
from ebbwatch.models.folder import Model
from ebbwatch.producers.frames import ENTITY, Pace, event_times, send_closing_tick, send_frame
from ebbwatch.producers.publisher import open_publisher
from ebbwatch.producers.routing import consumers_setup
from ebbwatch.producers.simulated_feeds import simulated_feed
from ebbwatch.progress import Progress
from ebbwatch.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Produced:
    sent: int
    rejected: int = 0  # rows of the files that were set aside
    duplicates: int = 0  # rows of the files that repeat another
    ends: dict[int, int] = field(default_factory=dict)  # the offset after each partition's last message


def produce(
    settings: Settings,
    stream: str,
    source: Source,
    options: ReadOptions | None = None,
    *,
    sensors: SensorMap | None = None,
    model: Model | None = None,
    speed: float | None = None,
    history: bool = False,
    progress: Progress | None = None,
) -> Produced:
    """Send files or a frame in order of time, and end with a tick on every partition. Returns once all is durable.

    `speed` replays that many times as fast as the events happened. `history` marks orders that raise no alert.
    """
    _check(stream, speed)
    setup = consumers_setup(settings, stream, sensors, model)
    options = options or ReadOptions()
    if options.timezone == "UTC":
        options = replace(options, timezone=setup.site.timezone)
    if stream == "records":
        loaded = _read_records(source, options, setup.model)
    else:
        loaded = (read_readings if stream == "traffic" else read_orders)(source, options)
    frame = loaded.frame.with_columns(history=True) if history else loaded.frame
    if stream == "traffic":
        log.info("Readings are keyed by %s.", "road" if setup.sensors else "sensor, as no sensor map is known")
    with open_publisher(settings, stream) as publisher:
        pace = Pace(speed, int(event_times(frame, stream)[0])) if speed and len(frame) else None
        send_frame(publisher, stream, frame, setup.sensors, pace, progress)
        send_closing_tick(publisher, stream, frame)
        return Produced(len(frame), len(loaded.rejects), loaded.duplicates, publisher.flush())


def produce_simulated(
    settings: Settings,
    stream: str,
    *,
    sensors: SensorMap | None = None,
    model: Model | None = None,
    speed: float | None = None,
    progress: Progress | None = None,
) -> Produced:
    """Send simulated history up to now. With `speed`, carry on from there until interrupted."""
    _check(stream, speed)
    sensors = consumers_setup(settings, stream, sensors, model).sensors
    now_ms = time.time_ns() // 1_000_000
    past, future = simulated_feed(stream, now_ms)
    with open_publisher(settings, stream) as publisher:
        send_frame(publisher, stream, past, sensors, progress=progress)
        send_closing_tick(publisher, stream, past)
        produced = Produced(len(past), ends=publisher.flush())
        if speed:
            log.info("Sent %s simulated events of history. Carrying on live; Ctrl-C stops.", f"{len(past):,}")
            pace = Pace(speed, now_ms)
            for frame in future:
                send_frame(publisher, stream, frame, sensors, Pace(speed, 0) if stream == "records" else pace)
        return produced


def _check(stream: str, speed: float | None) -> None:
    if stream not in ENTITY:
        raise EbbwatchError(f"There is no stream called {stream!r}. Give one of {', '.join(ENTITY)}.")
    if speed is not None and not 0 < speed < float("inf"):
        raise EbbwatchError("--speed must be above 0: 1 is real time, and 60 is an hour a minute.")


def _read_records(source: Source, options: ReadOptions, model: Model | None) -> Loaded:
    """The model may be unknown, or change, so a cell that could be a number or a category is sent as both."""
    loaded = read_table(source, options, ["id", *(model.manifest.features if model else ())], as_written=True)
    frame = loaded.frame
    header = "id" if "id" in frame else next(filter(names_rows, frame), pl.Series()).name
    if header != "id":
        log.info("Each record's id is its %s. --column id=HEADER names another.", repr(header) if header else "row")
    ids = parse_ids(frame[header])[0] if header else pl.int_range(1, len(frame) + 1, eager=True).cast(pl.String)
    return replace(loaded, frame=frame.with_columns(id=ids))
