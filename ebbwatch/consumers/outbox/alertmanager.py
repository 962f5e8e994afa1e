"""Alerts through Alertmanager's API v2. It forgets an alert that is not sent again, so open ones are refreshed."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from ebbwatch.consumers.outbox.http_sink import HttpSink
from ebbwatch.events.alerts import Alert

REFRESHES_TO_EXPIRE = 10  # so that an alert outlives a worker's restart


class Alertmanager(HttpSink):
    @property
    def upkeep_s(self) -> float:  # type: ignore[override]
        return self.route.refresh_s

    def tell(self, alert: Alert, told_severity: str | None) -> None:
        """Labels are an alert's identity there, so a change of severity ends one alert and starts another."""
        known_as = told_severity or alert.severity
        entries = []
        if alert.status == "resolved" or known_as != alert.severity:
            entries.append(self._entry(alert, known_as, firing=False))
        if alert.status != "resolved":
            entries.append(self._entry(alert, alert.severity, firing=True))
        self._post(entries)

    def remind(self, alerts: list[Alert]) -> None:
        self._post([self._entry(alert, alert.severity, firing=True) for alert in alerts])

    def _post(self, entries: list[dict[str, Any]]) -> None:
        self.poster.post(f"{self.route.url.rstrip('/')}/api/v2/alerts", msgspec.json.encode(entries))

    def _entry(self, alert: Alert, severity: str, firing: bool) -> dict[str, Any]:
        now = datetime.now(UTC)  # Alertmanager compares both times with its own clock, not with the stream's
        ends = now + timedelta(seconds=self.route.refresh_s * REFRESHES_TO_EXPIRE if firing else 0)
        return {
            "labels": {
                "alertname": alert.kind,
                "severity": severity,
                "entity": alert.entity,
                "alert_id": alert.id,
                "namespace": self.namespace,
            },
            "annotations": {
                "summary": alert.summary,
                "score": str(alert.score),
                "evidence": msgspec.json.encode(alert.evidence).decode(),
                "model": alert.model or "",
            },
            "startsAt": min(alert.started_at, now),
            "endsAt": ends,
        }
