"""Time the reader on generated files.

python -m benchmarks.reading [--rows 5000000] [--cpu]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from ebbwatch.events.files import read_orders, read_readings, read_table

START_MS = 1_704_067_200_000


def samples(rows):
    """Each file's name, its reader and its content."""
    random, row = np.random.default_rng(0), np.arange(rows)

    def times(offsets_ms):
        return pl.Series(START_MS + offsets_ms).cast(pl.Datetime("ms"))

    def names(prefix, numbers):
        return prefix + pl.Series(numbers).cast(pl.String)

    flow = random.poisson(20, rows)
    readings = {
        "timestamp": times(row // 200 * 60_000),
        "sensor_id": names("S", row % 200),
        "flow": flow,
        "speed": pl.Series(random.normal(90, 9, rows).round(1)).scatter(np.flatnonzero(flow < 10), None),
        "occupancy": random.uniform(0, 30, rows).round(1),
    }
    yield "readings", read_readings, readings
    yield "readings, sensor by sensor", read_readings, pl.DataFrame(readings).sort("sensor_id", maintain_order=True)
    customers, amounts = random.integers(0, rows // 10, rows), random.lognormal(3, 1, rows).round(2)
    orders = {"timestamp": times(row * 6_000), "customer_id": names("c", customers), "amount": amounts}
    yield "orders", read_orders, orders | {"order_id": names("o", row)}
    stamps = orders["timestamp"].dt.to_string("%Y-%m-%dT%H:%M:%SZ")
    numbered = pl.DataFrame(orders | {"timestamp": stamps, "customer_id": customers, "order_id": row})
    yield "orders, RFC 3339 and numeric ids", read_orders, numbered
    yield "the same, shuffled", read_orders, numbered[random.permutation(rows)]
    yield "orders with no ids", read_orders, orders
    invoice = row // 20
    lines = {
        "InvoiceNo": invoice,
        "StockCode": random.integers(10_000, 14_000, rows),
        "Description": names("MUG, SIZE ", row % 4_000),
        "Quantity": random.integers(1, 12, rows),
        "InvoiceDate": times(invoice * 120_000),
        "UnitPrice": amounts,
        "CustomerID": customers[invoice],
    }
    yield "order lines", read_orders, lines
    table = {"id": row, "plan": names("plan ", row % 5), "visits": flow, "spend": amounts, "churned": row % 2}
    yield "table", read_table, table


def best_seconds(clock, read, path):
    runs = []
    for _ in range(5):
        started = clock()
        read(path)
        runs.append(clock() - started)
    return min(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a machine that is busy")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.csv")
        for name, read, columns in samples(arguments.rows):
            pl.DataFrame(columns).write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")
            print(json.dumps({"file": name, "seconds": round(best_seconds(clock, read, path), 3)}), flush=True)


if __name__ == "__main__":
    main()
