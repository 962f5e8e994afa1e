"""Time `bridge` on each kind of topic beside a plain confluent-kafka loop. Needs `make services`.

. .services/env; python -m benchmarks.bridging [--events 300000] [--cpu] [KIND...]

The plain loop picks out five fields and sends them on. It checks nothing, and keeps no record of orders.
"""

import argparse
import json
import time

from confluent_kafka import Consumer

from benchmarks.sending import START_MS, plain_send, scratch_namespace
from ebbwatch.consumers.service import tuned_interpreter
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.log.cluster import ensure_topic
from ebbwatch.producers.bridge.loop import Bridge


def as_segment(number, when, customer, order, amount):
    event = "Order Refunded" if amount < 0 else "Order Completed"
    call = {"type": "track", "event": event, "messageId": str(number), "timestamp": when, "userId": customer}
    return call | {"properties": {"order_id": order, "total": abs(amount), "currency": "USD"}}


def from_segment(call):
    given, sign = call["properties"], -1 if call["event"] == "Order Refunded" else 1
    return call["timestamp"], call["userId"], given["order_id"], sign * given["total"], given["currency"]


def as_shopify(number, when, customer, order, amount):
    """A refund comes inside its order, where the plain loop can find the customer. Real bodies are far longer."""
    price, payment = f"{abs(amount):.2f}", {"kind": "refund", "status": "success", "currency": "USD"}
    refunds = [{"id": number, "created_at": when, "transactions": [payment | {"amount": price}]}] if amount < 0 else []
    body = {"id": order, "created_at": when, "updated_at": when, "cancelled_at": None, "financial_status": "paid"}
    body |= {"test": False, "customer": {"id": customer}, "currency": "USD", "total_price": price, "refunds": refunds}
    return body | {"line_items": [{"id": number, "sku": "A-1", "quantity": 1, "price": price}]}


def from_shopify(order):
    refunded = sum(float(paid["amount"]) for refund in order["refunds"] for paid in refund["transactions"])
    amount = -refunded or float(order["total_price"])
    return order["created_at"], order["customer"]["id"], order["id"], amount, order["currency"]


def as_json(number, when, customer, order, amount):
    return {"created_at": when, "customer_id": customer, "order_id": order, "total": amount, "currency": "USD"}


def from_json(row):
    return row["created_at"], row["customer_id"], row["order_id"], row["total"], row["currency"]


def as_debezium(number, *order):
    """PostgreSQL's envelope, with schemas off."""
    source = {"version": "3.0.0.Final", "connector": "postgresql", "name": "db", "ts_ms": START_MS + number}
    source |= {"snapshot": "false", "db": "shop", "schema": "public", "table": "orders", "txId": number, "lsn": number}
    row = {"id": number} | as_json(number, *order)
    return {"before": None, "after": row, "source": source, "op": "c", "ts_ms": START_MS + number, "transaction": None}


KINDS = {
    "segment": (as_segment, from_segment),
    "shopify": (as_shopify, from_shopify),
    "debezium": (as_debezium, lambda envelope: from_json(envelope["after"])),
    "json": (as_json, from_json),
}


def fill(settings, kind, topic, orders):
    """Keyed by order, as an application would."""
    rows = enumerate(orders.select("timestamp", "customer_id", "order_id", "amount").iter_rows())
    ensure_topic(settings, topic)
    plain_send(settings, topic, ((row[1], KINDS[kind][0](n, when.isoformat(), *row)) for n, (when, *row) in rows))


def plain(settings, kind, topic, count):
    def events(left):
        while left:
            for message in consumer.consume(min(left, 10_000), 0.1):
                when, customer, order, amount, currency = pick(json.loads(message.value()))
                event = {"timestamp": when, "customer_id": customer, "order_id": order, "amount": amount}
                event["currency"] = currency
                left -= 1
                yield customer, event

    options = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": settings.kafka, "group.id": settings.topic(topic), **options})
    consumer.subscribe([settings.topic(topic)])
    pick = KINDS[kind][1]
    plain_send(settings, "plain", events(count))
    consumer.close()


def bridge(settings, kind, topic, count):
    with Bridge(settings, kind, settings.topic(topic)) as running:
        running.run(drain=True)
    assert running.counts["sent"] == count, running.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), metavar="KIND")
    parser.add_argument("--events", type=int, default=300_000)
    parser.add_argument("--cpu", action="store_true", help="count this process's CPU time, for a machine that is busy")
    arguments, rates = parser.parse_args(), {}
    clock = time.process_time if arguments.cpu else time.perf_counter
    orders = simulate_shop(START_MS, 365, customers=arguments.events // 3).orders.head(arguments.events)
    for kind in arguments.kinds:
        with scratch_namespace(partitions=8) as settings:
            ensure_topic(settings, "plain")
            fill(settings, kind, "warm", orders.head(10))
            bridge(settings, kind, "warm", 10)  # makes its topic, and loads the compiled kernels
            fill(settings, kind, "source", orders)
            for name, job in {"ebbwatch": bridge, "plain": plain}.items():
                started = clock()
                with tuned_interpreter():  # as the command runs, and for both alike
                    job(settings, kind, "source", len(orders))
                rates.setdefault(kind, {})[name] = round(len(orders) / (clock() - started))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
