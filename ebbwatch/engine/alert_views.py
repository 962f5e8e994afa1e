"""The views of a partition's alerts: recent ones, open ones, and what people have said about them."""

from collections import Counter
from typing import Any

import msgspec

from ebbwatch.events.alerts import Alert
from ebbwatch.events.times import to_ms
from ebbwatch.state.metadata import ALERTS, MARKS, OPEN_ALERTS
from ebbwatch.state.store import PartitionId, Store, ViewChange

RECENT_ALERTS = 1_000  # in each partition
MOST_OPEN_OR_MARKED = 20_000
LOGGED_KINDS = ("traffic.incident", "traffic.anomaly")  # their marks become an incident log


class AlertViews:
    """Collects changes until the next commit."""

    def __init__(self, store: Store, partition_id: PartitionId, open_counts: dict[str, int]) -> None:
        self._store, self._partition_id = store, partition_id
        self.open_counts = Counter(open_counts)  # by kind
        self._alerts: dict[str, tuple[Alert, str]] = {}
        self._marks: dict[str, tuple[float, dict[str, Any]]] = {}
        self._removed: list[str] = []
        self._marked: set[str] | None = None  # all that may have a stored mark, so that the rest need no look-up

    def add(self, alert: Alert, encoded: bytes) -> None:
        self._alerts[alert.id] = alert, encoded.decode()
        self.open_counts[alert.kind] += (alert.status == "open") - (alert.status == "resolved")
        if alert.status == "resolved" and alert.kind in LOGGED_KINDS and self._mark_of(alert.id):
            self.mark(alert.id, to_ms(alert.time), {"end": alert.time})  # the mark outlasts the alert

    def mark(self, alert_id: str, time_ms: int, details: dict[str, Any]) -> None:
        self._marks[alert_id] = time_ms, self._mark_of(alert_id) | details
        self._known_marks().add(alert_id)

    def erase(self, entity: str) -> None:
        stored = self._store.view(self._partition_id, ALERTS) | self._store.view(self._partition_id, OPEN_ALERTS)
        latest = {key: msgspec.json.decode(row, type=Alert) for key, row in stored.items()}
        for key, alert in (latest | {key: alert for key, (alert, _) in self._alerts.items()}).items():
            if alert.entity == entity and key not in self._removed:
                self._removed.append(key)
                self.open_counts[alert.kind] -= alert.status != "resolved"

    def take_changes(self) -> list[ViewChange]:
        changes = []
        if alerts := list(self._alerts.values()):
            changes.append(_ranked(ALERTS, alerts, [], RECENT_ALERTS))
            resolved = [alert.id for alert, _ in alerts if alert.status == "resolved"]
            still_open = [(alert, row) for alert, row in alerts if alert.status != "resolved"]
            changes.append(_ranked(OPEN_ALERTS, still_open, resolved, MOST_OPEN_OR_MARKED))
        if marks := self._marks:
            rows = [msgspec.json.encode(details).decode() for _, details in marks.values()]
            times = [time_ms for time_ms, _ in marks.values()]
            changes.append(ViewChange(MARKS, list(marks), rows, times, keep=MOST_OPEN_OR_MARKED))
        if self._removed:
            changes += [ViewChange(view, removed=self._removed) for view in (ALERTS, OPEN_ALERTS, MARKS)]
        self._alerts, self._marks, self._removed = {}, {}, []
        return changes

    def _mark_of(self, alert_id: str) -> dict[str, Any]:
        if alert_id in self._marks:
            return self._marks[alert_id][1]
        if alert_id not in self._known_marks():
            return {}
        return msgspec.json.decode(self._store.lookup(self._partition_id, MARKS, alert_id) or "{}", type=dict[str, Any])

    def _known_marks(self) -> set[str]:
        if self._marked is None:
            self._marked = set(self._store.view(self._partition_id, MARKS))
        return self._marked


def _ranked(view: str, alerts: list[tuple[Alert, str]], removed: list[str], keep: int) -> ViewChange:
    ranks = [alert.started_at.timestamp() * 1000 for alert, _ in alerts]
    return ViewChange(view, [alert.id for alert, _ in alerts], [row for _, row in alerts], ranks, removed, keep)
