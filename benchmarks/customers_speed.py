"""`customers score` beside lifetimes, from the same simulated file to a CSV of scores.

    python -m benchmarks.customers_speed [--rows 5000000] [--lifetimes PYTHON]

PYTHON is an interpreter that has lifetimes and pandas. Each side runs as a process of its own, with a fitted model.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.commands import EBBWATCH, customers_model, timed, write_orders

LIFETIMES = """
import sys
import pandas as pd
from lifetimes import BetaGeoFitter, GammaGammaFitter
from lifetimes.utils import summary_data_from_transaction_data

orders = pd.read_csv(sys.argv[1], usecols=["timestamp", "customer_id", "amount"])
orders["timestamp"] = pd.to_datetime(orders["timestamp"], format="ISO8601")
rfm = summary_data_from_transaction_data(orders[orders.amount > 0], "customer_id", "timestamp", "amount")
buying, spend = BetaGeoFitter(), GammaGammaFitter()
buying.params_ = pd.Series({"r": 2.0, "alpha": 40.0, "a": 0.8, "b": 8.0})
spend.params_ = pd.Series({"p": 8.0, "q": 3.5, "v": 15.0})
record = rfm["frequency"], rfm["recency"], rfm["T"]
rfm["alive"] = buying.conditional_probability_alive(*record)
value = spend.conditional_expected_average_profit(rfm["frequency"], rfm["monetary_value"])
rfm["clv"] = buying.conditional_expected_number_of_purchases_up_to_time(90, *record) * value
rfm.to_csv(sys.argv[2])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--lifetimes", metavar="PYTHON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        out, orders = folder / "out.csv", write_orders(folder, arguments.rows)
        score = *EBBWATCH, "customers", "score", "--model", customers_model(folder), "--out", out
        timed(*score, orders)  # Numba compiles on first use, and some kernels serve only large files
        results = {"ebbwatch": timed(*score, orders)._asdict()}
        if arguments.lifetimes:
            timed(arguments.lifetimes, "-c", LIFETIMES, write_orders(folder, 1_000), out)  # Python's own compiling
            results["lifetimes"] = timed(arguments.lifetimes, "-c", LIFETIMES, orders, out)._asdict()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
