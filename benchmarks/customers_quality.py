"""Churn, lifetime value, intervals, forecasts and parity, with default settings.

    python -m benchmarks.customers_quality DATA [--only scores|forecast|parity|shops]

DATA holds online_retail.csv.gz and cdnow.txt, or a folder `orders` that does. `shops` needs no data.
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from ebbwatch.cli.output import print_table
from ebbwatch.consumers.worker import Worker
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.engine.processor import Setup
from ebbwatch.events.files import read_orders
from ebbwatch.events.times import to_ms
from ebbwatch.offline.customers.arima import Arima
from ebbwatch.offline.customers.backtesting import backtest
from ebbwatch.offline.customers.forecasting import forecast
from ebbwatch.offline.customers.scoring import score
from ebbwatch.offline.customers.training import train
from ebbwatch.producers.produce import produce
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.streams.orders.queries import export

LOGS = {
    "Online Retail": ("online_retail.csv.gz", ["2011-09-10", "2011-06-12"]),
    "CDNOW": ("cdnow.txt", ["1997-10-01", "1998-04-01"]),
}
# Days from 2021-01-01, customers and cutoffs.
SHOPS = {
    "grocer": (500, 2_000, ["2022-02-01"]),
    "seasonal": (900, 4_000, ["2022-02-15", "2022-10-15", "2023-01-15"]),
    "single": (600, 20_000, ["2022-05-01"]),
}
WEEKS = 13


def scores(logs):
    rows, gains, errors = [], [], []
    for name, (orders, cutoffs) in logs.items():
        for cutoff in cutoffs:
            summary = backtest(orders, split=cutoff).summary
            own, btyd, interval = summary["models"]["ebbwatch"], summary["models"]["btyd"], summary["interval"]
            gains.append(own["auc"] - btyd["auc"])
            errors.append(own["calibration_error"])
            rows.append(
                [
                    f"{name}, {cutoff}",
                    f"{own['auc']:.4f} / {btyd['auc']:.4f}",
                    f"{own['calibration_error']:.3f}",
                    f"{own['gini']:.4f} / {btyd['gini']:.4f}",
                    f"{own['rmse']:,.1f} / {btyd['rmse']:,.1f}",
                    f"{own['bias']:+.0%} / {btyd['bias']:+.0%}",
                    f"{interval['coverage']:.0%}",
                    f"{interval['score'] / interval['constant_score'] - 1:+.0%}",
                ]
            )
    headers = ["Data, cutoff", "Churn AUC", "Calibration", "CLV Gini", "RMSE", "Bias", "Covered", "Interval score"]
    print_table(headers, rows, "ebbwatch / buy-till-you-die")
    print(f"Mean AUC gain {np.mean(gains):.4f}, mean calibration error {np.mean(errors):.3f}.")


def forecasts(logs):
    """Customers' net revenue in the last 13 weeks before the log's last, from one origin."""
    rows = []
    for name, (orders, _) in logs.items():
        orders = orders.drop_nulls("customer_id")
        weeks = orders.group_by_dynamic("timestamp", every="1w").agg(pl.col("amount").sum())
        weeks = weeks.upsample("timestamp", every="1w").fill_null(0)[1:-1]
        past, actual = np.split(weeks["amount"].to_numpy(), [-WEEKS])
        total = forecast(orders, until=weeks["timestamp"][-WEEKS], periods=WEEKS).total
        assert total["period"][0] == weeks["timestamp"][-WEEKS].date()
        paths = (
            total["forecast"].to_numpy(),
            past[-8:].mean(),
            Arima.choose(past, 52.18).forecast(past, WEEKS),
            past[-1],
        )
        covered = np.mean((total["low"].to_numpy() <= actual) & (actual <= total["high"].to_numpy()))
        mases = [np.abs(actual - path).mean() / np.abs(np.diff(past)).mean() for path in paths]
        rows.append([name, *(f"{mase:.2f}" for mase in mases), f"{covered:.0%}"])
    print_table(["Data", "ebbwatch", "Eight-week mean", "ARIMA alone", "Naive", "Covered"], rows, "Weekly MASE")


def parity(logs):
    rows = []
    for name, (orders, (cutoff, *_)) in logs.items():
        model = train(orders, until=cutoff)
        with tempfile.TemporaryDirectory() as folder:
            settings = Settings(kafka=None, state=f"{folder}/state.db")
            produce(settings, "orders", orders)
            with Worker(settings, "orders", Setup(model)) as worker:
                worker.run(drain=True)
            with open_store(settings) as store:
                live = export(store, reasons=True)
        later = pl.col("timestamp").dt.epoch("ms") >= to_ms(cutoff)
        changed = orders.with_columns(
            amount=pl.when(later).then(pl.col("amount") * 7).otherwise("amount"),
            timestamp=pl.when(later).then(pl.col("timestamp") + timedelta(9)).otherwise("timestamp"),
        )
        before = score(changed, train(changed, until=cutoff), as_of=cutoff).customers
        same_live = live.equals(score(orders, model, reasons=True).customers)
        rows.append([name, same_live, before.equals(score(orders, model, as_of=cutoff).customers)])
    print_table(["Data", "Stream equals file", "Later data changes nothing"], rows, "Parity")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", choices=["scores", "forecast", "parity", "shops"])
    arguments = parser.parse_args()
    folder = arguments.data / "orders" if (arguments.data / "orders").is_dir() else arguments.data
    if arguments.only != "shops":
        logs = {name: (read_orders(folder / file).frame, cutoffs) for name, (file, cutoffs) in LOGS.items()}
        for name, run in {"scores": scores, "forecast": forecasts, "parity": parity}.items():
            if arguments.only in (None, name):
                run(logs)
    if arguments.only in (None, "shops"):
        start = to_ms("2021-01-01")
        shops = {
            f"Simulated {trade}": (simulate_shop(start, days, customers=customers, trade=trade).orders, cutoffs)
            for trade, (days, customers, cutoffs) in SHOPS.items()
        }
        scores(shops)
        forecasts(shops)


if __name__ == "__main__":
    main()
