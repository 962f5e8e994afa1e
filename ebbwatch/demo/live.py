"""A simulation that runs on, for `ebbwatch demo --serve`: several roads and a shop on one quick clock."""

import logging
import threading
from itertools import count

import polars as pl

from ebbwatch.demo.roads import simulate_roads
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.demo.world import NOW, ROAD_DAYS_BEFORE, SHOP_DAYS_BEFORE, send_history
from ebbwatch.engine.processor import Setup
from ebbwatch.events.times import DAY, HOUR, MINUTE, to_datetime
from ebbwatch.log import open_publisher
from ebbwatch.offline.customers.training import train as train_customers
from ebbwatch.offline.traffic.train import train as train_traffic
from ebbwatch.producers.frames import send_frame
from ebbwatch.settings import Settings

ROADS, CUSTOMERS, SHOP_DAYS_AHEAD = 4, 4_000, 365
STEP_SECONDS = 1.0
# Simulated minutes in a step: slow enough to watch an incident, and quick while there is none.
WATCHING, WAITING, NIGHT = 1, 4, 30

log = logging.getLogger(__name__)


class LiveWorld:
    def __init__(self) -> None:
        log.info("Training on %d roads and a larger shop, for the live simulation.", ROADS)
        past = simulate_roads(NOW - ROAD_DAYS_BEFORE * DAY, ROAD_DAYS_BEFORE, roads=ROADS)
        days = SHOP_DAYS_BEFORE + SHOP_DAYS_AHEAD
        orders = simulate_shop(NOW - SHOP_DAYS_BEFORE * DAY, days, customers=CUSTOMERS).orders
        # Left on for days, the simulation overtakes the wall clock.
        self._orders = orders.with_columns(currency=pl.lit("EUR"), simulated=True)
        self.setups = {
            "traffic": Setup(train_traffic(past.readings, None, past.sensors, past.incidents, quick=True)),
            "orders": Setup(train_customers(_between(self._orders, 0, NOW), algorithm="linear")),
        }

    def play(self, settings: Settings, stop: threading.Event) -> None:
        """Send events until `stop` is set. The first morning goes at once, up to just before an incident."""
        send_history(settings, _between(self._orders, 0, NOW))
        with open_publisher(settings, "traffic") as traffic, open_publisher(settings, "orders") as shop:
            for day in count():
                sent = NOW + day * DAY
                roads, midnight = simulate_roads(sent, 1, roads=ROADS, seed=day + 1), sent + DAY
                readings = roads.readings.with_columns(simulated=True)
                incidents = roads.incidents.select(pl.col("start", "end").dt.epoch("ms")).rows()
                opening = next((start for start, _ in incidents if start > NOW + 10 * HOUR), 0) if day == 0 else 0
                while sent < midnight:
                    until = min(max(sent + _step_ms(sent, incidents), opening - 3 * MINUTE), midnight)
                    send_frame(traffic, "traffic", _between(readings, sent, until), roads.sensors)
                    send_frame(shop, "orders", _between(self._orders, sent, until), self.setups["orders"].sensors)
                    sent = until
                    if stop.wait(STEP_SECONDS):
                        return


def _step_ms(now_ms: int, incidents: list[tuple[int, int]]) -> int:
    if any(start - WAITING * MINUTE <= now_ms < end + 15 * MINUTE for start, end in incidents):
        return WATCHING * MINUTE
    return (WAITING if 6 * HOUR <= now_ms % DAY < 21 * HOUR else NIGHT) * MINUTE


def _between(events: pl.DataFrame, start_ms: int, end_ms: int) -> pl.DataFrame:
    return events.filter(pl.col("timestamp").is_between(to_datetime(start_ms), to_datetime(end_ms), closed="left"))
