"""`traffic detect` beside a river HalfSpaceTrees loop on the same simulated rows.

    python -m benchmarks.traffic_speed [--rows 5000000]

Each command is a process of its own. river's loop is timed on the first rows, already in memory.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import polars as pl
from river.anomaly import HalfSpaceTrees

from benchmarks.commands import EBBWATCH, timed, traffic_model, write_roads

ROADS = 20
LIMITS = {"flow": (0, 150), "speed": (0, 150), "occupancy": (0, 100)}
RIVER_ROWS = 300_000


def river_seconds(readings: pl.DataFrame) -> float:
    """For all the readings, at the rate of the first ones. One detector for all sensors is river at its fastest."""
    detector = HalfSpaceTrees(limits=LIMITS, seed=0)
    rows = readings.head(RIVER_ROWS).select(*LIMITS).fill_null(0).to_dicts()
    started = time.perf_counter()
    for row in rows:
        detector.score_one(row)
        detector.learn_one(row)
    return round((time.perf_counter() - started) / len(rows) * len(readings), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        roads, model = write_roads(Path(scratch), rows, ROADS), traffic_model(Path(scratch))
        detect = *EBBWATCH, "traffic", "detect", roads.readings, "--sensors", roads.sensors
        timed(*detect, "--model", model)  # Numba compiles on first use, and some kernels serve only large files
        results = {
            "no_model_s": timed(*detect).wall_s,
            "with_model_s": timed(*detect, "--model", model).wall_s,
            "river_s": river_seconds(pl.read_csv(roads.readings)),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
