"""Finding alerts in the partitions' views, and recording what people say of them."""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from operator import itemgetter
from typing import Any, Literal

import msgspec
import polars as pl

from ebbwatch.consumers.commands import submit
from ebbwatch.engine.alert_views import LOGGED_KINDS
from ebbwatch.engine.stored import partition_of
from ebbwatch.errors import NotFoundError
from ebbwatch.events.alerts import Alert, Severity
from ebbwatch.events.controls import MARK, Control
from ebbwatch.events.stream import MONITOR_KINDS, STREAMS
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import now_ms, to_datetime, to_ms
from ebbwatch.settings import Settings
from ebbwatch.state import queries
from ebbwatch.state.metadata import ALERTS, MARKS, OPEN_ALERTS, Metadata
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import PartitionId, Store
from ebbwatch.web.backend.ranked import TOP, Place, Ranked, descending, from_cursor, to_cursor
from ebbwatch.web.backend.streams import Streams

MOST_SEARCHED = 6_000  # for one page, so that a filter which few alerts pass still answers quickly

Verdict = Literal["real", "false"]


class MarkedAlert(Alert, frozen=True):
    """An alert as it last stood, with what people have said about it."""

    acknowledged_at: datetime | None = None
    verdict: Verdict | None = None


class AlertPage(msgspec.Struct):
    """Newest first. A page may be short: the list goes on until `next` is null."""

    alerts: list[MarkedAlert]
    next: str | None


class _Mark(msgspec.Struct):
    acknowledged_at: datetime | None = None
    verdict: Verdict | None = None
    # Of a traffic alert, for the incident log.
    sensor_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None


@dataclass(frozen=True)
class Filter:
    kinds: Collection[str] = ()
    status: Literal["open", "resolved"] | None = None
    severity: Severity | None = None
    entity: str | None = None
    since: datetime | None = None  # by opening time
    until: datetime | None = None

    def passes(self, alert: Alert) -> bool:
        return (
            (not self.kinds or alert.kind in self.kinds)
            and self.status in (None, "resolved" if alert.status == "resolved" else "open")
            and self.severity in (None, alert.severity)
            and self.entity in (None, alert.entity)
        )


class Alerts:
    def __init__(self, settings: Settings, store: Store, streams: Streams) -> None:
        self._settings, self._store, self._streams = settings, store, streams

    def page(self, wanted: Filter, limit: int, cursor: str | None = None, stream: str | None = None) -> AlertPage:
        after, timezone = from_cursor(cursor), self._streams.timezone if wanted.since or wanted.until else "UTC"
        if wanted.until:
            after = min(after, (to_ms(wanted.until, timezone) - 0.5, ""))
        floor = to_ms(wanted.since, timezone) - 0.5 if wanted.since else -1
        sources = [each for name in ([stream] if stream else STREAMS) for each in self._sources(name, wanted, after)]
        found: list[MarkedAlert] = []
        for searched, (place, alert, partition_id) in enumerate(heapq.merge(*sources, key=itemgetter(0), reverse=True)):
            if place[0] < floor:
                break
            if place == after:  # an open alert is in two views
                continue
            passes = wanted.passes(alert)
            if (passes and len(found) == limit) or searched >= MOST_SEARCHED:
                return AlertPage(found, to_cursor(after))
            if passes:
                found.append(self._marked(alert, partition_id))
            after = place
        return AlertPage(found, None)

    def all_open(self, stream: str, *kinds: str) -> list[MarkedAlert]:
        page = self.page(Filter(kinds, "open"), MOST_SEARCHED, stream=stream)
        found = page.alerts
        while page.next:
            page = self.page(Filter(kinds, "open"), MOST_SEARCHED, page.next, stream)
            found += page.alerts
        return found

    def beside(self, sensor_id: str, since: datetime) -> list[Alert]:
        """The alerts in a sensor's partition, which holds its whole road."""
        partition_id = partition_of(self._store, "traffic", sensor_id, self._streams.setup("traffic").sensors)
        recent = (each.row for each in descending(self._store, partition_id, ALERTS, _parse, TOP))
        return list(takewhile(lambda alert: alert.started_at >= since, recent))

    def get(self, alert_id: str) -> MarkedAlert:
        return self._marked(*self._find(alert_id))

    def acknowledge(self, alert_id: str) -> bool:
        """True once it is committed, and False if it is still queued. The first acknowledgement stands."""
        alert, partition_id = self._find(alert_id)
        if self._marked(alert, partition_id).acknowledged_at:
            return True
        return self._mark(alert, partition_id, acknowledged_at=datetime.now(UTC).replace(microsecond=0))

    def judge(self, alert_id: str, verdict: Verdict) -> bool:
        return self._mark(*self._find(alert_id), verdict=verdict)

    def incident_log(self) -> pl.DataFrame:
        """The traffic alerts that were marked real. One that is still open ends at its road's latest reading."""
        rows = []
        for partition_id, metadata in self._all_metadata("traffic"):
            for alert_id, text in self._store.view(partition_id, MARKS).items():
                mark = msgspec.json.decode(text, type=_Mark)
                if mark.verdict == "real" and mark.start:
                    alert = self._lookup(partition_id, alert_id)
                    end = alert.time if alert and alert.status == "resolved" else mark.end
                    rows.append((mark.start, end or max(mark.start, to_datetime(metadata.last_event)), mark.sensor_id))
        moment = pl.Datetime("ms", "UTC")
        return pl.DataFrame(sorted(rows), {"start": moment, "end": moment, "sensor_id": pl.String}, orient="row")

    def _sources(self, stream: str, wanted: Filter, after: Place) -> Iterator[Iterator[Ranked[Alert]]]:
        """Only the views that can hold a match. The monitor's alerts, about any entity, are in partition 0."""
        kinds, all_metadata = wanted.kinds or STREAMS.alert_kinds, self._all_metadata(stream)
        spec = STREAMS[stream]
        homes = set(range(len(all_metadata))) if set(kinds) & set(spec.alert_kinds) else set()
        if homes and wanted.entity is not None:
            homes = set(
                self._streams.setup(stream).sensors.partitions(Texts.of([wanted.entity]), len(all_metadata)).tolist()
            )
        if set(kinds) & {*MONITOR_KINDS, *(spec.alert_kinds if spec.watcher else ())}:
            homes.add(0)
        for partition_id, metadata in all_metadata:
            if partition_id.partition in homes:
                if wanted.status != "open":
                    yield descending(self._store, partition_id, ALERTS, _parse, after)
                if wanted.status != "resolved" and any(metadata.open_alerts.get(kind) for kind in kinds):
                    yield descending(self._store, partition_id, OPEN_ALERTS, _parse, after)

    def _all_metadata(self, stream: str) -> list[tuple[PartitionId, Metadata]]:
        return [
            (PartitionId(stream, number), metadata)
            for number, metadata in enumerate(queries.read_metadata(self._store, stream))
        ]

    def _find(self, alert_id: str) -> tuple[Alert, PartitionId]:
        for stream in STREAMS:
            for partition_id in Registry(self._store).partition_ids(stream):
                if alert := self._lookup(partition_id, alert_id):
                    return alert, partition_id
        raise NotFoundError(f"There is no alert {alert_id!r} among the open and the recent ones.")

    def _lookup(self, partition_id: PartitionId, alert_id: str) -> Alert | None:
        text = self._store.lookup(partition_id, ALERTS, alert_id) or self._store.lookup(
            partition_id, OPEN_ALERTS, alert_id
        )
        return _decode(text) if text else None

    def _marked(self, alert: Alert, partition_id: PartitionId) -> MarkedAlert:
        mark = msgspec.json.decode(self._store.lookup(partition_id, MARKS, alert.id) or "{}", type=_Mark)
        return MarkedAlert(**msgspec.structs.asdict(alert), acknowledged_at=mark.acknowledged_at, verdict=mark.verdict)

    def _mark(self, alert: Alert, partition_id: PartitionId, **details: Any) -> bool:
        if alert.kind in LOGGED_KINDS:
            details |= {"sensor_id": alert.entity, "start": alert.started_at}
            details |= {"end": alert.time} if alert.status == "resolved" else {}
        control = Control(MARK, alert.id, now_ms(), details)
        return submit(self._settings, partition_id.stream, control, [partition_id.partition])


_decode = msgspec.json.Decoder(Alert).decode


def _parse(text: str) -> tuple[str, Alert]:
    alert = _decode(text)
    return alert.id, alert
