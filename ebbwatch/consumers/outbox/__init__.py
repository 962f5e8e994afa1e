"""From the outbox to topics, Alertmanager and webhooks, at least once."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import msgspec

from ebbwatch.consumers.outbox.alertmanager import Alertmanager
from ebbwatch.consumers.outbox.http_sink import HttpSink, Notice
from ebbwatch.consumers.outbox.relay import Relay, Sink
from ebbwatch.consumers.outbox.sinks import AlertsCallback, AlertsTopic, Archive
from ebbwatch.consumers.outbox.webhook import Webhook
from ebbwatch.engine.engine import Committed
from ebbwatch.errors import UnavailableError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.stream import STREAMS
from ebbwatch.settings import Settings
from ebbwatch.state.metadata import ALERTS_QUEUE, ARCHIVE_QUEUE, SCORES, OutboxMessage
from ebbwatch.state.store import Commit, PartitionId, Store

STOP_SECONDS = 3.0
PATIENCE_SECONDS = 2.0  # a drain leaves a receiver's messages for the next run once retries are further apart than this

log = logging.getLogger(__name__)


class Delivery:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        stream: str,
        owned: Callable[[], list[PartitionId]],
        caught_up: Callable[[PartitionId], bool],
        on_alerts: Callable[[list[Alert]], None] | None = None,
    ) -> None:
        self._store, self._owned, self._caught_up = store, owned, caught_up
        self._scores_wanted = settings.scores_topic and STREAMS[stream].publishes_scores
        self._drained = False
        self.keeps_alerts = bool(settings.kafka or on_alerts)  # otherwise nothing would ever empty their queue
        self.relays: dict[str, Relay] = {}
        self.http_sinks: list[HttpSink] = []
        # Embedded, the callback is where alerts go, so it is fed from the outbox, on the worker's own thread.
        self._on_alerts = on_alerts if settings.kafka else None
        self._inline = Relay(store, AlertsCallback(on_alerts), owned) if on_alerts and not settings.kafka else None
        self._opened = ExitStack()
        with self._opened:
            if settings.kafka:
                self._start(AlertsTopic(settings))
            self._start(Archive(settings, store, stream))
            for route in settings.all_routes:
                kind = Webhook if route.webhook else Alertmanager
                self.http_sinks.append(kind(route, store, settings.namespace, self._caught_up_to))
                self._start(self.http_sinks[-1])
            self._opened = self._opened.pop_all()

    def address(self, commit: Commit, alerts: list[Alert]) -> None:
        """Add each receiver's copies to a commit, so that they are as safe as the state."""
        if alerts:
            now = time.time()
            for http_sink in self.http_sinks:
                if notices := [msgspec.json.encode(Notice(now, alert)) for alert in alerts if http_sink.takes(alert)]:
                    commit.outbox[http_sink.queue] = notices
            if not self.keeps_alerts:
                del commit.outbox[ALERTS_QUEUE]
        if self.http_sinks:  # they may keep refused alerts about a customer who is now erased
            for message in commit.outbox.get(ARCHIVE_QUEUE, ()):
                if message.startswith(b'["erased"'):
                    notice = msgspec.json.encode(
                        Notice(time.time(), msgspec.json.decode(message, type=OutboxMessage).key)
                    )
                    for http_sink in self.http_sinks:
                        commit.outbox.setdefault(http_sink.queue, []).append(notice)
        if self._scores_wanted:
            for change in commit.views:
                if change.view == SCORES:
                    body = msgspec.Raw(msgspec.json.encode([change.keys, change.values, change.removed]))
                    commit.outbox.setdefault(ARCHIVE_QUEUE, []).append(
                        msgspec.json.encode(OutboxMessage("scores", "", body))
                    )

    def take_over(self, partition_ids: list[PartitionId]) -> None:
        """Send whatever the previous owner left."""
        for relay in self.relays.values():
            relay.wake(partition_ids, taken_over=True)
        self._deliver_inline(partition_ids)

    def dispatch(self, committed: Committed) -> None:
        if commits := [commit for commit in committed.commits if commit.outbox]:
            for queue, relay in self.relays.items():
                if partition_ids := [commit.partition_id for commit in commits if queue in commit.outbox]:
                    relay.wake(partition_ids)
            self._deliver_inline([commit.partition_id for commit in commits if ALERTS_QUEUE in commit.outbox])
            if committed.alerts and self._on_alerts:
                self._on_alerts(committed.alerts)

    def finish(self, stopping: threading.Event) -> None:
        """Wait until all is delivered, but briefly once `stopping` is set, and not for a receiver that is down."""
        self._drained = not stopping.is_set()
        deadline = math.inf
        while time.monotonic() < deadline and any(map(_worth_waiting, self.relays.values())):
            if stopping.is_set():
                deadline = min(deadline, time.monotonic() + STOP_SECONDS)
            time.sleep(0.01)
        self._drained = False
        with suppress(UnavailableError):
            for queue in [queue for queue, relay in self.relays.items() if not relay.idle]:
                if left := sum(self._store.outbox_depths(queue, self._owned())):
                    log.warning("%d messages for %s stay in the outbox until the next run.", left, queue)
        for http_sink in self.http_sinks:
            if left := len(http_sink.refused):
                log.warning("%s refuses %d alerts. They are kept; see `ebbwatch refused list`.", http_sink.queue, left)

    def close(self) -> None:
        self._opened.close()

    def _start(self, sink: Sink) -> None:
        relay = self.relays[sink.queue] = Relay(self._store, sink, self._owned)
        self._opened.callback(relay.close)
        relay.start()

    def _deliver_inline(self, partition_ids: list[PartitionId]) -> None:
        if self._inline and partition_ids:
            self._inline.wake(partition_ids)
            while not self._inline.idle:
                self._inline.deliver()

    def _caught_up_to(self, partition_id: PartitionId) -> float:
        return math.inf if self._drained else time.time() if self._caught_up(partition_id) else -math.inf


def _worth_waiting(relay: Relay) -> bool:
    if not isinstance(http_sink := relay.sink, HttpSink):
        return not relay.idle
    has_work = not relay.idle or http_sink.refused.worth_waiting(PATIENCE_SECONDS)
    return has_work and relay.retry_in_s <= PATIENCE_SECONDS
