"""The last stage: one alert for one event. It opens, grows over neighbouring sensors, and resolves."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints, Rows, kernel, subkernel
from ebbwatch.events.times import DAY, HOUR, MINUTE, NO_TIME
from ebbwatch.models.traffic.health import MAX_STEP_MS
from ebbwatch.models.traffic.reports import FLOW, NONE, SPEED, Status, wide
from ebbwatch.models.traffic.scales import is_volume

INCIDENT, ANOMALY, FAULT = range(3)
KINDS = 3
Limits = tuple[float, float, float]  # the incident threshold, the anomaly bar, and a sensor's anomalies a day


class Change(IntEnum):
    OPENED = 0
    GREW = 1
    SHIFTED = 2
    ENDED = 3
    LOST = 4  # its sensor stopped reporting
    CLEARED = 5  # by an operator
    WITHDRAWN = 6  # it opened at a wrong date
    MOVED = 7  # its sensor has gone to another partition


QUEUE_SLOWDOWN = 0.3  # a pace this far below the expected is a queue: about a quarter slower
SEARCH_M = 15_000
SAME_BLOCKAGE_M = 1_000
SAME_ANOMALY_M = 5_000
AFTERMATH_MS = 30 * MINUTE
CONFIRM_MS = 4 * MINUTE  # an anomaly must last this long, which also lets an incident speak first
STILL_ODD = 0.6  # the share of the opening score that keeps an anomaly open
BAR_STEP = 0.15  # each opening raises the sensor's bar by this share, and time lowers it again
FREE_OPENINGS = 3  # a budget is an average, so a few may come close together

# A row for each sensor and kind. A closed episode keeps `active`, which tells when it ended.
EPISODE = np.dtype(
    [
        ("started", "<i8"),
        ("active", "<i8"),  # the latest sign of it
        ("since", "<i8"),  # incident: last seen blocked; anomaly and fault: first sign, before it opens
        ("first", "<i4"),  # the extent, from upstream to downstream
        ("last", "<i4"),
        ("peak", "<f4"),
        ("wariness", "<f4"),  # the adaptive threshold: after each opening, anomalies need more and faults end later
        ("cause", "u1"),
    ]
)
BLANK_EPISODE = {"started": NO_TIME, "active": NO_TIME, "since": NO_TIME}
NOTICE = np.dtype(
    [
        *((name, "<i8") for name in ("row", "sensor", "kind", "change", "started", "first", "last", "cause")),
        ("peak", "<f8"),
    ]
)


def notices_of(
    scored: Rows, links: Rows, chances: Floats, places: Rows, episodes: Rows, dirty: Bools, limits: Limits
) -> Rows:
    """Follow the episodes through some frames, and return a notice for each change to an alert."""
    notices = np.empty(2 * KINDS * len(scored), NOTICE)
    return notices[: _track(scored, links, chances, places, episodes, dirty, *limits, notices)]


@kernel
def _track(
    scored: Rows,
    links: Rows,
    chances: Floats,
    places: Rows,
    episodes: Rows,
    dirty: Bools,
    threshold: float,
    bar: float,
    anomalies_per_day: float,
    notices: Rows,
) -> int:
    used, start = np.zeros(2, np.int64), 0  # the notices so far, and how many came before this frame
    for end in range(len(scored)):
        if not links[end]["ends_frame"]:
            continue
        for row in range(start, end + 1):
            report, chance = scored[row], chances[row]
            queued = report["status"] == Status.GOOD.value and report["pace"] < report["expected_pace"] - QUEUE_SLOWDOWN
            if places[report["sensor"]]["road"] != NONE and (queued or chance >= threshold / 2):
                # Of two neighbouring links that both look blocked, the likelier one names the place.
                opens = chance >= threshold and not (row < end and chances[row + 1] > chance)
                _follow_incident(row, report, chance, queued, opens, threshold, places, episodes, dirty, notices, used)
        for row in range(start, end + 1):
            report = scored[row]
            at = report["sensor"] * KINDS
            own = episodes[at + ANOMALY]
            if report["score"] >= STILL_ODD * bar or own["since"] != NO_TIME or report["shift"] != 0:
                _follow_anomaly(row, report, bar, anomalies_per_day, places, episodes, dirty, notices, used)
            own = episodes[at + FAULT]
            if report["status"] >= Status.IMPOSSIBLE.value or own["since"] != NO_TIME:
                dirty[at + FAULT] = True
                _follow_fault(row, report, places, episodes, notices, used)
            for kind in range(KINDS):
                if report["status"] == Status.REWOUND.value:
                    own, dirty[at + kind] = episodes[at + kind], True
                    own["active"], own["since"] = min(own["active"], report["time"]), min(own["since"], report["time"])
                if episodes[at + kind]["started"] != NO_TIME:
                    change = _ending(episodes[at + kind], kind, report)
                    if change != NONE:
                        _notify(notices, used, row, at + kind, episodes[at + kind], change)
                        dirty[at + kind] = True
        start, used[1] = end + 1, used[0]
    return int(used[0])


@subkernel
def _notify(notices: Rows, used: Ints, row: int, at: int, episode: Any, change: int) -> None:
    if change == Change.GREW.value and used[0] > used[1]:
        before = notices[used[0] - 1]
        used[0] -= before["change"] == change and before["sensor"] * KINDS + before["kind"] == at  # one update will do
    notice = notices[used[0]]
    used[0] += 1
    notice["row"], notice["sensor"], notice["kind"], notice["change"] = row, at // KINDS, at % KINDS, change
    notice["started"], notice["first"], notice["last"] = episode["started"], episode["first"], episode["last"]
    notice["peak"], notice["cause"] = episode["peak"], episode["cause"]
    if change >= Change.ENDED.value:
        episode["started"] = episode["since"] = NO_TIME


@subkernel
def _open(episode: Any, report: Any, score: float) -> None:
    episode["started"] = episode["active"] = report["time"]
    episode["first"] = episode["last"] = report["sensor"]
    episode["peak"], episode["cause"] = score, report["status"]


@subkernel
def _nearby(report: Any, kind: int, reach_m: float, ended_ms: int, places: Rows, episodes: Rows) -> int:
    """The row of an episode that is open, or ended within `ended_ms`, and whose extent is beside or near a sensor."""
    sensor = wide(report["sensor"])
    place = places[sensor]
    for downstream in range(2):
        other = sensor
        while other != NONE and abs(places[other]["position"] - place["position"]) <= SEARCH_M:
            episode = episodes[other * KINDS + kind]
            if episode["started"] != NO_TIME or abs(report["time"] - episode["active"]) < ended_ms:
                first, last = places[episode["first"]], places[episode["last"]]
                beside = place["downstream"] == episode["first"] or place["upstream"] == episode["last"]
                if beside or first["position"] - reach_m <= place["position"] <= last["position"] + reach_m:
                    return int(other * KINDS + kind)
            other = places[other]["upstream"] if downstream else places[other]["downstream"]
    return NONE


@subkernel
def _follow_incident(
    row: int,
    report: Any,
    chance: float,
    queued: bool,
    opens: bool,
    threshold: float,
    places: Rows,
    episodes: Rows,
    dirty: Bools,
    notices: Rows,
    used: Ints,
) -> None:
    sensor, time = report["sensor"], report["time"]
    at = _nearby(report, wide(INCIDENT), 2.0 * SAME_BLOCKAGE_M, wide(0), places, episodes)
    if at != NONE and places[sensor]["position"] > places[at // KINDS]["position"] + SAME_BLOCKAGE_M:
        at = at if places[sensor]["upstream"] == at // KINDS else NONE
    if at == NONE:
        if opens:
            at = sensor * KINDS + INCIDENT
            _open(episodes[at], report, chance)
            episodes[at]["since"], dirty[at] = time, True
            _notify(notices, used, row, at, episodes[at], wide(Change.OPENED.value))
        return
    episode, dirty[at] = episodes[at], True
    if chance >= threshold / 2 or sensor == at // KINDS:
        episode["since"] = max(episode["since"], time)
        episode["peak"] = max(episode["peak"], chance) if chance > 0 else episode["peak"]
    if time - episode["since"] < AFTERMATH_MS and places[sensor]["position"] <= places[at // KINDS]["position"]:
        episode["active"] = max(episode["active"], time)
        if queued and places[sensor]["position"] < places[episode["first"]]["position"]:
            episode["first"] = sensor
            _notify(notices, used, row, at, episode, wide(Change.GREW.value))


@subkernel
def _follow_anomaly(
    row: int,
    report: Any,
    bar: float,
    per_day: float,
    places: Rows,
    episodes: Rows,
    dirty: Bools,
    notices: Rows,
    used: Ints,
) -> None:
    sensor, time, score = report["sensor"], report["time"], np.float64(report["score"])
    if report["status"] != Status.GOOD.value:
        return
    own_at = sensor * KINDS + ANOMALY
    own, dirty[own_at] = episodes[own_at], True
    wariness = max(own["wariness"] - BAR_STEP * per_day * abs(time - own["active"]) / DAY, 0.0)
    above = score >= bar * math.exp(max(wariness - FREE_OPENINGS * BAR_STEP, 0.0))
    if score < STILL_ODD * bar:
        own["since"] = NO_TIME
    elif above and own["since"] == NO_TIME:
        own["since"] = time
    confirmed = above and time - own["since"] + report["interval"] >= CONFIRM_MS
    confirmed = confirmed and not _is_miscount(report, episodes[sensor * KINDS + FAULT])

    at = _nearby(report, wide(ANOMALY), float(SAME_ANOMALY_M), wide(0), places, episodes)
    if report["shift"] != 0:
        if own["started"] == NO_TIME:
            _open(own, report, score)
        _notify(notices, used, row, own_at, own, wide(Change.SHIFTED.value))
        own["wariness"] = 0
    elif at != NONE:
        episode, dirty[at] = episodes[at], True
        if score >= STILL_ODD * bar:
            episode["active"], episode["peak"] = max(episode["active"], time), max(episode["peak"], score)
        position = places[sensor]["position"]
        if confirmed and not places[episode["first"]]["position"] <= position <= places[episode["last"]]["position"]:
            if position < places[episode["first"]]["position"]:
                episode["first"] = sensor
            else:
                episode["last"] = sensor
            _notify(notices, used, row, at, episode, wide(Change.GREW.value))
    elif confirmed and (_nearby(report, wide(INCIDENT), float(SEARCH_M), wide(AFTERMATH_MS), places, episodes) == NONE):
        _open(own, report, score)
        own["wariness"] = wariness + BAR_STEP
        _notify(notices, used, row, own_at, own, wide(Change.OPENED.value))


@subkernel
def _is_miscount(report: Any, fault: Any) -> bool:
    """Odd counts within a day of corrupt readings, with no slowing to bear them out."""
    corrupt = Status.IMPOSSIBLE.value <= fault["cause"] <= Status.INCONSISTENT.value
    unsupported = report["observed"][SPEED] >= 0.75 * report["expected"][SPEED] or report["observed"][FLOW] == 0
    lately = abs(report["time"] - fault["active"]) < DAY
    return bool(corrupt and lately and unsupported and is_volume(wide(report["channel"])))


@subkernel
def _follow_fault(row: int, report: Any, places: Rows, episodes: Rows, notices: Rows, used: Ints) -> None:
    at, time, status = report["sensor"] * KINDS + FAULT, report["time"], report["status"]
    own = episodes[at]
    if not Status.IMPOSSIBLE.value <= status <= Status.SILENT.value:
        own["since"] = NO_TIME
        return
    if own["since"] == NO_TIME:
        own["since"] = time
    if own["started"] != NO_TIME:
        own["active"] = time
        if (status == Status.SILENT.value) != (own["cause"] == Status.SILENT.value):
            own["cause"] = status
            _notify(notices, used, row, at, own, wide(Change.GREW.value))
        return
    if status == Status.EMPTY.value and (
        time - own["since"] + report["interval"] < 2 * CONFIRM_MS
        or _nearby(report, wide(INCIDENT), float(SEARCH_M), wide(0), places, episodes) != NONE
    ):
        return  # a closed road is empty too
    own["wariness"] = min(own["wariness"] + 1, 5) if abs(time - own["active"]) < DAY else 0
    _open(own, report, 1.0)
    _notify(notices, used, row, at, own, wide(Change.OPENED.value))


@subkernel
def _ending(episode: Any, kind: int, report: Any) -> int:
    """How a report from the episode's own sensor ends it, or NONE."""
    status, calm_ms = report["status"], report["time"] - episode["active"]
    if status == Status.CLEARED.value or status == Status.MUTED.value or status == Status.RETIRED.value:
        return Change.CLEARED.value
    if status == Status.MOVED.value:
        return Change.MOVED.value
    if status == Status.REWOUND.value:
        return Change.WITHDRAWN.value if episode["started"] > report["time"] + MAX_STEP_MS else NONE
    if status >= Status.SILENT.value:
        return NONE if kind == FAULT else Change.LOST.value
    if kind == FAULT:
        needed_ms = 0.0 if episode["cause"] == Status.SILENT.value else 15.0 * MINUTE * 2.0 ** episode["wariness"]
        return Change.ENDED.value if status == Status.GOOD.value and calm_ms >= needed_ms else NONE
    if kind == ANOMALY and report["shift"] != 0:
        return Change.ENDED.value
    # The longer an anomaly has lasted, the longer the lull that it can outlive, such as a night.
    lull_ms = min((episode["active"] - episode["started"]) / 1.5, 10 * HOUR) if kind == ANOMALY else 0.0
    return Change.ENDED.value if calm_ms >= max(10.0 * MINUTE, 1.5 * report["interval"], lull_ms) else NONE
