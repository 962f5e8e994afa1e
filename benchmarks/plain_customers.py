"""The plain way to keep customers' totals in a store, for `benchmarks.loading`. It imports nothing of ebbwatch.

python benchmarks/plain_customers.py load|export STATE PREFIX FILE
"""

import sqlite3
import sys

import pandas as pd

PIPELINED = 10_000


def load(state, prefix, path):
    orders = pd.read_csv(path).drop_duplicates()
    orders["timestamp"] = pd.to_datetime(orders["timestamp"], format="ISO8601")
    customers = orders.groupby("customer_id").agg(
        orders=("amount", "size"),
        net_spend=("amount", "sum"),
        first_purchase=("timestamp", "min"),
        last_purchase=("timestamp", "max"),
    )
    customers = customers.astype({"first_purchase": "int64", "last_purchase": "int64"}).reset_index()
    if "://" not in state:
        with sqlite3.connect(state) as db:
            customers.to_sql("customers", db, index=False)
            db.execute("CREATE UNIQUE INDEX by_id ON customers (customer_id)")
        return
    pipeline = connect(state).pipeline(transaction=False)
    for row in customers.to_dict("records"):
        pipeline.hset(f"{prefix}:{row['customer_id']}", mapping=row)
        if len(pipeline) >= PIPELINED:
            pipeline.execute()
    pipeline.execute()


def export(state, prefix, path):
    if "://" not in state:
        customers = pd.read_sql("SELECT * FROM customers", sqlite3.connect(state))
    else:
        client, rows = connect(state), []
        pipeline = client.pipeline(transaction=False)
        for key in client.scan_iter(f"{prefix}:*", PIPELINED):
            pipeline.hgetall(key)
            if len(pipeline) >= PIPELINED:
                rows += pipeline.execute()
        customers = pd.DataFrame(rows + pipeline.execute())
    for name in "first_purchase", "last_purchase":
        customers[name] = pd.to_datetime(customers[name].astype("int64"), unit="us", utc=True)
    customers.to_csv(path, index=False)


def connect(url):
    import redis

    return redis.Redis.from_url(url, decode_responses=True)


if __name__ == "__main__":
    {"load": load, "export": export}[sys.argv[1]](*sys.argv[2:])
