"""What readers see of a traffic partition: each sensor's health, and its last few hours."""

from datetime import datetime
from typing import Any

import msgspec
import numpy as np

from ebbwatch.compiled import Bools, Ints
from ebbwatch.events.times import NO_TIME, SECOND, to_datetime
from ebbwatch.models.traffic import episodes, recent
from ebbwatch.models.traffic.pages import rows_of
from ebbwatch.models.traffic.reports import Status
from ebbwatch.state.store import ViewChange
from ebbwatch.streams.traffic.formatter import values, values_of_each
from ebbwatch.streams.traffic.state import TrafficState

SENSORS = "sensors"
HEALTH = ("healthy", "faulty", "silent", "muted", "retired")
# A field of the report, and the upper bounds of each bin but the last.
HISTOGRAMS = {"anomaly_score": ("score", (0.5, 1.5, 3)), "speed_residual": ("pace_z", (-1.5, 0, 1.5))}
ROWS_PER_REFRESH = 100  # a change of health or of an alert does not wait for its turn

_WHY = {
    Status.IMPOSSIBLE: "impossible values",
    Status.INCONSISTENT: "measures that contradict each other",
    Status.STUCK: "stuck values",
    Status.EMPTY: "no vehicles where many are usual",
    Status.SILENT: "no readings",
    Status.OUTAGE: "no readings, like the sensors around it",
}


class SensorRow(msgspec.Struct):
    """A row of the `sensors` view, which is keyed by sensor id."""

    sensor_id: str
    health: str  # one of HEALTH
    why: str | None
    last_time: datetime | None
    observed: dict[str, float]
    expected: dict[str, float]
    anomaly_score: float
    alerts: list[str]  # "incident" and "anomaly", where one is open at this sensor
    muted_from: datetime | None
    muted_until: datetime | None
    road: str | None = None
    position_m: float | None = None
    lanes: int | None = None
    latitude: float | None = None
    longitude: float | None = None
    wait_s: float = 0  # how long its road waits for readings that come out of order


class SensorViews:
    def __init__(self, tables: TrafficState) -> None:
        self._tables = tables
        self._stale: Bools = np.zeros(0, np.bool_)
        self._shown: Ints = np.zeros(0, np.int64)  # the health that the view holds; -1 to write the row at once
        self._turn = 0
        self._removed: list[str] = []

    def stale(self) -> Bools:
        """Flags for the sensors whose rows are out of date."""
        if new := len(self._tables.places) - len(self._stale):
            self._stale = np.concatenate([self._stale, np.ones(new, np.bool_)])
            self._shown = np.concatenate([self._shown, np.full(new, -1)])
        return self._stale

    def touch(self, row: int) -> None:
        self.stale()
        self._shown[row] = -1

    def remove(self, sensor_ids: list[str]) -> None:
        self._removed += sensor_ids

    def counts(self, watermark: int) -> dict[str, float]:
        health = self._health(watermark)[self._tables.ids.ids.sizes > 0]
        return dict(zip(HEALTH, np.bincount(health, minlength=len(HEALTH)).tolist(), strict=True))

    def histograms(self) -> dict[str, dict[str, float]]:
        """Of each sensor's latest good reading. Both compare it with the usual, so a rush hour is no drift."""
        latest = self._tables.latest.rows[: len(self._tables.places)]
        good, gauges = latest["status"] == Status.GOOD, {}
        for name, (field, bounds) in HISTOGRAMS.items():
            counts = np.bincount(np.searchsorted(bounds, latest[field][good]), minlength=len(bounds) + 1)
            gauges[f"histogram_{name}"] = dict(zip([*map(str, bounds), "+Inf"], counts.tolist(), strict=True))
        return gauges

    def refresh(self, watermark: int) -> list[ViewChange]:
        waiting, health = np.flatnonzero(self.stale()), self._health(watermark)
        turn = np.roll(waiting, -int(np.searchsorted(waiting, self._turn)))[:ROWS_PER_REFRESH]
        due = np.union1d(turn, np.flatnonzero(health != self._shown))
        changes, self._removed = [ViewChange(SENSORS, removed=self._removed)] if self._removed else [], []
        if not len(due):
            return changes
        self._turn = int(turn[-1]) + 1 if len(turn) else 0
        self._stale[due], self._shown[due] = False, health[due]
        rows = [row for row in self._rows(due, health[due]) if row.sensor_id]  # one that has moved away has no id
        texts = [msgspec.json.encode(row).decode() for row in rows]
        return [*changes, ViewChange(SENSORS, [row.sensor_id for row in rows], texts)]

    def recent(self, sensor_id: str) -> list[dict[str, Any]]:
        """Up to `recent.BINS` readings, oldest first: `timestamp`, `sensor_id`, each measure and its `expected_`."""
        tables, row = self._tables, self._tables.ids.row(sensor_id)
        if row < 0:
            return []
        places = rows_of(tables.sample_pages.rows, row)
        samples = np.sort(tables.samples.rows[places[places >= 0]], order="time")
        sensor = tables.sensors.rows[row]
        start = sensor["last"] - recent.BINS * max(float(sensor["interval"]), recent.FINEST_BIN_MS)
        return [
            {"timestamp": to_datetime(sample["time"]), "sensor_id": sensor_id, **values(sample["observed"])}
            | {f"expected_{name}": value for name, value in values(sample["expected"]).items()}
            for sample in samples[(samples["time"] > max(start, 0)) & (samples["time"] <= sensor["last"])]
        ]

    def _health(self, watermark: int) -> Ints:
        size = len(self._tables.places)
        sensors = self._tables.sensors.rows[:size]
        faults = self._tables.episodes.rows[episodes.FAULT : size * episodes.KINDS : episodes.KINDS]
        health: Ints = (faults["started"] != NO_TIME).astype(np.int64)
        health[(sensors["quiet"] > 0) | (sensors["readings"] == 0)] = HEALTH.index("silent")
        health[(sensors["mute_from"] <= watermark) & (watermark < sensors["mute_until"])] = HEALTH.index("muted")
        health[sensors["retired"]] = HEALTH.index("retired")
        return health

    def _rows(self, rows: Ints, health: Ints) -> list[SensorRow]:
        tables = self._tables
        latest, sensors = tables.latest.rows[rows], tables.sensors.rows[rows]
        own = tables.episodes.rows[rows[:, None] * episodes.KINDS + np.arange(episodes.KINDS)]
        causes = np.where(sensors["quiet"] > 0, sensors["quiet"], own["cause"][:, episodes.FAULT])
        plain = (rows, health, causes, own["started"] != NO_TIME, latest["score"].astype(np.float64).round(2))
        columns = zip(
            tables.ids.ids[rows].to_list(),
            *(column.tolist() for column in (*plain, sensors[["last", "mute_from", "mute_until"]])),
            *(values_of_each(latest["observed"]), values_of_each(latest["expected"])),
            strict=True,
        )
        waits_ms, built = tables.lines.rows["wait"][tables.places["line"]], []
        for sensor_id, row, state, cause, is_open, score, (last, start, end), observed, expected in columns:
            mapped = tables.mapped[row]
            built.append(
                SensorRow(
                    sensor_id,
                    HEALTH[state],
                    _WHY.get(cause, _WHY[Status.SILENT]) if HEALTH[state] in ("faulty", "silent") else None,
                    to_datetime(last) if last > 0 else None,
                    observed,
                    expected,
                    score,
                    [name for name, holds in zip(("incident", "anomaly"), is_open, strict=False) if holds],
                    to_datetime(start) if start < end else None,
                    to_datetime(end) if start < end else None,
                    *(msgspec.structs.astuple(mapped)[1:] if mapped else ()),
                )
            )
            built[-1].wait_s = int(waits_ms[row]) / SECOND
        return built
