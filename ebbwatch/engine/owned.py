"""A partition in its owner's hands: messages go in, and one commit comes out."""

import logging
import math
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Generic

import msgspec
import numpy as np

from ebbwatch.compiled import Ints
from ebbwatch.engine.alert_views import AlertViews
from ebbwatch.engine.messages import Messages
from ebbwatch.engine.partition import OUTCOMES, Partition
from ebbwatch.engine.processor import Effects, Outcome, Processor, Setup
from ebbwatch.engine.stored import Setups, trying_model
from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.alerts import Alert, Reject
from ebbwatch.events.decoding import MAX_EVENT_BYTES, Decoded, E
from ebbwatch.events.schemas import ERASE, MARK, TICK, USE_MODEL, Control
from ebbwatch.events.times import EARLIEST, LATEST
from ebbwatch.state.head import ALERTS_LANE, ARCHIVE_LANE, Head, Letter
from ebbwatch.state.journal import Journal
from ebbwatch.state.store import Checkpoint, Commit, Shard, Store, ViewChange

log = logging.getLogger(__name__)

MOST_WAITING = 2_000  # events in a partition; so many are worth a commit of their own
GAUGE_SECONDS = 2.0  # gauges read the whole partition, so a backlog's slices do not each pay for them
MISPLACED = (
    "The event is on the wrong partition. Key orders by customer and readings by road (by sensor with no sensor map) "
    "with murmur2, or pass the topic through `ebbwatch bridge`. `ebbwatch rejects replay` sends it to the right one."
)

Observer = Callable[[Setup, Any], None]  # sees each batch of events once it is applied, before its commit


class OwnedPartition(Generic[E]):
    def __init__(
        self,
        kind: type[Processor[E]],
        store: Store,
        setups: Setups,
        shards: int,
        shard: Shard,
        claim: Checkpoint,
        head: Head,
    ) -> None:
        self._kind, self._setups, self._shards = kind, setups, shards
        self.shard, self.head, self.offset = shard, head, claim.offset
        self._epoch, self._revision = claim.epoch, claim.revision
        self._journal = Journal(claim.log)
        self.partition = Partition(kind, setups.of(head), self._journal.state)
        self.partition.counts[:] = [head.counts.get(outcome, 0) for outcome in OUTCOMES]
        self._alert_views = AlertViews(store, shard, head.open_alerts)
        self._views: list[ViewChange] = []
        self._outbox: dict[str, list[bytes]] = {}
        self.alerts: list[Alert] = []  # since the last commit
        self.arrivals_ms: list[int] = []  # for each alert that a message caused, when its batch began to arrive
        self._waiting = 0  # events since the last commit; MOST_WAITING once someone awaits the next
        self._gauged_at = -math.inf
        self.unsaved = self.stale = True  # whether a commit, and a refresh of the views, may have work to do

    @property
    def timezone(self) -> str:
        return self.partition.processor.setup.site.timezone

    def process(self, messages: Messages, observer: Observer | None = None, decoded: Decoded[E] | None = None) -> None:
        if not messages.values and messages.next_offset == self.offset:  # only word that the log ends here
            return
        decoded = decoded or self._kind.stream.decode(messages.values, self.timezone)
        # Another model may bring another time zone, so what follows a change is decoded again.
        changes = [position + 1 for position, control in decoded.controls.items() if control.action == USE_MODEL]
        if changes and changes[0] < len(messages.values):
            for start, stop in pairwise(sorted({0, *changes, len(messages.values)})):
                self.process(messages.part(start, stop), observer)
            return

        events, positions = decoded.events, decoded.positions
        if self._kind.stream.is_timed_by_log:
            events.time[:] = list(map(messages.arrival_ms, positions.tolist()))
        for position, reason in decoded.rejected.items():
            self._reject(messages, position, reason)
        self.partition.counts[Outcome.REJECTED] += len(decoded.rejected)

        start, alerts_before = 0, len(self.alerts)
        for position, control in decoded.controls.items():
            stop = int(np.searchsorted(positions, position))
            if stop > start:
                self._apply(events[start:stop], positions[start:stop], messages, observer)
            start = stop
            try:
                self._obey(control)
            except UnavailableError:
                raise
            except EbbwatchError as error:
                log.warning("Refused the control record at %s: %s", messages.origin(position), error)
                self._reject(messages, position, str(error))
        if start < len(events):
            self._apply(events[start:] if start else events, positions[start:], messages, observer)
        if untimed := len(self.alerts) - alerts_before:
            self.arrivals_ms += [messages.arrival_ms(0)] * untimed
        self._waiting += MOST_WAITING if decoded.controls or observer else len(messages.values)
        self.offset, self.unsaved = messages.next_offset, True
        self.stale |= bool(messages.values)

    @property
    def may_wait(self) -> bool:
        """Whether nobody awaits the next commit: it holds only a few events, which a new owner would read again."""
        return self.stale and not self._outbox and 0 < self._waiting < MOST_WAITING

    def refresh(self) -> None:
        """Bring the processor's views and gauges up to date, or a slice of them."""
        processor, clock = self.partition.processor, self.partition.clock.now
        changes = processor.refresh(clock)
        self._views += changes
        if not processor.has_backlog or time.monotonic() - self._gauged_at > GAUGE_SECONDS:
            self.head.gauges, self._gauged_at = processor.gauges(clock), time.monotonic()
        self.stale, self.unsaved = bool(changes), True

    def announce(self, alerts: list[Alert]) -> None:
        """Commit alerts that come from no message, as the monitor's do."""
        self._emit(Effects(alerts))
        self.unsaved = True

    def compare_with_store(self, stored: Checkpoint) -> None:
        """An idle owner would never learn that the store was lost or taken over, so a difference forces a commit."""
        if (stored.epoch, stored.revision) != (self._epoch, self._revision):
            self.unsaved = True

    def take_commit(self) -> Commit:
        """All that has changed. If the store does not accept it, this object must be dropped."""
        self.head.counts = dict(zip(OUTCOMES, self.partition.counts.tolist(), strict=True))
        self.head.clock = self.partition.clock.now
        self.head.open_alerts = dict(+self._alert_views.open_counts)
        commit = Commit(
            self.shard,
            self._epoch,
            self._revision,
            self.offset,
            msgspec.json.encode(self.head),
            *self._journal.changes(),
            outbox=self._outbox,
            views=self._views + self._alert_views.take_changes(),
        )
        self._revision, self._waiting = self._revision + 1, 0
        self._views, self._outbox, self.alerts, self.arrivals_ms, self.unsaved = [], {}, [], [], False
        return commit

    def _apply(self, events: E, positions: Ints, messages: Messages, observer: Observer | None) -> None:
        homes = self._kind.partitions(events.entity, self.partition.processor.setup, self._shards)
        misplaced = (homes != self.shard.partition) & (homes >= 0)
        if misplaced.any():
            for row in np.flatnonzero(misplaced).tolist():
                self._reject(messages, int(positions[row]), MISPLACED, events.entity.text(row))
            self.partition.counts[Outcome.REJECTED] += misplaced.sum()
            events, positions = events[~misplaced], positions[~misplaced]
        if len(events):
            effects = self.partition.apply(events)
            for row, reason in effects.reasons.items():
                self._reject(messages, int(positions[row]), reason, events.entity.text(row))
            self._emit(effects)
            self.head.last_event = self.partition.clock.now
            if observer:
                observer(self.partition.processor.setup, events)

    def _obey(self, control: Control) -> None:
        partition = self.partition
        if control.action == TICK:
            if not EARLIEST <= control.time <= LATEST:
                raise EbbwatchError("A tick's time must be in milliseconds, between 1971 and 2199.")
            self._emit(partition.tick(control.time))
        elif control.action == MARK:
            self._alert_views.mark(control.entity, control.time, control.details)
        elif control.action == USE_MODEL:
            setup = self._setups.of(msgspec.structs.replace(self.head, model=control.entity))
            if not setup.model or setup.model.manifest.stream != self.shard.stream:
                raise EbbwatchError(f"{control.entity!r} is not a model for {self.shard.stream}.")
            with trying_model(setup):
                partition.processor = self._kind(partition.state, setup)
            self.head.use_model(control.entity)
            self.refresh()
        else:
            self._emit(partition.processor.control(control, partition.clock.now))
            if control.action == ERASE:
                self._alert_views.erase(control.entity)
                self._post(ARCHIVE_LANE, Letter("erased", control.entity))
            self.refresh()  # whoever waits for this commit reads the views next

    def _emit(self, effects: Effects) -> None:
        self.alerts += effects.alerts
        for alert in effects.alerts:
            encoded = msgspec.json.encode(alert)
            self._alert_views.add(alert, encoded)
            self._post(ALERTS_LANE, Letter("alerts", alert.entity, msgspec.Raw(encoded)))

    def _reject(self, messages: Messages, position: int, reason: str, entity: str = "") -> None:
        payload = (messages.values[position] or b"")[:MAX_EVENT_BYTES].decode(errors="backslashreplace")
        reject = Reject(self.shard.stream, reason, messages.origin(position), payload, entity)
        self._post(ARCHIVE_LANE, Letter("rejects", reject.origin, msgspec.Raw(msgspec.json.encode(reject))))

    def _post(self, lane: str, letter: Letter) -> None:
        self._outbox.setdefault(lane, []).append(msgspec.json.encode(letter))
