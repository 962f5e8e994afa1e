"""Warm small jobs, each from the start of its process to its exit: python -m benchmarks.startup

Each figure is the median of three runs, after one that fills Python's and Numba's caches.
"""

import tempfile
from pathlib import Path

from benchmarks import commands
from benchmarks.commands import EBBWATCH, timed
from ebbwatch.cli.output import print_table


def jobs(folder: Path) -> dict[str, list[object]]:
    roads, table = commands.write_roads(folder, 10_000, roads=1), commands.write_table(folder, 2_000)
    detect = ["traffic", "detect", roads.readings, "--sensors", roads.sensors]
    score = ["customers", "score", commands.write_orders(folder, 20_000)]
    return {
        "--help": ["--help"],
        "traffic detect, 10,000 readings": detect,
        "traffic detect, with a model": [*detect, "--model", commands.traffic_model(folder)],
        "customers score, 20,000 orders, with a model": [*score, "--model", commands.customers_model(folder)],
        "customers score, which first trains one": score,
        "table predict, 2,000 rows": ["table", "predict", table, "--model", commands.table_model(folder)],
    }


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in jobs(Path(folder)).items():
            timed(*EBBWATCH, *arguments)
            rows.append([name, *sorted(timed(*EBBWATCH, *arguments) for _ in range(3))[1]])
    print_table(["Job", "Seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
