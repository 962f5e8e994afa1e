"""Time `customers load` and `customers export` beside pandas with redis-py or SQLite. Redis needs `make services`.

. .services/env; python -m benchmarks.loading [--orders 10000 1000000] [--stores embedded redis]

It prints seconds for each whole process, with no model on either side. The plain way keeps four totals a customer, and
could not take another order. ebbwatch keeps every order, and exports all the columns of `customers score`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from benchmarks.console import running
from benchmarks.sending import START_MS, scratch_namespace
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.events.files import write_frame
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries

PLAIN = Path(__file__).with_name("plain_customers.py")


def ours(settings, *arguments):
    started = time.perf_counter()
    with running(settings, "customers", *map(str, arguments)) as process:
        _, notes = process.communicate()
        assert process.returncode == 0, notes
    return round(time.perf_counter() - started, 2)


def plain(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, PLAIN, *arguments], check=True)
    return round(time.perf_counter() - started, 2)


def wait_for_consumer(settings):
    with open_store(settings) as store:
        while not (heads := queries.read_metadata(store, "orders")) or not all(head.topic_id for head in heads):
            time.sleep(0.1)


def compare(store, orders, folder):
    with ExitStack() as opened:
        if store == "redis":
            settings = opened.enter_context(scratch_namespace())
            place = settings.state, f"{settings.namespace}:plain"
        else:
            settings = Settings.model_construct(state=str(folder / "ebbwatch.db"), kafka="")
            place = folder / "plain.db", ""
        with ExitStack() as consumer:
            if store == "redis":  # `load` returns once a consumer has committed it all
                consumer.enter_context(running(settings, "consume", "orders", "--metrics", "off"))
                wait_for_consumer(settings)
            load_s = ours(settings, "load", orders)
        export_s = ours(settings, "export", "--out", folder / "ours.csv")
        seconds = {
            "load": {"ebbwatch": load_s, "plain": plain("load", *place, orders)},
            "export": {"ebbwatch": export_s, "plain": plain("export", *place, folder / "plain.csv")},
        }
    customers, plainly = (set(pl.read_csv(folder / name)["customer_id"]) for name in ("ours.csv", "plain.csv"))
    assert customers == plainly
    return {"customers": len(customers), **seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--orders", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--stores", nargs="+", choices=["embedded", "redis"], default=["embedded", "redis"])
    arguments = parser.parse_args()
    for count in arguments.orders:
        orders = simulate_shop(START_MS, 365, customers=count // 3).orders.head(count)
        for store in arguments.stores:
            with tempfile.TemporaryDirectory() as scratch:
                write_frame(orders, path := Path(scratch, "orders.csv"))
                print(
                    json.dumps({"orders": len(orders), "store": store, **compare(store, path, Path(scratch))}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
