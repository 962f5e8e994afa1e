"""Two classic detectors, for a backtest to stand beside. Each is tuned on the training span if it has a log."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product

import numpy as np
import polars as pl

from ebbwatch.compiled import Bools, Floats, Ints
from ebbwatch.engine.processor import Setup
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import MINUTE
from ebbwatch.offline.traffic.inputs import leading_measure
from ebbwatch.offline.traffic.scoring import Verdict, road_numbers

Openings = tuple[Ints, Ints]  # times, and places in the map
Peer = Callable[[], Openings]

QUIET_MS = 15 * MINUTE  # a peer's alarm opens an alert only after this long without one there or next door


def california(frame: pl.DataFrame, setup: Setup) -> Iterator[Peer]:
    """California algorithm 7: occupancy is much higher upstream than downstream, and the contrast persists.

    Yields one detector for each set of thresholds, the usual ones first.
    """
    if "occupancy" not in frame or not len(setup.sensors):
        return
    readings = _placed(frame.select("timestamp", "sensor_id", "occupancy"), setup).filter(pl.col("place") >= 0)
    roads = road_numbers(setup.sensors)
    beyond = readings.select("time", pl.col("place") - 1, down="occupancy")
    pairs = readings.join(beyond, on=["time", "place"]).sort("place", "time")
    pairs = pairs.filter(roads[pairs["place"].to_numpy()] == roads[pairs["place"].to_numpy() + 1])
    time, place, up, down = (pairs[name].to_numpy() for name in ("time", "place", "occupancy", "down"))
    gap, relative = up - down, (up - down) / np.maximum(up, 0.1)

    def detect(least_gap: float, least_relative: float, most_down: float) -> Openings:
        tentative = (gap >= least_gap) & (relative >= least_relative) & (down < most_down)
        confirmed = np.roll(tentative, 1) & (np.roll(place, 1) == place) & (relative >= least_relative)
        return _openings(time, place, confirmed, roads)

    for thresholds in product((8.0, 3.0, 5.0, 13.0), (0.5, 0.3, 0.65, 0.8), (20.0, 10.0, 6.0)):
        yield partial(detect, *thresholds)


def seasonal_z(frame: pl.DataFrame, setup: Setup, split_ms: int) -> Iterator[Peer]:
    """Speed against the median and spread of the same half hour on training days of the same kind."""
    measure = leading_measure(frame)
    local = pl.col("timestamp").dt.convert_time_zone(setup.site.timezone).dt
    slot = local.hour().cast(pl.Int32) * 2 + local.minute() // 30 + (local.weekday() > 5) * 48
    readings = _placed(frame.select("timestamp", "sensor_id", value=measure, slot=slot), setup).drop_nulls("value")
    value = pl.col("value")
    usual = readings.filter(pl.col("time") < split_ms).group_by("place", "slot")
    table = usual.agg(median=value.median(), spread=(value - value.median()).abs().median() * 1.4826)
    z = (value - pl.col("median")) / pl.max_horizontal("spread", pl.col("median") * 0.02, 0.1)
    worse = z.abs() if measure == "flow" else -z if measure == "speed" else z
    scored = readings.join(table, on=["place", "slot"]).select("time", "place", z=worse).sort("place", "time")
    time, place, score = (scored[name].to_numpy() for name in scored.columns)
    roads = road_numbers(setup.sensors)
    lasting: Floats = np.where(np.roll(place, 1) == place, np.minimum(score, np.roll(score, 1)), 0)
    for threshold in (5.0, 3.0, 4.0, 7.0, 10.0, 14.0, 20.0, 28.0):
        yield lambda threshold=threshold: _openings(time, place, lasting >= threshold, roads)  # type: ignore[misc]


def tuned(peers: Iterable[Peer], judge: Callable[[Ints, Ints], Verdict] | None, budget: float) -> Openings | None:
    """The peer that finds most within the budget, or else overshoots least. With no log, the first."""
    if judge is None:
        return next((peer() for peer in peers), None)

    def merit(openings: Openings) -> tuple[float, int]:
        figures = judge(*openings).figures
        return -max(figures["false_per_sensor_day"], budget), figures["detected"]

    return max((peer() for peer in peers), key=merit, default=None)


def _placed(frame: pl.DataFrame, setup: Setup) -> pl.DataFrame:
    """Sensors that are not on the map get negative places of their own."""
    places = pl.Series(setup.sensors.find(Texts.of_series(frame["sensor_id"])))
    own = -pl.col("sensor_id").rank("dense").cast(pl.Int64)
    place = pl.when(places >= 0).then(places).otherwise(own)
    return frame.with_columns(time=pl.col("timestamp").dt.epoch("ms"), place=place).unique(
        ["time", "place"], keep="first"
    )


def _openings(time: Ints, place: Ints, alarm: Bools, roads: Ints) -> Openings:
    order = np.flatnonzero(alarm)[np.lexsort((-place[alarm], time[alarm]))]
    road_of = dict(enumerate(roads.tolist()))
    last: dict[int, int] = {}
    opened = []
    for row, now, here in zip(order.tolist(), time[order].tolist(), place[order].tolist(), strict=True):
        beside = [other for other in (here - 1, here + 1) if here >= 0 and road_of.get(other) == road_of[here]]
        if all(other not in last or now - last[other] > QUIET_MS for other in (here, *beside)):
            opened.append(row)
        last[here] = now
    return time[opened], place[opened]
