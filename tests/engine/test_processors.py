"""The contract that every processor keeps, through the engine and a store."""

import random
from collections import Counter
from dataclasses import dataclass

import msgspec
import polars as pl
import pytest

from ebbwatch.demo.records import simulate_records
from ebbwatch.demo.roads import simulate_roads
from ebbwatch.demo.shop import simulate_shop
from ebbwatch.engine.engine import Engine
from ebbwatch.engine.processor import Setup
from ebbwatch.events.controls import TICK, Control
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import DAY, to_ms
from ebbwatch.offline.customers.training import train as train_customers
from ebbwatch.offline.tables.train import train_table
from ebbwatch.offline.traffic.train import train as train_traffic
from ebbwatch.state.changelog import Changelog, digest
from ebbwatch.state.metadata import Metadata
from ebbwatch.state.sqlite_store import SqliteStore
from ebbwatch.state.store import PartitionId
from tests.support import batch

START = to_ms("2024-03-04")
POISON = [b"\xff", b"[]", None, b'{"timestamp": "2024-03-', b'{"amount": NaN}']


@dataclass
class Case:
    stream: str
    setup: Setup
    messages: list


@dataclass
class Result:
    state: str
    alerts: list
    counts: dict


def encoded(frame):
    return frame.write_ndjson().encode().splitlines()


def traffic():
    past, later = simulate_roads(START, 8), simulate_roads(START + 8 * DAY, 2, seed=1)
    model = train_traffic(past.readings, None, past.sensors, past.incidents, quick=True)
    dead_for_an_hour = (pl.col("sensor_id") == "M1-04") & (pl.col("timestamp").dt.hour() == 13)
    messages = encoded(later.readings.filter(~dead_for_an_hour))
    return Case("traffic", Setup(model), [*messages, msgspec.json.encode(Control(TICK, time=START + 11 * DAY))])


def orders():
    shop = simulate_shop(START, 500, customers=400)  # longer than the ledger, so that orders fold
    model = train_customers(shop.orders, until="2024-11-01", quick=True)
    return Case(
        "orders", Setup(model), [*encoded(shop.orders), msgspec.json.encode(Control(TICK, time=START + 530 * DAY))]
    )


def records():
    model = train_table(simulate_records(500), "churned", algorithm="logistic")
    again = [simulate_records(600, seed=seed).drop("churned") for seed in (1, 2)]  # the same ids, with new values
    return Case("records", Setup(model), encoded(pl.concat(again)))


@pytest.fixture(scope="module", params=[traffic, orders, records])
def case(request):
    return request.param()


@pytest.fixture(scope="module")
def run(case, tmp_path_factory):
    def consume(messages, sizes=lambda: 10**9, restart=lambda: False):
        with SqliteStore(tmp_path_factory.mktemp("state") / "state.db", "test") as store:
            store.query("PRAGMA synchronous = OFF")
            engine, alerts, start = None, [], 0
            while start < len(messages):
                if engine is None or restart():
                    engine = Engine(STREAMS[case.stream].processor(), store, case.setup, 1)
                    assert max(engine.claim(0), 0) == start
                values = messages[start : start + sizes()]
                alerts += engine.step([batch(values, start=start, arrival_ms=START + 999 * DAY)]).alerts
                start += len(values)
            while engine.stale:
                engine.step(flushing=True)
            saved = store.read(PartitionId(case.stream, 0))
            state = digest(Changelog(saved.log).state)
            assert state == digest(engine.owned[0].partition.state), "a change was not marked dirty"
            return Result(state, alerts, Metadata.decode(saved.metadata).counts)

    return consume


@pytest.fixture(scope="module")
def whole(case, run):
    return run(case.messages)


@pytest.mark.parametrize("seed", range(3))
def test_batch_sizes_and_restarts_change_nothing(case, run, whole, seed):
    chance = random.Random(seed)
    assert run(case.messages, lambda: chance.choice([1, 2, 7, 60, 500]), lambda: chance.random() < 0.2) == whole


def test_bad_messages_are_counted_and_change_nothing_else(case, run, whole):
    messages, chance = list(case.messages), random.Random(0)
    for poison in POISON * 4:
        messages.insert(chance.randrange(len(messages)), poison)
    result = run(messages, lambda: 300)
    assert (result.state, result.alerts) == (whole.state, whole.alerts)
    assert result.counts == whole.counts | {"rejected": 20}


def test_every_event_has_one_outcome(case, whole):
    assert sum(whole.counts.values()) == sum(b"ebbwatch_control" not in message for message in case.messages)


def test_no_alert_depends_on_later_events(case, run, whole):
    early = run(case.messages[: len(case.messages) * 2 // 3]).alerts
    assert early
    assert early == whole.alerts[: len(early)]


def test_an_alert_opens_once_and_says_nothing_after_it_resolves(whole):
    lives = {}
    for alert in whole.alerts:
        assert alert.time >= alert.started_at
        lives.setdefault(alert.id, []).append(alert.status)
    assert Counter(life[-1] for life in lives.values())["resolved"] > 0
    for life in lives.values():
        assert life[0] == "open"
        assert set(life[1:-1]) <= {"update"}
        assert life.count("open") == 1
