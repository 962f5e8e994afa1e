"""Notices to alerts: one sentence for a person, and the evidence behind it."""

import math
from typing import Any

import numpy as np

from ebbwatch.compiled import Floats, Rows
from ebbwatch.events.alerts import Alert, AlertStatus, Severity
from ebbwatch.events.times import HOUR, MINUTE, SECOND, to_datetime
from ebbwatch.models.traffic.detector import Detector
from ebbwatch.models.traffic.disorder import MAX_WAIT_MS
from ebbwatch.models.traffic.episodes import ANOMALY, FAULT, INCIDENT, Change
from ebbwatch.models.traffic.features import FEATURES, MEANINGS
from ebbwatch.models.traffic.reports import CHANNELS, FLOW, IMPLIED_SPEED, MEASURES, OCCUPANCY, SPEED, Status
from ebbwatch.streams.traffic.state import TrafficState

KINDS = {INCIDENT: "traffic.incident", ANOMALY: "traffic.anomaly", FAULT: "traffic.sensor_fault"}
FEED_LATE = "feed.late"
_NAMES = {INCIDENT: "incident", ANOMALY: "anomaly", FAULT: "fault"}
_UNITS = ("", " km/h", "%", "", " s")
_REASONS = 3
_MAX_SEPARATE_FAULTS = 3  # more sensors than this that stop together have a common cause

Told = tuple[str, dict[str, Any]]  # a summary and its evidence


def values(channels: Floats) -> dict[str, float]:
    """The measures that are present, by name."""
    return values_of_each(channels[None])[0]


def values_of_each(rows: Floats) -> list[dict[str, float]]:
    return [
        {name: value for name, value in zip(MEASURES, row, strict=False) if math.isfinite(value)}
        for row in rows.astype(float).round(1).tolist()
    ]


def duration(span_ms: float) -> str:
    if span_ms < 2 * HOUR:
        minutes = max(round(span_ms / MINUTE), 1)
        return f"{minutes} minute{'s' * (minutes > 1)}"
    return f"{span_ms / HOUR:.0f} hours" if span_ms < 48 * HOUR else f"{span_ms / HOUR / 24:.0f} days"


def is_outage(stopped: int, present: int) -> bool:
    return stopped > _MAX_SEPARATE_FAULTS or 2 * stopped > present


def outage(stopped: int, present: int, span_ms: int) -> str:
    return f"{stopped:,} of {present:,} traffic sensors have sent nothing for {duration(span_ms)}."


def silence(place: str, last_ms: int, time_ms: int) -> Told:
    evidence = {"fault": "silent", "last_reading": to_datetime(last_ms).isoformat()}
    return f"Sensor {place} has sent nothing for {duration(time_ms - last_ms)}.", evidence


class Formatter:
    def __init__(self, tables: TrafficState, detector: Detector, model_id: str | None) -> None:
        self._tables, self._detector, self._model_id = tables, detector, model_id

    def alert(self, notice: Any, reports: Rows, links: Rows, features: Floats, chances: Floats) -> Alert:
        row, sensor, kind, change, started, first, last, cause, peak = notice.item()
        report, link, status = reports[row], links[row], _status(change, started == reports[row]["time"])
        time_ms = max(int(report["time"]), started)
        if change >= Change.ENDED:
            summary, evidence = self._ending(sensor, kind, change, time_ms - started, report)
        elif kind == FAULT:
            summary, evidence = self._fault(sensor, report)
        elif change == Change.GREW:
            summary, evidence = self._growth(sensor, kind, first, last, report)
        elif kind == ANOMALY:
            summary, evidence = self._anomaly(sensor, report)
        else:
            summary, evidence = self._incident(sensor, report, link, features)
            time_ms = int(link["time"])

        if kind == FAULT:
            evidence["fault"] = Status(cause).name.lower()
        else:
            evidence["extent"] = self._extent(first, last)
        if mapped := self._tables.mapped[sensor]:
            evidence |= {"road": mapped.road, "position_m": mapped.position_m}
        severity: Severity = "critical" if kind == INCIDENT else "info" if change == Change.SHIFTED else "warning"
        return Alert.of(
            *(KINDS[kind], status, self._id(sensor)),
            time_ms=time_ms,
            started_ms=started,
            severity=severity,
            score=peak,
            summary=summary,
            evidence=evidence,
            model=self._model_id,
        )

    def lateness(self, line: Any, name: str, status: AlertStatus, time_ms: int) -> Alert:
        """About the road, or the sensor on none, that is called `name`."""
        share, wait_ms = float(line["late_share"]), int(line["wait"])
        summary = (
            f"{share:.0%} of the readings of {name} come too late to be put in order, so incidents there may be "
            f"missed. Check its sensors' clocks, and send each reading within {duration(MAX_WAIT_MS)}."
        )
        return Alert.of(
            FEED_LATE,
            status,
            name,
            time_ms=max(time_ms, line["late_since"]),
            started_ms=int(line["late_since"]),
            severity="warning",
            score=share,
            summary=summary if status == "open" else f"The readings of {name} no longer come too late.",
            evidence={"late_share": round(share, 3), "wait_s": wait_ms / SECOND},
            model=self._model_id,
        )

    def _incident(self, sensor: int, report: Any, link: Any, features: Floats) -> Told:
        beyond = self._id(int(link["downstream"]))
        pushes = self._detector.predictor.contributions(features[link["features"]][None], 1)[0]
        why = [
            MEANINGS[FEATURES[column]] for column in np.argsort(-pushes, kind="stable")[:_REASONS] if pushes[column] > 0
        ]
        observed, expected = values(np.array([link["flow"], link["speed"]])), values(np.array([link["expected_flow"]]))
        summary = f"Likely blockage between {self._place(sensor)} and {beyond}: {_against(report, _slowing(report))}"
        if "flow" in observed and "flow" in expected:
            summary += f", and flow beyond it is {observed['flow']:.0f} where {expected['flow']:.0f} is usual"
        downstream = {"sensor_id": beyond, "observed": observed, "expected": expected}
        return f"{summary}.", self._readings(report) | {"downstream": downstream, "why": why}

    def _anomaly(self, sensor: int, report: Any) -> Told:
        channel = int(report["channel"])
        evidence = self._readings(report) | {"measure": CHANNELS[channel]}
        if report["shift"]:
            side = "above" if report["shift"] > 0 else "below"
            why = f"{_words(channel)} has stayed {side} its usual for two days or more"
            summary = f"Lasting change at {self._place(sensor)}: {why}, so its baseline is being learned again."
            return summary, evidence | {"lasting_shift": True, "why": [why]}
        why = _against(report, channel)
        return f"Unusual traffic at {self._place(sensor)}: {why}.", evidence | {"why": [why]}

    def _growth(self, sensor: int, kind: int, first: int, last: int, report: Any) -> Told:
        extent, reached = self._extent(first, last), self._id(int(report["sensor"]))
        what = "The queue behind the incident" if kind == INCIDENT else "The unusual traffic"
        why = _against(report, _slowing(report) if kind == INCIDENT else int(report["channel"]))
        summary = f"{what} at {self._place(sensor)} now covers {extent['length_m'] / 1000:.1f} km, to {reached}: {why}."
        return summary, self._readings(report) | {"why": [why]}

    def _fault(self, sensor: int, report: Any) -> Told:
        place, seen, channel = self._place(sensor), report["observed"], int(report["channel"])
        match Status(report["status"]):
            case Status.SILENT:
                return silence(place, int(report["serial"]), int(report["time"]))
            case Status.IMPOSSIBLE:
                fault = f"reports an impossible {_words(channel)} of {_amount(channel, seen[channel])}"
            case Status.INCONSISTENT:
                fault = f"reports a flow of {seen[FLOW]:.0f} with {_words(channel)} {_amount(channel, seen[channel])}"
            case Status.STUCK if channel == IMPLIED_SPEED:
                fault = "is stuck on the same reading"
            case Status.STUCK:
                fault = f"is stuck on {_words(channel)} {_amount(channel, seen[channel])}"
            case _:
                usual = report["expected"][FLOW]
                fault = f"counts no vehicles where {usual:.0f} are usual: it is dead, or the road is shut"
        return f"Sensor {place} {fault}.", self._readings(report)

    def _ending(self, sensor: int, kind: int, change: int, lasted_ms: int, report: Any) -> Told:
        what = f"The {_NAMES[kind]} at {self._place(sensor)}"
        if change == Change.LOST:
            return f"{what} can no longer be followed: the sensor has gone silent.", {"ended_by": "silence"}
        if change == Change.CLEARED:
            return f"{what} is closed: the sensor was muted, reset or retired.", {"ended_by": "operator"}
        if change == Change.WITHDRAWN:
            return f"{what} is withdrawn: the stream had followed a wrong date.", {"ended_by": "wrong_time"}
        if change == Change.MOVED:
            return f"{what} is closed, as the sensor map has changed. It opens again if it holds.", {"ended_by": "map"}
        if report["shift"] and kind == ANOMALY:
            return f"{what} is the new usual.", self._readings(report) | {"ended_by": "lasting_shift"}
        return f"{what} is over after {duration(lasted_ms)}.", self._readings(report) | {"ended_by": "recovery"}

    def _readings(self, report: Any) -> dict[str, Any]:
        observed, expected = values(report["observed"]), values(report["expected"])
        return {"sensor_id": self._id(int(report["sensor"])), "observed": observed, "expected": expected}

    def _extent(self, first: int, last: int) -> dict[str, Any]:
        positions = self._tables.places["position"]
        return {"from": self._id(first), "to": self._id(last), "length_m": float(positions[last] - positions[first])}

    def _id(self, sensor: int) -> str:
        return self._tables.ids.ids.text(sensor)

    def _place(self, sensor: int) -> str:
        mapped = self._tables.mapped[sensor]
        return f"{mapped.sensor_id} ({mapped.road}, km {mapped.position_m / 1000:.1f})" if mapped else self._id(sensor)


def _status(change: int, is_new: bool) -> AlertStatus:
    if change >= Change.ENDED:
        return "resolved"
    return "open" if change == Change.OPENED or (change == Change.SHIFTED and is_new) else "update"


def _slowing(report: Any) -> int:
    """The measure that best shows a queue."""
    present = (channel for channel in (SPEED, *range(OCCUPANCY, IMPLIED_SPEED)) if report["observed"][channel] >= 0)
    return next(present, FLOW)


def _against(report: Any, channel: int) -> str:
    observed, expected = report["observed"][channel], report["expected"][channel]
    if channel == IMPLIED_SPEED:
        return f"{_against(report, _slowing(report))}, at a flow of {report['observed'][FLOW]:.0f}"
    return f"{_words(channel)} is {_amount(channel, observed)} where {_amount(channel, expected)} is usual"


def _words(channel: int) -> str:
    return CHANNELS[channel].replace("_", " ")


def _amount(channel: int, value: float) -> str:
    number = (
        f"{value:.1f}".removesuffix(".0") if abs(value) < 10 else f"{value:,.0f}" if value < 1e9 else f"{value:.2g}"
    )
    return number + _UNITS[channel]
