"""The consumer loop: read, process, commit, deliver."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Self

from ebbwatch.consumers.delivery import Delivery
from ebbwatch.consumers.inbox_source import InboxSource
from ebbwatch.consumers.monitor import LEASE, Monitor
from ebbwatch.consumers.pruning import prune_models
from ebbwatch.consumers.pulse import Beat, Pulse
from ebbwatch.consumers.rejects.rereading import Rereading
from ebbwatch.consumers.relay import Relay
from ebbwatch.consumers.resume import resume
from ebbwatch.consumers.source import Source
from ebbwatch.consumers.tally import Tally
from ebbwatch.consumers.ticks import Ticker, correction
from ebbwatch.engine.engine import Engine, check_partition_count
from ebbwatch.engine.messages import Messages
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.processors import processor_for
from ebbwatch.engine.timeline import StreamTime, stream_time
from ebbwatch.errors import UnavailableError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.times import NEVER, NO_TIME
from ebbwatch.producers.publisher import open_publisher
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries
from ebbwatch.state.store import Shard, Store

POLL_SECONDS = 0.2
RETRY_SECONDS = 2.0
MIRROR_SECONDS = 1.0
SETTLE_SECONDS = 1.0
PRUNE_SECONDS = 3600

log = logging.getLogger(__name__)


class Worker:
    """Call `run` on one thread. Other threads may set `stopping`, and read `problems` and the figures for metrics."""

    def __init__(
        self,
        settings: Settings,
        stream: str,
        setup: Setup,
        on_alerts: Callable[[list[Alert]], None] | None = None,
        resync: bool = False,
    ) -> None:
        self.stream, self._settings, self._resync = stream, settings, resync
        self.stopping = threading.Event()
        self.tally = Tally()
        with ExitStack() as opened:
            self.store = opened.enter_context(open_store(settings))
            self.store.check_keeps_state()
            self.source = opened.enter_context(closing(_open_source(settings, self.store, stream)))
            self.engine = Engine(processor_for(stream), self.store, setup, self.source.partitions)
            self._publisher = opened.enter_context(closing(open_publisher(settings, stream)))
            self.delivery = Delivery(settings, self.store, stream, self._owned_shards, self._is_caught_up, on_alerts)
            opened.callback(self.delivery.close)
            self.engine.address, self.engine.gathers = self.delivery.address, bool(settings.kafka)
            self.monitor = Monitor(settings, self.engine)
            self.pulse = Pulse(self.source, self.engine, self.delivery.couriers, settings.stall_s, self.monitor.observe)
            self._opened = opened.pop_all()
        self._at_start = self.pulse.beat.extent
        self._drain_ends = self._at_start.ends
        self._relay = Relay(self.engine, self._publisher)
        self._beat, self._beat_time = self.pulse.beat, StreamTime(NO_TIME, NO_TIME, NEVER)  # the last that was acted on
        self._ticker, self._rereading = Ticker(), Rereading(settings, stream)
        self._prune_at, self._is_aligned = 0.0, False
        self._fault: str | None = None  # why the loop is waiting
        self._fenced_at: dict[int, float] = {}
        self._unmirrored: dict[int, int] = {}
        self._mirrored_at = self._chores_at = self._turned_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def counts(self) -> Counter[str]:
        """The events that this worker has committed, by outcome."""
        return self.tally.events

    @property
    def problems(self) -> list[str]:
        """Why the worker is not advancing. Empty when it is healthy, as a spare with no partition is."""
        found = list(dict.fromkeys(fault for fault in (self._fault, self.pulse.fault) if fault))
        if (still_s := time.monotonic() - min(self._turned_at, self.pulse.beat.at)) > self._settings.stall_s:
            found.append(f"The worker has made no progress for {still_s:.0f} s.")
        if stalled := self.pulse.stalled:
            found.append(f"Partitions {sorted(stalled)} have events waiting and do not advance.")
        return found

    @property
    def ready(self) -> bool:
        """Healthy, and at work on all that it was given."""
        loaded = self.source.joined and set(self.source.assigned) <= set(self.engine.owned)
        return loaded and not self.stopping.is_set() and not self.problems

    def run(self, drain: bool = False) -> None:
        """Work until `stopping` is set or, with `drain`, until all that was in the stream at the start is committed."""
        done = threading.Event()
        pulse = threading.Thread(target=self.pulse.run, args=[done], name="ebbwatch-pulse", daemon=True)
        self.monitor.watching = not drain
        pulse.start()
        try:
            while not self.stopping.is_set() and not self._turn(drain):
                pass
            with suppress(UnavailableError):  # the next owner does what is left
                self.settle()
            self.delivery.finish(self.stopping)
        finally:
            done.set()
            pulse.join(1)

    def step(self, timeout_s: float = 0) -> None:
        """One batch."""
        self._claim()
        batches = self.source.poll(0 if self.engine.due_for_refresh() else timeout_s)
        if self.source.revoked:
            self.engine.release(self.source.revoked)
            self.source.revoked.clear()
        self._commit(self._rereading.without_rejected(batches, self.engine.owned))
        if any(owned.has_released for owned in self.engine.owned.values()):
            self._adopt()

    def settle(self) -> None:
        """Leave no offset unmirrored and no view stale, but for a backlog when stopping: the next owner does that."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while self.engine.stale and not (self.stopping.is_set() and time.monotonic() > deadline):
            self._commit([], settling=True)
            self._turned_at = time.monotonic()
        self._mirror()

    def _turn(self, drain: bool) -> bool:
        """One batch and the chores, or a pause if a server is away. True at the end of a drain."""
        try:
            self.step(POLL_SECONDS / 10 if drain else POLL_SECONDS)
            self._turned_at = time.monotonic()
            if self._fault:
                log.info("Working again.")
                self._fault = None
            if self._turned_at - self._chores_at >= POLL_SECONDS:
                self._chores_at = self._turned_at
                self._chores(drain)
            if drain and self._drained() and not self._finish_log():
                self.settle()
                self._tidy_models()
                return self._drained()  # unless the store refused those last commits
        except UnavailableError as error:
            self._pause(str(error))
        return False

    def _pause(self, fault: str) -> None:
        if fault != self._fault:
            log.warning("%s Paused until it is back.", fault)
        self._fault = fault
        self.tally.interrupted(self.engine.owned)
        self.engine.release(self.engine.owned)  # memory may be ahead of the store
        self._ticker.forget()
        self.stopping.wait(RETRY_SECONDS)
        # Hear from the group before claiming again, or a worker cut off from Kafka would keep fencing its successor.
        with suppress(UnavailableError):
            self.source.poll(0)
        self.source.revoked.clear()

    def _claim(self) -> None:
        if self.source.assigned <= self.engine.owned.keys():
            return
        # A refused commit mostly means a new owner. Give Kafka time to say so before taking the partition back.
        long_ago = time.monotonic() - RETRY_SECONDS
        unowned = sorted(self.source.assigned - self.engine.owned.keys())
        numbers = [number for number in unowned if self._fenced_at.get(number, long_ago) <= long_ago]
        if not numbers:
            return
        for number in numbers:
            self.engine.claim(number)
            self.tally.claimed(number, self.engine.owned[number].head.counts)
        extent, starts = self.source.extent(), self.source.starts()  # after the claims, when no offset can move
        check_partition_count(self.stream, len(extent.ends), self.engine.partitions)
        claimed = [self.engine.owned[number] for number in numbers]
        for number, owned in zip(numbers, claimed, strict=True):
            resume(owned, self._settings.topic(self.stream), extent, starts.get(number, 0), self._resync)
            self.source.seek(number, owned.offset)
        self._rereading.look_ahead(claimed, extent.ends)
        self._prune_at = 0
        self.delivery.take_over([owned.shard for owned in claimed])
        self._adopt()  # before any reading, so that a sensor that has moved here starts warm

    def _adopt(self) -> None:
        if self.engine.kind.follows_map and self._relay.adopt():
            self._commit([])
            self._relay.confirm()

    def _commit(self, batches: list[Messages], settling: bool = False) -> None:
        committed = self.engine.step(batches, settling)
        self.tally.committed(committed, self.engine.owned)
        self._fenced_at |= dict.fromkeys(committed.fenced, time.monotonic())
        self._unmirrored |= {each.shard.partition: each.offset for each in committed.commits if each.offset >= 0}
        self.delivery.dispatch(committed)
        if time.monotonic() - self._mirrored_at >= MIRROR_SECONDS:
            self._mirror()

    def _mirror(self) -> None:
        if offsets := {number: offset for number, offset in self._unmirrored.items() if number in self.engine.owned}:
            self.source.mirror(offsets)
        self._unmirrored, self._mirrored_at = {}, time.monotonic()

    def _chores(self, drain: bool) -> None:
        extent = self.pulse.beat.extent
        check_partition_count(self.stream, len(extent.ends), self.engine.partitions)
        if extent.topic_id != self._at_start.topic_id:  # recreated under us: a new claim says what to do
            self._at_start, self._drain_ends, self._resync = extent, extent.ends, False
            self.engine.release(self.engine.owned)
        if time.monotonic() >= self._prune_at:
            self._tidy_models()
        if drain:
            return
        self.monitor.report()
        if not self.pulse.fresh:  # time in which we could not hear the log is not silence
            self._ticker.forget()
        for number, tick in self._ticker.due(self.engine, self.source.caught_up):
            self._publisher.send_control(tick, [number])
        if (beat := self.pulse.beat) is not self._beat:
            self._adopt()
            if not (beat.is_current and self._span_partitions(beat)):
                self._beat = beat

    def _span_partitions(self, beat: Beat) -> bool:
        """The work that needs the whole stream to have caught up. True if there may be more of it."""
        if self.engine.kind.follows_map:
            return LEASE in self.engine.owned and self._relay.forward(beat.heads)
        if self.engine.kind.stream.timing.is_shared:
            before, self._beat_time = self._beat_time, stream_time(beat.heads, self.engine.kind.stream.timing)
            # Only what held at the last beat too, so that a sender has had time to reach the other partitions.
            agreed = self._beat_time._replace(
                now=min(before.now, self._beat_time.now), wrong_from=max(before.wrong_from, self._beat_time.wrong_from)
            )
            for number in self.source.caught_up & self.engine.owned.keys():
                if control := correction(self.engine.owned[number].head, agreed):
                    self._publisher.send_control(control, [number])
        return False

    def _finish_log(self) -> bool:
        """At the end of a drain, append what spans partitions. True if there is then more to read."""
        heads, timing = queries.heads(self.store, self.stream), self.engine.kind.stream.timing
        if self.engine.kind.follows_map:
            self._adopt()
            has_more = self._relay.forward(heads)
            while has_more and self._relay.forward(heads):
                self._turned_at = time.monotonic()
            if has_more:
                self._drain_ends = self.source.extent().ends
            return has_more
        if timing.is_shared and not self._is_aligned:
            self._is_aligned, whole = True, stream_time(heads, timing)  # once, as live events would keep it moving
            for number, head in enumerate(heads):
                if control := correction(head, whole):
                    self._publisher.send_control(control, [number])
            if ends := self._publisher.flush():
                self._drain_ends = self._drain_ends | ends
                return True
        return False

    def _tidy_models(self) -> None:
        self._prune_at = time.monotonic() + PRUNE_SECONDS
        if LEASE in self.engine.owned:
            prune_models(self._settings, self.store, self.stream)
        if self.engine.owned:
            self.engine.square_models()

    def _drained(self) -> bool:
        """Judged from the store, since other workers may hold some of the partitions."""
        ends, owned = self._drain_ends, self.engine.owned
        if not self.source.joined or not self.source.assigned <= owned.keys():
            return False  # a worker that died may have left letters and stale views, even with no event unread
        if any(max(partition.offset, 0) < ends[number] for number, partition in owned.items()):
            return False
        heads = self.store.heads([Shard(self.stream, number) for number in ends])
        return all(head.head and max(head.offset, 0) >= end for head, end in zip(heads, ends.values(), strict=True))

    def _owned_shards(self) -> list[Shard]:
        return [Shard(self.stream, number) for number in list(self.engine.owned)]

    def _is_caught_up(self, shard: Shard) -> bool:
        """At the end of the log or, under a load that never lets up, at events of about the present."""
        owned = self.engine.owned.get(shard.partition)
        return shard.partition in self.source.caught_up or (
            owned is not None and abs(time.time() - owned.head.clock / 1000) < self._settings.stall_s
        )


def _open_source(settings: Settings, store: Store, stream: str) -> Source:
    if not settings.kafka:
        return InboxSource(settings, store, stream)
    from ebbwatch.consumers.kafka_source import KafkaSource

    return KafkaSource(settings, stream)
