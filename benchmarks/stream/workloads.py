"""Simulated streams, and the models that score them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import xgboost

from ebbwatch.demo.roads import simulate_roads
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.times import DAY, HOUR, to_ms
from ebbwatch.offline.customers.training import train as train_customers
from ebbwatch.offline.traffic.train import train as train_traffic

MONDAY = to_ms("2024-03-04")
SENSORS_A_ROAD = 10
READINGS = 3_000_000
SHOP_DAYS = 90
PEER_TREES = {"num_boost_round": 100, "params": {"max_depth": 4, "base_score": 0.1}}


@dataclass(frozen=True)
class Workload:
    stream: str
    events: pl.DataFrame
    folder: Path  # ebbwatch's model in `model`, and beside it the peers' files
    sensors: SensorMap = field(default_factory=SensorMap)

    @property
    def flags(self) -> list[str]:
        return ["--model", str(self.folder / "model")] + ["--sensors", str(self.folder / "map.csv")] * bool(
            self.sensors
        )


def orders(folder: Path, customers: int, skewed: bool) -> Workload:
    """When skewed, three orders in ten go to a thousand customers, by Zipf's law."""
    train_customers(simulate_shop(MONDAY - 540 * DAY, 540, customers=4_000, seed=1).orders, folder / "model")
    for name in "churn", "clv", "soon":
        _peer_model(folder / f"{name}.json", features=14)
    events = simulate_shop(MONDAY, SHOP_DAYS, customers=customers, seed=2).orders
    if skewed:
        random, weights = np.random.default_rng(3), 1 / np.arange(1, 1_001)
        busy = pl.format("c{}", pl.Series(random.choice(1_000, len(events), p=weights / weights.sum())))
        moved = pl.Series(random.random(len(events)) < 0.3)
        events = events.with_columns(customer_id=pl.when(moved).then(busy).otherwise("customer_id"))
    return Workload("orders", events, folder)


def traffic(folder: Path, sensors: int, skewed: bool) -> Workload:
    """When skewed, a third of the sensors are on one road, and so in one partition."""
    past = simulate_roads(MONDAY - 14 * DAY, 14, sensors_per_road=SENSORS_A_ROAD, seed=1)
    train_traffic(past.readings, folder / "model", past.sensors, past.incidents)
    _peer_model(folder / "incident.json", features=18)
    days, count = READINGS / sensors / (24 * 60), sensors // SENSORS_A_ROAD
    roads = simulate_roads(MONDAY + 6 * HOUR, days, roads=count, sensors_per_road=SENSORS_A_ROAD, seed=2)
    placed = roads.sensors.sensors
    if skewed:
        joined = range(count // 3 * SENSORS_A_ROAD)
        placed = [msgspec.structs.replace(placed[at], road="long", position_m=600 * at) for at in joined] + placed[
            len(joined) :
        ]
    pl.DataFrame(msgspec.to_builtins(placed)).write_csv(folder / "map.csv")
    road = {sensor.sensor_id: sensor.road for sensor in placed}
    pairs = zip([placed[0], *placed], placed, strict=False)
    upstream = {
        sensor.sensor_id: (before if before.road == sensor.road else sensor).sensor_id for before, sensor in pairs
    }
    (folder / "sensors.json").write_text(json.dumps([road, upstream]))
    return Workload("traffic", roads.readings, folder, SensorMap(placed))


def _peer_model(path: Path, features: int) -> None:
    """Fitted to noise: only the cost of walking the trees matters here."""
    random = np.random.default_rng(0)
    rows = xgboost.DMatrix(random.normal(size=(5_000, features)), random.random(5_000) < 0.1)
    xgboost.train(dtrain=rows, **PEER_TREES).save_model(path)
