"""A partition's watermark: the time that its events have reached, in spite of some with a wrong date.

A jump ahead moves it only once the stream has followed the jump. If the stream later goes back to where it was, the
watermark goes back too. Partitions that share one time leave that to whoever sees them all.
"""

from typing import Any

import numpy as np

from ebbwatch.compiled import Bools, Ints, Rows, inplace_kernel, subkernel
from ebbwatch.engine.timeline import MOST_STRETCHES, STRETCH, believed, note, tidy, trial_ms
from ebbwatch.events.columns import Events
from ebbwatch.events.times import NEVER, NO_TIME
from ebbwatch.events.timing import TOLERANCE_MS, Timing
from ebbwatch.state.tables import State

# A jump needs an unbroken run of events beyond the watermark: a short one if several entities agree.
RUN_OF_SEVERAL = 3
RUN_OF_ONE = 12

_MARK = np.dtype(
    [
        ("now", "<i8"),
        ("live_since", "<i8"),  # the first event that arrived at about its own time
        ("origin", "<i8"),  # the time of the first event to arrive
        ("stretches", "<i8"),
        # The run of events beyond the watermark. From its earliest, ordinary steps lead as far as its reach.
        ("run", "<i8"),
        ("run_earliest", "<i8"),
        ("run_reach", "<i8"),
        ("run_entity", "<i8"),
        ("several", "?"),
        # The run of events that go on from before a jump.
        ("returns", "<i8"),
        ("first_return", "<i8"),
        ("last_return", "<i8"),
    ]
)


class Watermark:
    def __init__(self, state: State, timing: Timing) -> None:
        self._timing = timing
        self._mark = state.table("clock", _MARK, now=NO_TIME, live_since=NEVER)
        self._stretches = state.table("timeline", STRETCH)
        self._mark.reserve(1)
        self._stretches.reserve(MOST_STRETCHES + 2)

    @property
    def now(self) -> int:
        return int(self._mark.rows["now"][0])

    @property
    def live_since(self) -> int:
        return int(self._mark.rows["live_since"][0])

    @property
    def timeline(self) -> Rows:
        return self._stretches.rows[: self._mark.rows["stretches"][0]]

    @timeline.setter
    def timeline(self, stretches: Rows) -> None:
        stretches = stretches[-MOST_STRETCHES:].copy()
        self._stretches.rows[:] = self._stretches.blank
        self._stretches.rows[: len(stretches)], self._mark.rows["stretches"] = stretches, len(stretches)
        self._touch()

    @property
    def newest_event(self) -> int:
        return int(believed(self.timeline, self._timing, NEVER)["last"].max(initial=NO_TIME))

    def follow(self, events: Events, arrivals_ms: Ints) -> tuple[Ints, int]:
        """The watermark at each event, up to one that shows it to be ahead; and the time to go back to, or NEVER."""
        self._touch()
        marks = np.empty(len(events), np.int64)
        columns = events.time, arrivals_ms, events.entity.fingerprints(), events.is_history
        count, back_to = _follow(self._mark.rows, self._stretches.rows, self._timing, *columns, marks)
        return marks[:count], back_to

    def tick(self, time_ms: int, since_ms: int = NO_TIME) -> None:
        """Move on to a time. A sender that vouches only for what came from `since_ms` may have made a jump itself."""
        gap_ms = since_ms - self.now if self.now > NO_TIME else 0
        if time_ms - since_ms >= trial_ms(gap_ms, self._timing):
            mark, self._mark.dirty[0] = self._mark.rows[0], True
            mark["now"] = max(self.now, time_ms)
            if mark["run_earliest"] <= self.now + self._timing.step_ms:
                mark["run"] = 0

    def rewind(self, time_ms: int) -> None:
        mark, self._mark.dirty[0] = self._mark.rows[0], True
        mark["now"], mark["run"], mark["returns"] = time_ms, 0, 0
        if not self._timing.is_shared:  # a shared timeline keeps its strays, as the books keep their orders
            kept = self.timeline[self.timeline["first"] <= time_ms]
            kept["last"] = np.minimum(kept["last"], time_ms)
            self.timeline = kept

    def _touch(self) -> None:
        self._mark.dirty[0] = self._stretches.dirty[: MOST_STRETCHES + 1] = True


@inplace_kernel
def _follow(
    table: Rows,
    stretches: Rows,
    timing: Timing,
    times: Ints,
    arrivals: Ints,
    entities: Ints,
    is_history: Bools,
    marks: Ints,
) -> tuple[int, int]:
    mark = table[0]
    for row in range(len(times)):
        time, arrival = min(times[row], arrivals[row]), arrivals[row]
        if mark["now"] > arrival + TOLERANCE_MS:  # left so by a simulation, or by a log whose own clock was wrong
            for at in range(mark["stretches"]):
                time = max(time, stretches[at]["last"]) if stretches[at]["last"] <= arrival else time
            return row, time
        before, is_live = mark["stretches"], time >= arrival - timing.delay_ms
        at, size, is_latest = note(stretches, before, time, timing)
        if is_live:
            stretches[at]["live"], mark["live_since"] = True, min(mark["live_since"], time)
        if not before:
            mark["origin"] = time
        # A backfill, of what came not long before the stream began, says nothing against the stream's later times.
        is_backfill = mark["origin"] - timing.far_ms <= time < mark["origin"]
        if is_latest and not is_history[row] and not is_backfill:
            for later in range(at + 1, size):
                stretches[later]["returns"] += 1
        mark["stretches"] = size
        if not timing.is_shared and _has_come_back(mark, stretches, at, time, is_latest, timing):
            return row, time
        if size > before or at < size - 1 or time == stretches[at]["first"]:
            mark["stretches"] = tidy(stretches, size, timing)
        _advance(mark, time, entities[row], is_live, timing)
        marks[row] = mark["now"]
    return len(times), NEVER


@subkernel
def _has_come_back(mark: Any, stretches: Rows, at: int, time: int, is_latest: bool, timing: Timing) -> bool:
    """Whether the stream goes on from before a jump, and has done so for long enough to be believed."""
    if time >= mark["now"] - timing.delay_ms:
        mark["returns"] = 0
        return False
    if not is_latest and not (mark["returns"] > 0 and time == mark["last_return"]):  # only late, or a repeat
        return False
    landed, followed, is_live = mark["now"], 0, False  # ticks alone may have made the jump
    for later in range(at + 1, mark["stretches"]):
        if stretches[later]["first"] <= mark["now"]:
            landed = min(landed, stretches[later]["first"])
            followed, is_live = stretches[later]["last"] - landed, is_live or stretches[later]["live"]
    if landed - time <= max(4 * followed, timing.delay_ms) or (is_live and followed >= timing.trial_ms):
        mark["returns"] = 0
        return False
    if mark["returns"] == 0 or time < mark["first_return"]:
        mark["returns"], mark["first_return"], mark["last_return"] = 0, time, time
    mark["returns"], mark["last_return"] = mark["returns"] + 1, max(mark["last_return"], time)
    # A clock that jumps back also goes on from an earlier time, but from one with less of the stream behind it.
    has_history = time - stretches[0]["first"] > followed
    has_lasted = time - mark["first_return"] > min(followed, timing.trial_ms // 2)
    return bool(mark["returns"] >= RUN_OF_SEVERAL and has_history and has_lasted)


@subkernel
def _advance(mark: Any, time: int, entity: int, is_live: bool, timing: Timing) -> None:
    is_unset = mark["now"] == NO_TIME
    if (is_live and time > mark["now"] + timing.delay_ms) or (is_unset and not timing.is_shared):
        mark["now"] = time
    if mark["run"] > 0 and time > mark["now"] + timing.step_ms:
        mark["run"] += 1
        mark["several"] |= entity != mark["run_entity"]
        if time < mark["run_earliest"] - timing.step_ms:
            mark["run_reach"] = time
        elif time <= mark["run_reach"] + timing.step_ms:
            mark["run_reach"] = max(mark["run_reach"], time)
        mark["run_earliest"] = min(mark["run_earliest"], time)
        needed = 0 if is_unset else trial_ms(mark["run_earliest"] - mark["now"], timing)
        if mark["run"] >= (RUN_OF_SEVERAL if mark["several"] else RUN_OF_ONE) and time - mark["run_earliest"] >= needed:
            mark["now"], mark["run"] = max(mark["run_earliest"], mark["run_reach"]), 0
    if time <= mark["now"] + timing.step_ms:
        mark["now"], mark["run"] = max(mark["now"], time), 0
    elif mark["run"] == 0:
        mark["run"], mark["run_entity"], mark["several"] = 1, entity, False
        mark["run_earliest"] = mark["run_reach"] = time
