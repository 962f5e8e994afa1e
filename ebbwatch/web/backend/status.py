"""How each stream is doing: throughput, lag, why its data may be stale, and why events are rejected."""

import re
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from datetime import datetime

import msgspec

from ebbwatch.consumers.rejects import latest_rejects
from ebbwatch.engine.partition import OUTCOMES
from ebbwatch.engine.timeline import stream_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Reject
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import NO_TIME, SECOND, to_datetime
from ebbwatch.log import open_log
from ebbwatch.log.dead_letters import customers_in
from ebbwatch.log.port import lags
from ebbwatch.settings import Settings
from ebbwatch.state import queries
from ebbwatch.state.erased import erased_among
from ebbwatch.state.metadata import Metadata
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store
from ebbwatch.streams.traffic.formatter import duration
from ebbwatch.web.backend.workers import EmbeddedWorkers

LATEST_REJECTS = 2_000
SHOWN_REASONS = 6

SAMPLE_SECONDS, PATIENCE_SECONDS = 2.0, 5.0
KEPT_SAMPLES = 450  # a quarter of an hour
RATE_SAMPLES = 30
HEARD_LATELY_SECONDS = 60  # a replay of old events is live for as long as it runs


class StreamStatus(msgspec.Struct):
    """`lag` is the messages that wait to be scored. `stale` says why the stream's data should not be trusted now."""

    stream: str
    events: dict[str, int]
    events_per_second: float
    lag: int
    last_event: datetime | None
    clock: datetime | None  # the watermark
    model: str | None
    open_alerts: dict[str, int]
    stale: list[str]


class StreamHealth:
    def __init__(self, settings: Settings, store: Store, workers: EmbeddedWorkers) -> None:
        self._settings, self._store, self._workers = settings, store, workers
        self._log = open_log(settings, store)
        self._samples = {stream: deque[tuple[float, int]](maxlen=KEPT_SAMPLES) for stream in STREAMS}  # time, events
        self._ends: dict[str, deque[tuple[float, dict[int, int]]]] = {stream: deque() for stream in STREAMS}
        self._lag, self._behind, self._heard_at = Counter[str](), Counter[str](), dict.fromkeys(STREAMS, 0.0)
        self._fault: str | None = None
        self._sampled_at, self._done = time.monotonic(), threading.Event()
        self._sample()
        threading.Thread(target=self._run, name="ebbwatch-status", daemon=True).start()

    @property
    def problems(self) -> list[str]:
        """Why this server cannot do its work. Consumers in other processes answer for their own health."""
        found = [self._server_fault, *(problem for stream in STREAMS for problem in self._workers.problems(stream))]
        return list(dict.fromkeys(filter(None, found)))

    def of(self, stream: str) -> StreamStatus:
        all_metadata = queries.read_metadata(self._store, stream)
        watermark_ms, last_ms, *_ = stream_time(all_metadata, STREAMS[stream].timing)
        open_alerts = sum((Counter(metadata.open_alerts) for metadata in all_metadata), Counter[str]())
        samples = list(self._samples[stream])[-RATE_SAMPLES:]
        return StreamStatus(
            stream,
            dict.fromkeys(OUTCOMES, 0) | queries.total_counts(all_metadata),
            round(_rate(samples[0], samples[-1]), 2) if len(samples) > 1 else 0.0,
            self._lag[stream],
            None if last_ms == NO_TIME else to_datetime(last_ms),
            None if watermark_ms == NO_TIME else to_datetime(watermark_ms),
            next((metadata.model for metadata in all_metadata if metadata.model), None),
            dict(open_alerts),
            self._staleness(stream, last_ms, is_silent=bool(open_alerts["feed.silent"])),
        )

    def throughput(self, stream: str) -> list[tuple[datetime, float]]:
        """Events a second, each over the ten seconds before it."""
        samples = list(self._samples[stream])
        return [
            (to_datetime(int(sample[0]) * SECOND), _rate(samples[max(place - 4, 0)], sample))
            for place, sample in enumerate(samples[1:])
        ]

    def close(self) -> None:
        self._done.set()

    @property
    def _server_fault(self) -> str | None:
        """A server that hangs raises no error for a long time."""
        silent_s = time.monotonic() - self._sampled_at
        is_hung = silent_s > self._settings.stall_s + PATIENCE_SECONDS
        return self._fault or (f"Kafka or the store has not answered for {silent_s:.0f} s." if is_hung else None)

    def _staleness(self, stream: str, last_ms: int, is_silent: bool) -> list[str]:
        found = list(dict.fromkeys(filter(None, [self._server_fault, *self._workers.problems(stream)])))
        if self._behind[stream] and not found:
            advice = f" Check that `ebbwatch consume {stream}` is running." if self._log.is_shared else ""
            found.append(f"Scoring is behind: {self._lag[stream]:,} {stream} messages are waiting.{advice}")
        age_ms = time.time() * SECOND - last_ms
        is_idle = time.time() - self._heard_at[stream] > HEARD_LATELY_SECONDS
        if is_silent:
            found.append(f"The {stream} feed, or a large part of it, has gone silent.")
        elif last_ms != NO_TIME and age_ms > STREAMS[stream].stale_after_ms and is_idle:
            found.append(f"The newest event in {stream} is {duration(age_ms)} old.")
        return found

    def _run(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            with suppress(EbbwatchError):
                self._sample()

    def _sample(self) -> None:
        try:
            for stream in STREAMS:
                self._sample_stream(stream)
        except EbbwatchError as error:
            self._fault = str(error)
            raise
        self._fault, self._sampled_at = None, time.monotonic()

    def _sample_stream(self, stream: str) -> None:
        ends, now = self._log.end_offsets(stream), time.time()
        checkpoints = self._store.checkpoints(Registry(self._store).partition_ids(stream))
        # A busy stream always has some lag. It is behind when what was in the log a while ago is still unread.
        earlier = self._ends[stream]
        earlier.append((now, ends))
        while len(earlier) > 1 and now - earlier[1][0] >= self._settings.stall_s:
            earlier.popleft()
        self._lag[stream] = sum(lags(ends, checkpoints))
        self._behind[stream] = (
            sum(lags(earlier[0][1], checkpoints)) if now - earlier[0][0] >= self._settings.stall_s else 0
        )

        samples = self._samples[stream]
        events = sum(
            queries.total_counts([Metadata.decode(checkpoint.metadata) for checkpoint in checkpoints]).values()
        )
        if samples and events != samples[-1][1]:
            self._heard_at[stream] = now
        samples.append((now, events))


def _rate(first: tuple[float, int], last: tuple[float, int]) -> float:
    return max(last[1] - first[1], 0) / max(last[0] - first[0], SAMPLE_SECONDS)


def commonest_rejects(settings: Settings, store: Store) -> list[tuple[int, Reject]]:
    """How many there are for each reason, and the last of them. Reasons that differ only in a number are one."""
    latest = [(reject, customers_in(reject)) for reject in latest_rejects(settings, LATEST_REJECTS)]
    # An erased customer's rejects stay until a consumer has removed them.
    erased = erased_among(store, {customer for _, named in latest for customer in named if customer})
    alike: dict[tuple[str, str], list[Reject]] = defaultdict(list)
    for reject, named in latest:
        if not named & erased:
            alike[reject.stream, re.sub(r"\d+", "", reject.reason)].append(reject)
    return [(len(each), each[-1]) for each in sorted(alike.values(), key=len, reverse=True)[:SHOWN_REASONS]]
