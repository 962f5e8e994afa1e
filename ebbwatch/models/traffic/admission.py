"""The first stage: put each road's readings in order, and pass them to `health` when their turn comes.

A reading is held for one of two reasons. Its road's feed comes out of order, and a neighbour still owes an earlier
reading. Or it leaps ahead of both its sensor and the watermark, so its date may be wrong.
"""

from typing import Any, NamedTuple

import numpy as np

from ebbwatch.compiled import Bools, Bytes, Floats, Ints, Rows, inplace_kernel, subkernel
from ebbwatch.events.times import HOUR, NEVER, NO_TIME, SECOND
from ebbwatch.models.traffic import health
from ebbwatch.models.traffic.disorder import MAX_WAIT_MS, SLACK_MS, close_window, learn_lag, line_time
from ebbwatch.models.traffic.health import MAX_STEP_MS, Stage
from ebbwatch.models.traffic.held import Held, drop_after, pop, push
from ebbwatch.models.traffic.reports import NONE, Status, wide

APPLIED, DUPLICATE, LATE = range(3)
OWN_TRIAL_MS = HOUR  # a sensor that keeps to a time of its own for this long is scored in it
MOST_HELD = 512  # readings of one sensor
TIMER_STEP_MS = 5 * SECOND  # lines that are due at nearly the same time share one search
REPORTS_A_READING = 6  # its tick, a rewind, itself, its gap and two silences


class Arrivals(NamedTuple):
    """A row of -1 is a tick."""

    rows: Ints
    times: Ints
    values: Floats
    watermark: Ints
    outcomes: Bytes


@inplace_kernel
def admit(stage: Stage, lines_dirty: Bools, held: Held, arrivals: Arrivals, start: int) -> tuple[int, int]:
    """Write reports for the arrivals from `start` on.

    Returns where it stopped, and NONE or the line whose `feed.late` alert must open or close before it goes on.
    """
    feed = stage.feed[0]
    for event in range(start, len(arrivals.rows)):
        now, row, changed = arrivals.watermark[event], arrivals.rows[event], NONE
        if now >= feed["next_check"]:
            health.find_silences(stage, now)
        written, ready = stage.written[0], NONE
        if row != NONE:
            number = stage.places[row]["line"]
            line, lines_dirty[number] = stage.lines[number], True
            changed = number if close_window(line, now) else NONE
            arrivals.outcomes[event] = _arrive(stage, held, row, arrivals.times[event], arrivals.values[event], now)
            feed["serial"] += 1
            ready = number if line["due"] <= now else NONE
        if ready != NONE or now >= feed["next_release"]:
            _release_due(stage, lines_dirty, held, ready, now)
        if stage.written[0] == written:
            health.start_report(stage, row, now, Status.SKIPPED.value, now)  # later stages have timers too
        if changed != NONE:
            return event + 1, changed
    return len(arrivals.rows), NONE


@inplace_kernel
def rewind(stage: Stage, held: Held, now: int) -> None:
    for row in range(len(stage.places)):
        if stage.sensors[row]["readings"] > 0:
            health.go_back(stage, row, now, now)
        drop_after(held, row, now + MAX_WAIT_MS)


@inplace_kernel
def take_held(held: Held, row: int, entries: Rows) -> None:
    for at in range(len(entries)):
        entries[at] = held.entries[pop(held, row)]


@subkernel
def _arrive(stage: Stage, held: Held, row: int, time: int, values: Floats, now: int) -> int:
    sensor, line = stage.sensors[row], stage.lines[stage.places[row]["line"]]
    serial, queue = stage.feed[0]["serial"], held.queues[row]
    if time <= now + MAX_STEP_MS:  # so whatever this sensor or road has dated far later was wrong
        horizon = now + MAX_WAIT_MS + health.leap_ms(sensor)
        drop_after(held, row, max(now + MAX_STEP_MS + line["wait"], time + health.leap_ms(sensor)))
        if sensor["last"] > horizon and time > sensor["before_leap"]:
            health.go_back(stage, row, time, now)
        if line["newest"] > horizon:
            line["newest"], line["released"] = time, min(line["released"], time)
    if time == sensor["last"]:
        return DUPLICATE
    if time < sensor["last"]:
        if health.fills_gap(sensor, time):
            stage.sensors_dirty[row] = True
            learn_lag(line, time, now)
            line["readings"] += 1
            line["late"] += 1
        return LATE

    is_ahead = _is_ahead(sensor, time, now)
    if not is_ahead and not _is_astray(line, sensor, time, now):
        learn_lag(line, time, now)
    is_late = time < line["released"] - SLACK_MS
    if is_late or not (is_ahead or queue["size"] or line["wait"]):
        _pass_on(stage, row, time, serial, values, now)
    elif push(held, row, time, serial, values):
        if held.entries[queue["first"]]["time"] == time:
            line["awaited"] -= 1
        if line["awaited"] <= 0 or is_ahead or time < line["earliest"] or queue["size"] > MOST_HELD:
            line["due"], line["member"] = now, row
    else:
        return DUPLICATE
    line["readings"] += 1
    line["late"] += is_late
    return LATE if is_late else APPLIED


@subkernel
def _is_ahead(sensor: Any, time: int, now: int) -> bool:
    return bool(time > now + MAX_STEP_MS and time - sensor["last"] > health.leap_ms(sensor))


@subkernel
def _is_astray(line: Any, sensor: Any, time: int, now: int) -> bool:
    """Far ahead of a road that is still going."""
    reach = MAX_WAIT_MS + health.leap_ms(sensor)
    return bool(time > max(now, line["newest"]) + reach and line["newest"] > now - line["offset"] - reach)


@subkernel
def _pass_on(stage: Stage, row: int, time: int, serial: int, values: Any, now: int) -> None:
    """A reading that is out of step with its road still tells about its own sensor, and is scored alone."""
    line = stage.lines[stage.places[row]["line"]]
    is_alone = time < line["released"] - SLACK_MS or _is_astray(line, stage.sensors[row], time, now)
    if not is_alone:
        line["released"], line["newest"] = max(line["released"], time), max(line["newest"], time)
    report = health.check(stage, row, time, values, now)
    report["serial"], report["alone"] = serial, is_alone


@subkernel
def _release_due(stage: Stage, lines_dirty: Bools, held: Held, ready: int, now: int) -> None:
    """Of the line that is `ready`, or of every line if the partition's timer has run out."""
    feed, first, stop = stage.feed[0], ready, ready + 1
    if now >= feed["next_release"]:
        feed["next_release"], first, stop = NEVER, 0, len(stage.lines)
    for number in range(first, stop):
        line = stage.lines[number]
        while line["due"] <= now:
            lines_dirty[number] = True
            _release_moment(stage, held, line, now)
        if line["due"] != NEVER:
            feed["next_release"] = min(feed["next_release"], -(-line["due"] // TIMER_STEP_MS) * TIMER_STEP_MS)


@subkernel
def _release_moment(stage: Stage, held: Held, line: Any, now: int) -> None:
    """Pass on the line's earliest held readings if their turn has come, or else set when to look again."""
    places, top = stage.places, wide(line["member"])
    while places[top]["upstream"] != NONE:
        top = wide(places[top]["upstream"])
    row, earliest, due, is_forced = top, NEVER, NEVER, False
    while row != NONE:
        sensor, queue = stage.sensors[row], held.queues[row]
        if queue["size"]:
            time = held.entries[queue["first"]]["time"]
            must_go = queue["size"] > MOST_HELD or held.entries[queue["last"]]["time"] - time >= OWN_TRIAL_MS
            if _is_ahead(sensor, time, now) and not must_go:
                due = min(due, time - MAX_STEP_MS)
            elif must_go or _is_astray(line, sensor, time, now):
                earliest, is_forced = (min(earliest, time) if is_forced else time), True
            elif not is_forced:
                earliest = min(earliest, time)
        row = wide(places[row]["downstream"])

    line["earliest"], line["awaited"], line["due"] = earliest, 0, due
    if earliest == NEVER:
        return
    if not is_forced and line["wait"] and line_time(line, now) <= earliest + line["wait"]:
        row = top
        while row != NONE:
            line["awaited"] += _owes(stage.sensors[row], held, row, earliest + SLACK_MS)
            row = wide(places[row]["downstream"])
        if line["awaited"]:
            line["due"] = min(due, earliest + line["wait"] + line["offset"] + 1)
            return
    row, line["due"] = top, now
    while row != NONE:
        if held.queues[row]["size"] and 0 <= held.entries[held.queues[row]["first"]]["time"] - earliest < SLACK_MS:
            entry = held.entries[pop(held, row)]
            _pass_on(stage, row, entry["time"], entry["serial"], entry["values"], now)
        row = wide(places[row]["downstream"])


@subkernel
def _owes(sensor: Any, held: Held, row: int, before: int) -> bool:
    """Whether the sensor's next reading should be from before a time, and has not come."""
    if sensor["readings"] == 0 or sensor["quiet"] or sensor["retired"] or sensor["last"] == NO_TIME:
        return False
    interval, queue = np.float64(sensor["interval"]), held.queues[row]
    if queue["size"] and (interval == 0 or held.entries[queue["first"]]["time"] - sensor["last"] < 1.5 * interval):
        return False
    return bool(sensor["last"] + 0.75 * interval < before)
