"""Trains the models that docker-compose.yml starts with, on simulated data, unless they are there already."""

import sys
import time
from pathlib import Path

from ebbwatch.demo.roads import simulate_roads
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.events.times import DAY
from ebbwatch.offline.customers.training import train as train_customers
from ebbwatch.offline.traffic.train import train as train_traffic

folder, today_ms = Path(sys.argv[1]), time.time_ns() // 1_000_000 // DAY * DAY

if not (folder / "traffic").exists():
    roads = simulate_roads(today_ms - 42 * DAY, 21)
    train_traffic(roads.readings, folder / "traffic", roads.sensors, roads.incidents, quick=True)
if not (folder / "orders").exists():
    train_customers(simulate_shop(today_ms - 900 * DAY, 500).orders, folder / "orders", quick=True)
