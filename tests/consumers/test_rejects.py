"""A reject is dealt with once, however often a worker meets it."""

import json
from contextlib import closing

import msgspec
import redis

from ebbwatch.consumers.rejects import discard_rejects, read_rejects, replay_rejects
from ebbwatch.engine.processor import Setup
from ebbwatch.events.alerts import Reject
from ebbwatch.log import open_log
from ebbwatch.state import open_store, queries
from ebbwatch.state.sqlite_store import SqliteStore
from tests.consumers.support import changed, counts, expire, topic
from tests.support import drain, order, send

POUNDS = Setup(site_choices={"currency": "GBP"})
AND_DOLLARS = Setup(site_choices={"currency": "GBP", "rates": {"USD": 0.5}})


def lose_state(settings):
    client = redis.Redis.from_url(settings.state)
    client.delete(*client.scan_iter(f"{settings.namespace}:*", count=10_000))


def orders_by_customer(settings):
    with open_store(settings) as store:
        return {key: json.loads(row)["orders"] for key, row in queries.whole_view(store, "orders", "scores").items()}


def test_a_rebuild_neither_lists_again_nor_doubles_what_was_dealt_with(live_settings):
    settings = changed(live_settings, partitions=2)
    send(settings, ["stray"], shift=1)
    send(settings, ["with id"], [order("with id", order_id=1)], shift=1)
    send(settings, ["dollars", "junk"], [order("dollars", currency="USD"), b"[]"])
    drain(settings, setup=POUNDS)
    assert (replay_rejects(settings), discard_rejects(settings)) == ((3, 1), 1)
    send(settings, ["late"], [order("late", currency="EUR")])
    drain(settings, setup=AND_DOLLARS)
    before = counts(settings), orders_by_customer(settings), read_rejects(settings)
    assert before[1] == {"stray": 1, "with id": 1, "dollars": 1}

    lose_state(settings)
    every_rate = Setup(site_choices={"currency": "GBP", "rates": {"USD": 0.5, "EUR": 0.9}})
    drain(settings, setup=every_rate)
    assert (counts(settings), orders_by_customer(settings), read_rejects(settings)) == before
    assert [reject.entity for reject in before[2]] == ["late"]


def test_a_receipt_goes_when_its_event_has_left_the_topic(live_settings):
    settings = changed(live_settings, partitions=1)
    send(settings, ["a", "b"], [b"[1]", b"[2]"])
    drain(settings)
    assert discard_rejects(settings) == 2
    expire(settings, 1)
    discard_rejects(settings)
    kept = [key for key, value in dict(topic(settings, "rejects")).items() if value]
    assert kept == [f"receipt {settings.topic('orders')}[0]@1"]


def test_a_reject_that_a_crash_files_twice_is_replayed_once(embedded_settings, monkeypatch):
    send(embedded_settings, ["stray"], shift=1)
    with monkeypatch.context() as crashing:
        crashing.setattr(SqliteStore, "trim_outbox", lambda *_: None)
        drain(embedded_settings)
    assert replay_rejects(embedded_settings) == (1, 0)
    assert replay_rejects(embedded_settings) == (0, 0)
    drain(embedded_settings)
    assert (replay_rejects(embedded_settings), orders_by_customer(embedded_settings)) == ((0, 0), {"stray": 1})
    with open_store(embedded_settings) as store:
        assert store.keys("rejects") == []


def test_a_bridges_message_that_was_discarded_is_listed_again_only_for_another_fault(live_settings):
    def listed_after(reason):
        with open_store(live_settings) as store, closing(open_log(live_settings, store).dead_letters()) as rejects:
            rejects.add({"app[0]@0": msgspec.json.encode(Reject("bridge", reason, "app[0]@0", "{}"))})
            rejects.remove(found := rejects.read())
        return [reject.reason for reject in found.values()]

    assert list(map(listed_after, ["No amount.", "No amount.", "No time."])) == [["No amount."], [], ["No time."]]
