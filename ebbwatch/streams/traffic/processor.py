"""Runs the stages of `models.traffic` over a batch, one after another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints, Rows
from ebbwatch.engine.processor import Effects, Processor, Setup
from ebbwatch.engine.timeline import union
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.controls import Control
from ebbwatch.events.index import ABSENT
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import EARLIEST, LATEST, NEVER, NO_TIME
from ebbwatch.models.traffic import admission, baseline, episodes, health, recent, roads, shifts
from ebbwatch.models.traffic.calendar import holiday_dates, week_positions
from ebbwatch.models.traffic.detector import anomaly_budget, detector_of
from ebbwatch.models.traffic.features import FEATURES
from ebbwatch.models.traffic.reports import BLANK_REPORT, MEASURES, NONE, REPORT, WIDTH, Status
from ebbwatch.state.store import ViewChange
from ebbwatch.state.tables import State
from ebbwatch.streams.traffic import moving
from ebbwatch.streams.traffic.formatter import Formatter
from ebbwatch.streams.traffic.spec import TRAFFIC, Readings
from ebbwatch.streams.traffic.state import TrafficState
from ebbwatch.streams.traffic.views import SensorViews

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

    def __init__(self, state: State, setup: Setup) -> None:
        super().__init__(state, setup)
        self._detector = detector_of(setup.model)
        holiday_dates(setup.site.holidays)  # refuses a code that is not known
        budget = setup.site.false_alerts_per_day
        self._limits = self._detector.threshold(budget), *anomaly_budget(budget)
        self.tables = TrafficState(state, setup.sensors, self._detector.baselines)
        self.views = SensorViews(self.tables)
        self._formatter = Formatter(self.tables, self._detector, setup.model.id if setup.model else None)

    def process(self, events: Readings, watermark: Ints) -> Effects:
        return self._admit(self.tables.rows(events.entity), events.time, events.values, watermark)

    def advance(self, watermark: int) -> Effects:
        now = np.array([watermark])
        return Effects(self._admit(np.array([NONE]), now, np.zeros((1, len(MEASURES))), now).alerts)

    def next_timer(self) -> int:
        feed = self.tables.feed.rows[0]
        return int(min(feed["next_check"], feed["next_release"], self.tables.roads.rows["due"].min(initial=NEVER)))

    def rewind(self, watermark: int) -> Effects:
        tables, stage = self.tables, self._stage(readings=0)
        admission.rewind(stage, tables.held(0), watermark)
        feed, lines = tables.feed.rows[0], tables.lines.rows
        feed["next_check"], feed["resumed"], feed["in_outage"] = watermark, NO_TIME, False
        ahead = np.flatnonzero(lines["window_start"] != NO_TIME)
        for name in "newest", "released", "window_start":
            lines[name][ahead] = np.minimum(lines[name][ahead], watermark)
        lines["offset"][ahead], tables.lines.dirty[ahead] = 0, True
        moving.reopen_lines(tables)
        return Effects(self._score_stage(stage))

    def timeline(self) -> Rows:
        sensors, stretches = self.tables.sensors.rows, []
        for sensor in sensors[sensors["readings"] > 0]:
            spans = [(max(sensor["leap"], EARLIEST), sensor["last"]), (EARLIEST, sensor["before_leap"])]
            interval = max(int(sensor["interval"]), 1)
            stretches += [(first, last, (last - first) // interval + 1, 0, 0) for first, last in spans if first <= last]
        return union(stretches, TRAFFIC.timing)

    def release(self, belongs: Callable[[Texts], Bools], watermark: int) -> tuple[Effects, dict[str, bytes]]:
        tables = self.tables
        if self.state.facts.get("map") == self.setup.sensors.id:
            return Effects(), {}
        self.state.facts["map"] = self.setup.sensors.id
        moving.fit_to_roads(tables)
        ids = tables.ids.ids
        rows = np.flatnonzero(~belongs(ids) & (ids.sizes > 0))
        released = {ids.text(row): moving.pack(tables, row) for row in rows.tolist()}
        alerts = self._tell(rows, Status.MOVED, watermark)
        in_use = np.delete(tables.places["line"], rows)
        for line in np.setdiff1d(np.flatnonzero(tables.lines.rows["late_since"] != NO_TIME), in_use).tolist():
            alerts.append(self._turn_lateness(line, watermark))
        moving.forget(tables, rows)
        self.state.must_rewrite |= bool(released)
        self.views.remove(list(released))
        return Effects(alerts), released

    def adopt(self, entity: str, released: bytes, watermark: int) -> Effects:
        row = int(self.tables.rows(Texts.of([entity]))[0])
        waiting = moving.unpack(self.tables, row, released, watermark)
        self.views.touch(row)
        rows, times = np.full(len(waiting), row), waiting["time"]
        return Effects(self._admit(rows, times, waiting["values"], np.full(len(waiting), watermark)).alerts)

    def control(self, control: Control, watermark: int) -> Effects:
        if control.action not in (MUTE, RESET, RETIRE):
            return super().control(control, watermark)
        tables, sensor_id = self.tables, Texts.of([control.entity])
        if tables.ids.find(sensor_id)[0] == ABSENT and self.setup.sensors.find(sensor_id)[0] == ABSENT:
            raise EbbwatchError(f"There is no sensor {control.entity!r}. `ebbwatch traffic sensors` lists them.")
        span = control.details.get("from", 0), control.details.get("until", 0)
        if not all(isinstance(time, int) and 0 <= time <= LATEST for time in span):
            raise EbbwatchError("A mute needs `from` and `until` in milliseconds since 1970.")

        row = int(tables.rows(sensor_id)[0])
        sensor, tables.sensors.dirty[row] = tables.sensors.rows[row], True
        if control.action == MUTE:
            sensor["mute_from"], sensor["mute_until"] = span
        else:
            sensor["retired"] = control.action == RETIRE
        if control.action == RESET:
            sensor["usual_repeats"] = sensor["strikes"] = sensor["usual_gap"] = 0
            tables.forget_baseline(row)
        self.views.touch(row)
        if sensor["readings"] == 0 or (control.action == MUTE and not span[0] <= watermark < span[1]):
            return Effects()

        sensor["quiet"], sensor["heard"] = 0, max(watermark, sensor["heard"])
        tables.feed.rows["next_check"] = watermark
        return self.advance(watermark) + Effects(self._tell(np.array([row]), Status.CLEARED, watermark))

    def refresh(self, watermark: int) -> list[ViewChange]:
        return self.views.refresh(watermark)

    def gauges(self, watermark: int) -> dict[str, dict[str, float]]:
        return {"sensors": self.views.counts(watermark)} | self.views.histograms()

    def observe(self, reports: Rows, frames: Frames) -> None:
        """Sees what each batch led to. File runs keep it, for scores and for training."""

    def _admit(self, rows: Ints, times: Ints, values: Floats, watermark: Ints) -> Effects:
        tables, effects = self.tables, Effects(outcomes=np.zeros(len(rows), np.uint8))
        times, values = np.ascontiguousarray(times), np.ascontiguousarray(values, np.float32)
        arrivals, start = admission.Arrivals(rows, times, values, watermark, effects.outcomes), 0
        while start < len(rows):
            stage, held = self._stage(len(rows) - start), tables.held(len(rows) - start)
            start, line = admission.admit(stage, tables.lines.dirty, held, arrivals, start)
            effects.alerts += self._score_stage(stage)
            if line != NONE:
                effects.alerts.append(self._turn_lateness(line, int(watermark[start - 1])))
        return effects

    def _stage(self, readings: int) -> health.Stage:
        tables = self.tables
        room = admission.REPORTS_A_READING * (readings + int(tables.pool.rows["size"][0])) + 2 * len(tables.places)
        tables.feed.dirty[0] = True
        return health.Stage(
            feed=tables.feed.rows,
            sensors=tables.sensors.rows,
            sensors_dirty=tables.sensors.dirty,
            places=tables.places,
            lines=tables.lines.rows,
            reports=np.empty(room, REPORT),
            report_watermarks=np.empty(room, np.int64),
            written=np.zeros(1, np.int64),
        )

    def _score_stage(self, stage: health.Stage) -> list[Alert]:
        return self._score(stage.reports[: stage.written[0]], stage.report_watermarks[: stage.written[0]])

    def _tell(self, rows: Ints, status: Status, watermark: int) -> list[Alert]:
        """Pass news of some sensors through the later stages."""
        news = np.zeros(len(rows), REPORT)
        for name, value in BLANK_REPORT.items():
            news[name] = value
        news["sensor"], news["status"] = rows, status
        news["time"] = np.maximum(watermark, self.tables.latest.rows["time"][rows])
        return self._score(news, np.full(len(rows), watermark))

    def _turn_lateness(self, number: int, watermark: int) -> Alert:
        """Open a line's `feed.late` alert, or close it."""
        line, self.tables.lines.dirty[number] = self.tables.lines.rows[number], True
        opens, line["streak"] = line["late_since"] == NO_TIME, 0
        line["late_since"] = watermark if opens else line["late_since"]
        alert = self._formatter.lateness(line, self.tables.name_of(number), "open" if opens else "resolved", watermark)
        line["late_since"] = watermark if opens else NO_TIME
        return alert

    def _score(self, reports: Rows, watermark: Ints) -> list[Alert]:
        if not len(reports):
            return []
        tables = self.tables
        self._compare(reports)
        frames = self._gather(reports, watermark)
        self.observe(reports, frames)
        recent.sample(
            frames.reports,
            *(tables.sample_pages.rows, tables.sample_pages.dirty, tables.samples.rows, tables.samples.dirty),
            self.views.stale(),
        )
        notices = episodes.notices_of(
            frames.reports,
            frames.links,
            frames.chances,
            *(tables.places, tables.episodes.rows, tables.episodes.dirty),
            self._limits,
        )
        for row in notices["sensor"].tolist():
            self.views.touch(row)
        return [self._formatter.alert(notice, *frames) for notice in notices]

    def _compare(self, reports: Rows) -> None:
        tables, site, row = self.tables, self.setup.site, 0
        positions = week_positions(np.maximum(reports["time"], EARLIEST), site.timezone, site.holidays)
        while row < len(reports):
            row = baseline.compare(
                *(reports, positions, row, np.empty(WIDTH, baseline.COMPARISON)),
                *(tables.channels.rows, tables.channels.dirty, tables.cell_pages.rows, tables.cell_pages.dirty),
                *(tables.cells.rows, tables.cells.dirty, tables.hours.rows, tables.hours.dirty),
                *(tables.known, tables.baselines.channels, tables.baselines.cells),
            )
            if row < len(reports):
                sensor = int(reports["sensor"][row])
                if shifts.has_shifted(tables.hours.rows[sensor * WIDTH + int(reports["channel"][row])]):
                    tables.forget_baseline(sensor)
                else:
                    reports["shift"][row] = 0
                row += 1

    def _gather(self, reports: Rows, watermark: Ints) -> Frames:
        tables = self.tables
        room = len(reports) + len(tables.places)
        scored, links = np.empty(room, REPORT), np.empty(room, roads.LINK)
        features = np.empty((room, len(FEATURES)), np.float32)
        count, eventful = roads.gather(
            *(reports, watermark, tables.places),
            *(tables.roads.rows, tables.roads.dirty, tables.latest.rows, tables.latest.dirty),
            *(tables.stations.rows, tables.stations.dirty),
            scored,
            links,
            features,
        )
        links, features, chances = links[:count], features[:eventful], np.zeros(count)
        if eventful:
            chances[links["features"] != NONE] = self._detector.chances(features)
        return Frames(scored[:count], links, features, chances)
