"""What a file's versions and refunds add up to, and that nothing after a cutoff is seen before it."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ebbwatch.events.files import ReadOptions
from ebbwatch.events.times import to_ms
from ebbwatch.models.site import Site
from ebbwatch.offline.customers.backtesting import backtest
from ebbwatch.offline.customers.history import History
from ebbwatch.offline.customers.scoring import score
from ebbwatch.offline.customers.snapshots import as_known, profiles_as_known
from ebbwatch.streams.orders.order_log import OrderLog

CUTOFF = to_ms("2024-03-01")
ORDER = {"timestamp": "2024-01-10", "customer_id": "a", "order_id": "1", "amount": 100}
LAST = {"timestamp": "2024-06-01", "customer_id": "z", "order_id": "9", "amount": 1}


def log_of(*changes):
    """A row of one order for each of the changes, and a later order that ends the file."""
    return OrderLog.read(pl.DataFrame([*(ORDER | each for each in changes), LAST]), Site(), ReadOptions(rows="orders"))


def net_spend(profiles):
    return (profiles["spend"] - profiles["refunded"]).item() / 100


@pytest.mark.parametrize(
    ("rows", "at_cutoff"),
    [
        ([{"refunded_amount": 30}], 100),
        ([{"status": "refunded"}], 100),
        ([{"refunded_amount": 30, "updated_at": "2024-04-01"}], 100),
        ([{"refunded_amount": 30, "updated_at": "2024-02-01"}], 70),
        ([{"refunded_amount": 30, "refunded_at": "2024-04-01"}], 100),
        ([{"refunded_amount": 30, "refunded_at": "2024-02-01"}], 70),
        ([{"cancelled_at": "2024-04-01"}], 100),
        ([{}, {"amount": 160}], 100),
        ([{}, {"amount": 160, "timestamp": "2024-04-01"}], 100),
        ([{}, {"amount": 160, "updated_at": "2024-04-01"}], 100),
        ([{}, {"amount": 160, "updated_at": "2024-02-01"}], 160),
    ],
)
def test_a_change_is_seen_only_once_it_was_known(rows, at_cutoff):
    history = History(log_of(*rows))
    first = np.array([0])
    assert net_spend(as_known(history, CUTOFF).profiles(first, CUTOFF)) == at_cutoff
    assert net_spend(profiles_as_known(history, first, np.array([CUTOFF]))) == at_cutoff


def test_an_undated_refund_counts_once_the_file_has_ended():
    assert log_of({"refunded_amount": 30}).before("2024-07-01").frame["amount"].to_list() == [100, -30, 1]


def test_undated_refunds_do_not_change_a_backtests_predictions():
    random = np.random.default_rng(0)
    days = np.sort(random.uniform(0, 300, 1_500))
    orders = pl.DataFrame(
        {
            "timestamp": [datetime(2024, 1, 1) + timedelta(days=day) for day in days],
            "customer_id": random.integers(0, 150, len(days)),
            "amount": random.integers(10, 90, len(days)),
        }
    )
    refunded = orders.with_columns(refunded_amount=pl.col("amount") * (pl.col("customer_id") % 3 == 0))
    plain, with_refunds = (backtest(each, split="2024-07-01").customers.drop("spent") for each in (orders, refunded))
    assert_frame_equal(plain, with_refunds)


@pytest.mark.parametrize("customer", ["a", None])
@pytest.mark.parametrize(
    ("rows", "revenue"),
    [
        ([{}, {"amount": 60}], 60),
        ([{"amount": 60, "timestamp": "2024-01-11"}, {}], 60),
        ([{"amount": 60, "updated_at": "2024-02-01"}, {"updated_at": "2024-01-20"}], 60),
        ([{}, {"status": "cancelled"}], 0),
        ([{"cancelled_at": "2024-02-01"}], 0),
        ([{}, {"amount": -10, "timestamp": "2024-01-11"}, {"amount": -5, "timestamp": "2024-01-12"}], 85),
    ],
)
def test_the_ledger_decides_which_rows_count(rows, revenue, customer):
    history = History(log_of(*(row | {"customer_id": customer} for row in rows)))
    assert history.sales()["amount"].sum() == revenue + LAST["amount"]


def test_a_refund_of_nothing_does_not_cancel_its_order():
    rows = {"date": ["2024-01-01", "2024-01-02"], "customer": "a", "order_id": 1, "amount": [100, 0]}
    assert score(pl.DataFrame(rows | {"type": ["sale", "refund"]})).customers["net_spend"].to_list() == [100]
