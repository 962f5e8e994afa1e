"""A traffic partition's tables, and the layout of its roads."""

from itertools import groupby, pairwise

import numpy as np

from ebbwatch.compiled import Ints, Rows
from ebbwatch.events.index import ABSENT
from ebbwatch.events.sensors import Sensor, SensorMap
from ebbwatch.events.texts import Texts
from ebbwatch.models.traffic import baseline, disorder, episodes, health, held, recent, roads, seasonal, shifts
from ebbwatch.models.traffic.detector import Baselines
from ebbwatch.models.traffic.features import BLANK_SIGNALS
from ebbwatch.models.traffic.pages import PAGE_SENSORS, directory_dtype, directory_size, rows_of
from ebbwatch.models.traffic.reports import BLANK_REPORT, NONE, PLACE, REPORT, WIDTH
from ebbwatch.state.tables import State


class TrafficState:
    """Each stage owns its tables, and reads no other stage's: those are a whole batch ahead of it or behind."""

    def __init__(self, state: State, sensor_map: SensorMap, baselines: Baselines) -> None:
        self._map, self.baselines = sensor_map, baselines
        self.ids, self._road_ids = state.index("sensors"), state.index("roads")

        self.feed = state.table("feed", health.FEED, **health.BLANK_FEED)
        self.sensors = state.table("sensors", health.SENSOR, **health.BLANK_SENSOR)
        self.lines = state.table("lines", disorder.LINE, **disorder.BLANK_LINE)
        self.entries, self.queues = state.table("held", held.ENTRY), state.table("queues", held.QUEUE)
        self.pool = state.table("pool", held.POOL)

        self.channels = state.table("channels", seasonal.CHANNEL)
        self.cell_pages = state.table("cell_pages", directory_dtype(baseline.SLOTS))
        self.cells = state.table("cells", seasonal.CELL)
        self.hours = state.table("hours", shifts.HOURS)

        self.roads = state.table("roads", roads.ROAD, **roads.BLANK_ROAD)
        self.latest = state.table("latest", REPORT, **BLANK_REPORT)
        self.stations = state.table("stations", roads.STATION, **BLANK_SIGNALS)

        self.episodes = state.table("episodes", episodes.EPISODE, **episodes.BLANK_EPISODE)
        self.sample_pages = state.table("sample_pages", directory_dtype(recent.BINS))
        self.samples = state.table("samples", recent.SAMPLE)

        self.feed.reserve(1)
        self.pool.reserve(1)
        self.lay_out()

    def rows(self, sensor_ids: Texts) -> Ints:
        """Each sensor's row, making room for new ones."""
        rows = self.ids.add(sensor_ids)
        if len(self.ids) > len(self.places):
            self.lay_out()
        return rows

    def held(self, more: int) -> held.Held:
        """The readings that wait, with room for so many more."""
        self.entries.reserve(int(self.pool.rows["used"][0]) + more + 1)
        self.pool.dirty[0] = True
        return held.Held(self.entries.rows, self.entries.dirty, self.queues.rows, self.queues.dirty, self.pool.rows)

    def name_of(self, line: int) -> str:
        return (self.ids if line % 2 else self._road_ids).ids.text(line // 2)

    def learned(self, row: int) -> tuple[Rows, Rows]:
        """A sensor's channels and cells: its own, or the model's where those have seen more."""
        place = int(self.known[row])
        own = rows_of(self.cell_pages.rows, row)
        cells = self.baselines.cells[place * baseline.SLOTS : (place + 1) * baseline.SLOTS].copy()
        newer = (own >= 0) & (self.cells.rows["updates"][own] >= cells["updates"])
        cells[newer] = self.cells.rows[own[newer]]
        channels = self.channels.rows[row * WIDTH : (row + 1) * WIDTH].copy()
        given = self.baselines.channels[place * WIDTH : (place + 1) * WIDTH]
        return np.where(channels["updates"] >= given["updates"], channels, given), cells

    def forget_baseline(self, row: int) -> None:
        """Blank rows that count as newer than the model's, so that it does not fill them again."""
        channels, cells = self.learned(row)
        own = rows_of(self.cell_pages.rows, row, claim=self.cell_pages.dirty)
        measures = slice(row * WIDTH, (row + 1) * WIDTH)
        for table, at in ((self.cells, own), (self.channels, measures), (self.hours, measures)):
            table.rows[at], table.dirty[at] = table.blank, True
        self.cells.rows["updates"][own] = cells["updates"]
        self.channels.rows["updates"][measures] = channels["updates"]

    def lay_out(self) -> None:
        size, blocks = len(self.ids), directory_size(len(self.ids))
        found = self._map.find(self.ids.ids)
        self.mapped: list[Sensor | None] = [None if at == ABSENT else self._map.sensors[at] for at in found.tolist()]
        self.known = self.baselines.places(self.ids.ids)
        self.places = np.array([(NONE, NONE, NONE, NONE, 0, 0.0)] * size, PLACE)

        on_map = {row: sensor for row, sensor in enumerate(self.mapped) if sensor}
        rows = list(on_map)
        self.places["road"][rows] = self._road_ids.add(Texts.of([sensor.road for sensor in on_map.values()]))
        self.places["lanes"][rows] = [sensor.lanes or 0 for sensor in on_map.values()]
        self.places["position"][rows] = [sensor.position_m for sensor in on_map.values()]
        for _, road in groupby(sorted(rows, key=found.__getitem__), lambda row: on_map[row].road):
            for up, down in pairwise(road):
                self.places["downstream"][up], self.places["upstream"][down] = down, up

        # Roads have the even lines, and sensors that are on none the odd ones.
        self.places["line"] = np.where(found == ABSENT, 2 * np.arange(size) + 1, 2 * self.places["road"])
        self.lines.reserve(int(self.places["line"].max(initial=0)) + 1)
        self.roads.reserve(len(self._road_ids))
        for per_sensor, tables in (
            (1, (self.sensors, self.queues, self.latest, self.stations)),
            (WIDTH, (self.channels, self.hours)),
            (episodes.KINDS, (self.episodes,)),
        ):
            for table in tables:
                table.reserve(size * per_sensor)
        self.cell_pages.reserve(blocks)
        self.sample_pages.reserve(blocks)
        self.cells.reserve(blocks * PAGE_SENSORS * baseline.SLOTS)
        self.samples.reserve(blocks * PAGE_SENSORS * recent.BINS)
