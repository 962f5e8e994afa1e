import uuid

import polars as pl
import pytest

from ebbwatch.demo.records import simulate_records
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.events.times import to_ms
from ebbwatch.settings import Settings
from tests.web import support


@pytest.fixture(scope="package")
def crash():
    return support.crash()


@pytest.fixture(scope="package")
def orders():
    """Every id would be markup in a page and a formula in a spreadsheet."""
    shop = simulate_shop(to_ms("2025-06-02"), 280, customers=300, seed=1)
    return shop.orders.with_columns(customer_id="=" + pl.col("customer_id") + support.MARKUP)


@pytest.fixture(scope="package")
def records():
    return simulate_records(400)


@pytest.fixture(scope="package")
def models(crash, orders, records):
    from ebbwatch.offline.customers.training import train as train_customers
    from ebbwatch.offline.tables.train import train_table
    from ebbwatch.offline.traffic.train import train as train_traffic

    return [
        train_traffic(crash.past, sensors=crash.sensors),
        train_customers(orders, quick=True),
        train_table(records, "churned", algorithm="logistic", folds=2),
    ]


@pytest.fixture(scope="package")
def new_settings(tmp_path_factory):
    def settings(**chosen):
        defaults = {"state": str(tmp_path_factory.mktemp("site") / "state.db"), "partitions": 4}
        return Settings(namespace=f"test-{uuid.uuid4().hex[:12]}", **defaults | chosen)

    return settings
