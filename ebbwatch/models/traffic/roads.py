"""The third stage: gather each road's interval, and describe every link between two healthy neighbours."""

import math
from typing import Any

import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints, Rows, kernel, subkernel
from ebbwatch.events.times import MINUTE, NEVER, NO_TIME, SECOND
from ebbwatch.models.traffic.features import SIGNALS, describe_link, follow_signals, is_eventful, is_miscounted
from ebbwatch.models.traffic.reports import FLOW, NONE, SPEED, Status, wide
from ebbwatch.models.traffic.storage import STORAGE, follow_storage

MAX_GRACE_MS = MINUTE
TIMER_STEP_MS = 5 * SECOND  # roads that are due at nearly the same time share one search
UPSTREAM, DOWNSTREAM = wide(0), wide(1)
MAX_LINK_M = 10_000
CLOSURE_MS = 10 * MINUTE  # for this long, an empty road beyond a queue may be a closure and not a dead sensor

ROAD = np.dtype([("time", "<i8"), ("due", "<i8"), ("member", "<i4"), ("awaited", "<i4")])
BLANK_ROAD = {"time": NO_TIME, "due": NEVER}
STATION = np.dtype([*SIGNALS, *STORAGE, ("pending", "?")])

# One for each scored report: its place in its frame, which is one interval of one road, and its link.
LINK = np.dtype(
    [
        ("time", "<i8"),  # of the newer of the two readings
        ("downstream", "<i4"),  # NONE where an incident cannot be told
        ("features", "<i4"),  # the row of features; NONE on a link where nothing is happening
        ("flow", "<f4"),  # these three are the downstream sensor's
        ("expected_flow", "<f4"),
        ("speed", "<f4"),
        ("ends_frame", "?"),
    ]
)


@kernel
def gather(
    reports: Rows,
    watermark: Ints,
    places: Rows,
    roads: Rows,
    roads_dirty: Bools,
    latest: Rows,
    latest_dirty: Bools,
    stations: Rows,
    stations_dirty: Bools,
    scored: Rows,
    links: Rows,
    features: Floats,
) -> tuple[int, int]:
    """Write reports to `scored` a frame at a time, from upstream down. Returns the rows of it and of `features`."""
    used = np.zeros(2, np.int64)
    row, next_due, ready = 0, NO_TIME, NONE
    while row < len(reports) or ready != NONE:
        if ready != NONE:
            _score_frame(roads[ready], places, latest, stations, stations_dirty, scored, links, features, used)
            roads_dirty[ready], ready = True, NONE
            continue
        report, now = reports[row], watermark[row]
        if now >= next_due:
            ready, next_due = _first_due(roads, now)
            continue
        sensor, time, status, interval = report["sensor"], report["time"], report["status"], report["interval"]
        if status == Status.SKIPPED.value or status == Status.GAP.value:
            row += 1
            continue

        number = places[sensor]["road"]
        joins = number != NONE and status < Status.SILENT.value and not report["alone"]
        if number != NONE:
            road = roads[number]
            is_next = joins and time >= road["time"] + max(0.9 * interval, 1.0)
            if road["due"] != NEVER and (stations[sensor]["pending"] or is_next):
                ready = number  # this report belongs to the road's next frame, and waits for this one
                continue
        if joins:
            road = roads[number]
            if road["due"] == NEVER:
                _open_frame(road, wide(sensor), time, places, latest)
                grace = wide(min(interval / 2, MAX_GRACE_MS))
                road["due"] = ((max(now, time) + grace) // TIMER_STEP_MS + 1) * TIMER_STEP_MS
                next_due = min(next_due, road["due"])
            road["awaited"] -= _is_awaited(latest[sensor], road["time"])
            follow_signals(stations[sensor], report)
            stations[sensor]["pending"] = stations_dirty[sensor] = roads_dirty[number] = True
            ready = number if road["awaited"] <= 0 else NONE
        else:
            link, scored[used[0]] = links[used[0]], report
            link["time"], link["downstream"], link["features"], link["ends_frame"] = time, NONE, NONE, True
            used[0] += 1
        latest[sensor], latest_dirty[sensor] = report, True
        row += 1
    return used[0], used[1]


@subkernel
def _first_due(roads: Rows, now: int) -> tuple[int, int]:
    """A road whose grace is over, or NONE, and the time at which to look again."""
    soonest = NEVER
    for number in range(len(roads)):
        if roads[number]["due"] <= now:
            return number, now
        soonest = min(soonest, roads[number]["due"])
    return NONE, soonest


@subkernel
def _is_awaited(report: Any, time: int) -> bool:
    return bool(report["status"] <= Status.SUSPECT.value and 0 < time - report["time"] <= 3 * report["interval"])


@subkernel
def _open_frame(road: Any, sensor: int, time: int, places: Rows, latest: Rows) -> None:
    road["time"], road["member"], road["awaited"] = time, sensor, 0
    while places[sensor]["upstream"] != NONE:
        sensor = places[sensor]["upstream"]
    while sensor != NONE:
        road["awaited"] += _is_awaited(latest[sensor], time)
        sensor = places[sensor]["downstream"]


@subkernel
def _score_frame(
    road: Any,
    places: Rows,
    latest: Rows,
    stations: Rows,
    dirty: Bools,
    scored: Rows,
    links: Rows,
    features: Floats,
    used: Ints,
) -> None:
    road["due"] = NEVER
    sensor, start = wide(road["member"]), used[0]
    while places[sensor]["upstream"] != NONE:
        sensor = places[sensor]["upstream"]
    while sensor != NONE:
        if stations[sensor]["pending"]:
            stations[sensor]["pending"], dirty[sensor] = False, True
            report, link = latest[sensor], links[used[0]]
            scored[used[0]] = report
            used[0] += 1
            link["time"], link["downstream"], link["features"] = report["time"], NONE, NONE
            down = NONE
            if report["status"] == Status.GOOD.value and not math.isnan(stations[sensor]["pace"]):
                down = _neighbour(sensor, DOWNSTREAM, places, latest, stations)
            if down != NONE:
                beyond = latest[down]
                link["time"], link["downstream"] = max(report["time"], beyond["time"]), down
                link["flow"], link["expected_flow"] = beyond["observed"][FLOW], beyond["expected"][FLOW]
                link["speed"] = beyond["observed"][SPEED]
                follow_storage(stations[sensor], report, beyond, places[down]["position"] - places[sensor]["position"])
        sensor = places[sensor]["downstream"]
    for row in range(start, used[0]):
        link, up = links[row], wide(scored[row]["sensor"])
        link["ends_frame"], down = row == used[0] - 1, wide(link["downstream"])
        if down != NONE and is_eventful(stations[up], latest[up], stations[down], latest[down]):
            after = _neighbour(down, DOWNSTREAM, places, latest, stations)
            if is_miscounted(stations[up], latest[up], stations[down], latest[down], after == NONE):
                continue
            before = _neighbour(up, UPSTREAM, places, latest, stations)
            describe_link(features, used[1], latest, stations, before, up, down, after)
            link["features"] = used[1]
            used[1] += 1


@subkernel
def _neighbour(sensor: int, way: int, places: Rows, latest: Rows, stations: Rows) -> int:
    """The next sensor with a good reading of about the same time. Roadworks, which are muted, end the search."""
    report, other, emptied = latest[sensor], sensor, NONE
    while True:
        other = places[other]["downstream"] if way == DOWNSTREAM else places[other]["upstream"]
        if other == NONE or abs(places[other]["position"] - places[sensor]["position"]) > MAX_LINK_M:
            return emptied
        theirs = latest[other]
        if theirs["status"] == Status.MUTED.value:
            return NONE
        if abs(theirs["time"] - report["time"]) <= 1.5 * max(theirs["interval"], report["interval"]):
            if theirs["status"] == Status.GOOD.value and not math.isnan(stations[other]["pace"]):
                return wide(other)
            just_emptied = theirs["status"] == Status.EMPTY.value
            just_emptied &= theirs["time"] - stations[other]["time"] <= CLOSURE_MS + theirs["interval"]
            if just_emptied and emptied == NONE:
                emptied = other
