"""From the outbox to topics, Alertmanager and webhooks, at least once."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import msgspec

from ebbwatch.consumers.delivery.alertmanager import Alertmanager
from ebbwatch.consumers.delivery.courier import Courier, Destination
from ebbwatch.consumers.delivery.destinations import AlertsCallback, AlertsTopic, Archive
from ebbwatch.consumers.delivery.receiver import Notice, Receiver
from ebbwatch.consumers.delivery.webhook import Webhook
from ebbwatch.engine.saving import Committed
from ebbwatch.errors import UnavailableError
from ebbwatch.events.alerts import Alert
from ebbwatch.settings import Settings
from ebbwatch.state.head import ALERTS_LANE, ARCHIVE_LANE, SCORES, Letter
from ebbwatch.state.store import Commit, Shard, Store

STOP_SECONDS = 3.0
PATIENCE_SECONDS = 2.0  # a drain leaves a receiver's letters for the next run once retries are further apart than this

log = logging.getLogger(__name__)


class Delivery:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        stream: str,
        owned: Callable[[], list[Shard]],
        caught_up: Callable[[Shard], bool],
        on_alerts: Callable[[list[Alert]], None] | None = None,
    ) -> None:
        self._store, self._owned, self._caught_up = store, owned, caught_up
        self._scores_wanted = settings.scores_topic and stream == "orders"
        self._drained = False
        self.keeps_alerts = bool(settings.kafka or on_alerts)  # otherwise nothing would ever empty their lane
        self.couriers: dict[str, Courier] = {}
        self.receivers: list[Receiver] = []
        # Embedded, the callback is where alerts go, so it is fed from the outbox, on the worker's own thread.
        self._on_alerts = on_alerts if settings.kafka else None
        self._inline = Courier(store, AlertsCallback(on_alerts), owned) if on_alerts and not settings.kafka else None
        self._opened = ExitStack()
        with self._opened:
            if settings.kafka:
                self._start(AlertsTopic(settings))
            self._start(Archive(settings, store, stream))
            for route in settings.all_routes:
                kind = Webhook if route.webhook else Alertmanager
                self.receivers.append(kind(route, store, settings.namespace, self._caught_up_to))
                self._start(self.receivers[-1])
            self._opened = self._opened.pop_all()

    def address(self, commit: Commit, alerts: list[Alert]) -> None:
        """Add each receiver's copies to a commit, so that they are as safe as the state."""
        if alerts:
            now = time.time()
            for receiver in self.receivers:
                if notices := [msgspec.json.encode(Notice(now, alert)) for alert in alerts if receiver.takes(alert)]:
                    commit.outbox[receiver.lane] = notices
            if not self.keeps_alerts:
                del commit.outbox[ALERTS_LANE]
        if self.receivers:  # they may keep refused alerts about a customer who is now erased
            for letter in commit.outbox.get(ARCHIVE_LANE, ()):
                if letter.startswith(b'["erased"'):
                    notice = msgspec.json.encode(Notice(time.time(), msgspec.json.decode(letter, type=Letter).key))
                    for receiver in self.receivers:
                        commit.outbox.setdefault(receiver.lane, []).append(notice)
        if self._scores_wanted:
            for change in commit.views:
                if change.view == SCORES:
                    body = msgspec.Raw(msgspec.json.encode([change.keys, change.values, change.removed]))
                    commit.outbox.setdefault(ARCHIVE_LANE, []).append(msgspec.json.encode(Letter("scores", "", body)))

    def take_over(self, shards: list[Shard]) -> None:
        """Send whatever the previous owner left."""
        for courier in self.couriers.values():
            courier.wake(shards, taken_over=True)
        self._deliver_inline(shards)

    def dispatch(self, committed: Committed) -> None:
        if commits := [commit for commit in committed.commits if commit.outbox]:
            for lane, courier in self.couriers.items():
                if shards := [commit.shard for commit in commits if lane in commit.outbox]:
                    courier.wake(shards)
            self._deliver_inline([commit.shard for commit in commits if ALERTS_LANE in commit.outbox])
            if committed.alerts and self._on_alerts:
                self._on_alerts(committed.alerts)

    def finish(self, stopping: threading.Event) -> None:
        """Wait until all is delivered, but briefly once `stopping` is set, and not for a receiver that is down."""
        self._drained = not stopping.is_set()
        deadline = math.inf
        while time.monotonic() < deadline and any(map(_worth_waiting, self.couriers.values())):
            if stopping.is_set():
                deadline = min(deadline, time.monotonic() + STOP_SECONDS)
            time.sleep(0.01)
        self._drained = False
        with suppress(UnavailableError):
            for lane in [lane for lane, courier in self.couriers.items() if not courier.idle]:
                if left := sum(self._store.outbox_depths(lane, self._owned())):
                    log.warning("%d letters for %s stay in the outbox until the next run.", left, lane)
        for receiver in self.receivers:
            if left := len(receiver.refused):
                log.warning("%s refuses %d alerts. They are kept; see `ebbwatch refused list`.", receiver.lane, left)

    def close(self) -> None:
        self._opened.close()

    def _start(self, destination: Destination) -> None:
        courier = self.couriers[destination.lane] = Courier(self._store, destination, self._owned)
        self._opened.callback(courier.close)
        courier.start()

    def _deliver_inline(self, shards: list[Shard]) -> None:
        if self._inline and shards:
            self._inline.wake(shards)
            while not self._inline.idle:
                self._inline.deliver()

    def _caught_up_to(self, shard: Shard) -> float:
        return math.inf if self._drained else time.time() if self._caught_up(shard) else -math.inf


def _worth_waiting(courier: Courier) -> bool:
    if not isinstance(receiver := courier.destination, Receiver):
        return not courier.idle
    has_work = not courier.idle or receiver.refused.worth_waiting(PATIENCE_SECONDS)
    return has_work and courier.retry_in_s <= PATIENCE_SECONDS
