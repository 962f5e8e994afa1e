"""Readings that cannot be true: impossible values, measures that contradict each other, and values that stick."""

from typing import Any

import numpy as np

from ebbwatch.compiled import subkernel
from ebbwatch.events.times import DAY, HOUR, MINUTE, SECOND
from ebbwatch.models.traffic.reports import DENSITY, FLOW, IMPLIED_SPEED, OCCUPANCY, SPEED, TRAVEL_TIME, Status, wide

MAX_FLOW_PER_LANE_HOUR = 3_600
LANES_IF_UNKNOWN = 7
MAX_SPEED = 250
MAX_DENSITY = 5_000
MAX_TRAVEL_TIME_S = DAY / SECOND


@subkernel
def diagnose(sensor: Any, report: Any, lanes: int) -> int:
    """The reading's status."""
    seen = report["observed"]
    if seen[SPEED] <= 0 and (seen[FLOW] == 0 or (seen[SPEED] == 0 and seen[FLOW] < 5 and not sensor["crawling"])):
        seen[SPEED] = np.nan  # how many feeds say that there was no vehicle to time
    span_ms = max(sensor["interval"], 20.0 * SECOND) if sensor["readings"] > 2 else HOUR
    status = _contradiction(sensor, report, span_ms, lanes if lanes > 0 else LANES_IF_UNKNOWN)
    if status == Status.GOOD.value:
        status = _repetition(sensor, report)
    if status >= Status.IMPOSSIBLE.value:
        sensor["strikes"], sensor["fault_time"] = min(sensor["strikes"] + 3, 15), report["time"]
        return status
    if _is_blank_speed(sensor, report):
        return Status.SUSPECT.value
    sensor["crawling"] = seen[SPEED] < 30 or seen[OCCUPANCY] > 30
    # Between corrupt readings, those that could be true mostly are not.
    on_probation = sensor["strikes"] > 3 and report["time"] - sensor["fault_time"] < 15 * MINUTE
    sensor["strikes"] = max(sensor["strikes"] - 1, 0)
    return Status.SUSPECT.value if on_probation else status


@subkernel
def _is_blank_speed(sensor: Any, report: Any) -> bool:
    """With no count, a speed of 0 that no queue led up to means no vehicle, or a dead sensor."""
    seen = report["observed"]
    return bool(seen[SPEED] == 0 and np.isnan(seen[FLOW]) and not sensor["crawling"] and not seen[OCCUPANCY] > 30)


@subkernel
def _contradiction(sensor: Any, report: Any, span_ms: float, lanes: int) -> int:
    seen = report["observed"]
    max_flow = lanes * (2 + MAX_FLOW_PER_LANE_HOUR * span_ms / HOUR)
    for measure in range(IMPLIED_SPEED):
        limit = max_flow if measure == FLOW else MAX_SPEED if measure == SPEED else 100.0
        limit = MAX_DENSITY if measure == DENSITY else MAX_TRAVEL_TIME_S if measure == TRAVEL_TIME else limit
        if seen[measure] < 0 or seen[measure] > limit or (measure == TRAVEL_TIME and seen[measure] == 0):
            report["channel"] = measure
            return Status.IMPOSSIBLE.value
    # One vehicle can straddle two intervals, and a queue that was crawling can come to a stop.
    straddle = 0.0 if sensor["strikes"] > 3 else max(100 * SECOND / max(sensor["interval"], 20 * SECOND), 1.0)
    if seen[FLOW] == 0 and seen[OCCUPANCY] > straddle:
        if not sensor["crawling"]:
            report["channel"] = OCCUPANCY
            return Status.INCONSISTENT.value
        seen[SPEED] = 0 if sensor["values"][SPEED] >= 0 else np.nan
    busy = seen[FLOW] >= 10 and seen[FLOW] * HOUR / span_ms > 1_800
    if (seen[FLOW] >= 5 and seen[SPEED] == 0) or (busy and seen[OCCUPANCY] == 0):
        report["channel"] = SPEED if seen[SPEED] == 0 else OCCUPANCY
        return Status.INCONSISTENT.value
    return Status.GOOD.value


@subkernel
def _repetition(sensor: Any, report: Any) -> int:
    """A value is stuck when it repeats for much longer than it ever does on this sensor."""
    measures = repeating = 0
    shortest, alone = np.inf, -1
    for measure in range(IMPLIED_SPEED):
        value, run = report["observed"][measure], wide(sensor["repeats"][measure])
        if np.isnan(value):
            continue
        usual = wide(sensor["usual_repeats"][measure])
        blank = measure == SPEED and _is_blank_speed(sensor, report)
        if value == sensor["values"][measure] and (value > 0 or blank):
            run = min(run + 1, 20_000)
        else:
            sensor["usual_repeats"][measure], run = max(usual, min(run, 2 * usual + 4)), 0
        sensor["values"][measure], sensor["repeats"][measure] = value, run
        measures += value > 0
        repeating += run > 0 and not blank
        if run > 0:
            shortest = min(shortest, run)
        # Small counts repeat by chance, and small occupancies through rounding.
        needed = 6 if value >= 20 and measure == FLOW else 12 if value >= 5 or blank else 120
        if report["observed"][FLOW] == 0:  # a standstill, until it has lasted too long for one
            needed = max(needed, int(HOUR / max(sensor["interval"], SECOND)))
        if run >= max(needed, 3 * usual) and run * sensor["interval"] >= 20 * MINUTE:
            alone = measure
    frozen = measures > 1 and repeating == measures and not report["observed"][FLOW] < 3
    if alone >= 0 or (frozen and shortest >= 5):
        report["channel"] = alone if alone >= 0 and not frozen else IMPLIED_SPEED
        return Status.STUCK.value
    return Status.SUSPECT.value if frozen else Status.GOOD.value
