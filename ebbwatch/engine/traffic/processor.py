"""Runs the stages of `models.traffic` over a batch, one after another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints, Rows
from ebbwatch.engine.processor import Effects, Processor, Setup
from ebbwatch.engine.timeline import union
from ebbwatch.engine.traffic import moving
from ebbwatch.engine.traffic.memory import Memory
from ebbwatch.engine.traffic.views import SensorViews
from ebbwatch.engine.traffic.wording import Wording
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.columns import MEASURES, Readings
from ebbwatch.events.decoding import TRAFFIC
from ebbwatch.events.index import ABSENT
from ebbwatch.events.schemas import Control
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import EARLIEST, LATEST, NEVER, NO_TIME
from ebbwatch.models.traffic import admission, baseline, episodes, health, recent, roads, shifts
from ebbwatch.models.traffic.calendar import holiday_dates, week_positions
from ebbwatch.models.traffic.detector import anomaly_budget, detector_of
from ebbwatch.models.traffic.features import FEATURES
from ebbwatch.models.traffic.reports import BLANK_REPORT, NONE, REPORT, WIDTH, Status
from ebbwatch.state.store import ViewChange
from ebbwatch.state.tables import State

MUTE = "mute"  # details: `from` and `until`, in milliseconds; an empty range lifts the mute
RESET = "reset"
RETIRE = "retire"


class Frames(NamedTuple):
    """Reports whose road has been scored, each with its link and the chance of an incident on it."""

    reports: Rows
    links: Rows
    features: Floats
    chances: Floats


class TrafficProcessor(Processor[Readings]):
    stream = TRAFFIC
    follows_map = True

    def __init__(self, state: State, setup: Setup) -> None:
        super().__init__(state, setup)
        self._detector = detector_of(setup.model)
        holiday_dates(setup.site.holidays)  # refuses a code that is not known
        budget = setup.site.false_alerts_per_day
        self._limits = self._detector.threshold(budget), *anomaly_budget(budget)
        self.memory = Memory(state, setup.sensors, self._detector.baselines)
        self.views = SensorViews(self.memory)
        self._wording = Wording(self.memory, self._detector, setup.model.id if setup.model else None)

    @classmethod
    def partitions(cls, entities: Texts, setup: Setup, count: int) -> Ints:
        return setup.sensors.partitions(entities, count)

    def process(self, events: Readings, clock: Ints) -> Effects:
        return self._admit(self.memory.rows(events.entity), events.time, events.values, clock)

    def advance(self, clock: int) -> Effects:
        now = np.array([clock])
        return Effects(self._admit(np.array([NONE]), now, np.zeros((1, len(MEASURES))), now).alerts)

    def next_timer(self) -> int:
        feed = self.memory.feed.rows[0]
        return int(min(feed["next_check"], feed["next_release"], self.memory.roads.rows["due"].min(initial=NEVER)))

    def rewind(self, clock: int) -> Effects:
        memory, stage = self.memory, self._stage(readings=0)
        admission.rewind(stage, memory.held(0), clock)
        feed, lines = memory.feed.rows[0], memory.lines.rows
        feed["next_check"], feed["resumed"], feed["in_outage"] = clock, NO_TIME, False
        ahead = np.flatnonzero(lines["window_start"] != NO_TIME)
        for name in "newest", "released", "window_start":
            lines[name][ahead] = np.minimum(lines[name][ahead], clock)
        lines["offset"][ahead], memory.lines.dirty[ahead] = 0, True
        moving.reopen_lines(memory)
        return Effects(self._score_stage(stage))

    def timeline(self) -> Rows:
        sensors, stretches = self.memory.sensors.rows, []
        for sensor in sensors[sensors["readings"] > 0]:
            spans = [(max(sensor["leap"], EARLIEST), sensor["last"]), (EARLIEST, sensor["before_leap"])]
            interval = max(int(sensor["interval"]), 1)
            stretches += [(first, last, (last - first) // interval + 1, 0, 0) for first, last in spans if first <= last]
        return union(stretches, TRAFFIC.timing)

    def release(self, belongs: Callable[[Texts], Bools], clock: int) -> tuple[Effects, dict[str, bytes]]:
        memory = self.memory
        if self.state.facts.get("map") == self.setup.sensors.id:
            return Effects(), {}
        self.state.facts["map"] = self.setup.sensors.id
        moving.fit_to_roads(memory)
        ids = memory.ids.ids
        rows = np.flatnonzero(~belongs(ids) & (ids.sizes > 0))
        released = {ids.text(row): moving.pack(memory, row) for row in rows.tolist()}
        alerts = self._tell(rows, Status.MOVED, clock)
        in_use = np.delete(memory.places["line"], rows)
        for line in np.setdiff1d(np.flatnonzero(memory.lines.rows["late_since"] != NO_TIME), in_use).tolist():
            alerts.append(self._turn_lateness(line, clock))
        moving.forget(memory, rows)
        self.state.must_rewrite |= bool(released)
        self.views.remove(list(released))
        return Effects(alerts), released

    def adopt(self, entity: str, released: bytes, clock: int) -> Effects:
        row = int(self.memory.rows(Texts.of([entity]))[0])
        waiting = moving.unpack(self.memory, row, released, clock)
        self.views.touch(row)
        rows, times = np.full(len(waiting), row), waiting["time"]
        return Effects(self._admit(rows, times, waiting["values"], np.full(len(waiting), clock)).alerts)

    def control(self, control: Control, clock: int) -> Effects:
        if control.action not in (MUTE, RESET, RETIRE):
            return super().control(control, clock)
        memory, sensor_id = self.memory, Texts.of([control.entity])
        if memory.ids.find(sensor_id)[0] == ABSENT and self.setup.sensors.find(sensor_id)[0] == ABSENT:
            raise EbbwatchError(f"There is no sensor {control.entity!r}. `ebbwatch traffic sensors` lists them.")
        span = control.details.get("from", 0), control.details.get("until", 0)
        if not all(isinstance(time, int) and 0 <= time <= LATEST for time in span):
            raise EbbwatchError("A mute needs `from` and `until` in milliseconds since 1970.")

        row = int(memory.rows(sensor_id)[0])
        sensor, memory.sensors.dirty[row] = memory.sensors.rows[row], True
        if control.action == MUTE:
            sensor["mute_from"], sensor["mute_until"] = span
        else:
            sensor["retired"] = control.action == RETIRE
        if control.action == RESET:
            sensor["usual_repeats"] = sensor["strikes"] = sensor["usual_gap"] = 0
            memory.forget_baseline(row)
        self.views.touch(row)
        if sensor["readings"] == 0 or (control.action == MUTE and not span[0] <= clock < span[1]):
            return Effects()

        sensor["quiet"], sensor["heard"] = 0, max(clock, sensor["heard"])
        memory.feed.rows["next_check"] = clock
        return self.advance(clock) + Effects(self._tell(np.array([row]), Status.CLEARED, clock))

    def refresh(self, clock: int) -> list[ViewChange]:
        return self.views.refresh(clock)

    def gauges(self, clock: int) -> dict[str, dict[str, float]]:
        return {"sensors": self.views.counts(clock)} | self.views.histograms()

    def observe(self, reports: Rows, frames: Frames) -> None:
        """Sees what each batch led to. File runs keep it, for scores and for training."""

    def _admit(self, rows: Ints, times: Ints, values: Floats, clock: Ints) -> Effects:
        memory, effects = self.memory, Effects(outcomes=np.zeros(len(rows), np.uint8))
        times, values = np.ascontiguousarray(times), np.ascontiguousarray(values, np.float32)
        arrivals, start = admission.Arrivals(rows, times, values, clock, effects.outcomes), 0
        while start < len(rows):
            stage, held = self._stage(len(rows) - start), memory.held(len(rows) - start)
            start, line = admission.admit(stage, memory.lines.dirty, held, arrivals, start)
            effects.alerts += self._score_stage(stage)
            if line != NONE:
                effects.alerts.append(self._turn_lateness(line, int(clock[start - 1])))
        return effects

    def _stage(self, readings: int) -> health.Stage:
        memory = self.memory
        room = admission.REPORTS_A_READING * (readings + int(memory.pool.rows["size"][0])) + 2 * len(memory.places)
        memory.feed.dirty[0] = True
        return health.Stage(
            feed=memory.feed.rows,
            sensors=memory.sensors.rows,
            sensors_dirty=memory.sensors.dirty,
            places=memory.places,
            lines=memory.lines.rows,
            reports=np.empty(room, REPORT),
            report_clock=np.empty(room, np.int64),
            written=np.zeros(1, np.int64),
        )

    def _score_stage(self, stage: health.Stage) -> list[Alert]:
        return self._score(stage.reports[: stage.written[0]], stage.report_clock[: stage.written[0]])

    def _tell(self, rows: Ints, status: Status, clock: int) -> list[Alert]:
        """Pass news of some sensors through the later stages."""
        news = np.zeros(len(rows), REPORT)
        for name, value in BLANK_REPORT.items():
            news[name] = value
        news["sensor"], news["status"] = rows, status
        news["time"] = np.maximum(clock, self.memory.latest.rows["time"][rows])
        return self._score(news, np.full(len(rows), clock))

    def _turn_lateness(self, number: int, clock: int) -> Alert:
        """Open a line's `feed.late` alert, or close it."""
        line, self.memory.lines.dirty[number] = self.memory.lines.rows[number], True
        opens, line["streak"] = line["late_since"] == NO_TIME, 0
        line["late_since"] = clock if opens else line["late_since"]
        alert = self._wording.lateness(line, self.memory.name_of(number), "open" if opens else "resolved", clock)
        line["late_since"] = clock if opens else NO_TIME
        return alert

    def _score(self, reports: Rows, clock: Ints) -> list[Alert]:
        if not len(reports):
            return []
        memory = self.memory
        self._compare(reports)
        frames = self._gather(reports, clock)
        self.observe(reports, frames)
        recent.sample(
            frames.reports,
            *(memory.sample_pages.rows, memory.sample_pages.dirty, memory.samples.rows, memory.samples.dirty),
            self.views.stale(),
        )
        notices = episodes.notices_of(
            frames.reports,
            frames.links,
            frames.chances,
            *(memory.places, memory.episodes.rows, memory.episodes.dirty),
            self._limits,
        )
        for row in notices["sensor"].tolist():
            self.views.touch(row)
        return [self._wording.alert(notice, *frames) for notice in notices]

    def _compare(self, reports: Rows) -> None:
        memory, site, row = self.memory, self.setup.site, 0
        positions = week_positions(np.maximum(reports["time"], EARLIEST), site.timezone, site.holidays)
        while row < len(reports):
            row = baseline.compare(
                *(reports, positions, row, np.empty(WIDTH, baseline.COMPARISON)),
                *(memory.channels.rows, memory.channels.dirty, memory.cell_pages.rows, memory.cell_pages.dirty),
                *(memory.cells.rows, memory.cells.dirty, memory.hours.rows, memory.hours.dirty),
                *(memory.known, memory.baselines.channels, memory.baselines.cells),
            )
            if row < len(reports):
                sensor = int(reports["sensor"][row])
                if shifts.has_shifted(memory.hours.rows[sensor * WIDTH + int(reports["channel"][row])]):
                    memory.forget_baseline(sensor)
                else:
                    reports["shift"][row] = 0
                row += 1

    def _gather(self, reports: Rows, clock: Ints) -> Frames:
        memory = self.memory
        room = len(reports) + len(memory.places)
        scored, links = np.empty(room, REPORT), np.empty(room, roads.LINK)
        features = np.empty((room, len(FEATURES)), np.float32)
        count, eventful = roads.gather(
            *(reports, clock, memory.places),
            *(memory.roads.rows, memory.roads.dirty, memory.latest.rows, memory.latest.dirty),
            *(memory.stations.rows, memory.stations.dirty),
            scored,
            links,
            features,
        )
        links, features, chances = links[:count], features[:eventful], np.zeros(count)
        if eventful:
            chances[links["features"] != NONE] = self._detector.chances(features)
        return Frames(scored[:count], links, features, chances)
