"""Each file command on an input and on ten times as much.

    python -m benchmarks.scaling [COMMAND...]     such as traffic, or customers-train; all if none is given

Inputs grow by having more roads, customers or rows. Each run is a process of its own. Start-up is a process that only
imports what the command does. Training and comparing sample their rows, so they level off as the input grows.
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from benchmarks import commands
from benchmarks.commands import EBBWATCH, MONDAY, READINGS_A_ROAD_DAY, timed
from ebbwatch.events.times import DAY, to_datetime

DAYS = 14
ROAD_ROWS = DAYS * READINGS_A_ROAD_DAY

# The smaller input's rows, and the modules in ebbwatch.offline that the command imports.
COMMANDS = {
    "traffic-train": (ROAD_ROWS, "traffic.train", "traffic.fitting"),
    "traffic-detect": (2 * ROAD_ROWS, "traffic.detect"),
    "traffic-backtest": (ROAD_ROWS, "traffic.backtest", "traffic.fitting"),
    "customers-train": (200_000, "customers.training"),
    "customers-score": (500_000, "customers.scoring"),
    "customers-backtest": (200_000, "customers.backtesting"),
    "customers-forecast": (500_000, "customers.forecasting"),
    "table-train": (4_000, "tables.train"),
    "table-predict": (100_000, "tables.predict"),
    "table-compare": (2_000, "tables.compare"),
}
MODELS = {"traffic": commands.traffic_model, "customers": commands.customers_model, "table": commands.table_model}
# All fifty pairs of algorithm and resampler would take minutes. Tomek's neighbour search is the likeliest to grow fast.
COMPARED = "--folds", 2, "--resample", "none", "--resample", "smote-tomek"


def arguments_of(command: str, folder: Path, rows: int, roads: int) -> list[object]:
    group, job = command.split("-")
    model, out = ["--model", folder / "trained"], ["--out", folder / "out.csv"]
    if group == "traffic":
        files = commands.write_roads(folder, rows, roads)
        given = [group, job, files.readings, "--sensors", files.sensors]
        if job == "detect":
            return [*given, "--model", MODELS[group](folder)]
        split = to_datetime(MONDAY + rows // roads * DAY // READINGS_A_ROAD_DAY * 3 // 4)
        return [*given, "--incidents", files.incidents, *(model if job == "train" else ["--split", split])]
    if group == "customers":
        given = [group, job, commands.write_orders(folder, rows)]
        if job == "score":
            return [*given, "--model", MODELS[group](folder), *out]
        return [*given, *model] if job == "train" else given
    given = [group, job, commands.write_table(folder, rows)]
    if job == "predict":
        return [*given, "--model", MODELS[group](folder), *out]
    # A budget that cut the search short would hide its growth.
    return [*given, "--target", "churned", *([*model, "--budget", 3600] if job == "train" else COMPARED)]


def measure(command: str, folder: Path, size: float, longer: bool) -> str:
    least, *modules = COMMANDS[command]
    rows, (group, job) = round(least * size), command.split("-")
    MODELS[group](folder)  # which also compiles the kernels of training
    roads = max(rows // ROAD_ROWS, 1)
    smaller = arguments_of(command, folder, rows, roads)
    larger = arguments_of(command, folder, 10 * rows, roads if longer else 10 * roads)
    imports = ", ".join(["ebbwatch.cli", "ebbwatch.settings", *(f"ebbwatch.offline.{name}" for name in modules)])
    start = min(timed(sys.executable, "-c", f"import os, {imports}; os._exit(0)") for _ in range(2))
    runs = 1 if job in ("train", "backtest", "compare") else 2  # a quick job's first run may still compile
    small, large = min(timed(*EBBWATCH, *smaller) for _ in range(runs)), timed(*EBBWATCH, *larger)
    net_wall, net_cpu = ((more - fixed) / (less - fixed) for fixed, less, more in zip(start, small, large, strict=True))
    return (
        f"{command:<19} {rows:>7,} rows {small.wall_s:5.1f} s, ten times as many {large.wall_s:5.1f} s: "
        f"{large.wall_s / small.wall_s:4.1f} times. Net of {start.wall_s:.1f} s start-up: {net_wall:4.1f} times, "
        f"and {net_cpu:4.1f} in CPU time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=", ".join(COMMANDS))
    parser.add_argument("--size", type=float, default=1, help="multiply both inputs by this")
    parser.add_argument("--longer", action="store_true", help="give traffic ten times the days, on the same roads")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs and models here for the next run")
    arguments = parser.parse_args()
    if unknown := [given for given in arguments.commands if not any(name.startswith(given) for name in COMMANDS)]:
        parser.error(f"there is no command {unknown[0]}; choose from {', '.join(COMMANDS)}")
    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for command in COMMANDS:
            if command.startswith(tuple(arguments.commands or [""])):
                print(measure(command, Path(folder), arguments.size, arguments.longer), flush=True)


if __name__ == "__main__":
    main()
