"""What Alertmanager and webhooks share: which alerts a route is told of, and when."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import get_args

import msgspec

from ebbwatch.consumers.outbox.posting import Poster, RefusedError, UnansweredError
from ebbwatch.consumers.outbox.relay import Sink
from ebbwatch.consumers.outbox.retry_queue import RetryQueue
from ebbwatch.events.alerts import Alert, Severity
from ebbwatch.settings import Route
from ebbwatch.state.metadata import ALERTS, OPEN_ALERTS
from ebbwatch.state.store import PartitionId, Queued, Store

HOLD_SECONDS = 10  # a bulk replay often catches up with its producer in the middle of an old incident
REMINDERS_A_REQUEST = 500
UNANSWERED_TRIES = 3  # before the alert itself is suspected
SEVERITIES = get_args(Severity)


class Notice(msgspec.Struct, array_like=True):
    """A message in a receiver's queue. Lateness is judged at the commit, so a receiver's own outage drops nothing."""

    committed_s: float
    alert: Alert | str  # or the id of an entity that was erased


class HttpSink(Sink):
    upkeep_s = 600.0

    def __init__(self, route: Route, store: Store, namespace: str, caught_up: Callable[[PartitionId], float]) -> None:
        """`caught_up` gives the wall time before which a partition's alerts have met all the events about them."""
        self.queue, self.route, self.namespace = route.queue, route, namespace
        self._store, self._caught_up = store, caught_up
        self.refused = RetryQueue(store, self.queue, self._tell_again)
        self._unanswered: Counter[tuple[PartitionId, int]] = Counter()  # tries of a message, since the last answer
        self.poster = Poster()

    @abstractmethod
    def tell(self, alert: Alert, told_severity: str | None) -> None:
        """Deliver one alert or raise. `told_severity` is the severity that this receiver last heard."""

    def remind(self, alerts: list[Alert]) -> None:
        """These are still open."""

    def takes(self, alert: Alert) -> bool:
        """By kind alone. Severity is judged on sending: whoever heard of an alert must also hear that it is over."""
        return any(fnmatchcase(alert.kind, pattern) for pattern in self.route.kinds)

    def send(self, messages: dict[PartitionId, Queued]) -> Iterator[dict[PartitionId, int]]:
        for partition_id, batch in messages.items():
            passed_over = None
            for number, message in batch:
                notice = msgspec.json.decode(message, type=Notice)
                if isinstance(alert := notice.alert, str):
                    self.refused.erase(alert)
                    passed_over = number
                    continue
                told = self._store.get(self._told(partition_id), alert.id)
                is_news = self._is_news(partition_id, alert, notice.committed_s, told is not None)
                if is_news is None:
                    break
                self.delivered += not is_news
                passed_over = None if is_news else number
                if is_news:
                    self._offer(partition_id, number, alert, told)
                    yield {partition_id: number}
            if passed_over:
                yield {partition_id: passed_over}

    def take_over(self, partition_ids: list[PartitionId]) -> None:
        self.refused.recall(set(partition_ids))

    def retry(self, partition_ids: list[PartitionId]) -> None:
        self.refused.retry(set(partition_ids))

    @property
    def retry_due_in_s(self) -> float:
        return self.refused.due_in_s

    def upkeep(self, partition_ids: list[PartitionId]) -> None:
        self.take_over(partition_ids)  # a former owner may have set one aside since
        for partition_id in partition_ids:
            told = self._store.items(self._told(partition_id))
            rows = self._store.view(partition_id, OPEN_ALERTS)
            settled = not any(
                self._store.outbox_depths(self.queue, [partition_id])
            )  # after the view, which it vouches for
            reminders = []
            for row in rows.values():
                alert = msgspec.json.decode(row, type=Alert)
                if alert.id in self.refused:
                    continue
                if alert.id in told:
                    reminders.append(msgspec.structs.replace(alert, severity=told[alert.id].decode()))
                elif settled and self._caught_up(partition_id) > 0 and self.takes(alert) and self._is_severe(alert):
                    self._offer(partition_id, 0, alert, None)  # it opened before this route was set up
            for start in range(0, len(reminders), REMINDERS_A_REQUEST):
                self._remind_of(partition_id, reminders[start : start + REMINDERS_A_REQUEST])
            for alert_id in told.keys() - rows.keys() if settled else ():  # gone without resolving, as by erasure
                if alert_id not in self.refused:
                    self._store.delete(self._told(partition_id), alert_id)

    def close(self) -> None:
        self.poster.close()

    def _offer(self, partition_id: PartitionId, number: int, alert: Alert, told: bytes | None) -> None:
        """Deliver it or set it aside. Raises if the whole route has to wait."""
        if alert.id in self.refused:
            self.refused.add(partition_id, number, alert)
            return
        try:
            self._tell_and_note(partition_id, alert, told)
        except RefusedError as error:
            self.failures += 1
            self.refused.add(partition_id, number, alert, error)
        except UnansweredError as error:
            self._unanswered[partition_id, number] += 1
            if self._unanswered[partition_id, number] >= UNANSWERED_TRIES:
                self.refused.add(partition_id, number, alert, error)
                del self._unanswered[partition_id, number]
            raise  # the route slows down either way
        self._unanswered.clear()

    def _tell_again(self, partition_id: PartitionId, alert: Alert) -> None:
        try:
            self._tell_and_note(partition_id, alert, self._store.get(self._told(partition_id), alert.id))
        except (RefusedError, UnansweredError):
            self.failures += 1
            raise

    def _remind_of(self, partition_id: PartitionId, alerts: list[Alert]) -> None:
        try:
            self.remind(alerts)
        except RefusedError:  # for one alert among them, or for their number
            for alert in alerts:
                self._offer(partition_id, 0, alert, alert.severity.encode())

    def _is_news(self, partition_id: PartitionId, alert: Alert, committed_s: float, told: bool) -> bool | None:
        """None while it is too early to say."""
        if told and alert.status == "resolved":
            return True
        if not told and not self._is_severe(alert):
            return False
        if not self._is_old(alert, committed_s):
            return True
        if alert.status == "resolved":
            return False
        # It came from old events, and later ones may yet end it.
        if self._caught_up(partition_id) < committed_s + HOLD_SECONDS:
            return None
        row = self._store.lookup(partition_id, OPEN_ALERTS, alert.id) or self._store.lookup(
            partition_id, ALERTS, alert.id
        )
        latest = msgspec.json.decode(row, type=Alert) if row else None
        return latest is not None and (latest.status != "resolved" or not self._is_old(latest, committed_s))

    def _is_old(self, alert: Alert, at_s: float) -> bool:
        return at_s - alert.time.timestamp() > self.route.stale_after_s

    def _is_severe(self, alert: Alert) -> bool:
        return SEVERITIES.index(alert.severity) >= SEVERITIES.index(self.route.min_severity)

    def _tell_and_note(self, partition_id: PartitionId, alert: Alert, told: bytes | None) -> None:
        """The note that it was told comes first, and goes last, so that no crash leaves an alert unresolved."""
        severity = alert.severity.encode()
        lasting = alert.status != "resolved"
        if lasting and told is None:
            self._store.put(self._told(partition_id), alert.id, severity)
        self.tell(alert, told.decode() if told else None)
        self.delivered += 1
        if told and not lasting:
            self._store.delete(self._told(partition_id), alert.id)
        elif told and told != severity:
            self._store.put(self._told(partition_id), alert.id, severity)

    def _told(self, partition_id: PartitionId) -> str:
        return f"told:{self.queue}:{partition_id.stream}:{partition_id.partition}"
