import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.texts import Texts
from ebbwatch.log.cluster import ensure_topic
from ebbwatch.producers.client import Client, DeliveryError, InvalidEventError

NOON = datetime(2024, 3, 18, 12, tzinfo=UTC)


def test_orders_reach_their_customers_partition(settings, drain):
    with Client(settings) as client:
        for customer in (17850, " 17850.0", "Zoë", np.int64(3), None):
            client.send_order(customer, Decimal("12.50"), order_id=1, timestamp=NOON)
    assert drain(settings, "orders")[0] == {"applied": 3, "duplicate": 1, "guest": 1}
    with pytest.raises(EbbwatchError, match="closed"):
        client.send_order("a", 1)


def test_readings_are_keyed_by_road(live_settings, messages_in):
    Path("map.csv").write_text("sensor_id,road,position_m\na,M1,0\nb,M1,500\n")
    with Client(kafka=live_settings.kafka, settings=live_settings, sensors="map.csv") as client:
        for sensor in "abc":
            client.send_reading(sensor, speed=np.float32(80))
    sent = messages_in(live_settings, "traffic")
    assert {json.loads(message.value())["sensor_id"]: message.key() for message in sent} == {
        "a": b"M1",
        "b": b"M1",
        "c": b"c",
    }
    assert [message.partition() for message in sent] == Texts.of([each.key().decode() for each in sent]).partitions(
        4
    ).tolist()


@pytest.mark.parametrize(
    ("send", "reason"),
    [
        (lambda client: client.send_order("a", float("nan")), "amount"),
        (lambda client: client.send_order("a", "lots"), "amount"),
        (lambda client: client.send_order("a" * 300, 1), "over 256 bytes"),
        (lambda client: client.send_order(object(), 1), "cannot be written as JSON"),
        (lambda client: client.send_order("a", 1, timestamp=datetime(2024, 1, 1)), "no time zone"),
        (lambda client: client.send_order("a", 1, timestamp=0), "not between 1971 and 2199"),
        (lambda client: client.send_reading("a"), "no flow"),
        (lambda client: client.send_record("", {"age": 1}), "no id"),
        (lambda client: client.send("orders", {"ebbwatch_control": "erase"}), "control record"),
        (lambda client: client.send("order", {}), "no stream"),
    ],
)
def test_an_invalid_event_is_refused_at_once(embedded_settings, send, reason):
    with Client(embedded_settings) as client, pytest.raises(InvalidEventError, match=reason):
        send(client)


def test_a_refused_delivery_is_raised_with_its_events(live_settings):
    ensure_topic(live_settings, "records", **{"max.message.bytes": "2000"})
    record = {"note": "x" * 5000}
    with pytest.raises(DeliveryError) as raised, Client(live_settings) as client:
        client.send_record(1, record)
    assert raised.value.events == [("records", record | {"id": 1})]
