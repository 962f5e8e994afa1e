"""Batch size, restarts, repeats and bad events change no result, all the way through the store."""

import json
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebbwatch.demo.roads import simulate_roads
from ebbwatch.engine.engine import Engine
from ebbwatch.engine.processor import Setup
from ebbwatch.events.stream import MAX_EVENT_BYTES, STREAMS
from ebbwatch.events.times import DAY, to_ms
from ebbwatch.models.folder import Model
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.changelog import Changelog, digest
from ebbwatch.state.store import PartitionId
from tests.support import NOON, batch

EVENT = f'"timestamp": {NOON}, "customer_id": "1", "sensor_id": "M1-01"'
BAD = {
    "oversized": f'{{{EVENT}, "amount": 1, "flow": 1, "note": "{"x" * MAX_EVENT_BYTES}"}}',
    "nested": f'{{{EVENT}, "amount": 1, "flow": 1, "note": {"[" * 30_000}{"]" * 30_000}}}',
    "NaN": f'{{{EVENT}, "amount": NaN, "flow": NaN}}',
    "quoted NaN": f'{{{EVENT}, "amount": "NaN", "flow": "NaN"}}',
    "quoted infinity": f'{{{EVENT}, "amount": "inf", "flow": "-inf"}}',
    "overflow": f'{{{EVENT}, "amount": 1e999, "flow": 1e999}}',
    "endless digits": f'{{{EVENT}, "amount": {"9" * 50_000}, "flow": {"9" * 50_000}}}'[: MAX_EVENT_BYTES - 1],
    "null": f'{{{EVENT}, "amount": null, "flow": null}}',
    "no time": '{"timestamp": "NaN", "customer_id": "1", "sensor_id": "1", "amount": 1, "flow": 1}',
    "long id": f'{{{EVENT}, "amount": 1, "flow": 1}}'.replace('_id": "', '_id": "' + "1" * 300),
}
seeded = settings(
    max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
places = st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=12)


class Stream:
    def __init__(self, name, frame, setup, redis_url):
        self.name, self._setup, self._redis_url = name, setup, redis_url
        self.messages = frame.write_ndjson().encode().splitlines()
        self.expected = self.run(self.messages)
        assert self.expected["alerts"]

    def run(self, messages, cuts=(), restarts=()):
        """One partition. At a restart the worker dies having processed the next batch, but before its commit."""
        kind, partition_id, alerts = STREAMS[self.name].processor(), PartitionId(self.name, 0), []
        crashes = {int(place * len(messages)) for place in restarts}
        ends = sorted({int(place * len(messages)) for place in cuts} | crashes | {len(messages)})
        with open_store(Settings(state=self._redis_url, namespace=uuid.uuid4().hex)) as store:
            engine = Engine(kind, store, self._setup, 1)
            engine.claim(0)
            for end in ends:
                for is_lost in [True, False] if end in crashes else [False]:
                    start = max(engine.owned[0].offset, 0)
                    engine.owned[0].process(batch(messages[start:end], start=start))
                    if is_lost:
                        engine = Engine(kind, store, self._setup, 1)
                        engine.claim(0)
                alerts += engine.step().alerts
            while engine.stale:
                engine.step(flushing=True)
            rows = [json.loads(row) for row in store.view(partition_id, "scores").values()]
            return {
                "alerts": alerts,
                "state": digest(Changelog(store.read(partition_id).log).state),
                "books": {row["customer_id"]: (row["orders"], row["net_spend"]) for row in rows},
                "counts": engine.owned[0].metadata.counts,
            }

    def with_more(self, where, pick):
        """The messages, with `pick(position)` after some of them."""
        messages = list(self.messages)
        for position in sorted((int(place * len(messages)) for place in where), reverse=True):
            messages.insert(position + 1, pick(position))
        return messages


@pytest.fixture(scope="module", params=["orders", "traffic"])
def stream(request, redis_url):
    if request.param == "orders":
        model = Model.load(request.getfixturevalue("shop_model"))
        return Stream("orders", request.getfixturevalue("shop"), Setup(model), redis_url)
    roads = simulate_roads(NOON - NOON % DAY, 3, sensors_per_road=4, interval_s=180)
    return Stream("traffic", roads.readings, Setup(given_sensors=roads.sensors), redis_url)


@seeded
@given(cuts=places, restarts=places)
def test_batches_and_restarts_change_nothing(stream, cuts, restarts):
    assert stream.run(stream.messages, cuts, restarts) == stream.expected


@seeded
@given(where=places, back=st.integers(0, 500), cuts=places)
def test_repeats_change_no_alert_and_no_total(stream, where, back, cuts):
    got = stream.run(stream.with_more(where, lambda position: stream.messages[max(position - back, 0)]), cuts)
    assert (got["alerts"], got["books"]) == (stream.expected["alerts"], stream.expected["books"])
    assert got["counts"]["applied"] == stream.expected["counts"]["applied"]


@pytest.mark.parametrize("bad", BAD)
def test_a_bad_event_is_refused_and_changes_nothing_else(stream, bad):
    got = stream.run(stream.with_more([0, 0.3, 0.7], lambda _: BAD[bad].encode()), cuts=[0.5])
    assert got == stream.expected | {"counts": stream.expected["counts"] | {"rejected": 3}}


def test_a_stranger_with_a_wrong_time_changes_nothing_for_the_others(stream):
    def stray(position):
        now_ms = to_ms(json.loads(stream.messages[position])["timestamp"])
        time = next(wrong_times)(now_ms)
        return json.dumps({"timestamp": time, "customer_id": "stray", "sensor_id": "stray", "amount": 1, "flow": 1})

    wrong_times = iter([lambda now: now + DAY, lambda _: "2099-01-01T00:00:00Z", lambda now: now * 1000])
    got = stream.run(stream.with_more([0.2, 0.4, 0.6], lambda position: stray(position).encode()))
    assert [alert for alert in got["alerts"] if alert.entity != "stray"] == stream.expected["alerts"]
    assert {name: row for name, row in got["books"].items() if name != "stray"} == stream.expected["books"]
