"""Simulated subscribers, of whom it is known who left."""

import numpy as np
import polars as pl

PLANS = {"monthly": 0.9, "yearly": -0.7, "two-year": -1.8}  # what each adds to the log-odds of leaving
REGIONS = ("north", "south", "east", "west")


def simulate_records(rows: int, *, seed: int = 0) -> pl.DataFrame:
    """`id`, seven features and `churned`. `region` tells nothing, and `hours_a_week` is sometimes missing."""
    random = np.random.default_rng(seed)
    plan = random.choice(len(PLANS), rows, p=[0.55, 0.3, 0.15])
    months = np.ceil(random.gamma(1.4, 12 + 8 * plan)).astype(np.int64)
    fee = random.lognormal(3.6, 0.35, rows).round(2)
    calls, hours = random.poisson(1.2, rows), random.gamma(2.5, 4, rows).round(1)
    autopay = random.random(rows) < 0.6
    log_odds = (
        np.array(list(PLANS.values()))[plan]
        - 0.7 * np.log(months)
        + 0.03 * fee * (plan == 0)
        + 1.6 * (calls >= 3)
        - 0.12 * hours
        - 0.8 * autopay
        + 0.4
    )
    frame = pl.DataFrame(
        {
            "plan": pl.Series(list(PLANS)).gather(plan),
            "months": months,
            "monthly_fee": fee,
            "support_calls": calls,
            "hours_a_week": pl.Series(np.where(random.random(rows) < 0.04, np.nan, hours), nan_to_null=True),
            "autopay": autopay,
            "region": pl.Series(REGIONS).gather(random.integers(len(REGIONS), size=rows)),
            "churned": (random.logistic(size=rows) < log_odds).astype(np.int64),
        }
    )
    return frame.select(pl.format("S{}", pl.int_range(1, rows + 1).cast(pl.String).str.zfill(6)).alias("id"), pl.all())
